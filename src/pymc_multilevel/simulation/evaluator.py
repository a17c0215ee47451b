"""Values and Jacobians of batches, without running the last point twice."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .batch import Batch
from .derivatives import Differences, Method
from .fingerprint import quick_look
from .signature import Layout
from .simulator import Simulator

_NO_JACOBIAN = np.empty((0, 0))


class Memory:
    """The last point evaluated: its key, outputs, differentiated arguments and Jacobian."""

    last: tuple[list[Any], np.ndarray, tuple[int, ...], np.ndarray] = (
        [],
        np.empty(0),
        (),
        _NO_JACOBIAN,
    )


class Evaluator:
    """A simulator and its method of differentiation."""

    def __init__(self, simulator: Simulator, method: Method) -> None:
        self.simulator, self.method = simulator, method
        self.memories: defaultdict[Layout, Memory] = defaultdict(Memory)
        self._seen: str | None = None
        # What a program, a server or a worker depends on cannot all be seen from here.
        self._visible = simulator.plain

    def __reduce__(self) -> tuple[Any, ...]:
        return Evaluator, (self.simulator, self.method)

    def forget_if_changed(self) -> None:
        """Forget the last points, unless the function is seen to be as it was."""
        before = self._seen
        if self._look() is None or self._seen != before:
            for memory in list(self.memories.values()):
                memory.last = Memory.last

    @contextmanager
    def up_to_date(self) -> Iterator[None]:
        """For a call by the user. What the function changes as it runs is its own affair."""
        self.forget_if_changed()
        yield
        self._look()

    def evaluate(self, batch: Batch, wrt: tuple[int, ...] = ()) -> tuple[np.ndarray, np.ndarray]:
        """The flat outputs, and their Jacobian in the arguments ``wrt``. Do not write to them."""
        memory, key, value = self.memories[batch.layout], batch.key(), None
        last_key, last_value, last_wrt, last_jacobian = memory.last
        if key == last_key:
            if not wrt or wrt == last_wrt:
                return last_value, last_jacobian
            value = last_value
        if wrt:
            value, jacobian = self._differentiate(self.method, batch, wrt, value)
        else:
            value, jacobian = self.simulator.run(batch), _NO_JACOBIAN
        memory.last = key, value, wrt, jacobian
        return value, jacobian

    def gradient_error(self, batch: Batch, wrt: tuple[int, ...]) -> dict[str, float]:
        """For each argument, the relative distance of its derivative from central differences."""
        value, jacobian = self.evaluate(batch, wrt)
        # Central differences are compared with a longer step of their own kind.
        digits = self.method.digits if isinstance(self.method, Differences) else None
        _, reference = self._differentiate(
            Differences(True, digits, stretch=1.7), batch, wrt, value
        )
        errors, edges = {}, np.cumsum((0, *batch.widths(wrt)))
        for position, start, stop in zip(wrt, edges, edges[1:], strict=False):
            own, other = jacobian[:, start:stop], reference[:, start:stop]
            size = np.linalg.norm(other) or np.linalg.norm(own) or 1.0
            error = np.linalg.norm(own - other) / size if np.isfinite(value).any() else np.nan
            errors[batch.layout.names[position]] = float(error)
        return errors

    def _look(self) -> str | None:
        self._seen = quick_look(self.simulator.function) if self._visible else None
        self._visible = self._seen is not None
        return self._seen

    def _differentiate(
        self, method: Method, batch: Batch, wrt: tuple[int, ...], value: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = self.simulator.admissible(batch) if batch.size else np.arange(0)
        if rows is None:
            return method(self.simulator, batch, wrt, value)
        values = np.full(batch.offsets[-1], np.nan)
        jacobian = np.zeros((len(values), sum(batch.widths(wrt))))
        if len(rows):
            places = batch.places(rows)
            known = None if value is None else value[places]
            values[places], jacobian[places] = method(self.simulator, batch.take(rows), wrt, known)
        return values, jacobian
