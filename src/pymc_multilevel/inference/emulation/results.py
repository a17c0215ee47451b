"""From flat draws to what ``pm.sample`` returns, without another run."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.pytensorf import compile as compile_graph
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomGeneratorType

from ... import _compat
from ...forward.graph import simulator_calls
from ...forward.interpreter import Interpreter
from ...forward.op import Simulate
from ...numerics.patches import Quilt
from .density import Density, calls_inside
from .draws import Draws
from .sites import Site

_log = logging.getLogger("pymc_multilevel")

#: Beyond this many numbers, the log-likelihood and the predictive draws are left out.
_MOST_NUMBERS = 250_000_000


def gather(
    density: Density, draws: Draws, attrs: Mapping[str, Any], rng: np.random.Generator
) -> _compat.Draws:
    model, shape = density.model, draws.points.shape[:2]
    edges = np.cumsum([0, *map(math.prod, density.term_shapes)])
    places = {
        rv.name: (slice(start, stop), term_shape)
        for rv, start, stop, term_shape in zip(
            density.variables, edges, edges[1:], density.term_shapes, strict=False
        )
        if rv in model.observed_RVs
    }
    if math.prod(shape) * (~density.is_prior).sum() > _MOST_NUMBERS:
        _log.warning("The log-likelihood and the predictive draws are too large, and left out.")
        places = {}
    named = model.free_RVs + model.deterministics
    observed = model.observed_RVs if places else []
    names, function = _compile(density, named, observed, attrs["correction"] == "none", rng)

    values: dict[tuple[str, str], np.ndarray] = {}
    for index in np.ndindex(shape):
        point = draws.points[index]
        terms = density.terms_at(point, draws.given and [y[index] for y in draws.given])
        row = dict(zip(names, function(point, *[site.y for site in density.sites]), strict=True))
        for name, (place, term_shape) in places.items():
            row["log_likelihood", name] = terms[place].reshape(term_shape)
        for key, value in row.items():
            if key not in values:
                values[key] = np.empty(shape + value.shape, value.dtype)
            values[key][index] = value
    values |= {("sample_stats", name): x for name, x in draws.statistics.items()}

    groups: dict[str, xr.Dataset] = {}
    for group in dict.fromkeys(group for group, _ in values):
        own = {name: x for (kind, name), x in values.items() if kind == group}
        groups[group] = _compat.labelled(own, model, ("chain", "draw"))
    groups["posterior"].attrs.update(attrs)
    for group, find in [
        ("observed_data", pm.backends.arviz.find_observations),
        ("constant_data", pm.backends.arviz.find_constants),
    ]:
        if data := find(model):
            groups[group] = _compat.labelled(data, model, ())
    return _compat.from_groups(groups)


def _compile(
    density: Density, named: list[Any], observed: list[Any], trusted: bool, rng: np.random.Generator
) -> tuple[list[tuple[str, str]], Any]:
    """A function from a point and the sites' outputs to named variables and predictive draws.

    Shared emulators that are ``trusted`` also answer for a `PushForward`'s random inputs.
    """
    model = density.model
    graph = model.replace_rvs_by_values(named)
    for rv in observed:
        node = rv.owner.clone_with_new_inputs(model.replace_rvs_by_values(rv.owner.inputs))
        graph.append((_compat.inlined(node) if calls_inside(node.op) else node.outputs)[rv.index])
    keys = [("posterior", x.name) for x in named] + [
        ("posterior_predictive", x.name) for x in observed
    ]
    fgraph = FunctionGraph(outputs=density.flat(graph), clone=True, copy_inputs=False)

    # These graphs are other copies than the log-density's, so calls are matched by their inputs.
    sites, reference = density.sites, density.evaluate(density.start)
    outputs = [density.vector.type.clone(shape=y.shape)() for y in reference.y]
    inputs = [density.vector, *outputs]

    for node in fgraph.toposort():
        if not isinstance(node.op, Simulate) or simulator_calls(node.inputs):
            continue
        batch = node.op.batch(Interpreter(inputs, node.inputs)(density.start, *reference.y))
        alike = [s for s, site in enumerate(sites) if site.simulator is node.op.evaluator.simulator]
        random = any(isinstance(x.type, RandomGeneratorType) for x in ancestors(node.inputs))
        for s in sorted(alike, key=lambda s: -sites[s].rows):
            if sites[s].matches(batch, reference.x[s]):
                fgraph.replace(node.outputs[0], outputs[s], import_missing=True)
                break
            if trusted and random and (groups := sites[s].groups_of(batch)) is not None:
                fgraph.replace(node.outputs[0], _Predict(node, sites[s], groups)(*node.inputs))
                break
    free = {
        key: x
        for key, x in zip(keys, fgraph.outputs, strict=True)
        if not any(_varies(call, density) for call in simulator_calls([x]))
    }
    if left := [name for group, name in keys if (group, name) not in free]:
        _log.warning(
            "%s would need further simulator runs, and are left out. pm.compute_deterministics "
            "and pm.sample_posterior_predictive make those runs.",
            left,
        )
    options = {"mode": "FAST_COMPILE", "on_unused_input": "ignore"}
    seed = int(rng.integers(2**30))
    return list(free), compile_graph(inputs, list(free.values()), random_seed=seed, **options)


def _varies(call: Apply, density: Density) -> bool:
    """Whether a call would be another run at every draw."""
    return any(
        x is density.vector or isinstance(x.type, RandomGeneratorType)
        for x in ancestors(call.inputs)
    )


class _Predict(Op):
    """Stands in for a simulator call whose runs are served by these groups of a site."""

    def __init__(self, call: Apply, site: Site, groups: np.ndarray) -> None:
        assert isinstance(site.stand_in, Quilt)
        self.call, self.unknown, self.quilt = (
            call.op,
            site.unknown,
            Quilt(site.stand_in.patches, groups),
        )
        self.type = call.outputs[0].type

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, inputs, [self.type()])

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        x = self.call.batch(inputs).gather(self.unknown).T.astype(float, order="C")
        storage[0][0] = self.quilt(x, sloped=False)[0]
