"""Batches that go through a store, to workers, or both."""

import dataclasses
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np

from ..errors import SimulatorError
from .batch import Batch
from .calls import describe, name_of
from .fingerprint import Fingerprint
from .outcome import Failure, Outcome
from .parcel import Parcel
from .pool import Pool
from .records import encode
from .shelf import Shelf
from .store import Store
from .task import Job, make_runs

_log = logging.getLogger("pymc_multilevel")

#: How often a stored run is tried before its having no answer now counts as a change.
_CHECKS = 3
#: How many of the latest runs are searched for one with inputs of the same shapes.
_RECENT = 256

Shapes = tuple[tuple[int, ...], ...]


class Host(Protocol):
    """The simulator that a runner works for."""

    def admissible(self, batch: Batch) -> np.ndarray | None: ...
    def count(self, batch: Batch, runs: int, failures: Mapping[int, Failure]) -> None: ...


class Runner:
    """Looks runs up, has the others made, and keeps them. It follows changes to the function."""

    def __init__(
        self, function: Callable[..., Any], job: Job, pool: Pool | None, store: Store | None
    ) -> None:
        self.function, self.job, self.pool, self.store = function, job, pool, store
        self._seen: tuple[str, str] | None = None
        #: Runs that the store could not take, as when the disk was full.
        self._unsaved: list[tuple[Shelf, Batch, Outcome]] = []
        #: The keys of the failures that have been counted.
        self._failed: set[bytes] = set()
        #: In a copy, the fingerprint of the original, by the state in which it arrived.
        self._inherited: dict[tuple[str, str], str] = {}
        self._has_run = False
        self._process: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        glance, shelf = Fingerprint(self.function, glance=True), self.job.shelf
        # Pickling rebuilds classes, which changes the fingerprint. Unless some of the code will be
        # imported afresh, the copy is the same simulator all the same, as in a spawned chain.
        same = shelf and glance.state == self._seen and glance.modules <= {"__main__"}
        heirloom = (shelf.fingerprint, glance.files) if shelf and same else None
        job = dataclasses.replace(self.job, parcel=Parcel(""), shelf=None)
        fresh = {"job": job, "_seen": None, "_process": None, "_lock": None}
        return vars(self) | fresh | {"_inherited": heirloom}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_inherited"]:
            fingerprint, files = state["_inherited"]
            self._inherited = {(Fingerprint(self.function).memory, files): fingerprint}
        else:
            self._inherited = {}

    def run(self, host: Host, batch: Batch, afresh: bool = False) -> np.ndarray:
        """The flat outputs of a batch. Runs made ``afresh`` go past the store."""
        values = np.full(batch.offsets[-1], np.nan)
        with self._current(host) as stored:
            job = dataclasses.replace(stored, shelf=None) if afresh else stored
            first = rows = np.arange(batch.size)
            if job.shelf is not None:
                records = encode(batch)
                found = job.shelf.find(batch, records)
                values[batch.places(found.rows)] = found.values
                # A stored failure costs no run, but it shapes the posterior all the same.
                news = {records[row].key: row for row in found.failures}
                news = {key: row for key, row in news.items() if key not in self._failed}
                host.count(batch, 0, {row: found.failures[row] for row in news.values()})
                self._failed.update(news)
                seen: dict[bytes, int] = {}
                first = np.array([seen.setdefault(r.key, row) for row, r in enumerate(records)])
                new = first == rows
                new[found.rows] = False
                rows = rows[new]
            wanted = batch.take(rows)

            def deliver(outcome: Outcome) -> None:
                values[batch.places(rows[outcome.rows])] = outcome.values
                self._count(host, wanted, outcome)
                self._keep(job.shelf, wanted, outcome)

            if len(rows):
                self._make(job, wanted, deliver)
        return values if job.shelf is None else values[batch.places(first)]

    def output_shapes(self, host: Host, one: Batch) -> Shapes | None:
        """The shapes of a run's outputs: from a stored run like it, or else by making it."""
        with self._current(host) as job:
            for other, _ in itertools.islice(job.shelf.latest() if job.shelf else (), _RECENT):
                if _kind(other) == _kind(one):
                    return tuple(other.shapes)
            outcome = self._try(host, one)
            if outcome.shapes is not None and not outcome.failures:
                layout = dataclasses.replace(one.layout, outputs=outcome.shapes)
                self._keep(job.shelf, Batch(layout, one.columns), outcome)
            return outcome.shapes

    def start_over(self) -> None:
        """Put the failures down to the set-up: make them again, and check the store again."""
        if self.store is not None:
            self.store.retry_failures()
            self.job, self._seen = dataclasses.replace(self.job, shelf=None), None

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()
        if self.store is not None:
            self._flush()
            self.store.database.close()

    @contextmanager
    def _current(self, host: Host) -> Iterator[Job]:
        """The job for the function as it is now. What it changes as it runs is its own affair."""
        if self.pool is None and self.store is None:  # nothing holds on to its old state
            yield self.job
            return
        if self._process != os.getpid():
            self._lock, self._active, self._process = threading.RLock(), 0, os.getpid()
        with self._lock:
            self._flush()
            if not self._active or self._seen is None:
                glance = Fingerprint(self.function, glance=True)
                if glance.state != self._seen:
                    self._renew(host)
                    self._seen = glance.state
            self._active += 1
        try:
            yield self.job
        finally:
            with self._lock:
                self._active -= 1
                if self._has_run and self._seen and not self._active:
                    self._has_run = False
                    self._seen = Fingerprint(self.function, glance=True).memory, self._seen[1]

    def _renew(self, host: Host) -> None:
        if self.pool is not None:
            self.job = dataclasses.replace(self.job, parcel=Parcel.of(self.function))
        if self.store is None:
            return
        label, shelf = self.store.label, self.job.shelf
        if label is None:
            now = Fingerprint(self.function)
            fingerprint = self._inherited.get(now.state, str(now))
        else:
            fingerprint = str(label)
        if shelf is None or shelf.fingerprint != fingerprint or (label and self._seen):
            checks: list[tuple[Batch, Outcome]] = []
            name, holds = name_of(self.function), partial(self._spot_check, host, checks)
            shelf = self.store.shelf = Shelf.choose(self.store.database, name, fingerprint, holds)
            self.job = dataclasses.replace(self.job, shelf=shelf)
            for batch, outcome in checks:
                self._keep(shelf, batch, outcome)

    def _spot_check(self, host: Host, checks: list[tuple[Batch, Outcome]], shelf: Shelf) -> bool:
        """Make a stored run again, in case something that the fingerprint cannot see changed."""
        stored = itertools.chain(shelf.latest(), shelf.latest(failed=True))
        allowed = (run for run in stored if host.admissible(run[0]) is None)
        recent = list(itertools.islice(allowed, 8))
        if not recent:
            return True
        # Outputs of zero would survive most changes.
        one, old = next((run for run in recent if np.nan_to_num(run[1]).any()), recent[0])
        for _ in range(_CHECKS):
            try:
                outcome = self._try(host, one)
            except SimulatorError as error:
                error.add_note(f"This run was to check those in {shelf.database.path}.")
                raise
            if _agrees(outcome, old):
                return True
            if not outcome.failures:
                if outcome.shapes == tuple(one.shapes):
                    checks.append((one, outcome))
                break
        _log.warning(
            "%s no longer gives the answer that %s holds for %s. It has changed, or is random. "
            "The runs stored with that one are kept, but not used.",
            *(shelf.name, shelf.database.path, describe(one.inputs(0))),
        )
        return False

    def _make(self, job: Job, batch: Batch, deliver: Callable[[Outcome], None]) -> None:
        self._has_run = True
        # A program or a server shares nothing between calls, so an executor's threads may overlap.
        safe = job.thread_safe or getattr(self.function, "runs_elsewhere", False)
        if not self.pool or not self.pool.run(
            dataclasses.replace(job, thread_safe=safe), batch, deliver
        ):
            for outcome in make_runs(self.function, job, batch):
                deliver(outcome)

    def _try(self, host: Host, one: Batch) -> Outcome:
        """Make one run past the store, and take its outputs in whatever shapes they come."""
        outcomes: list[Outcome] = []
        self._make(dataclasses.replace(self.job, trial=True, shelf=None), one, outcomes.append)
        self._count(host, one, outcomes[0])
        return outcomes[0]

    def _count(self, host: Host, batch: Batch, outcome: Outcome) -> None:
        host.count(batch, len(outcome.rows), outcome.failures)
        if self.store is not None and outcome.failures:
            self._failed.update(r.key for r in encode(batch.take(np.array(list(outcome.failures)))))

    def _keep(self, shelf: Shelf | None, batch: Batch, outcome: Outcome) -> None:
        if shelf is not None and not outcome.saved:
            self._unsaved.append((shelf, batch, outcome))
            self._flush()

    def _flush(self) -> None:
        if self._unsaved:
            with self._lock:
                while self._unsaved:
                    shelf, batch, outcome = self._unsaved[0]
                    shelf.add(batch, outcome)
                    del self._unsaved[0]


def _agrees(outcome: Outcome, old: np.ndarray) -> bool:
    if outcome.failures or len(outcome.values) != len(old):
        return bool(outcome.failures and np.isnan(old).all())
    return np.allclose(outcome.values, old, rtol=1e-11, atol=1e-14 * np.abs(old).max(initial=0))


def _kind(one: Batch) -> Any:
    """What the shapes of a run's outputs are taken to follow from."""
    shapes = {name: np.shape(value) for name, value in one.inputs(0).items()}
    return shapes, one.layout.keys, len(one.layout.outputs)
