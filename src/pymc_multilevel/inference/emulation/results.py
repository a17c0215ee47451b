"""From flat draws to what ``pm.sample`` returns, without another run."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.pytensorf import compile as compile_graph
from pytensor.graph.fg import FunctionGraph

from ... import _compat
from ...forward.graph import simulator_calls
from ...forward.op import Simulate
from .density import Density, calls_inside
from .draws import Draws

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
    observed = [rv for rv in model.observed_RVs if places and not calls_inside(rv.owner.op)]
    names, function = _compile(density, named, observed, rng)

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
    density: Density, named: list[Any], observed: list[Any], rng: np.random.Generator
) -> tuple[list[tuple[str, str]], Any]:
    """A function from a point and the sites' outputs to named variables and predictive draws."""
    model = density.model
    graph = model.replace_rvs_by_values(named)
    for rv in observed:
        node = rv.owner.clone_with_new_inputs(model.replace_rvs_by_values(rv.owner.inputs))
        graph.append(node.outputs[rv.index])
    keys = [("posterior", x.name) for x in named] + [
        ("posterior_predictive", x.name) for x in observed
    ]
    fgraph = FunctionGraph(outputs=density.flat(graph), clone=True, copy_inputs=False)

    # These graphs are other copies than the log-density's, so calls are matched by their inputs.
    reference = density.evaluate(density.start)
    outputs = [density.vector.type.clone(shape=y.shape)() for y in reference.y]
    inputs = [density.vector, *outputs]

    def compiled(variables: list[Any], **options: Any) -> Any:
        return compile_graph(
            inputs, variables, mode="FAST_COMPILE", on_unused_input="ignore", **options
        )

    for node in fgraph.toposort():
        if isinstance(node.op, Simulate) and not simulator_calls(node.inputs):
            batch = node.op.batch(compiled(node.inputs)(density.start, *reference.y))
            for site, x, output in zip(density.sites, reference.x, outputs, strict=True):
                if node.op.evaluator.simulator is site.simulator and site.matches(batch, x):
                    fgraph.replace(node.outputs[0], output, import_missing=True)
                    break
    free = {key: x for key, x in zip(keys, fgraph.outputs, strict=True) if not density.calls(x)}
    if left := [name for group, name in keys if (group, name) not in free]:
        _log.warning(
            "%s would need simulator runs at conditions that were not fitted, and are left out. "
            "pm.compute_deterministics makes those runs.",
            left,
        )
    return list(free), compiled(list(free.values()), random_seed=int(rng.integers(2**30)))
