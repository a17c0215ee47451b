"""From a continuous distribution to a variable with well-behaved orthonormal polynomials.

An input ``x`` becomes ``z = warp((x - shift) / scale)``. That is five numbers and a recurrence,
so a surrogate needs no distribution object to be compiled, saved or loaded.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from scipy.special import ndtr

from . import polynomials

IDENTITY, LOG, ASINH = 0, 1, 2
#: Tails are heavy if the outermost quadrature node is this many interquartile ranges out.
_HEAVY = 60


class Warp(NamedTuple):
    """How one input is standardised, and its support."""

    kind: float
    shift: float
    scale: float
    lower: float
    upper: float


def standardize(marginal: Any, degree: int) -> tuple[Warp, np.ndarray]:
    """The warp and the recurrence for a frozen continuous ``scipy.stats`` distribution."""
    is_frozen = hasattr(marginal, "ppf") and hasattr(marginal, "dist")
    if not (is_frozen or hasattr(marginal, "iccdf")) or not _is_continuous(marginal):
        raise TypeError(
            "expected a continuous scipy.stats distribution with its parameters, such as "
            f"scipy.stats.norm(0, 1), not {marginal!r}"
        )
    lower, upper = marginal.support()
    if np.ndim(lower) or not lower < upper:
        raise ValueError("its parameters are invalid, or are not single numbers")
    kind, shift, scale, recurrence = _classical(marginal, degree) or _numerical(marginal, degree)
    # An upper bound computed as loc + scale can round to just below the one that the user meant.
    if np.isfinite(upper - lower):
        upper += 2 * np.spacing(max(abs(lower), abs(upper)))
    return Warp(kind, shift, scale, lower, upper), recurrence


def quantiles(marginal: Any, probabilities: np.ndarray) -> np.ndarray:
    """The inverse distribution function, under either of SciPy's names for it."""
    return (marginal.ppf if hasattr(marginal, "ppf") else marginal.icdf)(probabilities)


def _is_continuous(marginal: Any) -> bool:
    if hasattr(marginal, "ppf"):
        return hasattr(marginal.dist, "pdf")
    return not isinstance(marginal, type) and not np.any(marginal.pmf(marginal.median()))


def _classical(marginal: Any, degree: int) -> tuple[int, float, float, np.ndarray] | None:
    """The families of the Askey scheme, in the variable or in its logarithm."""
    family = getattr(marginal, "dist", None)
    if family is None:
        return None
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    given = {"loc": 0.0, "scale": 1.0, **dict(zip(names, marginal.args, strict=False))}
    *shapes, loc, scale = (({**given, **marginal.kwds})[name] for name in names)
    match family.name, *shapes:
        case ("norm",):
            return IDENTITY, loc, scale, polynomials.hermite(degree)
        case ("uniform",):
            return IDENTITY, loc + scale / 2, scale / 2, polynomials.legendre(degree)
        case ("expon",):
            return IDENTITY, loc, scale, polynomials.laguerre(degree)
        case ("gamma", a):
            return IDENTITY, loc, scale, polynomials.laguerre(degree, a - 1)
        case ("beta", a, b):
            return IDENTITY, loc + scale / 2, scale / 2, polynomials.jacobi(degree, b - 1, a - 1)
        case ("lognorm", sigma):
            return LOG, loc, scale, sigma * polynomials.hermite(degree)
        case ("loguniform" | "reciprocal", a, b):
            recurrence = np.log(b / a) / 2 * polynomials.legendre(degree)
            return LOG, loc, scale * np.sqrt(a * b), recurrence
    return None


def _numerical(marginal: Any, degree: int) -> tuple[int, float, float, np.ndarray]:
    """Any other distribution, by the trapezoidal rule in the normal score."""
    scores = np.arange(0.005, 8, 0.01)
    tails = ndtr(-scores)
    upper_quantiles = marginal.isf if hasattr(marginal, "isf") else marginal.iccdf
    with np.errstate(all="ignore"):
        nodes = np.append(quantiles(marginal, tails), upper_quantiles(tails))
    weights = np.tile(np.exp(-(scores**2) / 2), 2)[np.isfinite(nodes)]
    first, shift, third = quantiles(marginal, np.array([0.25, 0.5, 0.75]))
    z = (nodes[np.isfinite(nodes)] - shift) / (third - first)
    # Heavy tails lack the moments that polynomials need; asinh makes power laws exponential.
    kind = ASINH if np.abs(z).max() > _HEAVY else IDENTITY
    recurrence = polynomials.stieltjes(degree, np.arcsinh(z) if kind == ASINH else z, weights)
    return kind, shift, third - first, recurrence


@numba.njit(cache=True, error_model="numpy")
def apply_warps(x: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """``z`` (inputs, points) from ``x`` (points, inputs); NaN outside the support."""
    z = np.empty((x.shape[1], len(x)))
    for j in range(len(z)):
        kind, shift, scale, lower, upper = warps[j]
        for i in range(len(x)):
            u = (x[i, j] - shift) / scale
            if kind != IDENTITY:
                u = np.log(u) if kind == LOG else np.arcsinh(u)
            z[j, i] = u if lower <= x[i, j] <= upper and np.isfinite(u) else np.nan
    return z


@numba.njit(cache=True, error_model="numpy")
def warp_slope(x: float, warp: np.ndarray) -> float:
    """The derivative of ``z`` with respect to ``x``."""
    kind, shift, scale = warp[0], warp[1], warp[2]
    if kind == IDENTITY:
        return 1 / scale
    return 1 / (x - shift) if kind == LOG else 1 / np.hypot(scale, x - shift)
