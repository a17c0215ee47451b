"""Carrying draws over to a model of another table, and evaluating its graphs at them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Constant
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from .._compat import Draws, group
from ..inference.batched import Batched
from ..numerics.memory import require_memory
from . import labels

#: Arrays of shape (draws, *shape) by variable; NaN marks an element that is still to be drawn.
Values = dict[TensorVariable, np.ndarray]

_ATTEMPTS = 200


def posterior_of(idata: Draws) -> xr.Dataset:
    if not hasattr(idata, "groups") or "posterior" not in idata:
        raise TypeError("The first argument must hold a posterior, as pm.sample's result does.")
    return group(idata).transpose("chain", "draw", ...)


def thinned(posterior: xr.Dataset, count: int | None) -> xr.Dataset:
    """At most about ``count`` draws, spread evenly over each chain."""
    if count is None:
        return posterior
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"`draws` is {count!r}. Give a positive whole number.")
    length = posterior.sizes["draw"]
    each = min(length, -(-count // posterior.sizes["chain"]))
    return posterior.isel(draw=np.linspace(0, length - 1, each).round().astype(int))


def count_of(posterior: xr.Dataset) -> int:
    return posterior.sizes["chain"] * posterior.sizes["draw"]


def require_room(posterior: xr.Dataset, rows: int, arrays: int, what: str) -> None:
    """Refuse a job that needs more arrays of shape (draws, rows) than memory holds."""
    count = count_of(posterior)
    require_memory(
        float(count) * rows * arrays,
        f"{what} at {rows:,} rows for {count:,} draws",
        "Use fewer with `draws=`, or fewer rows at a time.",
    )


def parents(graphs: Iterable[Any], model: pm.Model) -> list[TensorVariable]:
    """The free variables that some graphs use directly."""
    tensors = [x for x in graphs if isinstance(x, TensorVariable)]
    found = set(ancestors(tensors, blockers=model.free_RVs))
    return [x for x in model.free_RVs if x in found]


def size_of(variable: TensorVariable) -> tuple[int, ...]:
    if None in variable.type.shape:
        return tuple(variable.shape.eval(mode="FAST_COMPILE").tolist())
    return variable.type.shape


def carry(
    posterior: xr.Dataset, model: pm.Model, variable: TensorVariable, unseen: str | None = None
) -> np.ndarray:
    """A variable's draws, matched by label. New labels, and all along ``unseen``, get NaN."""
    name, shape = variable.name, size_of(variable)
    dims, count = model.named_vars_to_dims.get(name, ()), count_of(posterior)
    if unseen is not None and unseen in dims:
        return np.full((count, *shape), np.nan)
    if name not in posterior:
        raise ValueError(
            f"The posterior lacks {name!r}. Pass draws of this template's model, with all its "
            "variables."
        )
    draws = posterior[name].to_numpy().astype(float, copy=False)
    draws = draws.reshape(count, *draws.shape[2:])
    for axis, dim in enumerate(dims, start=1):
        if dim in posterior[name].dims and model.coords[dim] is not None:
            places = labels.positions(model.coords[dim], posterior[dim])
            draws = draws.take(places, axis)
            if places.min() < 0:
                labels.refuse_respelled(dim, model.coords[dim], posterior[dim])
                draws.swapaxes(0, axis)[places < 0] = np.nan
    if draws.shape[1:] != shape:
        raise ValueError(
            f"{name!r} has shape {draws.shape[1:]} in the posterior, but {shape} for this table. "
            "Give it `dims` with labels, so that its elements can be matched."
        )
    return draws


def evaluator(graphs: Sequence[Any], like: Values) -> Callable[[Values], list[np.ndarray]]:
    """A function from values shaped as in ``like`` to those of the graphs, at all draws at once."""
    graphs = [pt.as_tensor(x) for x in graphs]
    found = set(ancestors(graphs, blockers=list(like)))
    used = [x for x in like if x in found]
    assert not any(x.owner and isinstance(x.owner.op, MeasurableOp) for x in found - set(used))
    sizes = [like[x][0].size for x in used]
    point, ends = pt.tensor(shape=(sum(sizes),), dtype="float64"), np.cumsum(sizes).tolist()
    parts = {
        x: point[end - size : end].reshape(like[x].shape[1:]).astype(x.dtype)
        for x, size, end in zip(used, sizes, ends, strict=True)
    }
    widest = max(np.prod([n or 100 for n in x.type.shape], dtype=int) for x in [point, *graphs])
    batched = Batched(
        point, clone_replace(graphs, parts, rebuild_strict=False), 10**6 // max(widest, 1) + 1
    )

    def evaluate(values: Values) -> list[np.ndarray]:
        count = length_of(values)
        return batched(
            np.hstack([np.empty((count, 0)), *[values[x].reshape(count, -1) for x in used]])
        )

    return evaluate


