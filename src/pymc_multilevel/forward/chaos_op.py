"""The PyTensor Ops of an expansion: two nodes, however many terms it has."""

from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch import numba_funcify
from pytensor.tensor import TensorVariable

from .._compat import register_vectorization
from ..numerics.expansion import Expansion, evaluate, pull_back
from . import graph  # noqa: F401  (it registers the rewrite that turns NaN into zero likelihood)
from .linking import by_address
from .op import PortableOp


class _ExpansionOp(PortableOp):
    __props__ = ("expansion",)

    def __init__(self, expansion: Expansion) -> None:
        self.expansion = expansion

    def __str__(self) -> str:
        return type(self).__name__


class Expand(_ExpansionOp):
    """Outputs (..., outputs) at points (..., inputs); NaN outside the support."""

    may_fail = True

    def make_node(self, x: TensorVariable) -> Apply:
        shape = (*x.type.shape[:-1], len(self.expansion.offset))
        return Apply(self, [x], [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        y, _ = evaluate(_rows(inputs[0]), *self.expansion.arrays)
        storage[0][0] = y.reshape(*inputs[0].shape[:-1], y.shape[1])

    def output_shapes(self, node: Apply, shapes: Any) -> list[Any]:
        return [(*shapes[0][:-1], len(self.expansion.offset))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [ExpandGradient(self.expansion)(inputs[0], cotangents[0])]


class ExpandGradient(_ExpansionOp):
    """The gradient (..., inputs) of the outputs weighted by cotangents (..., outputs)."""

    def make_node(self, x: TensorVariable, cotangents: TensorVariable) -> Apply:
        return Apply(self, [x, cotangents.astype("float64")], [x.type()])

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        gradient = pull_back(*map(_rows, inputs), *self.expansion.arrays)
        storage[0][0] = gradient.reshape(inputs[0].shape)

    def output_shapes(self, node: Apply, shapes: Any) -> list[Any]:
        return [shapes[0]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        advice = "A surrogate has first derivatives only; pmm.fit_laplace gives the curvature."
        return [grad_not_implemented(self, i, x, advice) for i, x in enumerate(inputs)]


def _rows(array: np.ndarray) -> np.ndarray:
    # Always a writable copy in C order, so that each kernel is compiled for one type only.
    return array.copy().reshape(-1, array.shape[-1])


_compiled_rows = by_address(numba.njit(_rows, cache=True))
_evaluate, _pull_back = by_address(evaluate), by_address(pull_back)


@register_vectorization(Expand)
def _expand_together(op: Expand, node: Apply, x: TensorVariable) -> list[TensorVariable]:
    return op.make_node(x).outputs


@register_vectorization(ExpandGradient)
def _pull_together(op: ExpandGradient, node: Apply, *inputs: TensorVariable) -> list[Any]:
    x, cotangents = inputs
    zeros = pt.zeros_like(x[..., :1]) + pt.zeros_like(cotangents[..., :1])
    return op.make_node(x + zeros, cotangents + zeros).outputs


# These shells hold the coefficients, so they get no cache key; the kernels are cached on disk.
@numba_funcify.register(Expand)
def _expand_kernel(op: Expand, **_: Any) -> Any:
    arrays = op.expansion.arrays

    @numba.njit
    def kernel(x: np.ndarray) -> np.ndarray:
        y, _ = _evaluate((_compiled_rows((x,)), *arrays))
        return y.reshape((*x.shape[:-1], y.shape[1]))

    return kernel


@numba_funcify.register(ExpandGradient)
def _gradient_kernel(op: ExpandGradient, **_: Any) -> Any:
    arrays = op.expansion.arrays

    @numba.njit
    def kernel(x: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        rows = _compiled_rows((x,)), _compiled_rows((cotangents,))
        return _pull_back((*rows, *arrays)).reshape(x.shape)

    return kernel
