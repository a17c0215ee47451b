"""Turning a ``.dist()`` into a named variable that samplers start well on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.abstract import MeasurableOp
from pymc.logprob.transforms import Transform
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from ..forward.interpreter import evaluate


class Scaled(Transform):
    """Samples an unbounded variable in units of its own scale.

    Samplers jitter a start by about one and take a first step of about one, which suits neither
    a height of 0.1 m nor a modulus of 15e9 Pa.
    """

    name = "scaled"

    def __init__(self, centre: np.ndarray, scale: np.ndarray) -> None:
        self.centre, self.scale = centre, scale

    def forward(self, value: Any, *inputs: Any) -> Any:
        return (value - self.centre) / self.scale

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.centre + self.scale * value

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.zeros_like(value) + np.log(self.scale)


def is_prior(value: Any) -> bool:
    """Whether a value is the result of ``.dist()``, and not a variable of the current model."""
    if not (isinstance(value, TensorVariable) and value.owner):
        return False
    model = pm.Model.get_context(error_if_none=False)
    return isinstance(value.owner.op, MeasurableOp) and not (model and value in model.basic_RVs)


def register(name: str, prior: TensorVariable, dims: Any = None) -> TensorVariable:
    """Add a copy of a ``.dist()`` to the current model, leaving the original as it is."""
    model = pm.modelcontext(None)
    variable = change_dist_size(prior, (), expand=True)
    return model.register_rv(variable, name, dims=dims, default_transform=unbounding(variable))


def check_positive(
    where: str, value: Any, describe: Callable[[int], str] = str, zero: bool = False
) -> None:
    """Refuse known values that are not positive, or with ``zero``, that are negative."""
    if isinstance(value, TensorVariable):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{where} is {value!r}. Give a number or a prior.")
    if len(bad := np.flatnonzero(~(np.isfinite(array) & ((array > 0) | (zero & (array == 0)))))):
        place = f" in {describe(bad[0])}" if array.ndim else ""
        raise ValueError(f"{where} is {array.flat[bad[0]]:g}{place}. Give a positive number.")


def at_typical_values(expression: Any) -> np.ndarray:
    """Evaluate a tensor with each of the current model's variables at its support point."""
    return evaluate(_pin(pt.as_tensor(expression), pm.modelcontext(None)))


def _pin(expression: TensorVariable, model: pm.Model) -> TensorVariable:
    free = set(model.free_RVs)
    parents = [x for x in ancestors([expression], blockers=free) if x in free]
    typical = {x: pt.as_tensor(at_typical_values(support_point(x)), dtype=x.dtype) for x in parents}
    return clone_replace(expression, typical, rebuild_strict=False)


def unbounding(variable: TensorVariable) -> Transform | None:
    """PyMC's transform for a ``.dist()``; if it has none, one that scales it."""
    model = pm.modelcontext(None)
    with pm.Model(model=None) as trial:
        trial.register_rv(change_dist_size(variable, (), expand=True), "trial")
    (transform,) = trial.rvs_to_transforms.values()
    if transform is not None or variable.dtype != "float64" or variable.owner.op.ndim_supp:
        return transform
    try:
        many = _pin(change_dist_size(variable, (100,), expand=True), model)
        draws = pm.draw(many, random_seed=0, mode="FAST_COMPILE")
    except NotImplementedError:  # an improper prior has no scale
        return None
    centre = at_typical_values(support_point(variable))
    spread = np.median(np.abs(draws - centre))
    # A start keeps the sign of the centre, as simulators often divide by an input.
    scale = np.where(np.abs(centre) > 1e-3 * spread, np.minimum(spread, np.abs(centre) / 2), spread)
    return Scaled(centre, scale) if np.all(scale > 0) else None
