"""Requests from other processes of a job to the one that owns the workers.

PyMC's chains are daemonic processes, which may not start workers, and an executor works only in
the process that made it. The channel is a local socket in a private folder, with a random key.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple


class Address(NamedTuple):
    """Where a relay listens."""

    place: Any
    key: bytes

    def connect(self) -> Connection | None:
        """None if the relay is gone, or on another machine."""
        try:
            return Client(self.place, authkey=self.key)
        except (OSError, EOFError, AuthenticationError):
            return None


class Relay:
    """Serves each connection in a thread of its own. It starts when its address is asked for."""

    def __init__(self, serve: Callable[[Connection], None]) -> None:
        self._serve, self._lock = serve, threading.Lock()
        self._listener: Listener | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_to_parent)

    def address(self) -> Address:
        with self._lock:
            if self._listener is None:
                self._key = os.urandom(32)
                self._listener = Listener(backlog=128, authkey=self._key)
                threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()
            return Address(self._listener.address, self._key)

    def _accept(self, listener: Listener) -> None:
        while True:
            with suppress(ConnectionError, EOFError, AuthenticationError):
                connection = listener.accept()
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: Connection) -> None:
        with connection, suppress(OSError, EOFError):  # the other side has gone
            self._serve(connection)

    def _leave_to_parent(self) -> None:
        # Held open here, the socket would take calls that nobody answers once the parent is gone.
        if self._listener is not None:
            self._listener.close()
        self._listener, self._lock = None, threading.Lock()
