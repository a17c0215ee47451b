"""Correcting draws by importance weights, from the true simulator's runs at those draws."""

from dataclasses import dataclass, field

import numpy as np

from .draws import Draws
from .job import EFFECTIVE, Job
from .sites import StandIn

#: The chains go on in stretches that give this share of the draws, each weighed in one batch.
_STRETCH = 0.08
#: No draw counts for more than this many typical ones (Ionides 2008), and what that cuts off may be
#: at most this share of the whole. More shows a region that the emulators wrongly keep chains from.
_HEAVIEST, _MOST_CUT = 12, 0.04
_MOST_LESSONS = 4


@dataclass
class _Source:
    """One state of the emulators, and the stretches that were drawn with it."""

    stand_ins: dict[int, StandIn]
    own: list[int] = field(default_factory=list)
    #: For every stretch, the true log-density less the one with these emulators.
    ratios: list[np.ndarray] = field(default_factory=list)


class Pool:
    """Emulated draws at which the rough rows have been run."""

    def __init__(self, job: Job, rough: list[np.ndarray]) -> None:
        self.job, self.rough = job, rough
        self.stretches: list[Draws] = []
        self.sources: list[_Source] = []

    def extend(self, draws: Draws) -> None:
        density, shape = self.job.density, draws.points.shape[:2]
        truths = density.simulate(
            self.job.runs, draws.flat, lambda p, s, x: self.rough[s], keep=False
        )
        true = [
            -np.inf if truth.any_failed else density.terms_at(point, truth.given).sum()
            for point, truth in zip(draws.flat, truths, strict=True)
        ]
        given = [
            np.reshape([truth.given[s] for truth in truths], (*shape, -1))
            for s in range(len(self.rough))
        ]
        logp = np.where(np.isnan(true), -np.inf, true).reshape(shape)
        current = {s: site.stand_in for s, site in enumerate(density.sites)}
        if not self.sources or self.sources[-1].stand_ins != current:
            self.sources.append(_Source(current))
        self.sources[-1].own.append(len(self.stretches))
        self.stretches.append(Draws(draws.points, draws.statistics | {"lp": logp}, given))
        for source in self.sources:
            density.install(source.stand_ins)
            for stretch in self.stretches[len(source.ratios) :]:
                emulated = np.reshape([density.terms_at(p).sum() for p in stretch.flat], shape)
                emulated[np.isnan(emulated)] = -np.inf
                source.ratios.append(stretch.statistics["lp"] - emulated)

    def weights(self) -> np.ndarray:
        """About 1 for a typical draw, as if each came from all sources (Veach and Guibas 1995)."""
        proposed = np.zeros(())
        for source in self.sources:
            typical = np.quantile([source.ratios[i] for i in source.own], 0.6, method="higher")
            proposed = proposed + len(source.own) * np.exp(typical - np.hstack(source.ratios))
        return np.nan_to_num(len(self.stretches) / proposed)


def reweighted(job: Job, rough: list[np.ndarray]) -> Draws | None:
    """Draws resampled from thinned emulated ones; None if the weights stay too uneven.

    Stretches are added until the effective sample size is enough, so there may be fewer runs for
    each rough row than draws.
    """
    (count, kept), chains, pool, lessons = job.shape, job.chains, Pool(job, rough), 0
    stride = int(np.clip(0.6 * len(chains.explored.flat) / chains.explored.mixing[0], 1, 3))
    picks = np.arange(1, max(int(_STRETCH * kept), 20) + 1) * stride - 1
    chains.states = chains.states[:count]
    while lessons <= _MOST_LESSONS:
        job.report("correcting with the simulator")
        pool.extend(chains.run(picks[-1] + 1).take(picks))
        draws, weights = Draws.join(pool.stretches), pool.weights()
        capped = np.minimum(weights, _HEAVIEST)
        # An emulator's false mode has no weight, but would hold a chain for long.
        for chain, own in enumerate(weights):
            if len(fair := np.flatnonzero(own > 0.01)):
                chains.states[chain] = chains.state(draws.points[chain, fair[-1]])
        astray = np.mean((weights < 1e-3) & np.isfinite(draws.statistics["lp"])) > 0.25
        uneven = astray or not capped.mean() ** 2 > 0.4 * np.mean(capped**2)
        # A heavy draw earns one lesson. If its region matters, more of its kind will follow.
        cut = np.sum((weights - capped)[:, pool.sources[-1].own[0] * len(picks) :])
        if uneven or cut > _MOST_CUT * max(capped.sum(), 0.6 * count * kept):
            heaviest = draws.points[weights > _HEAVIEST / 3][:20]
            job.density.simulate(job.runs, heaviest, lambda p, s, x: rough[s])
            job.learn(job.check(draws.flat, 20, 20))
            chains.states = [chains.state(state.point) for state in chains.states]
            pool, lessons = Pool(job, rough) if uneven else pool, lessons + 1
        elif weights.size >= EFFECTIVE * count * kept and capped.mean(axis=1).min() > 0.1:
            found = draws.take(_resample(capped, kept, job.rng))
            # Emulators that have just learned of a region must have had time to lead chains there.
            fresh = len(pool.sources[-1].own) < len(pool.stretches) / 5
            if (found.suffice(0.9 * EFFECTIVE) and not fresh) or weights.shape[1] >= 6 * kept:
                return found
        elif weights.shape[1] >= 2 * kept:
            break
    return None


def _resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic and in order, so that repeats are adjacent and diagnostics see them."""
    places = (np.arange(1, count + 1) - rng.random((len(weights), 1))) / count
    edges = weights.cumsum(axis=1)
    return np.array([np.searchsorted(e, e[-1] * own) for e, own in zip(edges, places, strict=True)])
