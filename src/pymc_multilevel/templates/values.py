"""The ways to give a value in a template: number, column, prior, function of the table."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from ..distributions.priors import is_prior, register
from .table import Table, Units, VaryingColumn


def call(
    name: str, function: Callable[..., Any], table: Table, units: Units, find: Callable[[str], Any]
) -> tuple[Any, Units]:
    """Call a function of the table inside the model; return its value, and what it is per.

    It gets one row per unit. If it asks for a column that varies within them, it gets every row.
    """
    wanted = [p.name for p in _parameters(function)[1:] if p.default is p.empty]
    variables = {key: find(key) for key in wanted}
    model = pm.modelcontext(None)
    before = len(model.named_vars)
    try:
        value = table.apply(function, units, variables)
    except VaryingColumn as error:
        if len(model.named_vars) > before:
            raise ValueError(
                f"{error} If the function for {name!r} is meant to get every row, have it read "
                "that column before it creates a variable."
            ) from None
        rows = table.each_row(units.rows if not table.along else np.arange(len(table.owners)))
        value = table.apply(function, rows, variables)
        if np.ndim(value) and _length(value) == len(rows):
            units = rows
    return _checked(name, value, table, units), units


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in callables have no signature
        return []
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _length(value: Any) -> int:
    if isinstance(value, Variable):
        return value.type.shape[0] or int(value.shape[0].eval(mode="FAST_COMPILE"))
    return len(value)


def _checked(name: str, value: Any, table: Table, units: Units) -> Any:
    if is_prior(value):
        own = value.ndim == 1 and units.dim is not None and _length(value) == len(units)
        value = register(name, value, dims=(units.dim,) if own else None)
    if isinstance(value, pd.Series | pd.DataFrame) and value.index.dtype.kind in "iu":
        value = value.sort_index()  # in case the function sorted its table
    if not isinstance(value, Variable):
        value = np.asarray(value.to_numpy().tolist() if isinstance(value, pd.Series) else value)
        if value.dtype.kind not in "fiubU":
            raise TypeError(
                f"The function for {name!r} returned {value!r}. Return numbers or a tensor; to "
                "combine a column with a variable, take `table[column].to_numpy()`."
            )
    if value.ndim == 0:
        return value
    if units.dim is None and _length(value) == len(table.labels) != len(units):
        value = value[table.owners[units.rows]]
    if _length(value) != len(units):
        raise ValueError(
            f"The function for {name!r} returned {_length(value)} values for a table of "
            f"{len(units)} rows, one per {units.dim or 'measurement'}. Return one value for each "
            "row, or a single one."
        )
    if isinstance(value, Variable):  # a variable with dims does not know its length
        return pt.specify_shape(value, (len(units), *value.type.shape[1:]))
    if value.dtype == "float64" and np.isnan(value).any():
        place = units.describe(np.argwhere(np.isnan(value))[0, 0])
        raise ValueError(f"The function for {name!r} returned NaN for {place}. Check its columns.")
    return value


def check(where: str, value: Any) -> None:
    """Refuse what is none of these, before there is a table."""
    if isinstance(value, type):
        raise TypeError(
            f"{where} is the class {value.__name__}. Write {value.__name__}.dist(...) for one "
            f"unknown, or pmm.Population({value.__name__}, ...) for one per experiment."
        )
    if isinstance(value, pd.Series):
        raise TypeError(f"{where} is a Series. Give the name of its column in the table instead.")
    if isinstance(value, Variable) and value.name is None and not is_prior(value) and value.owner:
        raise TypeError(
            f"{where} is an expression. Give a bare .dist(), or build the expression in a "
            "function of the table."
        )
    if not (isinstance(value, str | Variable) or callable(value)):
        array = np.asarray(value)
        if array.dtype.kind not in "fiub" or np.isnan(array).any():
            raise TypeError(
                f"{where} is {value!r}. Give a number, a column name, a prior such as "
                "pm.Normal.dist(0, 1), or a function of the table."
            )


def column_names(values: Mapping[Any, Any]) -> Iterator[str]:
    """The columns of numbers that some values name, those of their parameters included."""
    for value in values.values():
        if isinstance(value, str):
            yield value
        yield from column_names(getattr(value, "parameters", {}))
