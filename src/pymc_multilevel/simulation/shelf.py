"""The runs of one simulator in a store."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from .batch import Batch
from .database import Database, transaction
from .outcome import Failure, Outcome
from .records import OUTPUT, Record, decode_inputs, decode_outputs, encode

_log = logging.getLogger("pymc_multilevel")

#: Work that took longer, in seconds, is flushed to the disk, so that it survives a power cut.
_PRECIOUS = 2.0
#: How many revisions of one fingerprint are checked, at a run each.
_REVISIONS = 3
_PAGE = 256


@dataclass(frozen=True)
class Shelf:
    """Finds and adds runs. It can be sent to other processes on this machine."""

    database: Database
    name: str
    fingerprint: str
    revision: int

    @classmethod
    def choose(
        cls, database: Database, name: str, fingerprint: str, holds: Callable[["Shelf"], bool]
    ) -> "Shelf":
        """The latest shelf with this fingerprint whose runs still hold, or else a new one."""
        with database.connected() as connection:
            filled = connection.execute(
                "SELECT fingerprint, revision FROM simulators WHERE (fingerprint = ? OR name = ?) "
                "AND EXISTS (SELECT 1 FROM runs WHERE simulator = simulators.id AND key NOTNULL) "
                "ORDER BY used DESC",
                (fingerprint, name),
            ).fetchall()
        shelves = [cls(database, name, *row) for row in filled if row[0] == fingerprint]
        if filled and not shelves:
            _log.warning(
                "%s has changed since its runs in %s were made, so they are kept but not used. "
                "If its answers are the same, pass store=pmm.Store(path, label=%r).",
                *(name, database.path, filled[0][0]),
            )
        new = cls(database, name, fingerprint, 1 + max((s.revision for s in shelves), default=0))
        shelf = next(filter(holds, shelves[:_REVISIONS]), new)
        with database.connected() as connection:
            connection.execute(
                "UPDATE simulators SET used = ?, name = ? WHERE id = ?",
                (time.time(), name, shelf.number(connection)),
            )
        return shelf

    def find(self, batch: Batch, records: Sequence[Record]) -> Outcome:
        """Those runs of a batch that have been made before."""
        known, rows, blobs, failures = {}, [], [], {}
        with self.database.connected() as connection:
            for start in range(0, len(records), _PAGE):
                keys = [record.key for record in records[start : start + _PAGE]]
                for key, *answer in connection.execute(
                    "SELECT key, outputs, failure FROM runs WHERE simulator = ? AND key IN "
                    f"({', '.join('?' * len(keys))})",
                    (self.number(connection), *keys),
                ):
                    known[key] = answer
        for row, record in enumerate(records):
            if record.key in known:
                outputs, failure = known[record.key]
                if outputs is None:
                    size = batch.offsets[row + 1] - batch.offsets[row]
                    outputs, failures[row] = decode_outputs([None], size), Failure(failure)
                rows.append(row)
                blobs.append(outputs)
        values = np.frombuffer(b"".join(blobs), OUTPUT)
        return Outcome(np.array(rows, int), values, np.zeros(len(rows)), failures, saved=True)

    def add(self, batch: Batch, outcome: Outcome) -> None:
        """Write the runs of an outcome, but for those that were cut short."""
        made = batch.take(outcome.rows)
        values, rows = outcome.values.astype(OUTPUT, copy=False).tobytes(), []
        edges, records = (OUTPUT.itemsize * made.offsets).tolist(), encode(made)
        with self.database.connected() as connection:
            number = self.number(connection)
            used = dict.fromkeys(record.form for record in records)
            forms = {form: self._id(connection, "forms", description=form) for form in used}
            for i, (key, form, inputs) in enumerate(records):
                failure = outcome.failures.get(outcome.rows.item(i))
                if failure and not failure.lasting:
                    continue
                reason = failure and failure.reason.encode(errors="replace").decode()
                answer = None if failure else values[edges[i] : edges[i + 1]], reason
                rows.append((number, key, forms[form], inputs, *answer, outcome.seconds.item(i)))
            if precious := outcome.seconds.sum() > _PRECIOUS:
                connection.execute("PRAGMA synchronous = FULL")
            # One statement is a transaction of its own, and keeps other writers waiting less long.
            with transaction(connection) if len(rows) > 1 else nullcontext():
                connection.executemany(
                    "INSERT OR IGNORE INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", rows
                )
            if precious:
                connection.execute("PRAGMA synchronous = NORMAL")

    def latest(self, failed: bool = False) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each run with an answer, or each without, and its outputs. The last made come first."""
        before = 2**63 - 1
        while True:
            with self.database.connected() as connection:
                # The plus has SQLite walk back from the end, where an index would have it sort.
                page = connection.execute(
                    "SELECT runs.id, description, inputs, outputs FROM runs JOIN forms ON "
                    "form = forms.id WHERE +simulator = ? AND runs.id < ? AND key IS NOT NULL "
                    "AND (outputs IS NULL) = ? ORDER BY runs.id DESC LIMIT ?",
                    (self.number(connection), before, failed, _PAGE),
                ).fetchall()
            for _, form, inputs, outputs in page:
                batch = decode_inputs(form, [inputs])
                yield batch, decode_outputs([outputs], batch.offsets[-1])[0]
            if len(page) < _PAGE:
                return
            before = page[-1][0]

    def number(self, connection: sqlite3.Connection) -> int:
        """The simulator's row in the store."""
        return self._id(
            connection, "simulators", fingerprint=self.fingerprint, revision=self.revision
        )

    def _id(self, connection: sqlite3.Connection, table: str, **columns: object) -> int:
        values = tuple(columns.values())
        if values not in self.database.ids:
            names, marks = ", ".join(columns), ", ".join("?" * len(values))
            select = f"SELECT id FROM {table} WHERE ({names}) = ({marks})"
            if not connection.execute(select, values).fetchall():
                insert = f"INSERT OR IGNORE INTO {table} ({names}) VALUES ({marks})"
                connection.execute(insert, values)
            self.database.ids[values] = connection.execute(select, values).fetchall()[0][0]
        return self.database.ids[values]
