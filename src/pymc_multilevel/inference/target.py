"""A PyMC model as a density on unbounded vectors, evaluated in batches."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable

from .._compat import labelled
from ..errors import FidelityError
from ..forward.graph import simulator_calls
from ..forward.interpreter import evaluate
from .batched import NUMPY, Batched
from .constraints import log_prior_mass
from .coordinates import Coordinates
from .given_model import given_model
from .suitability import log_prior_excess, refuse_random, refuse_unsuitable

#: A batch holds about this many numbers per intermediate result.
_ELEMENTS = 2**20


class Target:
    """The unnormalised posterior of a model in `Coordinates`, with its data as they are now."""

    def __init__(
        self, model: pm.Model | None, method: str, limit: int, tolerance: float, instead: str = ""
    ) -> None:
        self.model = model = given_model(model)
        refuse_unsuitable(model, method)
        start = model.initial_point(random_seed=0)
        shapes = [start[value.name].shape for value in model.value_vars]
        sizes = [math.prod(shape) for shape in shapes]
        self.size = sum(sizes)
        if self.size > limit:
            raise ValueError(
                f"The model has {self.size:,} unknowns, and {method} takes at most {limit:,}. Use "
                f"{instead}pm.sample or pmm.sample_emulated, and pmm.fit_bridge for the evidence."
            )
        initial = np.hstack([start[value.name].ravel() for value in model.value_vars])
        self._coordinates = Coordinates.of(model, sizes, initial)
        self.start, self.bounded = self._coordinates.from_pymc(initial), self._coordinates.bounded
        self._point = pt.tensor("point", shape=(self.size,), dtype="float64")
        named = model.free_RVs + model.deterministics
        #: The log-probability of the constraints, which the prior is divided by, and its error.
        self.log_prior_mass, self.prior_error = log_prior_mass(model, start, tolerance)
        excess = np.float64(log_prior_excess(model) + self.log_prior_mass)
        self._logp, self._log_prior, *values = rewire(
            [model.logp() - excess, model.varlogp - excess, *model.replace_rvs_by_values(named)],
            model.value_vars,
            shapes,
            self._point,
        )
        refuse_random(self._logp, method)
        self._named = {rv.name: value for rv, value in zip(named, values, strict=True)}
        self.free = tuple(rv.name for rv in model.free_RVs)
        self.observed = {rv.name: evaluate(model.rvs_to_values[rv]) for rv in model.observed_RVs}
        self.constants = {x.name: evaluate(x) for x in model.data_vars}
        self._dims = SimpleNamespace(
            coords=dict(model.coords), named_vars_to_dims=dict(model.named_vars_to_dims)
        )
        elements = self.size + sum(data.size for data in self.observed.values())
        self._rows = int(np.clip(_ELEMENTS // elements, 1, 1024))
        self._density = Batched(self._point, [self._logp], self._rows)
        self._functions: dict[tuple[str, ...], Batched] = {}
        calls = simulator_calls([self._logp, *values])
        self._simulators = {call.op.evaluator.simulator for call in calls}
        self._earlier_runs = self._all_runs()
        #: Likelihood evaluations so far; a gradient counts as the differences it stands for.
        self.evaluations = 0
        self.budget: float = math.inf

    @property
    def runs(self) -> int:
        """The simulator runs made since the target was set up."""
        return self._all_runs() - self._earlier_runs

    def _all_runs(self) -> int:
        return sum(simulator.runs for simulator in self._simulators)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log of prior times likelihood at points (n, size); -inf where it has no value."""
        self._spend(len(points))
        return self._in_own_coordinates(self._density, points)

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        return self._in_own_coordinates(self._prior, points)

    @np.errstate(all="ignore")
    def slopes(self, points: np.ndarray, prior: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The log-density, or the log-prior, with its gradient (n, size)."""
        function = self._prior_slopes if prior else self._slopes
        if function is None:
            values, gradients = self._differences(points, prior)
        else:
            self._spend(0 if prior else len(points) * (1 + self.size))
            inner, log_stretch, bend = self._coordinates.to_pymc(points)
            values, gradients = function(inner)
            values = values + log_stretch.sum(axis=1)
            gradients = gradients * np.exp(log_stretch) + bend
        usable = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
        return np.where(usable, values, -np.inf), np.where(usable[:, None], gradients, 0.0)

    def values(self, points: np.ndarray, names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """Named variables (n, ...) in their own units; by default the free ones."""
        names = tuple(names) or self.free
        if unknown := [name for name in names if name not in self._named]:
            raise ValueError(f"The model has no variable {unknown[0]!r}, only {list(self._named)}.")
        if names not in self._functions:
            outputs = [self._named[name] for name in names]
            rows = self._rows * (1 if simulator_calls(outputs) else 8)
            self._functions[names] = Batched(self._point, outputs, rows)
        return dict(
            zip(names, self._functions[names](self._coordinates.to_pymc(points)[0]), strict=True)
        )

    def flat_values(self, points: np.ndarray) -> np.ndarray:
        """The elements (n, elements) of the free variables, in their own units."""
        return flatten(self.values(points))

    def locate(self, values: np.ndarray) -> np.ndarray:
        """The points at which the free variables have these elements."""
        return self._coordinates.from_pymc(self._inverse(values)[0])

    def coordinates_of(self, labels: Sequence[str], probes: np.ndarray) -> list[int]:
        """For each labelled element, the one coordinate that it depends on at some points."""
        if not labels or len(set(labels)) < len(labels) or not set(labels) <= set(self.labels):
            raise ValueError(f"Expected distinct labels out of {self.labels}, not {list(labels)}.")
        moved = probes[:, None] + np.eye(self.size)
        values = self.flat_values(moved.reshape(-1, self.size)).reshape(*moved.shape[:2], -1)
        changes = (values != self.flat_values(probes)[:, None]).any(axis=0)
        found = [np.flatnonzero(changes[:, self.labels.index(label)]) for label in labels]
        for label, moving in zip(labels, found, strict=True):
            if len(moving) != 1 or changes[moving[0]].sum() != 1:
                raise ValueError(
                    f"A constraint ties {label} to other unknowns, so its density has no closed "
                    "form. Use the draws of fit.sample()."
                )
        return [int(moving[0]) for moving in found]

    def draw_prior(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Joint draws from the prior, or scatter around the start if it cannot be drawn from."""
        try:
            draws = pm.draw(self.model.free_RVs, count, random_seed=rng, mode=NUMPY)
        except NotImplementedError:
            return self.start + rng.normal(size=(count, self.size))
        points = self.locate(flatten(dict(zip(self.free, draws, strict=True))))
        return np.where(np.isfinite(points), points, self.start)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the variables that cost no simulator run."""
        names = [name for name, value in self._named.items() if not simulator_calls([value])]
        names = list(dict.fromkeys([*self.free, *names]))
        return {name: x.shape[1:] for name, x in self.values(self.start[None], names).items()}

    @cached_property
    def labels(self) -> list[str]:
        """A name such as ``"k[0]"`` for each element of the free variables."""
        labels, dataset = (
            [],
            self.labelled({name: np.zeros(self.shapes[name]) for name in self.free}),
        )
        for name in self.free:
            axes = [dataset.indexes[dim] for dim in dataset[name].dims]
            keys = (", ".join(map(str, key)) for key in itertools.product(*axes))
            labels += [f"{name}[{key}]" if axes else name for key in keys]
        return labels

    def labelled(self, values: Mapping[str, np.ndarray], *leading: str) -> xr.Dataset:
        """A copy of some variables, with the labels that the model had at the start."""
        return labelled(values, self._dims, leading).copy(deep=True)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._named)

    @property
    def prior_is_simulated(self) -> bool:
        return bool(simulator_calls([self._log_prior]))

    @cached_property
    def _prior(self) -> Batched:
        return Batched(self._point, [self._log_prior], self._rows)

    @cached_property
    def _slopes(self) -> Batched | None:
        return self._with_gradient(self._logp)

    @cached_property
    def _prior_slopes(self) -> Batched | None:
        return self._with_gradient(self._log_prior)

    def _with_gradient(self, logp: TensorVariable) -> Batched | None:
        try:
            gradient = pytensor.grad(logp, self._point)
        except (NotImplementedError, NullTypeGradError):
            return None
        return Batched(self._point, [logp, gradient], self._rows)

    def _differences(self, points: np.ndarray, prior: bool) -> tuple[np.ndarray, np.ndarray]:
        """Central differences, for a graph with an Op that has no gradient."""
        steps = 1e-6 * np.maximum(np.abs(points), np.where(self.start, np.abs(self.start), 1.0))
        unit = np.eye(self.size)
        stencil = points[:, None] + np.vstack([0 * unit[0], unit, -unit]) * steps[:, None]
        function = self.log_prior if prior else self.log_density
        values = function(stencil.reshape(-1, self.size)).reshape(len(points), -1)
        ahead, behind = np.split(values[:, 1:], 2, axis=1)
        return values[:, 0], (ahead - behind) / (2 * steps)

    @cached_property
    def _inverse(self) -> Batched:
        rvs = self.model.free_RVs
        forward = [
            rv if transform is None else transform.forward(rv, *rv.owner.inputs)
            for rv, transform in zip(rvs, map(self.model.rvs_to_transforms.get, rvs), strict=True)
        ]
        elements = pt.tensor("elements", shape=(len(self.labels),), dtype="float64")
        point = pt.concatenate([value.ravel() for value in forward])
        shapes = [self.shapes[name] for name in self.free]
        return Batched(elements, rewire([point], rvs, shapes, elements), self._rows)

    @np.errstate(invalid="ignore")
    def _in_own_coordinates(self, function: Batched, points: np.ndarray) -> np.ndarray:
        inner, log_stretch, _ = self._coordinates.to_pymc(points)
        values = function(inner)[0] + log_stretch.sum(axis=1)
        return np.where(np.isfinite(values), values, -np.inf)

    def _spend(self, evaluations: int) -> None:
        if self.evaluations + evaluations > self.budget:
            raise FidelityError(
                f"The search for the mode used up max_evaluations={self.budget:,}. Raise it, or "
                "lower `starts`. If the model is hierarchical its density may have no mode: write "
                "it non-centred, or use pm.sample and pmm.fit_bridge."
            )
        self.evaluations += evaluations


def flatten(values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Variables (n, ...) side by side, as (n, elements)."""
    return np.hstack([np.reshape(x, (len(x), -1)) for x in values.values()], dtype=float)


def rewire(
    outputs: list[TensorVariable],
    inputs: Sequence[TensorVariable],
    shapes: Sequence[tuple[int, ...]],
    vector: TensorVariable,
) -> list[TensorVariable]:
    """Take the inputs from one vector, and freeze the data against a later ``pm.set_data``."""
    edges = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    new: dict[Any, Any] = {
        old: vector[start:stop].reshape(shape).astype(old.dtype)
        for old, shape, start, stop in zip(inputs, shapes, edges, edges[1:], strict=False)
    }
    for x in graph_inputs(outputs, blockers=inputs):
        if isinstance(x, SharedVariable) and isinstance(x, TensorVariable):
            new[x] = pt.constant(x.get_value(), dtype=x.dtype)
    return clone_replace(outputs, new)