def evaluate(graphs: Sequence[Any], values: Values) -> list[np.ndarray]:
    """Each graph's values, of shape (draws, *shape)."""
    graphs = [pt.as_tensor(x) for x in graphs]
    if all(x in values or isinstance(x, Constant) for x in graphs):  # nothing needs compiling
        count = length_of(values)
        return [
            values[x] if x in values else np.broadcast_to(x.data, (count, *x.data.shape))
            for x in graphs
        ]
    return evaluator(graphs, values)(values)


def length_of(values: Values) -> int:
    """The number of draws; without a variable, one stands for all."""
    return len(next(iter(values.values()))) if values else 1


def complete(
    model: pm.Model,
    graphs: Sequence[Any],
    known: Callable[[TensorVariable], np.ndarray],
    rng: np.random.Generator,
    constrained: bool = True,
) -> Values:
    """Values for the variables that some graphs need: the known ones, and draws for the rest."""
    constraints = model.potentials if constrained else []
    given: Values = {}
    pending = parents(graphs, model)
    while pending:
        if (variable := pending.pop()) not in given:
            given[variable] = known(variable)
            if np.isnan(given[variable]).any():
                pending += parents(variable.owner.inputs, model)
                pending += parents(
                    [x for x in constraints if variable in parents([x], model)], model
                )
    drawn = [x for x in model.free_RVs if x in given and np.isnan(given[x]).any()]
    if not drawn:
        return given
    samplers = {x: _sampler(model, x, rng) for x in drawn}
    constraints = [x.sum() for x in constraints if set(parents([x], model)) & set(drawn)]
    weigh = evaluator([sum(constraints)], given)
    values, left = {x: a.copy() for x, a in given.items()}, np.arange(len(given[drawn[0]]))
    for _ in range(_ATTEMPTS):
        for x in drawn:
            values[x][left] = np.where(
                np.isnan(given[x][left]), samplers[x](values, left), given[x][left]
            )
        good = np.all(
            [np.isfinite(values[x][left]).reshape(len(left), -1).all(1) for x in drawn], axis=0
        )
        if constraints:
            (weights,) = weigh({x: a[left] for x, a in values.items()})
            if (weights > 0).any():
                break
            good &= np.log(rng.random(len(left))) < weights
        if not len(left := left[~good]):
            return values
    raise ValueError(
        f"{[x.name for x in drawn]} could not be drawn: their parameters are impossible, or a "
        "pm.Potential is positive or rejects nearly every draw. Check the values; for a limit on a "
        "population, use `lower` and `upper`."
    )


def _sampler(
    model: pm.Model, variable: TensorVariable, rng: np.random.Generator
) -> Callable[[Mapping[Any, np.ndarray], np.ndarray], np.ndarray]:
    inputs = {x: x.type() for x in parents(variable.owner.inputs, model)}
    graph, shape = clone_replace(variable, inputs), size_of(variable)
    function = pm.compile(
        list(inputs.values()),
        graph,
        random_seed=int(rng.integers(2**31)),
        mode="FAST_COMPILE",
        on_unused_input="ignore",
    )

    def one(arguments: Sequence[np.ndarray]) -> np.ndarray:
        try:
            return function(*arguments)
        except ValueError:  # impossible parameters, which the caller draws afresh
            return np.full(shape, np.nan)

    @np.errstate(all="ignore")
    def sample(values: Mapping[Any, np.ndarray], draws: np.ndarray) -> np.ndarray:
        return np.array([one([np.asarray(values[x][i], x.dtype) for x in inputs]) for i in draws])

    return sample
