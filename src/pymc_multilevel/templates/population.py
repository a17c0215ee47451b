"""``Population``: an input that has its own value in each experiment."""

import inspect
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from ..distributions.moments import FROM_MOMENTS, check_moments
from ..simulation.signature import suggest
from . import values
from .table import Table


class Population:
    """The distribution from which each experiment draws its value of an input.

    Parameters
    ----------
    family : PyMC distribution class
    **parameters
        The family's own parameters, or ``mean`` and ``sd`` for Normal, LogNormal, Gamma, Beta,
        Weibull, Gumbel and Uniform. Each is a number, a column name, a prior or a function of the
        table. A prior becomes the variable ``<input>_<parameter>``.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> unknown = pmm.Population(
    ...     pm.LogNormal, mean=pm.Uniform.dist(0, 100e9), sd=pm.Uniform.dist(0, 30e9)
    ... )
    >>> known = pmm.Population(pm.Normal, mu=30e3, sigma=3e3)
    """

    def __init__(self, family: Any, /, **parameters: Any) -> None:
        if not (isinstance(family, type) and issubclass(family, pm.Distribution)):
            raise TypeError(
                "The first argument of Population is a PyMC class such as pm.LogNormal, "
                f"without .dist(), but it is {family!r}."
            )
        self.family, self.parameters = family, parameters
        self._by_moments = family in FROM_MOMENTS and not {"mean", "sd"}.isdisjoint(parameters)
        own = [
            p.name
            for p in inspect.signature(family.dist).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        allowed = own + ["mean", "sd"] * (family in FROM_MOMENTS)
        for name, value in parameters.items():
            if name not in allowed:
                raise TypeError(
                    f"{family.__name__} has no parameter {name!r}. "
                    + suggest(name, allowed, "parameters")
                )
            values.check(f"The population's {name!r}", value)
        if self._by_moments and set(parameters) != {"mean", "sd"}:
            raise TypeError(
                f"{family.__name__} is given {list(parameters)}. Give both mean and sd, or only "
                f"its own parameters, from {own}."
            )

    def dist(self, name: str, table: Table) -> TensorVariable:
        """Add the hyperparameters to the model; return a ``.dist()`` of shape (experiments,)."""
        given = {
            key: values.resolve(f"{name}_{key}", value, table)
            for key, value in self.parameters.items()
        }
        if self._by_moments:
            known = [x if isinstance(x, np.ndarray) else None for x in (given["mean"], given["sd"])]
            check_moments(self.family, *known, where=f"the population of {name!r}")
            mean, sd = (pt.as_tensor(given[key]).astype("float64") for key in ("mean", "sd"))
            given = FROM_MOMENTS[self.family](mean, sd)
        return self.family.dist(**given, size=len(table.labels))
