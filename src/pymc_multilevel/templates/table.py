"""A long table of measurements, sorted into experiments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..distributions.dependence import Points
from ..simulation.signature import suggest
from . import columns


class VaryingColumn(ValueError):
    """A column has several values where one is needed."""


@dataclass(frozen=True, eq=False)
class Units:
    """The things that each get one value: experiments, batches, or single rows (``dim`` None)."""

    dim: str | None
    labels: pd.Index
    #: The rows of the table that belong to a unit, and the unit of each.
    rows: np.ndarray
    owners: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def firsts(self) -> np.ndarray:
        """Where in ``rows`` each unit first appears."""
        return np.unique(self.owners, return_index=True)[1]

    def describe(self, i: int) -> str:
        return f"{self.dim or 'row'} {self.labels[i]}"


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
        self._experiment, self.outputs = experiment, tuple(outputs)
        needed = [name for name in (experiment, *along, *outputs, *conditions) if name is not None]
        self.source = self._frame = as_frame(source, needed)
        for name in needed:
            self._column(name)
        if experiment is not None:
            columns.refuse_summary(self._frame[experiment])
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
        self.owners = labels.codes[order].astype(np.int64)
        self.labels = labels.categories if experiment else pd.RangeIndex(len(labels.categories))
        self.lengths = np.bincount(self.owners)
        self.starts = np.cumsum(self.lengths) - self.lengths
        rows = np.flatnonzero(used[self.positions])
        self.experiments = Units(self.dim, self.labels, rows, self.owners[rows])

    @property
    def row_labels(self) -> np.ndarray:
        """The table's own index of each row, or its position if the index cannot name rows."""
        index = self.source.index
        plain = index.is_unique and index.nlevels == 1
        return index.to_numpy()[self.positions] if plain else self.positions

    def measurements(self, name: str) -> np.ndarray:
        """A measured column, with NaN where it is missing."""
        return columns.finite(columns.numbers(self._column(name)).astype(float)).to_numpy()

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
        return np.asarray(columns.finite(column).tolist())

    def each_row(self, rows: np.ndarray) -> Units:
        return Units(None, self._frame.index[rows], rows, np.arange(len(rows)))

    def batches(self, name: str | None) -> Units:
        """The groups that a column of labels makes; for None, the experiments."""
        if name in (None, self._experiment):
            return self.experiments
        rows = self.experiments.rows
        column = self._column(str(name)).iloc[rows]
        labels = columns.labels(column)
        if (blank := pd.Series(labels.codes < 0, column.index)).any():
            raise ValueError(
                f"The column {name!r} has no label in row {columns.first_row(blank)}. Fill it in."
            )
        return Units(name, labels.categories, rows, labels.codes.astype(np.int64))

    def membership(self, units: Units, batches: Units) -> np.ndarray:
        """The batch that each unit is in."""
        owners = np.full(len(self.owners), -1) if batches.dim != self.dim else self.owners.copy()
        owners[batches.rows] = batches.owners
        names = np.array([*batches.labels, None], object)
        self._one_each(str(batches.dim), names[owners[units.rows]], units)
        return owners[units.rows][units.firsts]

    def points(self) -> Points:
        """Each row's experiment, and its value in the first ``along`` column."""
        along, index = self.by_row(self.along[0]) if self.along else None, self._frame.index
        return Points(self.owners, along, lambda i: f"row {index[i]}", *self.along[:1])

    def per(self, name: str, units: Units) -> np.ndarray:
        """A column of conditions, with one value for each unit."""
        first = self._one_each(name, self.by_row(name, units.rows), units)
        # Blank rows or text may have made floats of a count that the simulator loops over.
        untidy = len(self._frame) < len(self.source) or self._column(name).dtype.kind != "f"
        if (
            untidy
            and first.dtype.kind == "f"
            and np.all((first == first.round()) & (abs(first) < 1e4))
        ):
            return first.astype(np.int64)
        return first

    def vectors(self, values: Any) -> Any:
        """Values for every row as one vector per experiment: a matrix, or a ragged list."""
        values = values if np.dtype(values.dtype).kind == "U" else values.astype("float64")
        if np.ptp(self.lengths) == 0:
            return values.reshape((len(self.lengths), int(self.lengths[0])))
        return [
            values[start : start + n] for start, n in zip(self.starts, self.lengths, strict=True)
        ]

    def view(self, units: Units) -> tuple[pd.DataFrame, dict[str, ValueError]]:
        """The table with one row per unit, and the error of each column that it leaves out."""
        kept, errors = {}, {}
        for name in dict.fromkeys(self._frame.columns):
            try:
                kept[name] = self._viewed(name, units)
            except ValueError as error:
                errors[name] = error
        return pd.DataFrame(kept, pd.RangeIndex(len(units))), errors

    def apply(self, function: Callable[..., Any], units: Units, options: Mapping[str, Any]) -> Any:
        """Call a function with the view. A column that it does not use may hold anything."""
        frame, errors = self.view(units)
        try:
            return function(frame, **options)
        except (KeyError, AttributeError, NameError) as error:
            words = str(error).replace("Column not found: ", "'")
            for name, reason in errors.items():
                if f"'{name}'" in words:
                    raise reason from None
            error.add_note(f"The table of this function has the columns {list(frame)}.")
            raise

    def _viewed(self, name: str, units: Units) -> Any:
        if name == self._experiment:  # ordered, so that groupby keeps the model's order
            codes = self.membership(units, self.experiments)
            return pd.Categorical.from_codes(codes, self.labels, ordered=True)
        column = self._column(name).iloc[units.rows]
        if not columns.is_other_than_numbers(column):
            return self.per(name, units)
        self._one_each(name, columns.text(column).to_numpy(object), units)
        if (blank := columns.text(column) == "").any():
            raise ValueError(
                f"The column {name!r} is empty in row {columns.first_row(blank)}. Fill it in."
            )
        cells = column.iloc[units.firsts].reset_index(drop=True)
        return (
            cells
            if column.dtype.kind in "mM" or column.dtype == "category"
            else columns.text(cells)
        )

    def _one_each(self, name: str, values: np.ndarray, units: Units) -> np.ndarray:
        first = values[units.firsts]
        if (differs := values != first[units.owners]).any():
            i = differs.argmax()
            advice = "Add it to `along`, or give" if units.dim == self.dim else "Give"
            raise VaryingColumn(
                f"The column {name!r} varies within {units.describe(units.owners[i])}: it is "
                f"{first[units.owners[i]]}, but {values[i]} in row "
                f"{self._frame.index[units.rows[i]]}. {advice} each {units.dim} one value."
            )
        return first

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


def as_frame(source: Any, needed: Sequence[str]) -> pd.DataFrame:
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
