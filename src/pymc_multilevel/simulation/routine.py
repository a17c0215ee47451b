"""The shortcut for the call that a sampler makes all the time.

For a cheap vectorised simulator, sorting out a batch takes longer than running it. A sampler asks
for the same batch again and again with new values, so the sorting is done once. Anything out of
the ordinary goes to the evaluator, together with the runs already made.
"""

import contextvars
import copy
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from ..numerics.differences import plain_quotients, plain_stencil
from .batch import Batch
from .derivatives import Differences, limits_of
from .evaluator import Evaluator
from .ledger import RUNS, add
from .signature import Layout


def split_outputs(
    value: np.ndarray, jacobian: np.ndarray, widths: Sequence[int]
) -> tuple[np.ndarray, ...]:
    """Copies of the outputs and of each argument's columns of the Jacobian."""
    if len(widths) == 1:
        return value.copy(), jacobian.copy()
    outputs, start = [value.copy()], 0
    for width in widths:
        outputs.append(jacobian[:, start : start + width].copy())
        start += width
    return tuple(outputs)


class Routine:
    """Outputs and Jacobians by forward differences, when only the columns ``changing`` change."""

    def __init__(
        self, evaluator: Evaluator, layout: Layout, wrt: tuple[int, ...], changing: Sequence[int]
    ) -> None:
        self.evaluator, self.layout, self.wrt, self.changing = evaluator, layout, wrt, changing
        self.shortcut = lambda columns: None

    def __call__(self, columns: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        return self.shortcut(columns) or self._the_long_way(columns)

    def _the_long_way(self, columns: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        batch, evaluator = Batch(self.layout, columns), self.evaluator
        value, jacobian = evaluator.evaluate(batch, self.wrt)
        assert isinstance(evaluator.method, Differences)
        if (
            len(value)
            and np.isfinite(value).all()
            and evaluator.method.is_plain(evaluator.simulator)
        ):
            self.shortcut = self._prepare(batch)
        return split_outputs(value, jacobian, batch.widths(self.wrt))

    def _prepare(self, batch: Batch) -> Any:
        simulator, wrt, widths = self.evaluator.simulator, self.wrt, batch.widths(self.wrt)
        function, guard, cells = simulator.function, simulator.guard, simulator.ledger.cells
        memory, template = self.evaluator.memories[self.layout], batch.key()
        limits = limits_of(simulator, self.layout, wrt, widths)
        size, count, total = batch.size, len(limits), batch.offsets.item(-1)
        tiled: Any = batch.take(np.tile(np.arange(size), count + 1)).columns
        shape, float64 = (len(tiled[0]), *batch.shapes[0]), np.dtype(np.float64)
        known = [(i, batch.columns[i].shape) for i in self.changing]
        others = [i for i in self.changing if i not in wrt]
        fixed = [(i, column) for i, column in enumerate(tiled) if i not in wrt]
        edges = np.cumsum((0, *widths)).tolist()
        moving = [(i, edges[j], edges[j + 1], tiled[i].ndim > 1) for j, i in enumerate(wrt)]
        only = wrt[0] if count == 1 and tiled[wrt[0]].ndim == 1 else None
        quiet = contextvars.copy_context()  # entering it is ten times faster than np.errstate
        quiet.run(np.seterr, all="ignore")

        def shortcut(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, ...] | None:
            key = template.copy()
            for i, known_shape in known:
                if columns[i].shape != known_shape:
                    return None
                key[i] = columns[i].tobytes()
            for i in others:
                if key[i] != template[i]:
                    return None
            if key == memory.last[0]:
                return None
            if only is not None:
                x = columns[only][None]
            else:
                x = np.empty((count, size))
                for i, start, stop, is_array in moving:
                    x[start:stop] = columns[i].reshape(size, -1).T if is_array else columns[i]
            points, args = plain_stencil(x, limits), tiled.copy()
            if not len(points):
                return None
            for i, column in fixed:
                args[i] = column.copy()
            for i, start, stop, is_array in moving:
                if is_array:
                    args[i] = points[start:stop].T.copy().reshape(tiled[i].shape)
                else:
                    args[i] = points[start].copy()
            value, jacobian = np.empty(total), np.empty((total, count))
            with guard:
                try:
                    result = quiet.copy().run(function, *args)
                except Exception as error:
                    result = error
                if not (
                    type(result) is np.ndarray
                    and result.shape == shape
                    and result.dtype == float64
                    and _finish(points, result, value, jacobian, cells)
                ):
                    value, jacobian = self._resume(columns, result)
            memory.last = key, value, wrt, jacobian
            return split_outputs(value, jacobian, widths)

        return shortcut

    def _resume(self, columns: Sequence[np.ndarray], outcome: Any) -> tuple[np.ndarray, np.ndarray]:
        """Difference the usual way, answering the first call with the outcome in hand."""
        simulator, pending = copy.copy(self.evaluator.simulator), [outcome]
        function = simulator.function

        def replay(*args: Any) -> Any:
            if not pending:
                return function(*args)
            if isinstance(pending.pop(), Exception):
                raise outcome
            return outcome

        replay.__name__, simulator.function = simulator.name, replay
        return self.evaluator.method(simulator, Batch(self.layout, columns), self.wrt, None)


@numba.njit(cache=True)
def _finish(
    points: np.ndarray, result: np.ndarray, value: np.ndarray, jacobian: np.ndarray, cells: Any
) -> bool:
    values = result.ravel()
    if not plain_quotients(points, values, jacobian):
        return False
    for i in range(len(value)):
        value[i] = values[i]
    add(cells[RUNS:].ctypes.data, points.shape[1])
    return True
