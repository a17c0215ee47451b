"""Finding the modes of a posterior, and sharing the posterior out among them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import special, stats
from scipy.spatial.distance import cdist

from ..errors import FidelityError
from ..numerics.ascent import Peak, climb, polish
from ..numerics.designs import sobol
from ..numerics.frames import Frame
from .target import Target

MAX_STARTS = 1000
_PRIOR_DRAWS = 256
#: A mode that changes no variance by this share is left out.
_NEGLIGIBLE = 1e-7
#: The degrees of freedom of the Student densities by which modes claim their surroundings.
_CLAIM = 20
#: Where to look for a valley on the way from a lower peak to a higher one.
_PROBES = np.array([0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9])[:, None]


def find_modes(
    target: Target,
    starts: int,
    rng: np.random.Generator,
    budget: float = np.inf,
    prior: bool = False,
) -> list[Peak]:
    """The modes of the posterior, or of the prior, that matter; the heaviest first."""
    if starts > MAX_STARTS:
        raise ValueError(f"starts is {starts:,}, and the limit is {MAX_STARTS:,}. Lower it.")
    target.budget = budget
    draws = target.draw_prior(max(_PRIOR_DRAWS, 4 * starts), rng)
    spread = stats.iqr(draws, axis=0, scale="normal")
    spread = np.where(spread > 0, spread, 1.0)
    density = target.log_prior if prior else target.log_density
    slopes, limit = partial(target.slopes, prior=prior), 200 + 5 * target.size

    candidates = np.vstack([target.start, _spread_out(draws, starts, rng)])
    points = np.empty((0, target.size))
    for batch in np.split(candidates, range(starts, len(candidates), starts)):
        points = np.vstack([points, batch[np.isfinite(density(batch))]])[:starts]
        if len(points) == starts:
            break
    ends = (
        climb(slopes, points, Frame(target.start, np.diag(spread)), 0.03, limit)
        if len(points)
        else []
    )

    peaks: list[Peak] = []

    def is_known(peak: Peak) -> bool:
        for other in peaks:
            if other.frame.squared_distance(peak.frame.centre) < 0.25:
                return True
            between = peak.frame.centre + _PROBES * (other.frame.centre - peak.frame.centre)
            if density(between).min() > min(peak.height, other.height) - 1e-3:
                return True
        return False

    for end in sorted(ends, key=lambda end: -end.height):
        if np.isfinite(end.height) and not is_known(end):
            peak = polish(slopes, end, 10 * spread)
            if not is_known(peak):
                peaks.append(peak)
    if not peaks:
        raise FidelityError(
            f"The posterior density or its gradient has no value at the initial point or at any of "
            f"{len(draws)} prior draws. Look for the cause with model.debug(), or give the "
            "variables an `initval` at which the simulator has an answer."
        )
    target.budget = np.inf
    best, *others = sorted(peaks, key=lambda peak: -peak.log_mass)
    return [best, *(peak for peak in others if _matters(peak, best))]


def _spread_out(draws: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Joint draws, led by some that cover the prior evenly."""
    ranks = stats.rankdata(draws, axis=0) / len(draws)
    first = cdist(sobol(count, draws.shape[1], rng), ranks).argmin(axis=1)
    return draws[list(dict.fromkeys([*first, *range(len(draws))]))]


def _matters(peak: Peak, best: Peak) -> bool:
    distance = best.frame.squared_distance(peak.frame.centre)
    return bool(peak.log_mass - best.log_mass + np.log1p(distance) > np.log(_NEGLIGIBLE))


def log_claims(peaks: Sequence[Peak], points: np.ndarray) -> np.ndarray:
    """The logarithm of each mode's share (modes, n) of the density; a smooth partition of one."""
    if len(peaks) == 1:
        return np.zeros((1, len(points)))
    power = (_CLAIM + points.shape[1]) / 2
    claims = [p.height - power * np.log1p(p.frame.squared_distance(points) / _CLAIM) for p in peaks]
    return special.log_softmax(claims, axis=0)
