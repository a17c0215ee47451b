"""``Store``: a file that keeps every run."""

import os
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..numerics.memory import require_memory
from .batch import Batch
from .database import Database
from .records import decode_inputs, decode_outputs
from .shelf import Shelf

if TYPE_CHECKING:
    import pandas as pd


class Store:
    """A SQLite file of simulator runs.

    ``ForwardModel(function, store=path)`` writes each run to it as the run ends, and never makes
    a run that it finds there. Runs are filed under a fingerprint of the simulator's code,
    constants and files, and one of them is made again on first use to check that they still
    hold. A changed simulator starts afresh beside the old runs. Several processes on one machine
    may share the file.

    Parameters
    ----------
    path : str or Path
        The file. It is made when a ``ForwardModel`` first takes it.
    label : str, optional
        File the runs under this text in place of the fingerprint. They then outlive edits that
        leave the answers alone, and it is up to you to change the label after any other edit.

    Examples
    --------
    >>> import pathlib, tempfile, pymc_multilevel as pmm
    >>> folder = tempfile.TemporaryDirectory()
    >>> path = pathlib.Path(folder.name) / "runs.sqlite"
    >>> area = pmm.ForwardModel(lambda width, height: width * height, store=path)
    >>> area([1.0, 2.0], 3.0), area([2.0, 4.0], 3.0), area.runs
    (array([3., 6.]), array([ 6., 12.]), 3)
    >>> pmm.Store(path).table()[["width", "height", "y"]]
       width  height     y
    0    1.0     3.0   3.0
    1    2.0     3.0   6.0
    2    4.0     3.0  12.0
    >>> area.close(); folder.cleanup()
    """

    def __init__(self, path: str | os.PathLike[str], label: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"A store is a path, such as 'runs.sqlite', but this is {path!r}.")
        self.path, self.label = Path(path).expanduser().resolve(), label
        if self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder. Give the store a file name in it.")
        self.database = Database(self.path)
        #: The runs of the ForwardModel that has this store, once it has run.
        self.shelf: Shelf | None = None

    @classmethod
    def open(cls, given: "str | os.PathLike[str] | Store") -> "Store":
        """A store for one ``ForwardModel``, made if need be, and checked."""
        store = cls(given.path, given.label) if isinstance(given, Store) else cls(given)
        store.path.parent.mkdir(parents=True, exist_ok=True)
        with store.database.connected():
            return store

    def __repr__(self) -> str:
        label = "" if self.label is None else f", label={self.label!r}"
        return f"Store({str(self.path)!r}{label})"

    def simulators(self) -> "pd.DataFrame":
        """Each simulator, or version of one, that has runs here, by its number.

        Returns
        -------
        DataFrame
            Its ``name``, ``runs``, ``failures`` and total ``seconds``, when it was ``used``, and
            the ``label`` that selects it.
        """
        import pandas as pd

        rows = self._query(
            "SELECT simulators.id, name, count(*), count(failure), sum(seconds), used, fingerprint "
            "FROM runs JOIN simulators ON +simulator = simulators.id GROUP BY simulators.id"
        )
        columns = ["simulator", "name", "runs", "failures", "seconds", "used", "label"]
        table = pd.DataFrame(rows, columns=columns).set_index("simulator")
        return table.assign(used=pd.to_datetime(table["used"], unit="s", utc=True))

    def table(self, simulator: int | None = None) -> "pd.DataFrame":
        """The runs of one simulator, in the order in which they ended.

        Parameters
        ----------
        simulator : int, optional
            Its number in `simulators`. By default, that of the ``ForwardModel`` whose ``store``
            this is, or else the one last used.

        Returns
        -------
        DataFrame
            One row per run: the inputs, the outputs, the reason for a ``failure``, and the
            ``seconds`` it took. An array takes a column per element, as in ``s[0]``. An unnamed
            output is ``y``; several are ``y0``, ``y1`` and so on. ``attrs["inputs"]`` and
            ``attrs["outputs"]`` list their columns.
        """
        import pandas as pd

        number, own = self._number(simulator), "FROM runs WHERE +simulator = ?"
        # `length` does not read a blob.
        size = "count(*), total(length(inputs)) + total(length(outputs))"
        [(runs, stored)] = self._query(f"SELECT {size} {own}", number)
        advice = "Use a machine with more memory, or keep fewer outputs."
        require_memory(50 * runs + stored / 2, f"The table of {runs:,} runs", advice)
        rows = self._query(f"SELECT form, id, inputs, outputs, failure, seconds {own}", number)
        forms, groups = dict(self._query("SELECT id, description FROM forms")), defaultdict(list)
        for row in rows:
            groups[row[0]].append(row)
        frames, names = [], dict[str, dict[str, Any]](inputs={}, outputs={}, others={})
        for form, group in groups.items():
            _, ids, inputs, outputs, failures, seconds = map(list, zip(*group, strict=True))
            parts = _columns(decode_inputs(forms[form], inputs), outputs, failures, seconds)
            frames.append(pd.DataFrame({k: v for part in parts for k, v in part.items()}, ids))
            for known, part in zip(names.values(), parts, strict=True):
                known |= dict.fromkeys(part)
        if not frames:
            frames = [pd.DataFrame(columns=["failure", "seconds"])]
        table = pd.concat(frames).sort_index().reset_index(drop=True)
        table = table[list(names["inputs"] | names["outputs"] | names["others"] or table)]
        table.attrs = {side: list(names[side]) for side in ("inputs", "outputs")}
        return table

    def training_data(self, simulator: int | None = None) -> tuple["pd.DataFrame", np.ndarray]:
        """The first two arguments of `fit_chaos`, from the runs that have an answer.

        Returns
        -------
        x : DataFrame of shape (runs, inputs)
            The inputs that differ between runs.
        y : array of shape (runs,) or (runs, outputs)
        """
        table = self.table(simulator)
        x, y = table[table.attrs["inputs"]], table[table.attrs["outputs"]].to_numpy(float)
        answered = ~np.isnan(y).all(axis=1)
        x, y = x[answered].reset_index(drop=True), y[answered]
        return x.loc[:, x.nunique() > 1], y[:, 0] if y.shape[1] == 1 else y

    def retry_failures(self, simulator: int | None = None) -> None:
        """Have a simulator's failed runs made again when next needed. They stay on record.

        This is for failures that were not its fault, as when a licence server was down.
        """
        self._query(
            "UPDATE runs SET key = NULL WHERE +simulator = ? AND outputs IS NULL",
            self._number(simulator),
        )

    def _number(self, simulator: int | None) -> int | None:
        if simulator is None and self.shelf is not None:
            with self.database.connected() as connection:
                return self.shelf.number(connection)
        rows = self._query("SELECT id, fingerprint FROM simulators ORDER BY used DESC")
        if simulator is None:
            return next((n for n, mark in rows if self.label in (None, mark)), None)
        if simulator not in dict(rows):
            raise ValueError(f"The store has no simulator {simulator!r}; see its simulators().")
        return int(simulator)

    def _query(self, statement: str, *values: Any) -> list[Any]:
        if not self.path.exists():
            raise FileNotFoundError(f"There is no store at {self.path}. Check the path.")
        with self.database.connected() as connection:
            return connection.execute(statement, values).fetchall()


def _columns(
    batch: Batch, outputs: list[bytes | None], failures: list[str | None], seconds: list[float]
) -> list[dict[str, Any]]:
    """The columns of the inputs, of the outputs, and the rest. No two have the same name."""
    count = len(batch.shapes)
    keys = batch.layout.keys or (["y"] if count == 1 else [f"y{i}" for i in range(count)])
    edges = np.cumsum([np.prod(shape, dtype=int) for shape in batch.shapes])
    blocks = np.split(decode_outputs(outputs, edges[-1]), edges[:-1], axis=1)
    arrays = [b.reshape(batch.size, *shape) for b, shape in zip(blocks, batch.shapes, strict=True)]
    sides: list[Any] = [
        zip(batch.layout.names, batch.columns, strict=True),
        zip(keys, arrays, strict=True),
        [("failure", np.array(failures, object)), ("seconds", np.array(seconds))],
    ]
    parts: list[dict[str, Any]] = [{} for _ in sides]
    taken = set()
    for part, side in zip(parts, sides, strict=True):
        for name, array in side:
            while name in taken:
                name += "_"
            taken.add(name)
            for index in np.ndindex(array.shape[1:]):
                part[f"{name}{list(index)}" if index else name] = array[:, *index]
    return parts
