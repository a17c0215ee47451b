"""A long table of measurements, sorted into experiments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..distributions.dependence import Points
from . import columns, labels
from .source import column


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

    @cached_property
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
    source : DataFrame
    experiment : str or None
        The column of labels. Without it, the table is one experiment if there is an ``along``
        column, and else each row is one, labelled by the table's index.
    along : sequence of str
    outputs : sequence of str
        The measured columns; empty for a table of conditions.
    conditions : sequence of str
        The other columns known to be needed, which tell a blank row from an incomplete one.
    """

    def __init__(
        self,
        source: pd.DataFrame,
        experiment: str | None,
        along: Sequence[str],
        outputs: Sequence[str] = (),
        conditions: Sequence[str] = (),
    ) -> None:
        self.dim, self.along = experiment or "experiment", tuple(along)
        self._experiment, self.outputs = experiment, tuple(outputs)
        self.source = self._frame = source
        self._parsed: dict[str, pd.Series] = {}
        for name in (experiment, *along, *outputs, *conditions):
            if name is not None:
                self._column(name)
        groups = self._groups()
        used, keep = self._rows_in_use(groups, conditions)
        groups = groups[keep].remove_unused_categories()
        self._frame = source[keep]
        keys = [self.by_row(name) for name in along]
        #: A later ``along`` column that the table is kept in order of, rather than of the first.
        self.rival_order = _rival(groups.codes, dict(zip(along, keys, strict=True)))
        order = np.lexsort([groups.codes, *keys, *map(self.measurements, outputs)][::-1])
        self._frame, self._parsed = self._frame.iloc[order], {}
        #: For each row, its position in ``source`` and the number of its experiment.
        self.positions = np.flatnonzero(keep)[order]
        self.owners = groups.codes[order].astype(np.int64)
        self.labels = groups.categories if experiment or along else pd.Index(self.row_labels)
        self.lengths = np.bincount(self.owners)
        self.starts = np.cumsum(self.lengths) - self.lengths
        rows = np.flatnonzero(used[self.positions])
        self.experiments = Units(self.dim, self.labels, rows, self.owners[rows])

    @cached_property
    def slots(self) -> np.ndarray:
        """Each row's place in a vector of fixed length, such as one value for each gauge."""
        if np.ptp(self.lengths) == 0 or not self.along:
            return np.arange(len(self.owners)) - self.starts[self.owners]
        keys = pd.DataFrame({name: self.by_row(name) for name in self.along})
        return keys.groupby(list(self.along)).ngroup().to_numpy()

    @property
    def has_replicates(self) -> bool:
        """Whether an experiment has rows that ``along`` does not tell apart."""
        keys = [self.owners, *map(self.by_row, self.along)]
        return bool(np.all([key[1:] == key[:-1] for key in keys], axis=0).any())

    @property
    def row_labels(self) -> np.ndarray:
        """The table's own index of each row, or its position if the index cannot name rows."""
        index = self.source.index
        plain = index.is_unique and index.nlevels == 1
        return index.to_numpy()[self.positions] if plain else self.positions

    def measurements(self, name: str) -> np.ndarray:
        """A measured column, with NaN where it is missing."""
        return columns.finite(columns.numbers(self._column(name)).astype(float)).to_numpy()

    def refuse_copies(self, name: str) -> None:
        """Refuse one measurement per experiment that is written in each of its rows."""
        values = pd.Series(self.measurements(name))
        counts = values.groupby(self.owners).agg(["count", "nunique"])
        if counts["nunique"].max() == 1 < values.nunique() and (counts["count"] > 1).sum() > 1:
            raise ValueError(
                f"The column {name!r} repeats one value in the rows of each {self.dim}, so it "
                "would count several times. Keep it in one row of each, and leave the others empty."
            )

    def subset(self, rows: np.ndarray) -> pd.DataFrame:
        """Some rows, chosen by flags, as they stand in the source."""
        return self.source.iloc[np.sort(self.positions[rows])]

    def by_row(self, name: str, rows: Any = slice(None)) -> np.ndarray:
        """A column of conditions, with one value for each of the chosen rows."""
        if name == self._experiment:
            return np.asarray(self.labels.tolist())[self.owners[rows]]
        if name not in self._parsed:
            self._parsed[name] = columns.numbers_or_text(self._column(name))
        cells = self._parsed[name].iloc[rows]
        if cells.isna().any():
            raise ValueError(
                f"The condition {name!r} is missing in row {columns.first_row(cells.isna())}. "
                "Fill it in, or drop the row."
            )
        if cells.dtype.kind not in "fiub":
            return cells.to_numpy(str)
        wide = {"f": np.float64, "b": bool}.get(cells.dtype.kind, np.int64)
        return columns.finite(cells).to_numpy(wide, copy=True)

    def each_row(self, rows: np.ndarray) -> Units:
        return Units(None, self._frame.index[rows], rows, np.arange(len(rows)))

    def batches(self, name: str | None) -> Units:
        """The groups that a column of labels makes; for None, the experiments."""
        if name in (None, self._experiment):
            return self.experiments
        rows = self.experiments.rows
        cells = self._column(str(name)).iloc[rows]
        groups = labels.read(cells)
        if (blank := pd.Series(groups.codes < 0, cells.index)).any():
            raise ValueError(
                f"The column {name!r} has no label in row {columns.first_row(blank)}. Fill it in."
            )
        return Units(name, groups.categories, rows, groups.codes.astype(np.int64))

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
        given = self.source[name]
        if first.dtype.kind == "f" and (given.dtype.kind != "f" or given.hasnans):
            whole = (first == first.round()) & (abs(first) < 1e4)
            return first.astype(np.int64) if whole.all() else first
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
        given = self._column(name).iloc[units.rows]
        if not columns.is_other_than_numbers(given):
            return self.per(name, units)
        text = columns.text(given)
        self._one_each(name, text.to_numpy(object), units)
        if (blank := text == "").any():
            raise ValueError(
                f"The column {name!r} is empty in row {columns.first_row(blank)}. Fill it in."
            )
        cells = given if given.dtype.kind in "mM" or given.dtype == "category" else text
        return cells.iloc[units.firsts].reset_index(drop=True)

    def _one_each(self, name: str, values: np.ndarray, units: Units) -> np.ndarray:
        first = values[units.firsts]
        if (differs := values != first[units.owners]).any():
            i = differs.argmax()
            one, other = np.array([first[units.owners[i]], values[i]]).tolist()
            advice = "Add it to `along`, or give" if units.dim == self.dim else "Give"
            raise VaryingColumn(
                f"The column {name!r} varies within {units.describe(units.owners[i])}: it is "
                f"{one!r}, but {other!r} in row {self._frame.index[units.rows[i]]}. {advice} each "
                f"{units.dim} one value."
            )
        return first

    def _column(self, name: str) -> pd.Series:
        return column(self._frame, name)

    def _groups(self) -> pd.Categorical:
        """The experiment of each row of the source."""
        if self._experiment is not None:
            labels.refuse_summary(self.source[self._experiment])
            return labels.read(self.source[self._experiment])
        if len(self.source.columns):
            labels.refuse_summary(self.source.iloc[:, 0])
        count = len(self.source)
        return pd.Categorical(np.zeros(count, int) if self.along else range(count))

    def _rows_in_use(
        self, groups: pd.Categorical, conditions: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are measured, and which the simulator needs."""
        given = [columns.numbers_or_text(self._frame[name]).notna().to_numpy()
                 for name in (*self.along, *conditions) if name != self._experiment]  # fmt: skip
        labelled, outputs = groups.codes >= 0, self.outputs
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
        return used, used | (placed & np.isin(groups.codes, groups.codes[used]))


def _rival(owners: np.ndarray, keys: Mapping[str, np.ndarray]) -> str | None:
    grouped = np.argsort(owners, kind="stable")
    within = np.diff(owners[grouped]) == 0
    steps = {name: (x[grouped][:-1][within], x[grouped][1:][within]) for name, x in keys.items()}
    if all(np.all(before <= after) for before, after in list(steps.values())[:1]):
        return None
    return next((name for name, (before, after) in steps.items() if np.all(before < after)), None)
