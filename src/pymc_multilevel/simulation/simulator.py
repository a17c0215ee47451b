"""A user's function together with the rules for running it."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .batch import Batch, Ragged
from .calls import Reader, describe, evaluate, name_of, read_outputs
from .ledger import FAILURES, Ledger, all_within, record

_log = logging.getLogger("pymc_multilevel")

# One lock for all simulators, as two of them may share scratch state.
_one_at_a_time = threading.RLock()

UNBOUNDED = (-np.inf, np.inf)


class Simulator:
    """Runs batches: keeps within bounds, keeps calls apart, and counts runs and failures."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        vectorized: bool = False,
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        thread_safe: bool = False,
    ) -> None:
        self.function, self.vectorized, self.thread_safe = function, vectorized, thread_safe
        self.name = name_of(function)
        self.bounds = {name: _interval(name, pair) for name, pair in (bounds or {}).items()}
        self.ledger = Ledger()

    @property
    def plain(self) -> bool:
        """Whether running a batch is no more than calling the function in this process."""
        return True

    @property
    def guard(self) -> AbstractContextManager[Any]:
        """What to hold while the function runs."""
        return nullcontext() if self.thread_safe else _one_at_a_time

    def run(self, batch: Batch) -> np.ndarray:
        """The flat outputs of a batch: NaN for runs that fail or are out of bounds."""
        rows = self.admissible(batch)
        if rows is None:
            return self.run_admissible(batch)
        values = np.full(batch.offsets[-1], np.nan)
        values[batch.places(rows)] = self.run_admissible(batch.take(rows))
        return values

    def admissible(self, batch: Batch) -> np.ndarray | None:
        """The rows whose inputs are finite and within bounds; None if all of them are."""
        keep = None
        for position, name in enumerate(batch.layout.names):
            if position in batch.layout.varied or name in self.bounds:
                column, (lower, upper) = batch.columns[position], self.bounds.get(name, UNBOUNDED)
                values = column.values if isinstance(column, Ragged) else column
                if not all_within(values.ravel(), lower, upper):
                    within = np.array([all_within(np.ravel(row), lower, upper) for row in column])
                    keep = within if keep is None else keep & within
        return None if keep is None else np.flatnonzero(keep)

    def run_admissible(self, batch: Batch) -> np.ndarray:
        """The flat outputs of a batch whose inputs are known to be admissible."""
        if batch.size == 0:
            return np.empty(0)
        values = self.call(self.function, batch)
        if failures := record(self.ledger.cells, values, batch.offsets):
            self._report(batch, values, failures)
        return values

    def call(
        self,
        function: Callable[..., Any],
        batch: Batch,
        read: Reader = read_outputs,
        width: int = 1,
    ) -> np.ndarray:
        """Evaluate the simulator, or a function called like it, here and without counting."""
        with self.guard:
            return evaluate(function, batch, self.vectorized, read, width)

    def _report(self, batch: Batch, values: np.ndarray, failures: int) -> None:
        total = int(self.ledger.cells[FAILURES])
        if total == failures or len(str(total)) > len(str(total - failures)):
            row = np.searchsorted(batch.offsets, np.isnan(values).argmax(), side="right") - 1
            _log.warning(
                "%s has failed in %d runs so far, for instance at %s. Such points have zero "
                "likelihood; `failures` on the ForwardModel holds the count.",
                self.name,
                total,
                describe(batch.inputs(int(row))),
            )


def _interval(name: str, pair: Any) -> tuple[float, float]:
    if np.shape(pair) == (2,):
        lower = -np.inf if pair[0] is None else float(pair[0])
        upper = np.inf if pair[1] is None else float(pair[1])
        if lower < upper:
            return lower, upper
    raise ValueError(
        f"The bounds of {name!r} are {pair!r}. Give (lower, upper) with lower below upper, "
        "and None for no bound."
    )


if hasattr(os, "register_at_fork"):  # another thread may hold the lock at the time of a fork
    os.register_at_fork(after_in_child=_one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]
