"""The work that is done for some runs, here or in a worker. It imports little, to start fast."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from ..errors import SimulatorError
from .batch import Batch
from .calls import evaluate, first_outputs
from .outcome import Failure, Outcome
from .parcel import Parcel
from .processes import listen
from .records import encode
from .shelf import Shelf
from .turns import as_worker, one_at_a_time


@dataclass(frozen=True)
class Job:
    """How runs are to be made."""

    vectorized: bool
    thread_safe: bool
    parcel: Parcel = Parcel("")  # noqa: RUF009
    #: Where a worker writes each run as it ends.
    shelf: Shelf | None = None
    #: The seconds that a chunk of runs is meant to take. A worker hands back what it has at twice.
    span: float = 1.0
    #: The one run is a trial, whose outputs may have any shape.
    trial: bool = False


def make_runs(function: Callable[..., object], job: Job, batch: Batch) -> Iterator[Outcome]:
    """Run a batch in this thread, and give the outcome of each call as it ends."""
    rows, check = np.arange(batch.size), listen()
    for part in [rows] if job.vectorized else rows[:, None]:
        with nullcontext() if job.thread_safe else one_at_a_time:
            check()
            outcome = _call(function, job, batch.take(part))
        yield outcome.within(part)


@as_worker()
def perform(job: Job, batch: Batch) -> Outcome | None:
    """A worker's task: the leading runs of a batch. None asks for the whole parcel."""
    parts = [Outcome(saved=True)]
    try:
        if (function := job.parcel.open()) is None:
            return None
        rows, start = np.arange(batch.size), time.monotonic()
        if job.shelf is not None:  # a worker that was lost may have made some of them
            parts.append(job.shelf.find(batch, encode(batch)))
            rows = np.delete(rows, parts[-1].rows)
        for outcome in make_runs(function, job, batch.take(rows)) if len(rows) else ():
            parts.append(outcome.within(rows))
            if job.shelf is not None:
                job.shelf.add(batch, parts[-1])
                parts[-1].saved = True
            if time.monotonic() - start > 2 * job.span:
                break
    except (SimulatorError, OSError, ValueError, KeyboardInterrupt) as error:
        parts.append(Outcome(saved=True, error=error))
    return Outcome.join(parts)


def _call(function: Callable[..., object], job: Job, batch: Batch) -> Outcome:
    errors: list[Exception] = []
    shapes, offsets = None, batch.offsets
    start = time.perf_counter()
    if not job.trial:
        values = evaluate(function, batch, job.vectorized, errors=errors)
    elif outputs := first_outputs(function, batch, job.vectorized, errors):
        values = np.concatenate([output.ravel() for output in outputs])
        shapes, offsets = tuple(output.shape for output in outputs), np.array([0, len(values)])
    else:
        values = np.full(offsets[-1], np.nan)
    seconds = np.full(batch.size, (time.perf_counter() - start) / batch.size)
    outcome = Outcome(np.arange(batch.size), values, seconds, shapes=shapes)
    if not np.isfinite(values).all():
        failed = np.unique(np.searchsorted(offsets, np.flatnonzero(~np.isfinite(values)), "right"))
        reasons = [Failure.of(error) for error in errors]
        if len(reasons) != len(failed) or (batch.shapes is None and len(failed) > 1):
            # There is no telling which of the runs raised them.
            reasons = [Failure(lasting=all(reason.lasting for reason in reasons))] * len(failed)
        outcome.failures = dict(zip((failed - 1).tolist(), reasons, strict=True))
        for row in outcome.failures:
            values[offsets[row] : offsets[row + 1]] = np.nan
    return outcome
