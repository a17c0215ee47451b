"""One batch on an executor: in chunks, with another try for those whose worker is lost."""

import dataclasses
import math
import queue
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from ..errors import SimulatorError
from .batch import Batch, Ragged
from .calls import describe
from .outcome import Outcome
from .parcel import Parcel
from .processes import TICK
from .task import Job, perform

#: A chunk of fewer seconds drowns in overhead.
_BRIEF = 0.005
#: How often a run may lose its worker.
_LIVES = 3
#: A parcel of more bytes is sent only to workers that ask for it.
_BULKY = 2**16
_MAX_TASKS = 10_000


@dataclasses.dataclass
class Pace:
    """How long a run has lately taken, in seconds."""

    seconds: float = math.inf


class Spread:
    """Sends out a batch, and hands each outcome to ``deliver`` as it comes back.

    ``capacity`` says how many tasks the executor runs at once. After an error, a ``patient`` one
    lets the runs that are under way finish.
    """

    def __init__(
        self,
        executor: Any,
        capacity: Callable[[], int],
        pace: Pace,
        job: Job,
        batch: Batch,
        deliver: Callable[[Outcome], None],
        patient: bool,
    ) -> None:
        self.executor, self.capacity, self.pace, self.job = executor, capacity, pace, job
        self.slots = capacity()
        self.batch, self.deliver, self.patient = batch, deliver, patient
        bulky = len(job.parcel.by_name) + len(job.parcel.by_value) > _BULKY
        self.light = dataclasses.replace(job, parcel=Parcel(job.parcel.key)) if bulky else job
        self.waiting = deque([(np.arange(batch.size), self.light)])
        self.running: dict[Future[Any], np.ndarray] = {}
        self.ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self.losses: Counter[int] = Counter()
        self.error: Exception | None = None

    def run(self, check: Callable[[], None]) -> None:
        """``check`` is called all along, and raises to give up."""
        window, heard, asked = 2 * self.slots, time.monotonic(), time.monotonic()
        try:
            while self.running or self.waiting:
                check()
                if time.monotonic() - asked > 1:  # a cluster may have grown, or been closed
                    self.slots, asked = self.capacity(), time.monotonic()
                    window = max(window, 2 * self.slots)
                try:
                    while self.waiting and len(self.running) < window:
                        self._send()
                    self._receive(self.ended.get(timeout=TICK))
                    heard = time.monotonic()
                except queue.Empty:
                    # Slow runs need no chunks, and a cluster that scales needs to see them all.
                    if time.monotonic() - heard > 1:
                        window, heard = min(2 * window, _MAX_TASKS), time.monotonic()
                except Exception as error:
                    if not self.patient:
                        raise
                    self.error = self.error or error
                    # Dask cancels a task even if it has started, so the oldest are left alone.
                    for future in list(self.running)[self.slots :]:
                        future.cancel()
                if self.error:
                    self.waiting.clear()
        finally:
            for future in reversed(self.running):
                getattr(self.executor, "kill", lambda future: future.cancel())(future)
        if self.error:
            raise self.error

    def _send(self) -> None:
        rows, job = self.waiting.popleft()
        size = math.ceil(self.batch.size / self.slots)
        if not job.vectorized:
            seconds = max(self.pace.seconds, 1e-7)
            # Chunks shrink towards the end, so that the workers finish together.
            share = min(max(len(rows) / self.slots / 2, _BRIEF / seconds), job.span / seconds)
            size = max(min(size, int(share)), 1)
        if len(rows) > size:
            self.waiting.appendleft((rows[size:], job))
        chunk = self.batch.take(rows[:size])
        chunk.columns = [Ragged.of(list(c)) if isinstance(c, Ragged) else c for c in chunk.columns]
        try:
            future = self.executor.submit(perform, job, chunk)
        except Exception as error:
            raise SimulatorError(
                f"The executor takes no more runs ({_summary(error)}). It was shut down, or a "
                "worker crashed. Give the ForwardModel a new one; `workers=` replaces lost "
                "workers by itself."
            ) from error
        self.running[future] = rows[:size]
        future.add_done_callback(self.ended.put)

    def _receive(self, future: Future[Any]) -> None:
        rows = self.running.pop(future)
        try:
            outcome = future.result()
        except (Exception, SystemExit) as error:
            self._retry(rows, error)
            return
        if outcome is None:
            self.waiting.appendleft((rows, self.job))
            return
        if len(outcome.rows) < len(rows):
            self.waiting.appendleft((np.delete(rows, outcome.rows), self.light))
        if len(outcome.rows):
            self.pace.seconds = float(outcome.seconds.mean())
            self.deliver(outcome.within(rows))
        if outcome.error is not None:
            raise outcome.error

    def _retry(self, rows: np.ndarray, error: BaseException) -> None:
        if len(rows) == 1:
            self.losses[rows[0]] += 1
            if self.losses[rows[0]] == _LIVES:
                inputs = self.batch.inputs(rows[0])
                raise SimulatorError(
                    f"A run lost its worker {_LIVES} times ({_summary(error)}).\n"
                    f"Inputs: {describe(inputs)}\nIf the simulator crashes or runs out of memory "
                    "there, mend it or set `bounds`. As a pmm.Program, a crash is a failed run.",
                    inputs,
                ) from error
        halves = np.array_split(rows, min(len(rows), 2))
        self.waiting.extendleft((half, self.job) for half in reversed(halves))


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
