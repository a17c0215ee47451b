"""A quick emulator of one output: cubic radial functions over a quadratic, in chosen coordinates.

It has no parameters to optimise, and follows kinks as runs gather around them. It makes no claim
about its own error, so whoever uses it must measure that with fresh runs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numba
import numpy as np

Function = Callable[[np.ndarray], np.ndarray]

#: The runs on which coordinates are compared.
_TRIAL = 500


@np.errstate(all="ignore")
def emulate(x: np.ndarray, y: np.ndarray, typical: int) -> Function:
    """An interpolant of runs (n, inputs) and (n,), which is NaN around those that failed.

    The first ``typical`` runs set the scales, and the last ones are those that matter most.

    Examples
    --------
    >>> x = np.random.default_rng(1).lognormal(size=(60, 2))
    >>> emulate(x, x[:, 0] / x[:, 1], 60)(np.array([[3.0, 4.0]])).round(6)
    array([0.75])
    """
    answered = np.isfinite(y)
    if answered.sum() < 16:
        return lambda new: np.full(len(new), np.nan)
    warp, (link, unlink) = _best_scales(x[answered], y[answered], x[:typical])
    smooth = _Spline.through(warp(x[answered]), link(y[answered]))
    where = None if answered.all() else _Spline.through(warp(x), np.where(answered, 1.0, -1.0))

    @np.errstate(all="ignore")
    def predict(new: np.ndarray) -> np.ndarray:
        values = unlink(smooth(u := warp(new)))
        return values if where is None else np.where(where(u) > 0, values, np.nan)

    return predict


def _best_scales(
    x: np.ndarray, y: np.ndarray, typical: np.ndarray
) -> tuple[Function, tuple[Function, Function]]:
    """The scales of the inputs and of the output that best predict some of the latest runs."""
    held = np.arange(len(y))[-min(128, len(y) // 2) :: 2]
    rest = np.setdiff1d(np.arange(len(y)), held)
    rest = rest[np.unique(np.linspace(0, len(rest) - 1, _TRIAL).astype(int))]
    positive = np.asarray((x > 0).all(axis=0) & (typical > 0).all(axis=0))
    warps = [_warp(typical, logs) for logs in [positive & False, positive][: 1 + positive.any()]]

    def error(pair: tuple[Function, tuple[Function, Function]]) -> float:
        warp, (link, unlink) = pair
        spline = _Spline.through(warp(x[rest]), link(y[rest]))
        return np.nan_to_num(np.abs(unlink(spline(warp(x[held]))) - y[held]).mean(), nan=np.inf)

    return min([(warp, links) for warp in warps for links in _links(y)], key=error)


def _warp(typical: np.ndarray, logs: np.ndarray) -> Function:
    """Take the logs of some inputs, whiten them, and drop the directions that do not vary."""

    def logged(x: np.ndarray) -> np.ndarray:
        x = x.copy()
        x[:, logs] = np.log(np.maximum(x[:, logs], 1e-300))
        return x

    u = logged(typical)
    centre, sd = u.mean(axis=0), np.where(np.ptp(u, axis=0) > 0, u.std(axis=0), np.inf)
    _, sizes, axes = np.linalg.svd((u - centre) / sd / np.sqrt(len(u)), full_matrices=False)
    kept = sizes > 1e-7
    matrix = axes[kept].T / sizes[kept] / sd[:, None]
    return lambda x: (logged(x) - centre) @ matrix


def _links(y: np.ndarray) -> list[tuple[Function, Function]]:
    centre = np.median(y[-128:])
    scale = np.median(np.abs(y - centre)) or 1.0
    links: list[tuple[Function, Function]] = [
        (lambda v: (v - centre) / scale, lambda v: centre + scale * v),
        (lambda v: np.arcsinh((v - centre) / scale), lambda v: centre + scale * np.sinh(v)),
    ]
    if (y * centre > 0).all():
        links.append((lambda v: np.log(v / centre), lambda v: centre * np.exp(v)))
    return links


@dataclass(frozen=True)
class _Spline:
    #: The polynomial: level + u @ slope + u @ curvature @ u.
    level: float
    slope: np.ndarray
    curvature: np.ndarray
    #: Distances are measured after this matrix, which shortens directions of little effect.
    metric: np.ndarray
    centres: np.ndarray
    weights: np.ndarray

    @classmethod
    def through(cls, u: np.ndarray, y: np.ndarray) -> "_Spline":
        count, width = u.shape
        rows, columns = np.triu_indices(width)
        if 2 * (len(rows) + width + 1) > count:
            rows = columns = np.arange(width if 4 * width + 2 <= count else 0)
        terms = np.column_stack([np.ones(count), u, u[:, rows] * u[:, columns]])

        def parts(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            upper = np.zeros((width, width))
            upper[rows, columns] = coefficients[1 + width :]
            return coefficients[0], coefficients[1 : 1 + width], (upper + upper.T) / 2

        coefficients = np.linalg.lstsq(terms, y)[0]
        level, slope, curvature = parts(coefficients)
        if np.abs(terms @ coefficients - y).max() < 1e-9:
            return cls(level, slope, curvature, np.eye(width), np.empty((width, 0)), np.empty(0))
        gradients = slope + 2 * u @ curvature
        gradients /= np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-300
        effects, axes = np.linalg.eigh(gradients.T @ gradients)
        metric = axes * np.sqrt(effects.clip(0) / (effects.max(initial=0) or 1) + 0.003)
        centres = u @ metric
        squares = (centres**2).sum(axis=1)
        kernel = (squares + squares[:, None] - 2 * centres @ centres.T).clip(0) ** 1.5
        # The small diagonal allows repeated runs, and terms that the runs cannot tell apart.
        system = np.block([[kernel, terms], [terms.T, np.zeros((terms.shape[1],) * 2)]])
        system += np.diag(np.repeat([1e-8, -1e-10], terms.shape))
        solution = np.linalg.solve(system, np.append(y, np.zeros(terms.shape[1])))
        return cls(*parts(solution[count:]), metric, centres.T.copy(), solution[:count])

    def __call__(self, u: np.ndarray) -> np.ndarray:
        values = self.level + np.einsum("ij,ij->i", self.slope + u @ self.curvature, u)
        if len(self.weights):
            values += _radial(u @ self.metric, self.centres, self.weights)
        return values


@numba.njit(cache=True, fastmath={"reassoc", "contract", "nsz"})
def _radial(points: np.ndarray, centres: np.ndarray, weights: np.ndarray) -> np.ndarray:
    result, squares = np.empty(len(points)), np.empty(len(weights))
    for i in range(len(points)):
        squares[:] = 0.0
        for axis in range(len(centres)):
            value, row = points[i, axis], centres[axis]
            for k in range(len(weights)):
                squares[k] += (value - row[k]) ** 2
        total = 0.0
        for k in range(len(weights)):
            total += weights[k] * squares[k] * np.sqrt(squares[k])
        result[i] = total
    return result
