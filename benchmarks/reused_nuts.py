"""nutpie's NUTS for many models that differ only in their arrays, compiled once for each form.

A template bakes its data, its centring and an update's fitted prior into the graph. Here those
arrays become inputs, so hundreds of data sets can each get the model that a user would get.
"""

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from nutpie.compiled_pyfunc import from_pyfunc
from pytensor.graph.basic import Constant
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from pymc_multilevel._compat import from_groups, labelled
from pymc_multilevel.templates.draws import size_of

_compiled = {}


def sample(model, random_seed, draws=1000, tune=250, mode=None):
    """One chain, as a stand-in for ``pm.sample``."""
    outputs = [model.logp(), *model.replace_rvs_by_values(model.free_RVs)]
    variables = list(ancestors(outputs))
    arrays = [x for x in variables if _is_array(x)]
    shapes = [size_of(x) for x in model.free_RVs]
    if (form := (_form(variables), mode, *shapes)) not in _compiled:
        _compiled[form] = _compile(model, outputs, arrays, shapes, mode)
    density, constrain = _compiled[form]
    data, size = [x.data for x in arrays], int(sum(map(np.prod, shapes)))

    def logp(point):
        value, gradient = density(point, *data)
        return float(value), gradient

    compiled = from_pyfunc(
        size, lambda: logp, lambda *_: lambda x: {"x": x}, [np.dtype(float)], [(size,)], ["x"]
    )
    options = {"chains": 1, "progress_bar": False, "save_warmup": False}
    trace = nutpie.sample(compiled, draws=draws, tune=tune, seed=random_seed, **options)
    columns = zip(*[constrain(x, *data) for x in trace["posterior"]["x"].values[0]], strict=True)
    values = {x.name: np.array([own]) for x, own in zip(model.free_RVs, columns, strict=True)}
    return from_groups({"posterior": labelled(values, model, ("chain", "draw"))})


def _is_array(x):
    return isinstance(x, Constant) and getattr(x, "ndim", 0) and x.dtype in ("float64", "bool")


def _form(variables):
    """Everything about a graph but the values of its arrays."""
    numbers = {x: i for i, x in enumerate(variables)}

    def describe(x):
        if x.owner:
            return x.owner.op, x.index, *[numbers[y] for y in x.owner.inputs]
        return x.signature() if isinstance(x, Constant) and not _is_array(x) else (x.type, x.name)

    return tuple(map(describe, variables))


def _compile(model, outputs, arrays, shapes, mode):
    point, inputs = pt.vector(), {x: x.type() for x in arrays}
    ends = np.cumsum([0, *map(np.prod, shapes)]).astype(int)
    parts = {
        x: point[start:end].reshape(shape)
        for x, shape, start, end in zip(model.value_vars, shapes, ends, ends[1:], strict=False)
    }
    logp, *values = clone_replace(outputs, parts | inputs, rebuild_strict=False)
    logp = pm.pytensorf.rewrite_pregrad(logp)
    options = {"on_unused_input": "ignore", "trust_input": True}
    given = [point, *inputs.values()]
    return (
        pm.compile(given, [logp, pt.grad(logp, point)], mode=mode, **options),
        pm.compile(given, values, mode="FAST_COMPILE", **options),
    )
