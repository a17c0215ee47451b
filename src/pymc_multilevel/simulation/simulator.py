"""A user's function together with the rules for running it."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ..errors import SimulatorError
from .batch import Batch, Column, Ragged
from .calls import Reader, describe, evaluate, first_outputs, name_of, read_outputs
from .ledger import FAILURES, RUNS, STORED_FAILURES, Ledger, all_within, increase, record
from .outcome import Failure
from .pool import Pool
from .program import Program
from .runner import Runner, Shapes
from .store import Store
from .task import Job
from .turns import one_at_a_time

_log = logging.getLogger("pymc_multilevel")

#: A program that has failed this often, and never worked, is taken to be set up wrongly.
_HOPELESS = 10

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
        pool: Pool | None = None,
        store: Store | None = None,
    ) -> None:
        self.function, self.vectorized, self.thread_safe = function, vectorized, thread_safe
        self.name = name_of(function)
        self.bounds = {name: _interval(name, pair) for name, pair in (bounds or {}).items()}
        self.ledger, self.store = Ledger(), store
        self.runner: Runner | None = None
        if getattr(function, "runs_elsewhere", False) and vectorized:
            raise ValueError(f"{function!r} makes one run at a time. Leave `vectorized` out.")
        if isinstance(function, Program) and store is not None:
            function.refuse_to_copy(store.path, "The store")
        if pool or store or getattr(function, "runs_elsewhere", False):
            self.runner = Runner(function, Job(vectorized, thread_safe), pool, store)
        self._succeeded = False
        self._last_complaint: str | None = None

    @property
    def runs(self) -> int:
        return self.ledger.cells.item(RUNS)

    @property
    def failures(self) -> int:
        """How many of the runs had no answer."""
        return self.ledger.cells.item(FAILURES)

    @property
    def stored_failures(self) -> int:
        """How many runs were not made because the store has them as failed."""
        return self.ledger.cells.item(STORED_FAILURES)

    @property
    def plain(self) -> bool:
        """Whether running a batch is no more than calling the function in this process."""
        return self.runner is None

    @property
    def guard(self) -> AbstractContextManager[Any]:
        """What to hold while the function runs."""
        return nullcontext() if self.thread_safe else one_at_a_time

    def run(self, batch: Batch, afresh: bool = False) -> np.ndarray:
        """The flat outputs of a batch: NaN for runs that fail or are out of bounds.

        Runs made ``afresh`` are neither looked up in the store nor added to it.
        """
        rows = self.admissible(batch)
        if rows is None:
            return self.run_admissible(batch, afresh)
        values = np.full(batch.offsets[-1], np.nan)
        values[batch.places(rows)] = self.run_admissible(batch.take(rows), afresh)
        return values

    def admissible(self, batch: Batch) -> np.ndarray | None:
        """The rows whose inputs are finite and within bounds; None if all of them are."""
        keep = None
        for position, name in enumerate(batch.layout.names):
            if position in batch.layout.varied or name in self.bounds:
                column, (lower, upper) = batch.columns[position], self.bounds.get(name, UNBOUNDED)
                values = column.values if isinstance(column, Ragged) else column
                if not all_within(values.ravel(), lower, upper):
                    within = _rows_within(column, lower, upper)
                    keep = within if keep is None else keep & within
        return None if keep is None else np.flatnonzero(keep)

    def run_admissible(self, batch: Batch, afresh: bool = False) -> np.ndarray:
        """The flat outputs of a batch whose inputs are known to be admissible."""
        if batch.size == 0:
            return np.empty(0)
        if self.runner is not None:
            values = self.runner.run(self, batch, afresh)
        else:
            errors: list[Exception] = []
            with self.guard:
                values = evaluate(self.function, batch, self.vectorized, errors=errors)
            if failures := record(self.ledger.cells, values, batch.offsets):
                row = np.searchsorted(batch.offsets, np.isnan(values).argmax(), side="right") - 1
                known = len(errors) == failures and (failures == 1 or batch.shapes is not None)
                self._report(batch, int(row), Failure.of(errors[0]) if known else None, failures)
        if not self._succeeded:
            self._require_success(values)
        return values

    def output_shapes(self, one: Batch) -> Shapes | None:
        """The shapes that the outputs of a run turn out to have, whatever its layout says."""
        if self.runner is not None:
            return self.runner.output_shapes(self, one)
        with self.guard:
            outputs = first_outputs(self.function, one, self.vectorized)
        failed = not outputs or not all(np.isfinite(output).all() for output in outputs)
        self.count(one, 1, {0: Failure()} if failed else {})
        return tuple(output.shape for output in outputs) or None

    def count(self, batch: Batch, runs: int, failures: Mapping[int, Failure]) -> None:
        """Note runs that have been made and their failures, by row; with no runs, stored ones."""
        increase(self.ledger.cells, RUNS, runs)
        if failures:
            increase(self.ledger.cells, FAILURES if runs else STORED_FAILURES, len(failures))
            self._report(batch, *next(iter(failures.items())), len(failures))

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

    def _report(self, batch: Batch, row: int, failure: Failure | None, failures: int) -> None:
        total = self.failures + self.stored_failures
        if failure is not None and failure.external:
            self._last_complaint = f"At {describe(batch.inputs(row))}: {failure.reason}"
        if total == failures or len(str(total)) > len(str(total - failures)):
            _log.warning(
                "%s has failed in %d runs so far%s, for instance at %s. Such points have zero "
                "likelihood; `failures` on the ForwardModel holds the count.%s",
                self.name,
                self.failures,
                f", and in {self.stored_failures} that the store has" * (total > self.failures),
                describe(batch.inputs(row)),
                "" if failure is None else f"\n{failure.reason}",
            )

    def _require_success(self, values: np.ndarray) -> None:
        self._succeeded = self.runs > self.failures or not np.isnan(values).all()
        failures = self.failures + self.stored_failures
        if not self._succeeded and failures >= _HOPELESS and self._last_complaint:
            if self.runner is not None:
                self.runner.start_over()
            raise SimulatorError(
                f"{self.name} has failed in all {failures} runs. Check its command, its files "
                f"and what it reads.\n{self._last_complaint}"
            )


def _rows_within(column: Column, lower: float, upper: float) -> np.ndarray:
    values = column.values if isinstance(column, Ragged) else column
    good = np.isfinite(values) & (values >= lower) & (values <= upper)
    good = good.reshape(len(values), -1).all(axis=1)
    if not isinstance(column, Ragged):
        return good
    bad_before = np.append(0, np.cumsum(~good))
    return bad_before[column.starts + column.lengths] == bad_before[column.starts]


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
