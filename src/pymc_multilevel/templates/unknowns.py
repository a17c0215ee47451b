"""Turning what a template says of each input into arrays and model variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from ..distributions import copula
from ..distributions.centering import Member, Plan, Recentered
from ..distributions.moments import check_moments
from ..distributions.priors import is_prior, register, unbounding
from ..simulation.signature import suggest
from . import values
from .population import Correlated, Population
from .table import Table, Units


@dataclass(frozen=True)
class Level:
    """A population's variable in a model."""

    population: Population
    units: Units
    #: Its distribution regardless of any inputs that it is correlated with.
    marginal: TensorVariable
    #: What it gives values to, and the element that each of them gets.
    users: Units
    index: np.ndarray


class Unknowns:
    """Resolves values inside a model, and records the populations and the calls of functions.

    ``plan`` gives the centring of a population by name. ``stand_in`` may give a tensor to use in
    place of a population or function, and is called with its name, the value and the units.
    """

    def __init__(
        self, table: Table, plan: Callable[[str], Plan], stand_in: Callable[[str, Any, Units], Any]
    ) -> None:
        self.table, self._plan, self._stand_in = table, plan, stand_in
        self.levels: dict[str, Level] = {}
        self.calls: dict[str, tuple[Any, Units]] = {}

    def resolve(self, name: str, value: Any, units: Units, vectors: bool = False) -> Any:
        """One value for all the units, or one for each. A prior becomes the variable ``name``.

        With ``vectors`` it may be a vector per experiment.
        """
        table = self.table
        if isinstance(value, str):
            if vectors and value in table.along:
                return table.vectors(table.by_row(value))
            return table.per(value, units)
        if (substitute := self._stand_in(name, value, units)) is not None:
            return substitute
        if isinstance(value, Population):
            own = table.batches(value.by)
            return self._add(name, value, self._parameters(name, value, own), own, units)
        if callable(value):
            value, per = self.calls[name] = values.call(name, value, table, units, self._find)
            if per is units:
                return value
            if vectors and table.along:
                return table.vectors(value)
            raise ValueError(
                f"The function for {name!r} returned a value for each row, from a column that "
                f"varies within a {units.dim}. Reduce it to one per {units.dim}, with groupby."
            )
        if is_prior(value):
            return register(name, value)
        return value if isinstance(value, Variable) else np.asarray(value)

    def resolve_joint(self, names: Sequence[str], joint: Correlated) -> dict[str, Any]:
        """The variables of correlated inputs, with one value for each experiment."""
        users, pairs = self.table.experiments, dict(zip(names, joint.populations, strict=True))
        result = {name: self._stand_in(name, own, users) for name, own in pairs.items()}
        if all(x is not None for x in result.values()):
            return result
        units = self.table.batches(joint.populations[0].by)
        scores: list[Any] = []
        given = [self._parameters(name, own, units) for name, own in pairs.items()]
        root = self._root(names, joint)
        for (name, own), parameters, (*weights, spread) in zip(
            pairs.items(), given, root, strict=True
        ):
            shift = sum(weight * z for weight, z in zip(weights, scores, strict=True))
            try:
                within = (shift, spread) if weights else None
                result[name] = self._add(name, own, parameters, units, users, within)
                z = copula.score(self.levels[name].marginal, pm.modelcontext(None)[name])
            except NotImplementedError:
                raise ValueError(
                    f"Correlated needs the cdf and the quantiles of {name!r}, which "
                    f"{own.family.__name__} lacks here. Choose another family."
                ) from None
            scores.append((z - shift) / spread)
        return result

    def integrated(self, key: Any, value: Population | Correlated) -> TensorVariable:
        """A bare ``.dist()`` for inputs that are to be integrated out of each experiment."""
        units = self.table.experiments
        if isinstance(value, Population):
            return value.dist(*self._parameters(key, value, units), size=len(units))
        if any(
            x.family is not pm.Normal or {"lower", "upper"} & set(x.parameters)
            for x in value.populations
        ):
            raise ValueError(
                f"With noise-free data, the correlated inputs {key} must be Normal. For LogNormal "
                "ones, let the simulator take their logs."
            )
        nodes = [self.integrated(*pair).owner for pair in zip(key, value.populations, strict=True)]
        mu, sigma = (
            pt.stack(pt.broadcast_arrays(*column), axis=-1)
            for column in zip(*[node.op.dist_params(node) for node in nodes], strict=True)
        )
        rows = [pt.stack([*row, *[0.0] * (len(key) - len(row))]) for row in self._root(key, value)]
        root = sigma[..., None] * pt.stack(rows)
        return pm.MvNormal.dist(mu, root @ root.mT, size=len(units))

    def _root(self, names: Sequence[str], joint: Correlated) -> list[list[Any]]:
        if joint.correlation is None:
            return copula.correlation_root(names, joint.eta)
        if is_prior(joint.correlation):
            rho = register(f"{'_'.join(names)}_correlation", joint.correlation)
            return [[1.0], [rho, pt.sqrt(1 - rho**2)]]
        return [list(row[: i + 1]) for i, row in enumerate(np.linalg.cholesky(joint.correlation))]

    def _parameters(self, name: str, population: Population, units: Units) -> list[Any]:
        pm.modelcontext(None).add_coord(units.dim, units.labels)
        given = {
            key: self.resolve(f"{name}_{key}", value, units)
            for key, value in population.parameters.items()
        }

        def where(i: int | None) -> str:
            return f"the population of {name!r}" + (
                "" if i is None else f" for {units.describe(i)}"
            )

        known = {key: x for key, x in given.items() if isinstance(x, np.ndarray)}
        for key, x in known.items():
            if x.dtype.kind == "U" or x.shape not in ((), (len(units),)):
                raise ValueError(
                    f"In {where(None)}, {key!r} is {x!r}. Give one number, or one per {units.dim}."
                )
        if population.by_moments:
            check_moments(
                population.family, known.get("mean", np.nan), known.get("sd", np.nan), where
            )
        if len(
            bad := np.flatnonzero(
                crossed := known.get("lower", -np.inf) >= known.get("upper", np.inf)
            )
        ):
            place = where(bad[0] if np.ndim(crossed) else None)
            raise ValueError(f"In {place}, `lower` is not below `upper`. Correct them.")
        for key in set(known) & {"sigma", "tau", "nu"}:
            if len(bad := np.flatnonzero(known[key] <= 0)):
                place = where(bad[0] if known[key].ndim else None)
                raise ValueError(
                    f"In {place}, {key!r} is {known[key].flat[bad[0]]:g}. Make it positive."
                )
        return list(given.values())

    def _add(
        self,
        name: str,
        population: Population,
        parameters: Sequence[Any],
        units: Units,
        users: Units,
        within: tuple[Any, Any] | None = None,
    ) -> TensorVariable:
        """Add a population's variable; return its value for each of the users."""
        dist = marginal = population.dist(*parameters, size=len(units))
        if marginal.ndim != 1:
            raise ValueError(f"The population of {name!r} is multivariate. Use pmm.Correlated.")
        member = None
        if within is not None:
            dist, member = copula.conditional(population.dist, parameters, *within, len(units))
        transform = unbounding(marginal)
        if transform is not None:
            centered = population.centered
            plan = partial(self._plan, name) if centered is None else partial(Plan, centered)
            transform = Recentered(transform, member or partial(_member, dist.owner.op), plan)
        model = pm.modelcontext(None)
        variable = model.register_rv(dist, name, dims=(units.dim,), default_transform=transform)
        index = self.table.membership(users, units)
        self.levels[name] = Level(population, units, marginal, users, index)
        return variable if units is users else variable[index]

    def _find(self, name: str) -> Any:
        model = pm.modelcontext(None)
        if name in model.named_vars:
            return model[name]
        if (substitute := self._stand_in(name, None, self.table.experiments)) is not None:
            return substitute
        raise ValueError(
            f"A function of the table asks for {name!r}, but the inputs before it define no such "
            f"variable. {suggest(name, model.named_vars, 'variables')}"
        )


def _member(op: Any, inputs: Sequence[Any]) -> Member:
    node = op.make_node(*inputs)
    return Member(node.default_output())
