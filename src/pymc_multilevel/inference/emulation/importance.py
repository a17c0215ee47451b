"""Correcting draws by importance weights, from the true simulator's runs at those draws."""

import numpy as np

from ..._compat import smooth_weights
from .draws import Draws
from .job import EFFECTIVE, Job

#: The chains go on in stretches that give this share of the draws, each weighed in one batch.
_STRETCH = 0.08


def reweighted(job: Job, rough: list[np.ndarray], stride: int) -> Draws | None:
    """Draws resampled from every ``stride``-th emulated one; None if the weights are too uneven.

    Stretches are added until the effective sample size is enough, so there may be fewer runs for
    each rough row than draws.
    """
    (chains, count), stretches, found = job.shape, [], None
    length = max(int(_STRETCH * count), 20)
    job.chains.states = job.chains.states[:chains]
    while len(stretches) * length < 2 * count:
        stretch = job.chains.run(length * stride).take(np.arange(1, length + 1) * stride - 1)
        stretches.append(_weighed(job, stretch, rough))
        pool = Draws.join(stretches)
        ratios = pool.statistics.pop("log_ratio")
        # An emulator's false mode has no weight, but would hold a chain for long.
        for chain, own in enumerate(ratios):
            if len(fair := np.flatnonzero(own > np.quantile(ratios, 0.7, method="higher") - 5)):
                job.chains.states[chain] = job.chains.state(pool.points[chain, fair[-1]])
        job.report()
        if ratios.size >= EFFECTIVE * chains * count:
            if (picks := _resample(ratios, count, job.rng)) is None:
                if ratios.shape[1] > count / 2:
                    return None
            elif (found := pool.take(picks)).suffice(0.9 * EFFECTIVE):
                break
    return found


def _weighed(job: Job, draws: Draws, rough: list[np.ndarray]) -> Draws:
    """The draws with the true outputs and log-density, and its excess over the emulated one."""
    density, shape = job.density, draws.points.shape[:2]
    truths = density.simulate(job.runs, draws.flat, lambda p, s, x: rough[s], keep=False)
    true = np.reshape(
        [
            -np.inf if truth.any_failed else density.terms_at(point, truth.given).sum()
            for point, truth in zip(draws.flat, truths, strict=True)
        ],
        shape,
    )
    true[np.isnan(true)] = -np.inf
    given = [np.reshape([t.given[s] for t in truths], (*shape, -1)) for s in range(len(rough))]
    statistics = draws.statistics | {"lp": true, "log_ratio": true - draws.statistics["lp"]}
    return Draws(draws.points, statistics, given)


def _resample(ratios: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray | None:
    """Systematic and in order, so that repeats are adjacent and diagnostics see them."""
    finite = ratios[np.isfinite(ratios)]
    weights = np.exp(ratios - ratios.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    if not np.all(1 / (weights**2).sum(axis=1) > 0.5 * ratios.shape[1]):
        return None
    if finite.max() - np.median(finite) > 2 and smooth_weights(finite)[1] > 0.7:
        return None
    edges = weights.cumsum(axis=1)
    return np.array(
        [
            np.searchsorted(e, e[-1] * (np.arange(1, count + 1) - rng.random()) / count)
            for e in edges
        ]
    )
