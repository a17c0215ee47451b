"""A kernel that runs a ``numba.njit`` simulator without going through Python.

It covers the ordinary evaluation only. It raises for a failure, a wrong shape or a step that
needs another try, and its caller then sends the whole batch through Python.
"""

import weakref
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.extending import is_jitted
from pytensor.graph.basic import Apply, Constant

from ..numerics.differences import FULL_DIGITS, plain_quotients, plain_stencil
from ..simulation import ledger
from ..simulation.simulator import UNBOUNDED, Simulator

if TYPE_CHECKING:
    from .op import Simulate

# Source text, because the number and rank of the arguments vary and numba cannot loop over them.
_SOURCE = """
def attempt({inputs}):
    n = len(a0)
    if not ({admissible}):
        raise ValueError
    shape, size = {shape}, {size}
    {before}
    count = blocks * n
    {columns}
    add(RUNS, count)
    {call}
    {after}
"""
_BEFORE_GRADIENT = """edges = ({edges})
    x, limits, blocks = np.empty((edges[-1], n)), np.empty((edges[-1], 2)), edges[-1] + 1
    {gather}
    points = plain_stencil(x, limits)
    if {digits} != FULL_DIGITS or not len(points):
        raise ValueError"""
_AFTER_GRADIENT = """jacobian = np.empty((n * size, len(x)))
    if not plain_quotients(points, values, jacobian):
        raise ValueError
    return values[: n * size], {jacobians}"""
_AFTER_VALUE = """if not all_within(values, -np.inf, np.inf):
        raise ValueError
    return values"""
_TOGETHER = """result = function({arguments})
    if result.shape != (count,) + shape:
        raise ValueError
    values = np.asarray(result.ravel(), np.float64)"""
_ONE_BY_ONE = """values = np.empty(count * size)
    for run in range(count):
        result = function({arguments})
        if np.shape(result) != shape:
            raise ValueError
        {store}"""

#: For each simulator, by source and types, since PyMC compiles one call in several functions.
_compiled: "weakref.WeakKeyDictionary[Simulator, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def inline(op: "Simulate", node: Apply, frozen: bool = False) -> Any:
    """The kernel for a node, or None if its simulator cannot run without Python.

    It is compiled for the types that it will most likely get, with read-only constants if
    they are ``frozen``, as they are within another kernel.
    """
    simulator = op.evaluator.simulator
    method: Any = op.evaluator.method
    if not (is_jitted(simulator.function) and op.is_simple) or method.central:
        return None
    types = tuple(
        numba.typeof(np.empty((1,) * x.ndim, x.dtype)).copy(
            readonly=frozen and isinstance(x, Constant)
        )
        for x in node.inputs
    )
    key, known = (_source(op, method.digits), types), _compiled.setdefault(simulator, {})
    if key not in known:
        known[key] = _compile(simulator, *key)
    return known[key]


def _compile(simulator: Simulator, source: str, types: tuple[Any, ...]) -> Any:
    address = simulator.ledger.cells.ctypes.data
    scope: dict[str, Any] = {
        "np": np,
        "FULL_DIGITS": FULL_DIGITS,
        "plain_stencil": plain_stencil,
        "plain_quotients": plain_quotients,
        "all_within": ledger.all_within,
        "add": ledger.add,
        "RUNS": address + 8 * ledger.RUNS,
        "DIGITS": address + 8 * ledger.DIGITS,
        "function": simulator.function,
        "tile": _tile,
        "put": _put,
    }
    exec(source, scope)
    attempt = numba.njit(scope["attempt"], error_model="numpy")
    try:
        attempt.compile(types)
    except (NumbaError, TypeError):  # it returns a list or a tuple, say
        return None
    # The kernel takes no turns, and a library called through a pointer may keep scratch state.
    calls_out = attempt.overloads[types].library.has_dynamic_globals
    return None if calls_out and not simulator.thread_safe else attempt


def _source(op: "Simulate", digits: int | None) -> str:
    layout, simulator = op.layout, op.evaluator.simulator
    bounds = [simulator.bounds.get(name, UNBOUNDED) for name in layout.names]
    limits = [", ".join(map(repr, pair)).replace("inf", "np.inf") for pair in bounds]
    sizes: dict[str | int, str] = {}
    conditions = ["n > 0"]
    for i, dims in enumerate(layout.inputs):
        conditions.append(f"len(a{i}) == n")
        for axis, dim in enumerate(dims, start=1):
            size = f"a{i}.shape[{axis}]"
            conditions.append(
                f"{size} == {dim if isinstance(dim, int) else sizes.setdefault(dim, size)}"
            )
        if i not in op.wrt and (i in layout.varied or bounds[i] != UNBOUNDED):
            conditions.append(f"all_within(a{i}.ravel(), {limits[i]})")
    shape = [sizes.get(dim, str(dim)) for dim in layout.outputs[0]]

    columns = [f"tile(a{i}, blocks)" for i in range(len(layout.inputs))]
    before, after = "blocks = 1", _AFTER_VALUE
    if op.wrt:
        edges, gather, jacobians = ["0"], [], []
        for j, i in enumerate(op.wrt):
            edges.append(f"{edges[-1]} + " + (f"a{i}.size // n" if layout.inputs[i] else "1"))
            block = f"edges[{j}] : edges[{j + 1}]"
            gather.append(f"put(a{i}, x[{block}], limits[{block}], {limits[i]})")
            columns[i] = f"tile(points[edges[{j}]], 1)"
            if layout.inputs[i]:
                columns[i] = f"points[{block}].T.copy().reshape((count,) + a{i}.shape[1:])"
            jacobians.append(f"jacobian[:, {block}].copy()" if len(op.wrt) > 1 else "jacobian")
        before = _BEFORE_GRADIENT.format(
            edges=", ".join(edges), gather="; ".join(gather), digits=digits or "add(DIGITS, 0)"
        )
        after = _AFTER_GRADIENT.format(jacobians=", ".join(jacobians))

    names = [f"c{i}" for i in range(len(columns))]
    call = _TOGETHER.format(arguments=", ".join(names))
    if not simulator.vectorized:
        each = "for i, value in enumerate(result.flat): values[run * size + i] = value"
        call = _ONE_BY_ONE.format(
            arguments=", ".join(f"{name}[run]" for name in names),
            store=each if shape else "values[run] = result",
        )
    return _SOURCE.format(
        inputs=", ".join(f"a{i}" for i in range(len(columns))),
        admissible=" and ".join(conditions),
        shape=f"({''.join(f'{size},' for size in shape)})",
        size=" * ".join(shape) or "1",
        before=before,
        columns="; ".join(f"{name} = {code}" for name, code in zip(names, columns, strict=True)),
        call=call,
        after=after,
    )


@numba.njit(cache=True)
def _tile(column: np.ndarray, blocks: int) -> np.ndarray:
    source = column.ravel()
    tiled = np.empty((blocks, len(source)), column.dtype)
    for block in range(blocks):
        for i in range(len(source)):
            tiled[block, i] = source[i]
    return tiled.reshape((blocks * len(column),) + column.shape[1:])  # noqa: RUF005


@numba.njit(cache=True)
def _put(column: np.ndarray, x: np.ndarray, limits: np.ndarray, lower: float, upper: float) -> None:
    source = column.ravel().reshape(x.shape[::-1])
    for j in range(len(x)):
        limits[j, 0], limits[j, 1] = lower, upper
        for e in range(x.shape[1]):
            x[j, e] = source[e, j]
