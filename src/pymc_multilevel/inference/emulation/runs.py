"""The simulator runs of one job: within a budget, and kept for a second attempt."""

import hashlib
import pickle
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import SimulatorError
from ...simulation.batch import Batch
from ...simulation.calls import describe
from ...simulation.ledger import FAILURES, RUNS, STORED_FAILURES
from ...simulation.simulator import Simulator


class OutOfRuns(Exception):
    """The next batch would pass the budget. Its argument is the least that would do."""


@dataclass
class _Attempt:
    """What an unfinished job leaves with a simulator. The same seed asks for the same batches."""

    seed: int
    batches: dict[bytes, np.ndarray] = field(default_factory=dict)
    witness: tuple[Batch, np.ndarray] | None = None


_unfinished: weakref.WeakKeyDictionary[Simulator, _Attempt] = weakref.WeakKeyDictionary()


class Runs:
    """Runs batches for a job. Batches from an unfinished attempt are free."""

    def __init__(
        self, counts: Mapping[Simulator, np.ndarray], limit: int, random_seed: Any
    ) -> None:
        """``counts`` holds each simulator's ledger as it was when the job began."""
        self.simulators, self._before, self.limit = list(counts), counts, limit
        earlier = [_unfinished[s].seed for s in self.simulators if s in _unfinished]
        fresh = int(np.random.default_rng(random_seed).integers(2**63))
        self.seed = earlier[0] if earlier and random_seed is None else fresh
        for simulator in self.simulators:
            attempt = _unfinished.setdefault(simulator, _Attempt(self.seed))
            attempt.seed = self.seed
        self.resumed = any(_unfinished[s].batches for s in self.simulators)
        self._vetted: set[Simulator] = set()

    @property
    def spent(self) -> int:
        return self._total(RUNS)

    @property
    def failures(self) -> int:
        return self._total(FAILURES) + self._total(STORED_FAILURES)

    def afford(self, runs: int) -> None:
        if self.spent + runs > self.limit:
            raise OutOfRuns(self.spent + runs)

    def expect(self, runs: int) -> None:
        """Stop before a stage that cannot be finished, unless its runs may have been made."""
        self.afford(0 if self.resumed else runs)

    def __call__(self, simulator: Simulator, batch: Batch) -> np.ndarray:
        attempt = _unfinished[simulator]
        if simulator not in self._vetted and attempt.witness is not None:
            self._vetted.add(simulator)
            if not self._repeats(simulator, *attempt.witness):  # it was edited in between
                attempt.batches, attempt.witness = {}, None
                self._vetted.remove(simulator)
        key = hashlib.blake2b(pickle.dumps((batch.layout.names, batch.key()))).digest()
        if key not in attempt.batches:
            self.afford(batch.size)
            values = simulator.run(batch)
            if simulator not in self._vetted:
                attempt.witness = self._vet(simulator, batch, values)
            attempt.batches[key] = values
        return attempt.batches[key]

    def finish(self) -> None:
        for simulator in self.simulators:
            _unfinished.pop(simulator, None)

    def _vet(
        self, simulator: Simulator, batch: Batch, values: np.ndarray
    ) -> tuple[Batch, np.ndarray] | None:
        """Run a few rows again, and refuse a simulator that answers differently."""
        rows = batch.answered(values)
        if not len(rows):
            return None
        rows = np.unique(rows[[0, len(rows) // 2, -1]])
        witness = batch.take(rows), values[batch.places(rows)]
        if not self._repeats(simulator, *witness):
            inputs = witness[0].inputs(0)
            raise SimulatorError(
                f"{simulator.name} is not deterministic: it answered differently for the same "
                f"inputs, such as {describe(inputs)}. Fix its random seed, or make the random "
                "quantity an input with a prior.",
                inputs,
            )
        self._vetted.add(simulator)
        return witness

    def _repeats(self, simulator: Simulator, batch: Batch, values: np.ndarray) -> bool:
        self.afford(batch.size)
        # Parallel sums may differ in their last digits.
        return np.allclose(
            simulator.run(batch, afresh=True), values, 1e-6, 1e-9 * np.abs(values).max()
        )

    def _total(self, cell: int) -> int:
        return sum(int(s.ledger.cells[cell] - before[cell]) for s, before in self._before.items())
