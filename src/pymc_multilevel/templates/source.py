"""What a user passes as a table, as a DataFrame whose columns can be found by name."""

import math
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
import xarray as xr

from ..numerics.memory import require_memory
from ..simulation.signature import suggest


def as_frame(source: Any, conditions: Sequence[Any], outputs: Sequence[str] = ()) -> pd.DataFrame:
    """A DataFrame in which the named columns are columns, if the source has them at all."""
    needed = [*conditions, *outputs]
    if isinstance(source, xr.Dataset):
        source = _flattened(source, needed, outputs)
    if not isinstance(source, pd.DataFrame):
        raise TypeError(
            f"The table must be a pandas DataFrame or an xarray Dataset, not a "
            f"{type(source).__name__}. Read a file with pandas.read_csv or read_excel first."
        )
    if any(name in needed and name not in source.columns for name in source.index.names if name):
        source = source.reset_index()
    return source.rename(
        columns=lambda name: name.strip() if isinstance(name, str) and name not in needed else name
    )


def column(frame: pd.DataFrame, name: str) -> pd.Series:
    """The one column of a name, or an error that says where it may have gone."""
    names = list(frame.columns)
    if names.count(name) > 1:
        raise ValueError(f"The table has two columns named {name!r}. Rename or drop one.")
    if name not in names:
        advice = suggest(name, names, "columns")
        if len(names) == 1 and name in _cells(str(names[0])):
            advice = f"Its only column is {names[0]!r}: read the file with the right `sep=`."
        elif name in _cells(frame.head(10).to_csv(header=False)):
            advice = "That name is in a row of the table: read the file with `skiprows=`."
        raise ValueError(f"The table has no column {name!r}. {advice}")
    return frame[name]


def _cells(text: str) -> list[str]:
    return [cell.strip('" ') for cell in re.split(r"[,;|\t\r\n]", text)] + text.split()


def _flattened(dataset: xr.Dataset, needed: Sequence[Any], outputs: Sequence[str]) -> pd.DataFrame:
    """One row per cell, where broadcasting must not make copies of a measurement."""
    measured = [name for name in outputs if name in dataset.variables]
    if measured:
        used = {dim for name in needed if name in {*dataset.variables, *dataset.dims}
                for dim in dataset[name].dims}  # fmt: skip
        dataset = dataset.drop_dims(set(dataset.dims) - used)
    rows = math.prod(dataset.sizes.values())
    require_memory(
        2 * rows * (len(dataset.variables) + len(dataset.dims)),
        f"A table of {rows:,} rows, one for each cell of {dict(dataset.sizes)},",
        "Give a long DataFrame of the measurements.",
    )
    for name in measured:
        for dim in set(dataset.dims) - set(dataset[name].dims):
            first = xr.DataArray(range(dataset.sizes[dim]), dims=[dim]) == 0
            dataset = dataset.assign({name: dataset[name].where(first)})
    return dataset.to_dataframe().reset_index()
