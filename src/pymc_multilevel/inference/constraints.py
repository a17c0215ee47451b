"""The prior probability of a model's constraints, which PyMC leaves out of its density.

A constraint is a transform that reaches only part of a variable's support, such as ``ordered``, or
a ``pm.Potential`` of the unknowns alone that is 0 or -inf. Any other Potential is a likelihood.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import ChainedTransform, Ordered
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pymc.util import UNSET
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from ..errors import FidelityError
from ..forward.graph import simulator_calls
from ..forward.interpreter import Interpreter

_FIRST_DRAWS = 64
#: The random numbers that are drawn at a time, and in all.
_BLOCK, _MOST = 2**20, 2**26
_MONOTONE = LogTransform | LogOddsTransform | IntervalTransform | Ordered


def log_prior_mass(
    model: pm.Model, start: dict[str, np.ndarray], tolerance: float
) -> tuple[float, float]:
    """The log-probability that the prior meets all constraints, and its standard error."""
    observed, point = set(model.observed_RVs), [start[x.name] for x in model.value_vars]
    potentials = [
        x
        for x in model.potentials
        if not simulator_calls([x]) and observed.isdisjoint(ancestors([x]))
    ]
    at_start = Interpreter(model.value_vars, model.replace_rvs_by_values(potentials))(*point)
    hard = [x for x, value in zip(potentials, at_start, strict=True) if _is_hard(value)]
    cut = [rv for rv in model.free_RVs if _may_cut(model, rv)]
    try:
        return _estimate(model, cut, hard, sum(x.size for x in point), tolerance)
    except NotImplementedError as error:
        if hard or any(isinstance(t, Ordered) for rv in cut for t in _transforms(model, rv)):
            raise ValueError(
                "The evidence needs the prior probability of the constraints "
                f"{[x.name for x in hard + cut]}, and the prior cannot be drawn from ({error}). "
                "Build them into the priors, as pm.Truncated does, or use pm.sample."
            ) from error
        return 0.0, 0.0  # a CustomDist, whose transform stands for its support


def _is_hard(values: np.ndarray) -> bool:
    return bool(np.all((values == 0) | (values == -np.inf) | np.isnan(values)))


def _transforms(model: pm.Model, rv: TensorVariable) -> list[Any]:
    transform = model.rvs_to_transforms[rv]
    return transform.transform_list if isinstance(transform, ChainedTransform) else [transform]


def _may_cut(model: pm.Model, rv: TensorVariable) -> bool:
    """Whether a variable has a transform other than its distribution's own."""
    plain, transform = pm.Model(model=None), model.rvs_to_transforms[rv]
    plain.create_value_var(rv, default_transform=UNSET, transform=UNSET)
    return transform is not None and type(transform) is not type(plain.rvs_to_transforms[rv])


