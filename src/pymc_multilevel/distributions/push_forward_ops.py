"""Ops around the array code of `PushForward`. None of them runs a simulator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_undefined
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch import numba_funcify

from ..forward.backends import python_kernel
from ..forward.op import PortableOp
from ..numerics import quantiles, turning


class _ArrayOp(PortableOp):
    """An Op whose float outputs have the shapes of the inputs at the positions ``like``."""

    like: Sequence[int]

    def function(self, *arrays: np.ndarray) -> Any:
        raise NotImplementedError

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(x) for x in inputs]
        outputs = [pt.tensor(dtype="float64", shape=tensors[i].type.shape) for i in self.like]
        return Apply(self, tensors, outputs)

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[i] for i in self.like]

    def compute(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        # Copies are C-ordered and writable, so each numba kernel is compiled only once.
        result = self.function(*[x.copy() for x in inputs])
        return result if isinstance(result, tuple) else (result,)

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        for cell, output in zip(storage, self.compute(inputs), strict=True):
            cell[0] = output


@numba_funcify.register(_ArrayOp)
def _kernel(op: _ArrayOp, node: Apply, **_: Any) -> Any:
    return python_kernel(op.compute, node)


class LogDensity(_ArrayOp):
    """A ``log_density`` from `numerics`. Its last inputs, weights and groups, have no gradient."""

    __props__ = ("function", "gradient")
    like = (-1,)

    def __init__(self, function: Callable[..., Any], gradient: Callable[..., Any]) -> None:
        self.function, self.gradient = function, gradient  # type: ignore[method-assign]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True]] * (len(node.inputs) - 2) + [[False]] * 2

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        gradients = _Pullback(self.gradient, len(inputs) - 2)(*inputs, *outputs, *cotangents)
        return [*gradients, DisconnectedType()(), DisconnectedType()()]


class _Pullback(_ArrayOp):
    __props__ = ("function", "like")

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        self.function, self.like = function, range(count)  # type: ignore[method-assign]


class _Turning(_ArrayOp):
    __props__ = ("solve", "steepest", "lead")

    def __init__(self, solve: tuple[int, ...], steepest: bool, lead: int | None) -> None:
        self.solve, self.steepest, self.lead = solve, steepest, lead
        self.settings = np.array(solve), steepest, -1 if lead is None else lead


class Turn(_Turning):
    """`turning.turn`. The first input, which has the output's shape, is not read."""

    like = (0,)

    def function(self, *arrays: np.ndarray) -> np.ndarray:
        return turning.turn(arrays[1], arrays[2], *self.settings)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False], [True]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        gradient = _TurnBack(self.solve, self.steepest, self.lead)(*inputs[1:], *cotangents)
        return [DisconnectedType()(), DisconnectedType()(), gradient]


class _TurnBack(_Turning):
    like = (1,)

    def function(self, *arrays: np.ndarray) -> np.ndarray:
        return turning.pullback(arrays[0], arrays[1], arrays[2], *self.settings)


class Quantile(_ArrayOp):
    """`quantiles.quantile`. The first input, which has the output's shape, is not read."""

    __props__ = ("family",)
    like = (0,)

    def __init__(self, family: str) -> None:
        self.family = family

    def function(self, *arrays: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(quantiles.quantile(self.family, *arrays[1:]))

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]] + [[True]] * (len(node.inputs) - 1)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        gradients = [DisconnectedType()()]
        for position, x in enumerate(inputs[1:]):
            terms = cotangents[0] * _Slope(self.family, position)(*outputs, *inputs[1:])
            terms = terms.sum(axis=0) if position else terms
            gradients.append(terms.sum(axis=-1, keepdims=True) if x.broadcastable[-1] else terms)
        return gradients


class _Slope(_ArrayOp):
    __props__ = ("family", "position")
    like = (0,)

    def __init__(self, family: str, position: int) -> None:
        self.family, self.position = family, position

    def function(self, *arrays: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(quantiles.quantile_slope(self.family, self.position, *arrays))


class FreshScores(_ArrayOp):
    """New normal scores, shaped like the input, at each evaluation.

    PyMC allows no random variable in a log-density, so this Op holds its own generator.
    """

    like = (0,)

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def function(self, *arrays: np.ndarray) -> np.ndarray:
        return self.rng.standard_normal(arrays[0].shape)

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False


class WithoutGradient(_ArrayOp):
    """Passes on a random log-density. NUTS would be wrong on it, so it has no gradient."""

    __props__ = ()
    like = (0,)

    def function(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        advice = "With fresh=True the likelihood is random. Use pm.Metropolis or pm.sample_smc."
        return [grad_undefined(self, 0, inputs[0], advice)]
