"""Measuring the emulators' error with fresh runs at draws from the emulated posterior.

The error is the standard deviation of log(true density / emulated density) over the draws.
Where the emulated posterior covers the true one, no mean is off by more than about that many
posterior standard deviations.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from ...numerics.patches import Quilt, Region, farthest_points
from .emulators import Emulators, Visits


@dataclass
class Check:
    error: float
    #: An upper bound on the error, at 95% confidence.
    bound: float
    #: For each site and group of rows: its part of the variance, and whether runs fail near it.
    variances: list[np.ndarray]
    fragile: list[np.ndarray]
    #: The log-ratios at the random draws, -inf where a run failed.
    log_ratios: np.ndarray

    @property
    def has_failures(self) -> bool:
        return any(flags.any() for flags in self.fragile)

    @property
    def efficiency(self) -> float:
        """The share of draws that importance weights would leave effective."""
        weights = np.exp(self.log_ratios - np.nanmax(self.log_ratios))
        return float(np.nan_to_num(weights.mean() ** 2 / np.mean(weights**2)))

    @property
    def bulk_error(self) -> float:
        """The error with the tails left out, which say little about where the bulk lies."""
        ratios = np.nan_to_num(self.log_ratios[self.log_ratios > -np.inf], nan=1e9)
        return float(stats.median_abs_deviation(ratios, scale="normal")) if len(ratios) else np.inf

    def passes(self, tolerance: float) -> bool:
        return self.bound <= tolerance and not self.has_failures


def check(
    emulators: Emulators,
    points: np.ndarray,
    size: int,
    extremes: int,
    skip: list[np.ndarray] | None = None,
) -> Check:
    """Run each row at ``size`` random draws, and at its ``extremes`` draws farthest from those.

    Rows that share an emulator are too many for that. Fresh runs among their inputs refit the
    emulator instead, and the change stands for its error. ``skip`` flags rows to leave out.
    """
    density, sites, rng = emulators.density, emulators.density.sites, emulators.rng
    points = emulators.thinned(rng.permutation(points))
    # With crowded sites alone, more draws cost no runs.
    size = min(200 if all(site.crowded for site in sites) else size, len(points))
    skip = skip or [np.zeros(site.rows, bool) for site in sites]
    visits = emulators.visit(points)
    emulators.move(visits)
    shares = [
        _shares(emulators, s, visits[s], size, extremes) * ~skip[s] for s in range(len(sites))
    ]
    chosen = np.union1d(np.arange(size), np.flatnonzero(np.hstack(shares).any(axis=1)))
    truths = density.simulate(
        emulators.runs, points[chosen], lambda p, s, x: shares[s][chosen[p]] > 0
    )
    rivals = {
        s: _rival(emulators, s)
        for s, site in enumerate(sites)
        if site.crowded and not skip[s].all()
    }

    ratios, parts = np.empty(len(chosen)), [np.empty((len(chosen), len(s.members))) for s in sites]
    for p, (point, truth) in enumerate(zip(points[chosen], truths, strict=True)):
        emulated = density.evaluate(point)
        for s, (rival, inflation) in rivals.items():
            change = rival(emulated.x[s])[0] - emulated.y[s]
            change *= inflation[sites[s].groups][sites[s].owner] * ~skip[s][sites[s].owner]
            truth.given[s] = emulated.y[s] + change
        true = density.evaluate(point, truth.given)
        ratios[p] = true.logp - emulated.logp
        for s, site in enumerate(sites):
            # The trapezoidal rule, which is exact for normal errors, splits the ratio by row.
            change = (true.y[s] - emulated.y[s]) * (true.slopes[s] + emulated.slopes[s]) / 2
            parts[s][p] = np.bincount(site.groups, site.by_row(np.nan_to_num(change)))

    variances, tails = [], 0.0
    for s, site in enumerate(sites):
        squares = (parts[s] - np.median(parts[s][:size], axis=0)) ** 2
        own = 0.0 if site.crowded else (squares * shares[s][chosen])[size:].sum(axis=0)
        variances.append(parts[s][:size].var(axis=0, ddof=1) + own)
        tails += float(np.sum(own))
    error, bound = _spread(ratios[:size])
    fragile = [
        np.array(
            [any(len(x.nearby(site.known(g)[2])) for x in own) for g, own in enumerate(groups)]
        )
        & (np.bincount(site.groups, ~flags) > 0)
        for site, groups, flags in zip(sites, emulators.learners, skip, strict=True)
    ]
    log_ratios = np.where([truth.any_failed for truth in truths[:size]], -np.inf, ratios[:size])
    return Check(
        np.sqrt(error**2 + tails), np.sqrt(bound**2 + tails), variances, fragile, log_ratios
    )


def _spread(ratios: np.ndarray) -> tuple[float, float]:
    """The standard deviation, and a bound that widens with the sample's kurtosis."""
    if not np.isfinite(ratios).all():
        return np.inf, np.inf
    count, variance = len(ratios), ratios.var(ddof=1)
    kurtosis = np.mean((ratios - ratios.mean()) ** 4) / (ratios.var() ** 2 or 1.0)
    freedom = 2 * (count - 1) / (max(kurtosis, 3.0) - 1)
    return np.sqrt(variance), np.sqrt(variance * freedom / stats.chi2.ppf(0.05, freedom))


def _shares(emulators: Emulators, s: int, visit: Visits, size: int, extremes: int) -> np.ndarray:
    """For each draw and row, the share of all draws that a run there stands for; 0 for no run."""
    site = emulators.density.sites[s]
    shares = np.zeros(visit.x.shape[:2])
    if site.crowded:
        return shares
    for row in range(site.rows):
        scores = np.nan_to_num(
            Region.around(visit.x[:, row], site.positive).scores(visit.x[:, row])
        )
        picks = np.union1d(np.arange(size), farthest_points(scores, scores[:size], extremes))
        nearest = cdist(scores, scores[picks], "sqeuclidean").argmin(axis=1)
        shares[picks, row] = np.maximum(np.bincount(nearest, minlength=len(picks)), 1) / len(scores)
    return shares


def _rival(emulators: Emulators, s: int) -> tuple[Quilt, np.ndarray]:
    """A crowded site's emulator refitted with fresh runs, and for each group a factor.

    The factor scales the change up to the error that the runs themselves showed, in case both
    emulators miss the same feature.
    """
    site, rng = emulators.density.sites[s], emulators.rng
    current, learners = site.stand_in, [own[0] for own in emulators.learners[s]]
    assert isinstance(current, Quilt)
    most = min(30 * site.inputs, 400)
    counts = {x: int(np.clip(x.count // 4 * emulators.weight(s), 30, most)) for x in learners}
    emulators.run({x: x.choose(count, rng) for x, count in counts.items()})
    before = [len(site.known(x.group)[0]) for x in learners]
    emulators.run({x: rng.permutation(x.cloud)[:count] for x, count in counts.items()})
    emulators.refit(learners)
    rival, inflation = emulators.quilt(s), np.ones(len(learners))
    for group, (learner, old) in enumerate(zip(learners, before, strict=True)):
        x, y = (part[old:] for part in site.known(group)[:2])
        if len(x):
            others = rng.permutation(learner.cloud)[:500]
            seen = (current.predict(x, group) - y) * learner.importance
            moved = (
                current.predict(others, group) - rival.predict(others, group)
            ) * learner.importance
            ratio = np.mean(seen**2) / max(np.mean(moved**2), 1e-300)
            inflation[group] = np.sqrt(np.clip(ratio, 1, 1e12))
    return rival, inflation
