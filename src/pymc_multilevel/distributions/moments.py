"""PyMC distributions given by their mean and standard deviation."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import gammaln


def _lognormal(mean: Any, sd: Any) -> dict[str, Any]:
    variance = pt.log1p((sd / mean) ** 2)
    return {"mu": pt.log(mean) - variance / 2, "sigma": pt.sqrt(variance)}


def _gumbel(mean: Any, sd: Any) -> dict[str, Any]:
    beta = sd * (np.sqrt(6) / np.pi)
    return {"mu": mean - np.euler_gamma * beta, "beta": beta}


def _uniform(mean: Any, sd: Any) -> dict[str, Any]:
    return {"lower": mean - np.sqrt(3) * sd, "upper": mean + np.sqrt(3) * sd}


def _weibull(mean: Any, sd: Any) -> dict[str, Any]:
    spread = pt.sqrt(pt.log1p((sd / mean) ** 2))
    series = _weibull_series()
    shift, factor = series.mapparms()
    x, ratio = shift + factor * spread / (1 + spread), 0.0
    for coefficient in series.coef[::-1]:
        ratio = ratio * x + coefficient
    inverse_shape = ratio * spread * (1 + spread)
    return {"alpha": 1 / inverse_shape, "beta": mean * pt.exp(-pt.gammaln(1 + inverse_shape))}


@cache
def _weibull_series() -> Polynomial:
    """Weibull's shape has no closed form in sd / mean, so the known inverse is interpolated."""
    inverse_shape = np.geomspace(1e-3, 30, 2000)
    spread = np.sqrt(gammaln(1 + 2 * inverse_shape) - 2 * gammaln(1 + inverse_shape))
    series = Chebyshev.fit(spread / (1 + spread), inverse_shape / (spread * (1 + spread)), 18)
    return series.convert(domain=series.domain, kind=Polynomial)


def _mu_and_sigma(mean: Any, sd: Any) -> dict[str, Any]:
    return {"mu": mean, "sigma": sd}


#: For each family, its own parameters as a function of the mean and the standard deviation.
FROM_MOMENTS: dict[Any, Callable[[Any, Any], dict[str, Any]]] = {
    pm.Normal: _mu_and_sigma,
    pm.LogNormal: _lognormal,
    pm.Gamma: _mu_and_sigma,
    pm.Beta: _mu_and_sigma,
    pm.Weibull: _weibull,
    pm.Gumbel: _gumbel,
    pm.Uniform: _uniform,
}


def check_moments(family: Any, mean: Any, sd: Any, where: Callable[[int | None], str]) -> None:
    """Refuse a mean and sd that no member of the family has. Give NaN for an unknown one.

    ``where`` names the element at fault, or for None the whole.
    """
    mean, sd = np.broadcast_arrays(mean, sd)
    problems = {"sd must be positive": sd <= 0}
    if family in (pm.LogNormal, pm.Gamma, pm.Weibull):
        problems["mean must be positive"] = mean <= 0
    if family is pm.Beta:
        widest = np.where(np.isnan(mean), 0.25, mean * (1 - mean))
        rule = "mean must be between 0 and 1, and sd**2 below mean * (1 - mean)"
        problems[rule] = widest <= np.nan_to_num(sd) ** 2
    for problem, broken in problems.items():
        if broken.any():
            i, known = int(broken.argmax()), {"mean": mean, "sd": sd}
            moments = [f"{key} {x.flat[i]:g}" for key, x in known.items() if not np.isnan(x).all()]
            raise ValueError(
                f"In {where(i if broken.ndim else None)}, no {family.__name__} distribution has "
                f"{' and '.join(moments)}: {problem}. Change that, or the family."
            )