def _estimate(
    model: pm.Model,
    cut: Sequence[TensorVariable],
    hard: Sequence[TensorVariable],
    size: int,
    tolerance: float,
) -> tuple[float, float]:
    """Count the prior draws that are allowed, until the error is a quarter of the tolerance."""
    if not (cut or hard):
        return 0.0, 0.0
    count = pt.lscalar()
    outputs = _allowed(model, cut, hard, count)
    rngs = [x for x in graph_inputs(outputs) if isinstance(x.type, RandomType)]
    draw, rng = Interpreter([count, *rngs], outputs), np.random.default_rng(0)
    most = _FIRST_DRAWS if simulator_calls(outputs) else _MOST // size
    passed = drawn = 0
    while True:
        more = min(max(8 * drawn, _FIRST_DRAWS), max(_BLOCK // size, _FIRST_DRAWS))
        log_share, inside, *values = draw(more, *rng.spawn(len(rngs)))
        if len(still := [x for x, v in zip(hard, values, strict=True) if _is_hard(v)]) < len(hard):
            return _estimate(model, cut, still, size, tolerance)
        for value in values:
            inside = inside & (value == 0).reshape(more, -1).all(axis=1)
        passed, drawn = passed + int(inside.sum()), drawn + more
        # A few failures may have been missed by chance, unless sorting has ruled them all out.
        failed = drawn - passed + (1 if hard or not log_share else 0)
        error = math.sqrt(failed / drawn / passed) if passed else math.inf
        if error <= tolerance / 4 or drawn >= most:
            break
    if error > 0.7 * tolerance:
        raise FidelityError(
            f"Only {passed:,} of {drawn:,} prior draws meet the constraints on "
            f"{[x.name for x in [*hard, *cut]]}, too few to normalise the prior within the "
            f"tolerance of {tolerance:g}. Build them into the priors, as pm.Truncated does, or "
            "raise `tolerance`."
        )
    return float(log_share) + math.log(passed / drawn), error


def _allowed(
    model: pm.Model, cut: Sequence[TensorVariable], hard: Sequence[TensorVariable], count: Any
) -> list[TensorVariable]:
    """For prior draws: the log-share that sorting leaves, which of them the transforms reach,
    and the values (count, ...) of the potentials."""
    needed = set(ancestors([*cut, *hard]))
    draws: dict[TensorVariable, TensorVariable] = {}
    log_share, inside = pt.zeros(()), pt.ones(count, dtype=bool)
    for rv in (rv for rv in model.free_RVs if rv in needed):
        draws[rv] = x = _many(rv, draws, count)
        if rv not in cut:
            continue
        transforms = _transforms(model, rv)
        forward = model.rvs_to_transforms[rv].forward

        def reached(value: Any, x: Any = x, forward: Any = forward) -> TensorVariable:
            return ~pt.isnan(forward(value, *x.owner.inputs)).any(tuple(range(1, x.ndim)))

        if any(isinstance(t, Ordered) for t in transforms) and all(
            isinstance(t, _MONOTONE) for t in transforms
        ):
            # Exchangeable elements have each order equally often, however rare that makes it.
            rising = pt.sort(x, axis=-1)
            ordered = pt.switch(reached(rising).any(), rising, rising[..., ::-1])
            before, after = (
                pm.logp(x, v, warn_rvs=False).reshape((count, -1)) for v in (x, rising)
            )
            alike = pt.allclose(before.sum(axis=1), after.sum(axis=1), rtol=1e-10)
            draws[rv] = pt.switch(alike, ordered, x)
            log_share -= alike * x[0, ..., 0].size * pt.gammaln(x.shape[-1] + 1)
        inside &= reached(draws[rv])
    values = [_batched(x, draws) for x in hard]
    values = [
        new if new.ndim > old.ndim else pt.broadcast_to(new, (count, *new.shape))
        for new, old in zip(values, hard, strict=True)
    ]
    return [log_share, inside, *values]


def _batched(x: TensorVariable, draws: dict[Any, Any]) -> TensorVariable:
    parents = {parent: draws[parent] for parent in ancestors([x], draws) if parent in draws}
    return vectorize_graph(x, parents) if parents else x


def _many(rv: TensorVariable, draws: dict[Any, Any], count: Any) -> TensorVariable:
    """A variable with a leading dimension of draws, each given that draw of its parents."""
    op = rv.owner.op
    if draws.keys().isdisjoint(ancestors(rv.owner.inputs)):
        return change_dist_size(rv, (count,), expand=True)
    if getattr(op, "signature", None) is None:
        raise NotImplementedError(f"{rv.name} has no batched draws")
    batch, params = rv.ndim - op.ndim_supp, []
    for old, core in zip(op.dist_params(rv.owner), op.ndims_params, strict=True):
        new, missing = _batched(old, draws), batch + core - old.ndim
        params.append(pt.expand_dims(new, [*range(1, 1 + missing)]) if new.ndim > old.ndim else new)
    size = (count, *tuple(rv.shape)[:batch])
    if isinstance(op, RandomVariable):
        return op.make_node(pytensor.shared(np.random.default_rng()), size, *params).outputs[1]
    return op.rebuild_rv(*params, size=size)
