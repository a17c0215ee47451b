"""The SQLite file of a store: its format, and a connection that survives forks and crashes."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

FORMAT = 1
_APPLICATION = int.from_bytes(b"PMMr")
#: How long to wait for another process to finish writing, in seconds.
_PATIENCE = 120

_SCHEMA = (
    # A revision is a simulator that has an earlier one's fingerprint but not its answers.
    """CREATE TABLE simulators (
        id INTEGER PRIMARY KEY, fingerprint TEXT NOT NULL, revision INTEGER NOT NULL,
        name TEXT, used REAL, UNIQUE (fingerprint, revision))""",
    # JSON: the names, types and shapes of what the blobs of a run hold.
    "CREATE TABLE forms (id INTEGER PRIMARY KEY, description TEXT NOT NULL UNIQUE)",
    # The key is a hash of form and inputs. A run without one is on record, but is not reused.
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY, simulator INTEGER NOT NULL REFERENCES simulators, key BLOB,
        form INTEGER NOT NULL REFERENCES forms, inputs BLOB NOT NULL, outputs BLOB, failure TEXT,
        seconds REAL NOT NULL, UNIQUE (simulator, key))""",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)

_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_lock = threading.RLock()


class Database:
    """Connects on demand, and again after a fork or if the file has been replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Row numbers that have been looked up in this very file.
        self.ids: dict[Any, int] = {}
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        with _lock:
            _databases.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.path,)

    def __del__(self) -> None:
        if self._connection is not None:
            self._connection.close()

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        """The connection, for this thread alone. SQLite's errors become ones that advise."""
        with _lock:
            try:
                if self._connection is None or self._inode != _inode(self.path):
                    self.close()
                    self._connection, self._inode = self._connect(), _inode(self.path)
                yield self._connection
            except sqlite3.DatabaseError as error:
                raise self._explain(error) from error

    def close(self) -> None:
        with _lock:
            if self._connection is not None:
                self._connection.close()
            self._connection, self.ids = None, {}

    def _connect(self) -> sqlite3.Connection:
        log, index = (Path(f"{self.path}-{suffix}") for suffix in ("wal", "shm"))
        if index.exists() and not self.path.exists():  # a store was deleted while in use
            index.unlink(missing_ok=True)
        if self.path.is_file() and self.path.stat().st_size == 1:  # SQLite takes it for empty
            raise self._not_a_store()
        # Reading normally makes the two side files, which a read-only folder does not allow.
        frozen = not (os.access(self.path.parent, os.W_OK) or log.exists())
        connection = sqlite3.connect(
            self.path.as_uri() + "?immutable=1" * (frozen and self.path.exists()),
            timeout=_PATIENCE,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            if self._is_blank(connection):
                self._create(connection)
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA fullfsync = ON")  # or macOS leaves it in the drive's cache
        except BaseException:
            connection.close()
            raise
        return connection

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != _APPLICATION and (application or version or tables):
            raise self._not_a_store()
        if version > FORMAT:
            raise ValueError(
                f"The store {self.path} has format {version}, and this release reads up to "
                f"{FORMAT}. Upgrade pymc-multilevel."
            )
        return not application

    def _create(self, connection: sqlite3.Connection) -> None:
        # SQLite does not wait for its turn at this one statement.
        for _ in range(100):
            with suppress(sqlite3.OperationalError):
                connection.execute("PRAGMA journal_mode = WAL")
                break
            time.sleep(0.01)
        with transaction(connection):
            if self._is_blank(connection):
                for statement in _SCHEMA:
                    connection.execute(statement)

    def _not_a_store(self) -> ValueError:
        return ValueError(
            f"{self.path} is not a store of runs. It is untouched; give the store another path."
        )

    def _explain(self, error: sqlite3.DatabaseError) -> Exception:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return self._not_a_store()
        if code == sqlite3.SQLITE_CORRUPT:
            return ValueError(
                f"The store {self.path} is damaged ({error}). Restore a copy, try the command "
                "`.recover` of sqlite3, or give the store another path."
            )
        return OSError(
            f"The store {self.path} cannot be used: {error}. Check that the disk is not full and "
            "that the file may be written, then run again. The runs in it are safe."
        )


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Write all or nothing."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def _inode(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


_received: dict[Path, Database] = {}


def _shared(path: Path) -> Database:
    """One connection for all the tasks that a worker gets."""
    return _received.get(path) or _received.setdefault(path, Database(path))


def _close_before_fork() -> None:
    # A child would believe that it held its parent's locks, and the two could corrupt the file.
    _lock.acquire()
    for database in list(_databases):
        database.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
    )
