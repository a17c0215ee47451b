"""Where runs are sent: workers of our own, or the user's executor, from any process of a job."""

import dataclasses
import logging
import multiprocessing
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from numbers import Integral
from typing import Any

from ..errors import SimulatorError
from ..numerics.memory import require_memory
from .batch import Batch
from .outcome import Outcome
from .processes import TICK, listen
from .relay import Address, Relay
from .spread import Pace, Spread
from .task import Job
from .turns import is_nested
from .workers import Workers

MAX_WORKERS = 1024
#: What a worker takes before it has loaded the simulator.
_WORKER_BYTES = 30e6
#: The seconds of finished runs that an executor's worker may hold before the store gets them.
_AT_RISK = 0.05

_log = logging.getLogger("pymc_multilevel")
_pools: "weakref.WeakValueDictionary[str, Pool]" = weakref.WeakValueDictionary()

Deliver = Callable[[Outcome], None]


class Pool:
    """A copy in another process sends its batches back here, so all chains share the workers."""

    def __init__(self, workers: int | None, executor: Any) -> None:
        self._count, self._executor, self._pace = workers, executor, Pace()
        self._workers: Workers | None = None
        self._token, self._lock = uuid.uuid4().hex, threading.Lock()
        self._owner: int | None = os.getpid()
        self._address: Address | None = None
        _pools[self._token] = self

    @classmethod
    def of(cls, workers: Any, executor: Any) -> "Pool | None":
        if workers is not None and executor is not None:
            raise ValueError("Give `workers` or `executor`, not both: an executor has its own.")
        if executor is not None:
            if isinstance(executor, type) or not hasattr(executor, "submit"):
                raise TypeError(
                    f"`executor` is {executor!r}. Give a concurrent.futures.Executor or a Dask "
                    "Client; for a Dask cluster, that is Client(cluster)."
                )
            return cls(None, executor)
        if workers is None:
            return None
        whole = isinstance(workers, Integral) and not isinstance(workers, bool)
        if not (whole and 1 <= int(workers) <= MAX_WORKERS):
            raise ValueError(
                f"`workers` is {workers!r}. Give a number of processes from 1 to {MAX_WORKERS}."
            )
        require_memory(workers * _WORKER_BYTES / 8, f"{workers} workers", "Start fewer.")
        return cls(int(workers), None)

    def __reduce__(self) -> tuple[Any, ...]:
        self.publish()
        return _copy, (self._token, self._count, self._address)

    def publish(self) -> None:
        """Get ready for calls from copies in other processes."""
        if self._owner == os.getpid():
            self._address = _relay.address()

    def run(self, job: Job, batch: Batch, deliver: Deliver) -> bool:
        """Make the runs, and deliver their outcomes. False if the caller must make them itself."""
        if is_nested():
            return False
        if self._owner != os.getpid():
            if self._ask_owner(job, batch, deliver):
                return True
            if self._count is None or multiprocessing.current_process().daemon:
                if self._address is not None:
                    _log.warning("This copy cannot reach its workers, so it makes the runs itself.")
                self._address = None
                return False
            self._owner, self._workers, self._lock = os.getpid(), None, threading.Lock()
        self._spread(job, batch, deliver, listen())
        return True

    def close(self) -> None:
        """End our own workers. The next batch starts new ones."""
        if self._owner == os.getpid():
            with self._lock:
                workers, self._workers = self._workers, None
            if workers is not None:
                workers.close()

    def _spread(self, job: Job, batch: Batch, deliver: Deliver, check: Callable[[], None]) -> None:
        patient, executor = job.shelf is not None, self._executor
        try:
            if self._count is not None:
                with self._lock:
                    executor = self._workers = self._workers or Workers(self._count, job.parcel)
            elif job.shelf is not None:  # SQLite is not safe across machines, so this one writes
                job = dataclasses.replace(job, shelf=None, span=_AT_RISK)
            if _is_dask(executor):
                executor = executor.get_executor(pure=False)
            Spread(executor, self._capacity, self._pace, job, batch, deliver, patient).run(check)
        except KeyboardInterrupt:
            self.close()
            raise

    def _capacity(self) -> int:
        """How many tasks run at once."""
        executor = self._executor
        if not _is_dask(executor):
            # The standard executors have no public name for their size.
            return self._count or getattr(executor, "_max_workers", None) or os.cpu_count() or 1
        if executor.status not in ("running", "connecting"):
            raise SimulatorError("The Dask client is closed. Give the ForwardModel a running one.")
        return max(sum(executor.nthreads().values()), 1)

    def _ask_owner(self, job: Job, batch: Batch, deliver: Deliver) -> bool:
        if self._address is None or (connection := self._address.connect()) is None:
            return False
        with connection:
            connection.send((self._token, job, batch))
            while isinstance(message := _receive(connection), Outcome):
                deliver(message)
        if isinstance(message, BaseException):
            raise message
        return bool(message)


def _is_dask(executor: Any) -> bool:
    return hasattr(executor, "get_executor")


def _receive(connection: Connection) -> Any:
    check = listen()
    try:
        while not connection.poll(TICK):
            check()
        return connection.recv()
    except (EOFError, OSError) as error:
        raise SimulatorError("The process that owns the workers has ended.") from error


def _serve(connection: Connection) -> None:
    """Run a copy's batch. The last message is an error, or whether the pool was found."""
    token, job, batch = connection.recv()

    def check() -> None:
        if connection.poll():  # the copy sends nothing more, so it has hung up
            raise EOFError

    try:
        if pool := _pools.get(token):
            pool._spread(job, batch, connection.send, check)
    except BaseException as error:
        connection.send(error)
    else:
        connection.send(pool is not None)


def _copy(token: str, count: int | None, address: Address | None) -> Pool:
    if (pool := _pools.get(token)) is None:
        pool = Pool(count, None)
        pool._token, pool._owner, pool._address = token, None, address
    return pool


def _publish_all() -> None:
    for pool in list(_pools.values()):
        pool.publish()


_relay = Relay(_serve)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_publish_all)
