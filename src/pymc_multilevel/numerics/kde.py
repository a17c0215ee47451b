"""A weighted Gaussian kernel density estimate and its gradient, exact in the tails.

``points`` has shape (groups, outputs, points) and ``y`` (observations, outputs), both in units of
the bandwidth. Observation ``i`` is compared with the points of ``group[i]``. A point with a NaN is
a failed run, and its weight is lost.
"""

import numba
import numpy as np

from .elementary import exp

_NOTHING = -1e300  # stands for -inf, which vectorised code may not meet


def log_density(
    points: np.ndarray, y: np.ndarray, log_weights: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """The log-density of each observation.

    Examples
    --------
    >>> log_density(np.zeros((1, 1, 1)), np.array([[100.0]]), np.zeros(1), np.array([0])).round(2)
    array([-5000.92])
    """
    logp = _sweep(points, y, log_weights, group, np.empty(0))[0]
    possible = (logp > _NOTHING / 2) & np.isfinite(y).all(axis=1)
    return np.where(possible, logp - y.shape[1] / 2 * np.log(2 * np.pi), -np.inf)


def pullback(
    points: np.ndarray,
    y: np.ndarray,
    log_weights: np.ndarray,
    group: np.ndarray,
    logp: np.ndarray,
    cotangent: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient of ``cotangent @ logp`` in the points and in the observations."""
    return _sweep(points, y, log_weights, group, np.where(np.isfinite(logp), cotangent, 0.0))[1:]


def _sweep(
    points: np.ndarray, y: np.ndarray, log_weights: np.ndarray, group: np.ndarray, pull: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    usable = (np.abs(points) < 1e140).all(axis=1)
    points = np.where(usable[:, None], points, 0.0)
    y = np.nan_to_num(y).clip(-1e140, 1e140)
    return _kernel(points, y, np.where(usable, log_weights, _NOTHING), group, pull)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _kernel(
    points: np.ndarray, y: np.ndarray, log_weights: np.ndarray, group: np.ndarray, pull: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    _, outputs, count = points.shape
    logp, terms = np.empty(len(y)), np.empty(count)
    points_bar, y_bar = np.zeros(points.shape), np.zeros(y.shape)
    for i in range(len(y)):
        own, weights = points[group[i]], log_weights[group[i]]
        for k in range(count):
            terms[k] = weights[k]
        for j in range(outputs):
            target, column = y[i, j], own[j]
            for k in range(count):
                terms[k] -= 0.5 * (target - column[k]) ** 2
        peak = _largest(terms)
        total = 0.0
        for k in range(count):
            terms[k] = exp(terms[k] - peak)
            total += terms[k]
        logp[i] = peak + np.log(total)
        if len(pull):
            for j in range(outputs):
                target, column, bar = y[i, j], own[j], points_bar[group[i], j]
                scale, moved = pull[i] / total, 0.0
                for k in range(count):
                    force = scale * terms[k] * (target - column[k])
                    bar[k] += force
                    moved += force
                y_bar[i, j] = -moved
    return logp, points_bar, y_bar


@numba.njit(cache=True, inline="always", fastmath=True)
def _largest(x: np.ndarray) -> float:
    """The maximum, in four independent chains so that comparisons overlap."""
    a = b = c = d = x[-1]
    for k in range(0, len(x) - 3, 4):
        a, b, c, d = max(a, x[k]), max(b, x[k + 1]), max(c, x[k + 2]), max(d, x[k + 3])
    for k in range(len(x) - len(x) % 4, len(x)):
        a = max(a, x[k])
    return max(max(a, b), max(c, d))
