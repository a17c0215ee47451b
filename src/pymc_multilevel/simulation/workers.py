"""Worker processes on this machine."""

import os
import queue
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import loky
import psutil

from .parcel import Parcel
from .processes import TICK, kill_tree
from .turns import is_nested

#: Idle threads of BLAS and OpenMP spin, and with a pool of them in each worker that can cost ten
#: times the work. These put them to sleep. Fewer threads would change the last digits of results.
_NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0"}


class Workers:
    """An executor whose tasks can be killed.

    Each worker is a loky pool of its own. In a common pool, a crash of one worker would take the
    others' runs with it, and would not say which run was to blame.
    """

    def __init__(self, count: int, parcel: Parcel) -> None:
        self._threads = ThreadPoolExecutor(count, "pymc_multilevel")
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._all = [_Worker() for _ in range(count)]
        for worker in self._all:
            worker.start(parcel)
            self._idle.put(worker)

    def submit(self, function: Any, *args: Any) -> Future[Any]:
        ticket = threading.Event()
        future: Any = self._threads.submit(self._carry, ticket, function, args)
        future.ticket = ticket
        return future

    def kill(self, future: Any) -> None:
        """End a task, whether it has started or not."""
        future.ticket.set()
        if not future.cancel():
            for worker in self._all:
                worker.stop(future.ticket)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._all:
            worker.stop()

    def _carry(self, ticket: threading.Event, function: Any, args: tuple[Any, ...]) -> Any:
        worker = self._idle.get()
        try:
            return worker.run(ticket, function, args)
        finally:
            self._idle.put(worker)


class _Worker:
    """One process, which is replaced when it is lost."""

    def __init__(self) -> None:
        self._pool: Any = None
        #: Stands for the task in hand, and is set when that is no longer wanted.
        self._ticket: threading.Event | None = None
        self._closed = False
        self._lock = threading.Lock()

    def start(self, parcel: Parcel | None = None) -> None:
        env = {name: os.environ.get(name, value) for name, value in _NO_SPINNING.items()}
        self._pool = loky.ProcessPoolExecutor(
            1, initializer=_settle_in, initargs=(os.getpid(),), env=env
        )
        if parcel is not None:
            self._pool.submit(_load, parcel)

    def run(self, ticket: threading.Event, function: Any, args: tuple[Any, ...]) -> Any:
        try:
            with self._lock:
                if ticket.is_set() or self._closed:
                    raise RuntimeError("the workers were closed")
                if self._pool is None:
                    self.start()
                self._ticket = ticket
                future = self._pool.submit(function, *args)
            return future.result()
        except BaseException:
            self.stop(ticket)
            raise
        finally:
            self._ticket = None

    def stop(self, ticket: threading.Event | None = None) -> None:
        """Kill the process if it has the given task; without one, for good."""
        with self._lock:
            self._closed |= ticket is None
            if self._pool is not None and ticket in (None, self._ticket):
                self._pool.shutdown(kill_workers=True)
                self._pool = None


def _load(parcel: Parcel) -> None:
    with suppress(Exception):  # the first task will say what is wrong
        parcel.open()


def _settle_in(parent: int) -> None:
    signal.signal(signal.SIGINT, _interrupt_run)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _interrupt_run(*_: Any) -> None:
    if is_nested():
        raise KeyboardInterrupt


def _end_with(parent: int) -> None:
    while os.getppid() == parent if os.name == "posix" else psutil.pid_exists(parent):
        time.sleep(TICK)
    kill_tree(os.getpid())
