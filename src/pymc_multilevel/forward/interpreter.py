"""Evaluating a graph with NumPy, for when compiling it would take longer than all its calls."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor import scalar
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MissingInputError
from pytensor.tensor.elemwise import Elemwise

#: PyTensor's own Python code does these element by element, which is a hundred times slower.
_ELEMENTWISE: dict[type, Callable[..., Any]] = {
    scalar.Add: lambda *terms: functools.reduce(np.add, terms),
    scalar.Mul: lambda *factors: functools.reduce(np.multiply, factors),
    scalar.Cast: np.asarray,
    scalar.Identity: np.asarray,
    scalar.Reciprocal: np.reciprocal,
    scalar.Second: lambda like, x: np.broadcast_arrays(like, x)[1].copy(),
    scalar.Clip: lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    scalar.Softplus: lambda x: np.logaddexp(0, x),
    scalar.Log1mexp: lambda x: np.where(x < -0.69, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
}


class Interpreter:
    """A function from arrays for ``inputs`` to a list of arrays.

    The graph is taken as it is. As in PyMC, invalid parameters give a log-density of -inf. Random
    variables repeat their draws, unless their generators are among the inputs.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> x = pt.vector()
    >>> Interpreter([x], [(2 * x).sum()])(np.ones(3))
    [array(6.)]
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        nodes = list(toposort(outputs, blockers=inputs))
        last_use = {x: node for node in nodes for x in node.inputs}
        self.roots = [x for x in [*last_use, *outputs] if not x.owner and x not in self.inputs]
        if missing := [x for x in self.roots if not isinstance(x, Constant | SharedVariable)]:
            raise MissingInputError(f"{missing[0]} has no value. Make it a variable of the model.")
        last_use.update(dict.fromkeys(outputs))
        self.steps = [
            (node, _function(node), {x for x in node.inputs if last_use[x] is node})
            for node in nodes
        ]

    @np.errstate(all="ignore")
    def __call__(self, *arrays: Any) -> list[Any]:
        values = {x: x.data if isinstance(x, Constant) else x.get_value() for x in self.roots}
        for x, value in zip(self.inputs, arrays, strict=True):
            values[x] = np.asarray(value, x.dtype) if hasattr(x, "dtype") else value
        for node, function, spent in self.steps:
            values.update(zip(node.outputs, function(*map(values.get, node.inputs)), strict=True))
            for x in spent:
                del values[x]
        return [values[x] for x in self.outputs]


def evaluate(graph: Variable) -> np.ndarray:
    """The value of a graph of constants and data."""
    return np.array(Interpreter([], [graph])()[0])


def _function(node: Apply) -> Callable[..., Sequence[Any]]:
    op = node.op
    if isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf:
        return lambda x, *conditions: [np.where(all(conditions), x, -np.inf)]
    if isinstance(op, Elemwise) and (function := _array_function(op.scalar_op)):
        dtype = np.dtype(node.outputs[0].dtype)
        # NumPy would take the logarithm of a small integer in half precision.
        wide = dtype if dtype.kind == "f" and not isinstance(op.scalar_op, scalar.Switch) else None
        return lambda *xs: [np.asarray(function(*[np.asarray(x, wide) for x in xs]), dtype)]

    cells: dict[Variable, list[Any]] = {x: [None] for x in [*node.inputs, *node.outputs]}
    thunk = op.make_thunk(node, cells, {x: [x in node.inputs] for x in cells}, [], impl="py")

    def call(*xs: Any) -> list[Any]:
        for x, value in zip(node.inputs, xs, strict=True):
            cells[x][0] = value
        try:
            thunk()
            return [cells[x][0] for x in node.outputs]
        finally:
            for cell in cells.values():
                cell[0] = None

    return call


@functools.cache
def _resolve(name: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(name if "." in name else f"numpy.{name}")


def _array_function(op: Any) -> Callable[..., Any] | None:
    name, inputs, outputs = getattr(op, "nfunc_spec", None) or (None, None, None)
    return _ELEMENTWISE.get(type(op)) or (
        _resolve(name) if (inputs, outputs) == (op.nin, 1) else None
    )
