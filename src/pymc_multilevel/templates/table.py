"""A long table of measurements, sorted into experiments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..simulation.signature import suggest
from . import columns


class Table:
    """The rows that matter, ordered by experiment and then by the ``along`` columns.

    A row without a measurement is kept if it has its conditions, because a simulator that steps
    through time needs it. An experiment without any measurement is left out.

    Parameters
    ----------
    source : DataFrame or Dataset
    experiment : str or None
        The column of labels. Without it, the table is one experiment if there is an ``along``
        column, and else each row is one.
    along : sequence of str
    outputs : sequence of str
        The measured columns; empty for a table of conditions.
    conditions : sequence of str
        The other columns known to be needed, which tell a blank row from an incomplete one.
    """

    def __init__(
        self,
        source: Any,
        experiment: str | None,
        along: Sequence[str],
        outputs: Sequence[str] = (),
        conditions: Sequence[str] = (),
    ) -> None:
        self.dim, self.along = experiment or "experiment", tuple(along)
        self._experiment = experiment
        needed = [name for name in (experiment, *along, *outputs, *conditions) if name is not None]
        self.source = self._frame = _as_frame(source, needed)
        for name in needed:
            self._column(name)
        if experiment is not None:
            labels = columns.labels(self._frame[experiment])
        else:
            labels = pd.Categorical(
                np.zeros(len(self._frame), int) if along else range(len(self._frame))
            )
        used, keep = self._rows_in_use(labels, outputs, conditions)
        labels = labels[keep].remove_unused_categories()
        self._frame = self._frame[keep]
        order = self._order(labels.codes, outputs)
        self._frame = self._frame.iloc[order]
        #: For each row, its position in ``source`` and the number of its experiment.
        self.positions = np.flatnonzero(keep)[order]
        self._used = np.flatnonzero(used[self.positions])
        self.owners = labels.codes[order].astype(np.int64)
        self.labels = labels.categories if experiment else pd.RangeIndex(len(labels.categories))
        self.lengths = np.bincount(self.owners)
        self.starts = np.cumsum(self.lengths) - self.lengths

    @property
    def row_labels(self) -> np.ndarray:
        """The table's own index of each row, or its position if the index cannot name rows."""
        index = self.source.index
        plain = index.is_unique and index.nlevels == 1
        return index.to_numpy()[self.positions] if plain else self.positions

    def measurements(self, name: str) -> np.ndarray:
        """A measured column, with NaN where it is missing."""
        column = columns.numbers(self._column(name)).astype(float)
        if (infinite := np.isinf(column)).any():
            raise ValueError(
                f"The column {name!r} is infinite in row {columns.first_row(infinite)}. "
                "Correct it, or leave the cell empty."
            )
        return column.to_numpy()

    def by_row(self, name: str, rows: Any = slice(None)) -> np.ndarray:
        """A column of conditions, with one value for each of the chosen rows."""
        if name == self._experiment:
            return np.asarray(self.labels.tolist())[self.owners[rows]]
        column = columns.numbers_or_text(self._column(name)).iloc[rows]
        if column.isna().any():
            raise ValueError(
                f"The condition {name!r} is missing in row {columns.first_row(column.isna())}. "
                "Fill it in, or drop the row."
            )
        return np.asarray(column.tolist())

    def by_experiment(self, name: str) -> np.ndarray:
        """A column of conditions, with one value for each experiment."""
        values, owners = self.by_row(name, self._used), self.owners[self._used]
        first = values[np.unique(owners, return_index=True)[1]]
        if (differs := values != first[owners]).any():
            i = differs.argmax()
            raise ValueError(
                f"The column {name!r} varies within {self.dim} {self.labels[owners[i]]}: it is "
                f"{first[owners[i]]}, but {values[i]} in row {self._frame.index[self._used[i]]}. "
                "Add it to `along`, or give each experiment one value."
            )
        # Blank rows or text may have made floats of a count that the simulator loops over.
        untidy = len(self._frame) < len(self.source) or self._column(name).dtype.kind != "f"
        if (
            untidy
            and first.dtype.kind == "f"
            and np.all((first == first.round()) & (abs(first) < 1e4))
        ):
            return first.astype(np.int64)
        return first

    def vectors(self, name: str) -> np.ndarray | list[np.ndarray]:
        """An ``along`` column as one vector per experiment: a matrix, or a ragged list."""
        values = self.by_row(name)
        values = values if values.dtype.kind == "U" else values.astype(float)
        if np.ptp(self.lengths) == 0:
            return values.reshape(len(self.lengths), -1)
        return np.split(values, self.starts[1:])

    def experiments(self) -> pd.DataFrame:
        """The table with one row per experiment, for a function of the table."""
        return self._view(self.starts, self.by_experiment)

    def rows(self, rows: np.ndarray) -> pd.DataFrame:
        """The chosen rows, for a function of the table."""
        return self._view(rows, lambda name: self.by_row(name, rows))

    def _view(self, rows: np.ndarray, clean: Callable[[str], np.ndarray]) -> pd.DataFrame:
        frame = self._frame.iloc[rows].reset_index(drop=True)
        if self._experiment is not None:  # ordered, so that groupby keeps the model's order
            codes = self.owners[rows]
            frame[self._experiment] = pd.Categorical.from_codes(codes, self.labels, ordered=True)
        experiment = self._experiment

        class Checked(pd.DataFrame):
            """Cleans a column when it is read, so that unused columns may hold anything."""

            def __getitem__(self, key: Any) -> Any:
                for name in key if isinstance(key, list) else [key]:
                    if isinstance(name, str) and name != experiment:
                        self[name] = clean(name)
                return super().__getitem__(key)

        return Checked(frame)

    def _column(self, name: str) -> pd.Series:
        names = list(self._frame.columns)
        if names.count(name) > 1:
            raise ValueError(f"The table has two columns named {name!r}. Rename or drop one.")
        if name not in names:
            advice = suggest(name, names, "columns")
            if len(names) == 1 and name in str(names[0]):
                advice = f"Its only column is {names[0]!r}: read the file with the right `sep=`."
            elif self._frame.head(10).isin([name]).any(axis=None):
                advice = "That name is in a row of the table: read the file with `skiprows=`."
            raise ValueError(f"The table has no column {name!r}. {advice}")
        return self._frame[name]

    def _rows_in_use(
        self, labels: pd.Categorical, outputs: Sequence[str], conditions: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are measured, and which the simulator needs."""
        given = [columns.numbers_or_text(self._frame[name]).notna().to_numpy()
                 for name in (*self.along, *conditions) if name != self._experiment]  # fmt: skip
        labelled = labels.codes >= 0
        if outputs:
            used = np.any([~np.isnan(self.measurements(name)) for name in outputs], axis=0)
        else:
            given_label = [labelled] if self._experiment else []
            used = np.any([*given, *given_label] or [labelled], axis=0)
        if (unlabelled := pd.Series(used & ~labelled, self._frame.index)).any():
            raise ValueError(
                f"The column {self.dim!r} has no label in row {columns.first_row(unlabelled)}. "
                "Fill it in; if labels are written once per block of rows, use `.ffill()`."
            )
        if not used.any():
            raise ValueError(
                f"The table has no value in {list(outputs) or 'any row'}. Check the file."
            )
        if not self.along:
            return used, used
        # A row that lacks only some of its conditions is kept, so that it is reported.
        placed = np.any(given[: len(self.along)], axis=0)
        return used, used | (placed & np.isin(labels.codes, labels.codes[used]))

    def _order(self, owners: np.ndarray, outputs: Sequence[str]) -> np.ndarray:
        keys = [self.by_row(name) for name in self.along]
        grouped = np.argsort(owners, kind="stable")
        new = np.diff(owners[grouped]) != 0
        # Of time and load, say, the column that the table is already in order of comes first.
        keys.sort(key=lambda key: not np.all((key[grouped][1:] > key[grouped][:-1]) | new))
        ties = [self.measurements(name) for name in outputs]
        return np.lexsort([owners, *keys, *ties][::-1])


def _as_frame(source: Any, needed: Sequence[str]) -> pd.DataFrame:
    if isinstance(source, xr.Dataset):
        source = source.to_dataframe().reset_index()
    if not isinstance(source, pd.DataFrame):
        raise TypeError(
            f"The table must be a pandas DataFrame or an xarray Dataset, not a "
            f"{type(source).__name__}. Read a file with pandas.read_csv or read_excel first."
        )
    if any(name in needed and name not in source.columns for name in source.index.names):
        source = source.reset_index()
    return source.rename(
        columns=lambda name: name.strip() if isinstance(name, str) and name not in needed else name
    )
