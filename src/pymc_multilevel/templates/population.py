"""``Population`` and ``Correlated``: inputs that have their own value in each experiment."""

import inspect
from typing import Any, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from ..distributions.covariance import check_covariance
from ..distributions.moments import FROM_MOMENTS
from ..distributions.priors import is_prior
from ..simulation.signature import suggest
from . import values

_POSITIVE = pm.LogNormal, pm.Gamma, pm.InverseGamma, pm.Weibull, pm.Exponential, pm.HalfNormal
#: The finite ends of the families that have some.
_SUPPORTS = {pm.Beta: {"lower": 0.0, "upper": 1.0}} | {x: {"lower": 0.0} for x in _POSITIVE}


class Population:
    """The distribution from which each experiment draws its value of an input.

    Parameters
    ----------
    family : PyMC distribution class
    centered : bool, optional
        Sample the values themselves (True), or their standardised deviations from the population
        (False). The posterior is the same. By default a rough fit, of a few simulator runs per
        experiment, decides for each experiment when sampling starts.
    by : str, optional
        A column of batch labels. There is then one value per batch, along a dimension of that
        name. Such a population can be a parameter of another.
    **parameters
        The family's own parameters, or ``mean`` and ``sd`` for Normal, LogNormal, Gamma, Beta,
        Weibull, Gumbel and Uniform. ``lower`` and ``upper`` truncate it; the other parameters
        describe it before truncation. Each is a number, a column name, a prior, a `Population`
        or a function of the table. A prior becomes the variable ``<input>_<parameter>``.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> unknown = pmm.Population(
    ...     pm.LogNormal, mean=pm.Uniform.dist(0, 100e9), sd=pm.Uniform.dist(0, 30e9)
    ... )
    >>> known = pmm.Population(pm.Normal, mu="target_load", sigma=3e3, lower=0)
    >>> batches = pmm.Population(pm.Normal, mu=0, sigma=pm.HalfNormal.dist(1), by="batch")
    >>> nested = pmm.Population(pm.LogNormal, mu=batches, sigma=pm.HalfNormal.dist(1))
    """

    def __init__(
        self,
        family: Any,
        /,
        *,
        centered: bool | None = None,
        by: str | None = None,
        **parameters: Any,
    ) -> None:
        if not (isinstance(family, type) and issubclass(family, pm.Distribution)):
            raise TypeError(
                "The first argument of Population is a PyMC class such as pm.LogNormal, "
                f"without .dist(), but it is {family!r}."
            )
        if centered not in (None, True, False):
            raise TypeError(f"`centered` is {centered!r}. Give True, False or None.")
        if not isinstance(by, str | None):
            raise TypeError(f"`by` is {by!r}. Give the name of one column.")
        self.family = cast(Any, family)
        self.parameters, self.centered, self.by = parameters, centered, by
        own = {
            p.name: p.default is p.empty
            for p in inspect.signature(self.family.dist).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        self._limits: list[str] = [
            key for key in ("lower", "upper") if key in parameters and key not in own
        ]
        self.by_moments = family in FROM_MOMENTS and not {"mean", "sd"}.isdisjoint(parameters)
        allowed = list(
            dict.fromkeys([*own, *["mean", "sd"] * (family in FROM_MOMENTS), "lower", "upper"])
        )
        for name, value in parameters.items():
            if name not in allowed:
                raise TypeError(
                    f"{family.__name__} has no parameter {name!r}. "
                    + suggest(name, [*allowed, "centered", "by"], "keywords")
                )
            check(f"The population's {name!r}", value)
        if self.by_moments and set(parameters) - set(self._limits) != {"mean", "sd"}:
            raise TypeError(
                f"{family.__name__} is given {list(parameters)}. Give both mean and sd, or only "
                f"its own parameters, from {list(own)}."
            )
        missing = [name for name, required in own.items() if required and name not in parameters]
        if missing and not self.by_moments:
            raise TypeError(f"{family.__name__} needs the parameters {missing}. Give them too.")

    def dist(self, *parameters: Any, size: int | None) -> TensorVariable:
        """The distribution for values of the parameters, in the order they were given."""
        given = dict(zip(self.parameters, parameters, strict=True))
        limits = {key: given.pop(key) for key in self._limits}
        if self.by_moments:
            mean, sd = (pt.as_tensor(given[key]).astype("float64") for key in ("mean", "sd"))
            given = FROM_MOMENTS[self.family](mean, sd)
        if not limits:
            return self.family.dist(**given, size=size)
        # PyMC's transform goes by the limits alone, so they must keep within the support.
        for key, end in _SUPPORTS.get(self.family, {}).items():
            inward = pt.maximum if key == "lower" else pt.minimum
            limits[key] = inward(limits[key], end) if key in limits else end
        return pm.Truncated.dist(self.family.dist(**given), **limits, size=size)


class Correlated:
    """Populations that vary together, joined by a Gaussian copula.

    It is the value of a tuple of input names. Each input keeps its own distribution and variables,
    and each pair gains the variable ``<first>_<second>_correlation``. That is the correlation of
    their normal scores: of the values for Normal, and of the logs for LogNormal.

    Parameters
    ----------
    *populations : Population
    eta : float
        The shape of the LKJ prior on the correlation matrix. 1 is uniform; more favours
        independence.
    correlation : float, matrix or prior, optional
        A known correlation, or for two inputs a prior on it, in place of the LKJ prior.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> C = pmm.Population(pm.LogNormal, mu=pm.Normal.dist(-24, 2), sigma=pm.HalfNormal.dist(1))
    >>> m = pmm.Population(pm.Normal, mu=pm.Normal.dist(3, 1), sigma=pm.HalfNormal.dist(0.5))
    >>> inputs = {("C", "m"): pmm.Correlated(C, m)}
    """

    def __init__(self, *populations: Population, eta: float = 1.0, correlation: Any = None) -> None:
        if len(populations) < 2 or not all(isinstance(x, Population) for x in populations):
            raise TypeError("Correlated takes two or more Populations, one for each input.")
        if len({x.by for x in populations}) > 1:
            raise ValueError("The Populations of a Correlated differ in `by`. Give them the same.")
        if not all(issubclass(x.family, pm.distributions.Continuous) for x in populations):
            raise TypeError("Correlated joins continuous Populations only.")
        if not (np.isscalar(eta) and eta > 0):  # type: ignore[operator]
            raise ValueError(f"`eta` is {eta!r}. Give a positive number.")
        count = len(populations)
        if is_prior(correlation):
            if count > 2 or correlation.ndim:
                raise ValueError(
                    "A prior for `correlation` is a scalar, for two inputs. Use `eta`."
                )
        elif correlation is not None:
            if np.ndim(correlation) == 0:
                correlation = np.where(np.eye(count), 1.0, correlation)
            correlation = check_covariance("`correlation`", correlation)
            if correlation.shape != (count, count) or not np.allclose(correlation.diagonal(), 1):
                raise ValueError(
                    f"`correlation` must be {count} x {count}, with 1 on its diagonal."
                )
        self.populations, self.correlation = populations, correlation
        self.eta: float = eta  # type: ignore[assignment]

    @property
    def parameters(self) -> dict[int, Population]:
        return dict(enumerate(self.populations))


def check(where: str, value: Any) -> None:
    """Refuse what is neither a `Population` nor a value."""
    if isinstance(value, Correlated):
        raise TypeError(f"{where} is a Correlated. Give it a tuple of input names as its key.")
    if not isinstance(value, Population):
        values.check(where, value)
