"""Whose turn it is to run a simulator.

The two private methods of ``RLock`` used here are those that ``threading`` and ``logging`` rely on.
A lock written in Python would need neither, but would slow every gradient.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#: One lock for all simulators, as two of them may share scratch state.
one_at_a_time: Any = threading.RLock()
if hasattr(os, "register_at_fork"):  # another thread may hold the lock at the time of a fork
    os.register_at_fork(after_in_child=one_at_a_time._at_fork_reinit)

_local = threading.local()


@contextmanager
def as_worker() -> Iterator[None]:
    """Mark this thread as one that makes runs for an executor."""
    _local.working = True
    try:
        yield
    finally:
        _local.working = False


def is_nested() -> bool:
    """Whether another simulator is calling. Waiting for workers could then wait for itself."""
    return getattr(_local, "working", False) or one_at_a_time._is_owned()
