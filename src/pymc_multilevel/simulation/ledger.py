"""Counts that every thread and process of a job shares."""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

#: The cells of a ledger. FAILURES are among RUNS; STORED_FAILURES were found in a store instead.
#: DIGITS is the simulator's measured precision; 0 until it is measured.
RUNS, FAILURES, STORED_FAILURES, DIGITS = range(4)


class Ledger:
    """Integers in a memory-mapped file, so that they survive both fork and spawn."""

    def __init__(self, path: str | None = None, cells: tuple[int, ...] = (0, 0, 0, 0)) -> None:
        if path is None or not os.path.exists(path):  # unpickled after its owner ended
            descriptor, path = tempfile.mkstemp(prefix="pymc-multilevel-")
            with os.fdopen(descriptor, "wb") as file:
                file.write(np.array(cells, dtype=np.int64).tobytes())
            weakref.finalize(self, _remove, path, os.getpid())
        self._path = path
        self.cells = np.asarray(np.memmap(path, dtype=np.int64, mode="r+"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self._path, tuple(self.cells.tolist()))


@intrinsic
def add(typing_context: Any, address: Any, amount: Any) -> Any:
    """Atomically add to the integer at an address, and return its old value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], args[1].type.as_pointer())
        return builder.atomic_rmw("add", pointer, args[1], "monotonic")

    return numba.int64(numba.int64, numba.int64), emit


@numba.njit(cache=True)
def record(cells: np.ndarray, values: np.ndarray, offsets: np.ndarray) -> int:
    """Count a batch, blank every run that is not wholly finite, and return how many are not."""
    failures = 0
    if not all_within(values, -np.inf, np.inf):
        for run in range(len(offsets) - 1):
            outputs = values[offsets[run] : offsets[run + 1]]
            if not all_within(outputs, -np.inf, np.inf):
                outputs[:] = np.nan
                failures += 1
        add(cells[FAILURES:].ctypes.data, failures)
    add(cells[RUNS:].ctypes.data, len(offsets) - 1)
    return failures


@numba.njit(cache=True)
def increase(cells: np.ndarray, cell: int, amount: int) -> None:
    """Add to one count."""
    add(cells[cell:].ctypes.data, amount)


@numba.njit(cache=True)
def all_within(values: np.ndarray, lower: float, upper: float) -> bool:
    """Whether every element of a vector is finite and within the bounds."""
    within = True
    for i in range(len(values)):
        within &= (values[i] >= lower) & (values[i] <= upper) & (abs(values[i]) < np.inf)
    return within


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.remove(path)
