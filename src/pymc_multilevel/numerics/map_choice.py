"""Choosing the degree of a triangular map, and its order of variables, on held-out points."""

import itertools

import numpy as np
from scipy import special

from .frames import Design, Frame, Map, log_density
from .map_fit import fit_map, regressed
from .triangular import Triangular, count_coefficients

#: Below this variance diagnostic there is little left to gain.
CLOSE_ENOUGH = 0.001
_MAX_DEGREE = 7
_MAX_COEFFICIENTS = 1000
#: The most entries in the Jacobian of a fit, which bounds its time and memory.
_ENTRIES = 4_000_000


@np.errstate(all="ignore")
def variance_diagnostic(
    mapping: Map, design: Design, rows: np.ndarray | slice, frame: Frame | None = None
) -> float:
    """The variance of the log-ratio of the design's density to the map's (Nagel 2017, 9.24).

    It is taken under the even mixture of the two, so that mass which the map misses counts too.
    A ratio beyond e**5 counts as that, which keeps the variance finite where runs fail.
    Given a frame, the points count as they do in choosing a map: more, the further out they are.
    """
    own, true = log_density(mapping, design.points[rows]), design.log_values[rows] - design.log_mass
    tilt = 0.0 if frame is None else _log_tilt(design, frame)[rows]
    weights = special.softmax(np.logaddexp(own, true) - design.log_crowding[rows] + tilt)
    ratios = np.nan_to_num(true - own).clip(-5, 5)
    mean = weights @ ratios
    astray = max(abs(mean) - 1, 0) ** 2  # a map that is far too low everywhere has no variance
    return float(np.nan_to_num(weights @ (ratios - mean) ** 2 + astray, nan=np.inf))


def _log_tilt(design: Design, frame: Frame) -> np.ndarray:
    """A factor of mean one that favours the tails, as the error of a variance does.

    Without it a map may follow the bulk of a curved posterior closely, and lose its arms.
    """
    tilt = (1 + frame.squared_distance(design.points).clip(max=100) / len(frame)) ** 2
    return np.log(tilt / (design.weights @ tilt))


def choose_map(
    design: Design, frame: Frame, rng: np.random.Generator, to_beat: float = np.inf
) -> Triangular | None:
    """Raise the degree while the variance diagnostic falls; None if it stays above ``to_beat``."""
    shuffled, size, tilt = rng.permutation(len(design)), len(frame), _log_tilt(design, frame)
    weights = design.weights * np.exp(tilt)
    held, training = np.split(shuffled, [len(design) // 4])

    def fitted(start: Triangular, rows: np.ndarray) -> Triangular:
        rows = rows[: _ENTRIES // max(len(start.coefficients), 500)]
        crowding = design.log_crowding[rows] - tilt[rows] + np.log(len(rows) / len(design))
        return fit_map(
            start, design.points[rows], weights[rows] / (weights[rows].sum() or 1), crowding
        )

    def judged(start: Triangular) -> tuple[float, Triangular]:
        mapping = fitted(start, training)
        return variance_diagnostic(mapping, design, held, frame), mapping

    best = latest = judged(Triangular.linear(frame, np.arange(size)))
    affordable = min(_MAX_COEFFICIENTS, len(training) / 2, 2 / (weights @ weights))
    # A symmetric density gains from every other degree only, so one idle degree is allowed.
    while (degree := latest[1].degree + 1) <= min(_MAX_DEGREE, best[1].degree + 2):
        if count_coefficients(size, degree) > affordable or best[0] < CLOSE_ENOUGH / 2:
            break
        starts = [latest[1].raised()]
        if degree == 2:  # which variable bends with which decides the degree that is needed
            straight = [Triangular.linear(frame, order).raised() for order in _orders(size)]
            starts = [regressed(start, design.points, weights) for start in straight]
        latest = min(map(judged, starts), key=lambda pair: pair[0])
        if latest[0] < 0.8 * best[0]:
            best = latest
    return fitted(best[1], shuffled) if best[0] <= to_beat else None


def _orders(size: int) -> list[np.ndarray]:
    if size <= 3:
        return [np.array(order) for order in itertools.permutations(range(size))]
    return [np.arange(size), np.arange(size)[::-1]]
