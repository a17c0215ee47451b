"""The four ways to give a value in a template: number, column, prior, function of the table."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from ..distributions.priors import is_prior, register
from .table import Table


def resolve(name: str, value: Any, table: Table, rows: np.ndarray | None = None) -> Any:
    """An array or tensor for a value, inside a model. A prior becomes the variable ``name``.

    Columns and functions give one value per experiment, or else one for each of ``rows``.
    """
    if isinstance(value, str):
        return table.by_experiment(value) if rows is None else table.by_row(value, rows)
    if callable(value):
        value = value(table.experiments() if rows is None else table.rows(rows))
    if is_prior(value):
        return register(name, value)
    return value if isinstance(value, Variable) else np.asarray(value)


def check(where: str, value: Any) -> None:
    """Refuse what is none of the four, before there is a table."""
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
    """The columns that some values name, those of their parameters included."""
    for value in values.values():
        if isinstance(value, str):
            yield value
        yield from column_names(getattr(value, "parameters", {}))
