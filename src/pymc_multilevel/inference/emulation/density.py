"""A model's log-density on one flat vector, with stand-ins where it calls simulators."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_fn
from pymc.pytensorf import compile as compile_graph
from pytensor.gradient import NullTypeGradError
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors

from ...forward.graph import simulator_calls
from ...forward.interpreter import Interpreter
from ...forward.op import Simulate
from ..target import rewire
from .runs import Runs
from .sites import Emulate, Needed, Site, StandIn

MOST_INPUTS = 40

#: For each site, outputs with NaN where the stand-in is to be used; or None for all of them.
Given = Sequence[np.ndarray | None]


class Evaluation(NamedTuple):
    logp: float
    gradient: np.ndarray
    #: The elements of every variable's log-density, and the potentials'.
    terms: np.ndarray
    #: For each site: its inputs, its outputs, and the log-density's slope in the outputs.
    x: list[np.ndarray]
    y: list[np.ndarray]
    slopes: list[np.ndarray]


class Truth(NamedTuple):
    """What the simulators said at one point. A row that failed is NaN in ``given``."""

    given: list[np.ndarray]
    failed: list[np.ndarray]

    @property
    def any_failed(self) -> bool:
        return any(rows.any() for rows in self.failed)


class Density:
    def __init__(self, model: pm.Model) -> None:
        _refuse_unsuitable(model)
        inner = [call for rv in model.basic_RVs for call in calls_inside(rv.owner.op)]
        calls = simulator_calls(model.basic_RVs + model.potentials) + inner
        #: Each simulator's counts beforehand, as a template's first log-density makes a few runs.
        self.counts = {s: s.ledger.cells.copy() for s in map(_simulator, calls)}
        self._integrated = set(map(_simulator, inner))
        self.model, start = model, model.initial_point(random_seed=0)
        self.shapes = [start[value.name].shape for value in model.value_vars]
        self.start = self._flatten(start)
        self.size = len(self.start)
        self.vector = pt.tensor("point", shape=(self.size,), dtype="float64")
        self.variables = [*model.free_RVs, *model.observed_RVs, *model.potentials]
        self.sites: list[Site] = []
        self.terms = self._replace_simulators(self.flat(model.logp(self.variables, sum=False)))
        if not self.sites:
            raise ValueError(
                "The model's likelihood calls no ForwardModel with an unknown input, so there is "
                "nothing to emulate. Use pm.sample."
            )
        self.term_shapes = [x.shape for x in self.evaluate_once(self.terms)]
        sizes = [math.prod(shape) for shape in self.term_shapes]
        #: Which terms are a free variable's, and not the data's.
        self.is_prior = np.repeat([x in model.free_RVs for x in self.variables], sizes)
        self._ones, self._prior_weights = np.ones(sum(sizes)), 1.0 * self.is_prior
        self._plain: Any = None

    def flat(self, graph: Sequence[Any]) -> list[Any]:
        """A graph in the model's value variables, put in terms of the flat vector."""
        return rewire(list(graph), self.model.value_vars, self.shapes, self.vector)

    def install(self, stand_ins: Mapping[int, StandIn]) -> None:
        for s, stand_in in stand_ins.items():
            self.sites[s].stand_in = stand_in

    def evaluate_once(self, graph: Sequence[Any]) -> list[np.ndarray]:
        return Interpreter([self.vector], graph)(self.start)

    def __call__(
        self, point: np.ndarray, weights: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]:
        logp, gradient, *_ = self._function(point, self._ones if weights is None else weights)
        return float(logp), gradient

    def prior_gradient(self, point: np.ndarray) -> np.ndarray:
        """The gradient of the free variables' terms, without the cost of the emulators."""
        return self._call(self._function, "nothing", None, point, self._prior_weights)[1]

    def evaluate(
        self, point: np.ndarray, given: Given | None = None, weights: np.ndarray | None = None
    ) -> Evaluation:
        """Everything at a point. ``weights`` multiplies the terms."""
        weights = self._ones if weights is None else weights
        logp, gradient, terms, *slopes = self._call(self._function, "slopes", given, point, weights)
        x, y = [site.x for site in self.sites], [site.y for site in self.sites]
        return Evaluation(float(logp) if logp == logp else -np.inf, gradient, terms, x, y, slopes)

    def terms_at(self, point: np.ndarray, given: Given | None = None) -> np.ndarray:
        """The terms alone. The sites hold their inputs and outputs afterwards."""
        if self._plain is None:
            return self._call(self._function, "values", given, point, self._ones)[2]
        return self._call(self._plain, "values", given, point)[0]

    def compile_terms(self) -> None:
        """Make `terms_at` faster, for work that calls it often enough to repay the compilation."""
        self._plain = self._plain or self._compile([self.vector], [self._joined_terms()])

    def _call(self, function: Any, needed: Needed, given: Given | None, *inputs: np.ndarray) -> Any:
        for site, outputs in zip_longest(self.sites, given or ()):
            site.needed, site.given = needed, outputs
        found = function(*map(np.ascontiguousarray, inputs))
        for site in self.sites:
            site.needed, site.given = "slopes", None
        return found

    def simulate(
        self,
        runs: Runs,
        points: Sequence[np.ndarray] | np.ndarray,
        wanted: Any,
        prepare: Any = None,
        keep: bool = True,
    ) -> list[Truth]:
        """Run the simulators at some points, in one batch for each site.

        ``wanted(point, site, x)`` takes their indices and the site's inputs, and gives the rows to
        run. ``prepare(point)`` is called before that point is evaluated.
        """
        truths = [
            Truth(
                [np.full(len(site.owner), np.nan) for site in self.sites],
                [np.zeros(site.rows, bool) for site in self.sites],
            )
            for _ in points
        ]
        # In order, as one simulator's outputs may be the next one's inputs.
        for s, site in enumerate(self.sites):
            rows, inputs = [np.arange(0)], [np.empty((0, site.inputs))]
            for p, (point, truth) in enumerate(zip(points, truths, strict=True)):
                if prepare:
                    prepare(p)
                x = self.evaluate(point, truth.given).x[s]
                rows.append(np.flatnonzero(np.broadcast_to(wanted(p, s, x), site.rows)))
                inputs.append(x[rows[-1]])
            values = site.run(runs, np.concatenate(rows), np.concatenate(inputs), keep)
            for own, truth in zip(rows[1:], truths, strict=True):
                places = site.batch.places(own)
                truth.given[s][places], values = values[: len(places)], values[len(places) :]
                truth.failed[s][own] = site.by_row(np.isnan(truth.given[s]))[own] > 0
        return truths

    def draw_prior(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points from the prior. What cannot be drawn is scattered about the model's start."""
        improper = pm.Flat | pm.HalfFlat | pm.ICAR
        strategies = {
            rv: "support_point" if isinstance(rv.owner.op, improper) else "prior"
            for rv in self.model.free_RVs
        }
        propose = make_initial_point_fn(model=self.model, overrides=strategies)
        points = np.full((count, self.size), np.nan)
        for point, seed in zip(points, rng.integers(2**30, size=count), strict=True):
            try:
                point[:] = self._flatten(propose(int(seed)))
            except (NotImplementedError, ValueError):  # parameters that the family does not allow
                continue
        drawn = np.isfinite(points) & (points != self.start)
        scatter = rng.normal(size=points.shape) * np.maximum(np.abs(self.start) / 3, 1)
        return np.where(drawn, points, self.start + scatter)

    @cached_property
    def _function(self) -> Any:
        weights = pt.tensor("weights", shape=self._ones.shape, dtype="float64")
        terms = self._joined_terms()
        nodes = (x.owner for x in ancestors([terms]) if x.owner)
        outputs = {n.op.site: n.outputs[0] for n in nodes if isinstance(n.op, Emulate)}
        logp = pt.switch(weights > 0, terms, 0.0).sum()
        try:
            slopes = pytensor.grad(logp, [self.vector, *map(outputs.get, self.sites)])
        except (NullTypeGradError, NotImplementedError) as error:
            raise ValueError(
                "sample_emulated needs the gradient of everything but the simulators, and this "
                f"model has none ({error}). Wrap that part in a ForwardModel, or use pm.sample."
            ) from error
        return self._compile([self.vector, weights], [logp, slopes[0], terms, *slopes[1:]])

    def _joined_terms(self) -> Any:
        terms = pt.concatenate([term.ravel() for term in self.terms])
        return rewrite_graph(clone_replace([terms]), include=("canonicalize", "stabilize"))[0]

    def _compile(self, inputs: list[Any], outputs: list[Any]) -> Any:
        with self.model:
            function = compile_graph(inputs, outputs)
        function.trust_input = True
        return function

    def _replace_simulators(self, graph: list[Any]) -> list[Any]:
        fgraph = FunctionGraph(outputs=graph, clone=True, copy_inputs=False)
        MergeOptimizer().rewrite(fgraph)
        for node in fgraph.toposort():
            if hidden := calls_inside(node.op):
                raise ValueError(
                    f"{_simulator(hidden[0]).name} is called inside {node.op}, where it "
                    "cannot be emulated. Move the loop into the simulator, or use pm.sample."
                )
            if not isinstance(node.op, Simulate):
                continue
            op, values = node.op, self.evaluate_once(node.inputs)
            name = _simulator(node).name
            unknown = tuple(i for i, x in enumerate(node.inputs) if self.vector in ancestors([x]))
            if stepped := [op.layout.names[i] for i in unknown if i not in op.layout.varied]:
                raise ValueError(
                    f"The input {stepped[0]!r} of {name} is an unknown whole number, which cannot "
                    "be emulated. Use pm.sample."
                )
            if not unknown or not len(values[0]):
                continue  # it is run once, and remembered
            downstream = any(
                isinstance(x.owner.op, Emulate) for x in ancestors(node.inputs) if x.owner
            )
            # The rows of a PushForward are points of an integral, and its fixed inputs tensors.
            integrated = _simulator(node) in self._integrated
            if integrated:
                unknown = tuple(
                    i for i in op.layout.varied if i in unknown or not op.layout.inputs[i]
                )
            site = Site(_simulator(node), op.batch(values), unknown, downstream, integrated)
            for other in self.sites:
                site.share_runs_with(other)
            if site.inputs > MOST_INPUTS:
                raise ValueError(
                    f"{name} has {site.inputs} unknown inputs in each run, and emulators take at "
                    f"most {MOST_INPUTS}. Describe them by fewer inside it, or use pm.sample."
                )
            x = pt.concatenate([node.inputs[i].reshape((site.rows, -1)) for i in unknown], axis=1)
            output = Emulate(site)(pt.specify_shape(x, (site.rows, site.inputs)))[0]
            fgraph.replace(node.outputs[0], output, import_missing=True)
            self.sites.append(site)
        return fgraph.outputs

    def _flatten(self, point: dict[str, np.ndarray]) -> np.ndarray:
        return np.hstack([np.ravel(point[x.name]) for x in self.model.value_vars], dtype=float)


def _simulator(call: Any) -> Any:
    return call.op.evaluator.simulator


def _refuse_unsuitable(model: pm.Model) -> None:
    if not model.free_RVs:
        raise ValueError("The model has no unknowns to sample. Give an input a prior.")
    if model.discrete_value_vars:
        raise ValueError(
            f"{model.discrete_value_vars[0].name} is discrete, and sample_emulated needs "
            "continuous unknowns. Sum it out, as pm.Mixture does, or use pm.sample."
        )


def calls_inside(op: Any) -> list[Any]:
    """The simulator calls in an Op's inner graph, such as a scan's."""
    outputs = list(getattr(op, "inner_outputs", ()))
    nested = {x.owner.op for x in ancestors(outputs) if x.owner}
    return simulator_calls(outputs) + [call for inner in nested for call in calls_inside(inner)]
