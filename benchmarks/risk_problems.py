"""Limit states whose failure probability is known for every posterior draw."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from scipy.special import ndtr

import pymc_multilevel as pmm
from pymc_multilevel._compat import from_groups, labelled

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(150)


class Problem(NamedTuple):
    function: Callable[..., Any]
    idata: Any
    model: pm.Model
    inputs: dict[Any, Any]
    #: The failure probability at each draw.
    exact: np.ndarray
    #: For peers: the number of normal scores, and the arguments at a draw and scores (n, width).
    width: int
    arguments: Callable[[int, np.ndarray], tuple[Any, ...]]

    def propagate(self, **options: Any) -> "pmm.Propagated":
        forward = pmm.ForwardModel(self.function, vectorized=True)
        return pmm.propagate(forward, self.idata, self.model, self.inputs, **options)


def given(**draws: np.ndarray) -> tuple[Any, pm.Model]:
    """A posterior with these draws, and a model with their variables."""
    with pm.Model() as model:
        for name, values in draws.items():
            pm.Flat(name, shape=values.shape[1:])
    chain = {name: values[None] for name, values in draws.items()}
    return from_groups({"posterior": labelled(chain, model, ("chain", "draw"))}), model


def tested(count: int, specimens: int, mean: float, sd: float) -> tuple[np.ndarray, np.ndarray]:
    """Exact posterior draws of a normal's mean and sd, given a sample with this mean and sd."""
    rng = np.random.default_rng(0)
    sigma = sd * np.sqrt((specimens - 1) / rng.chisquare(specimens - 1, count))
    return rng.normal(mean, sigma / np.sqrt(specimens)), sigma


def margin_cdf(value: Any, mu: Any, sigma: Any, load: Any = 18.0, sd: float = 2.0) -> np.ndarray:
    """P(R - S <= value) for a lognormal R and a normal S, by quadrature over R."""
    resistance = np.exp(mu[..., None] + sigma[..., None] * _NODES)
    return ndtr((np.asarray(value + load)[..., None] - resistance) / sd) @ _WEIGHTS / _WEIGHTS.sum()


def resistance(count: int, specimens: int = 30) -> Problem:
    """Lognormal resistance, normal load"""
    mu, sigma = tested(count, specimens, 3.55, 0.1)
    idata, model = given(mu=mu, sigma=sigma)
    inputs = {"R": pm.LogNormal.dist(model["mu"], model["sigma"]), "S": pm.Normal.dist(18, 2)}

    def arguments(j: int, z: np.ndarray) -> tuple[Any, ...]:
        return np.exp(mu[j] + sigma[j] * z[:, 0]), 18 + 2 * z[:, 1]

    return Problem(lambda R, S: R - S, idata, model, inputs, margin_cdf(0, mu, sigma), 2, arguments)


def constant(count: int) -> Problem:
    """The same, with an unknown model factor"""
    mu, sigma = tested(count, 30, 3.55, 0.1)
    k = np.random.default_rng(1).lognormal(0, 0.04, count)
    idata, model = given(mu=mu, sigma=sigma, k=k)
    inputs = {"R": pm.LogNormal.dist(model["mu"], model["sigma"]), "S": pm.Normal.dist(18, 2)}
    exact = margin_cdf(0, mu + np.log(k), sigma)
    first = resistance(count).arguments
    return Problem(
        lambda k, R, S: 1 - S / (k * R),
        idata,
        model,
        inputs,
        exact,
        2,
        lambda j, z: (k[j], *first(j, z)),
    )


def four_regions(count: int) -> Problem:
    """Four failure regions"""
    mu, sigma = tested(count, 200, 0, 1)
    idata, model = given(mu=mu, sigma=sigma)
    inputs = {"a": pm.Normal.dist(model["mu"], model["sigma"]), "b": pm.Normal.dist(0, 1)}
    first, second = ndtr((mu - 5) / sigma) + ndtr((-5 - mu) / sigma), 2 * ndtr(-5)

    def margin(a: Any, b: Any) -> Any:
        return np.minimum(5 - np.abs(a), 25 - b**2)

    exact = first + second - first * second
    return Problem(
        margin, idata, model, inputs, exact, 2, lambda j, z: (mu[j] + sigma[j] * z[:, 0], z[:, 1])
    )


