"""Correcting draws by importance weights, from the true simulator's runs at those draws."""

import numpy as np

from .draws import Draws
from .job import EFFECTIVE, Job

#: The chains go on in stretches that give this share of the draws, each weighed in one batch.
_STRETCH = 0.08
#: No draw counts for more than this many typical ones (Ionides 2008), and what that cuts off may be
#: at most this share of the whole. More shows a region that the emulators wrongly keep chains from.
_HEAVIEST, _MOST_CUT = 12, 0.04


class Uneven(Exception):
    """The weights cannot correct the draws. Its argument is the points that were weighed."""


def reweighted(job: Job, rough: list[np.ndarray], stride: int) -> Draws:
    """Draws resampled from every ``stride``-th emulated one.

    Stretches are added until the effective sample size is enough, so there may be fewer runs for
    each rough row than draws.
    """
    (chains, count), stretches = job.shape, []
    length = max(int(_STRETCH * count), 20)
    job.chains.states = job.chains.states[:chains]
    while True:
        stretch = job.chains.run(length * stride).take(np.arange(1, length + 1) * stride - 1)
        stretches.append(_weighed(job, stretch, rough))
        job.report()
        pool = Draws.join(stretches)
        ratios = pool.statistics.pop("log_ratio")
        weights = np.exp(ratios - np.quantile(ratios, 0.6, method="higher"))
        capped = np.minimum(weights, _HEAVIEST)
        cut = np.sum(weights - capped) / max(capped.sum(), 0.6 * chains * count)
        astray = np.mean((weights < 1e-3) & np.isfinite(ratios))  # learning is cheaper than that
        if not (
            cut < _MOST_CUT and astray < 0.25 and capped.mean() ** 2 > 0.4 * np.mean(capped**2)
        ):
            raise Uneven(pool.flat)
        # An emulator's false mode has no weight, but would hold a chain for long.
        for chain, own in enumerate(weights):
            if len(fair := np.flatnonzero(own > 0.01)):
                job.chains.states[chain] = job.chains.state(pool.points[chain, fair[-1]])
        if weights.size >= EFFECTIVE * chains * count:
            if not np.all(capped.mean(axis=1) > 0.1):
                raise Uneven(pool.flat)
            found = pool.take(_resample(capped, count, job.rng))
            if found.suffice(0.9 * EFFECTIVE) or weights.shape[1] >= 6 * count:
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


def _resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic and in order, so that repeats are adjacent and diagnostics see them."""
    places = (np.arange(1, count + 1) - rng.random((len(weights), 1))) / count
    edges = weights.cumsum(axis=1)
    return np.array([np.searchsorted(e, e[-1] * own) for e, own in zip(edges, places, strict=True)])