def hidden(count: int) -> Problem:
    """A second mode that gives no warning, 6 inputs"""
    mu, sigma = tested(count, 200, 0, 1)
    idata, model = given(mu=mu, sigma=sigma)
    inputs = {"a": pm.Normal.dist(model["mu"], model["sigma"]), "b": pm.Normal.dist(size=5)}

    def margin(a: Any, b: Any) -> Any:
        return np.minimum(5.2 - a, 100 * (4.7 - b.sum(axis=1) / np.sqrt(5)))

    first, second = ndtr((mu - 5.2) / sigma), ndtr(-4.7)
    exact = first + second - first * second
    return Problem(
        margin, idata, model, inputs, exact, 6, lambda j, z: (mu[j] + sigma[j] * z[:, 0], z[:, 1:])
    )


def correlated(count: int) -> Problem:
    """Crack growth, correlation -0.99"""
    mu, sigma = tested(count, 60, -23.6, 0.52)
    idata, model = given(mu=mu, sigma=sigma)
    covariance = -0.99 * 0.21 * model["sigma"]
    joint = pm.MvNormal.dist(
        pm.math.stack([model["mu"], 3.07]),
        pm.math.stack([[model["sigma"] ** 2, covariance], [covariance, 0.21**2]]),
    )
    inputs = {("log_C", "m"): joint}
    sd = np.sqrt(sigma**2 + (2.5 * 0.21) ** 2 - 2 * 0.99 * 2.5 * 0.21 * sigma)
    exact = ndtr((mu + 2.5 * 3.07 + np.log(5.8e6)) / sd)

    def arguments(j: int, z: np.ndarray) -> tuple[Any, ...]:
        return mu[j] + sigma[j] * z[:, 0], 3.07 + 0.21 * (z @ [-0.99, np.sqrt(1 - 0.99**2)])

    return Problem(
        lambda log_C, m: np.exp(-log_C - 2.5 * m) - 5.8e6, idata, model, inputs, exact, 2, arguments
    )


def many(count: int) -> Problem:
    """Product of 20 factors"""
    scale = np.random.default_rng(1).lognormal(np.log(0.05), 0.05, count)
    idata, model = given(scale=scale)
    inputs = {"factors": pm.LogNormal.dist(0, model["scale"], size=20)}
    exact = ndtr(-np.log(2.9) / (scale * np.sqrt(20)))
    return Problem(
        lambda factors: 2.9 - factors.prod(axis=1),
        idata,
        model,
        inputs,
        exact,
        20,
        lambda j, z: (np.exp(scale[j] * z),),
    )


def corner(count: int) -> Problem:
    """Four parts that must all fail, or one other"""
    mu, sigma = tested(count, 200, 0, 1)
    idata, model = given(mu=mu, sigma=sigma)
    inputs = {"a": pm.Normal.dist(), "parts": pm.Normal.dist(model["mu"], model["sigma"], size=4)}

    def margin(a: Any, parts: Any) -> Any:
        return np.minimum(5.2 - a, (1.85 - parts).max(axis=1))

    first, second = ndtr(-5.2), ndtr((mu - 1.85) / sigma) ** 4
    exact = first + second - first * second
    return Problem(
        margin, idata, model, inputs, exact, 5, lambda j, z: (z[:, 0], mu[j] + sigma[j] * z[:, 1:])
    )


def pass_or_fail(count: int) -> Problem:
    """The first, as pass or fail"""
    return resistance(count)._replace(function=lambda R, S: 1.0 * (R > S))


PROBLEMS = [resistance, constant, four_regions, hidden, corner, correlated, many, pass_or_fail]
