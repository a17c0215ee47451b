"""The cells of a table as people keep it, turned into numbers or text."""

import re
from typing import Any

import numpy as np
import pandas as pd

_BLANK = {"", "-", ".", "na", "n/a", "#n/a", "nan", "<na>", "none", "null"}


def numbers(column: pd.Series) -> pd.Series:
    """A column as numbers, with NaN for blank cells."""
    if column.dtype.kind in "mM":
        raise ValueError(
            f"The column {column.name!r} holds dates or durations. Convert it to numbers in the "
            "simulator's unit, for instance with `.dt.total_seconds()`."
        )
    if column.dtype.kind in "fiub":
        return column if isinstance(column.dtype, np.dtype) else column.astype(float)
    cells = text(column).str.replace("\u2212", "-")
    blank = cells.str.lower().isin(_BLANK)
    if (bad := pd.to_numeric(cells, errors="coerce").isna() & ~blank).any():
        value = cells[bad].iloc[0]
        advice = "Correct it, or leave the cell empty. A column of names must be a category."
        if re.fullmatch(r"[-+]?[\d. ]*,[\d,.]+([eE][-+]?\d+)?", value):
            advice = (
                "If the comma is a decimal comma, read the file with decimal=','; "
                "if it separates thousands, with thousands=','."
            )
        raise ValueError(
            f"The column {column.name!r} holds {value!r} in row {first_row(bad)}, which is not a "
            f"number. {advice}"
        )
    return cells.mask(blank, "nan").astype(object).astype(float)


def numbers_or_text(column: pd.Series) -> pd.Series:
    """A column as numbers, unless it is categorical or nothing in it starts like a number."""
    if column.dtype.kind in "fiubmM":
        return numbers(column)
    cells = text(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.cat.categories.dtype.kind in "fiu":
            return numbers(column)
    elif cells.str.match("[-+\u2212]?[.,]?\\d").any() or cells.str.lower().isin(_BLANK).all():
        return numbers(column)
    return cells.mask(cells == "")


def is_other_than_numbers(column: pd.Series) -> bool:
    """Whether a column holds dates, categories, or text of which no cell spells a number."""
    if column.dtype.kind in "fiub":
        return False
    if column.dtype.kind in "mM" or column.dtype == "category":
        return True
    return not text(column).str.fullmatch("[-+\u2212]?[\\d., ]+([eE][-+]?\\d+)?").any()


def finite(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f" and (infinite := np.isinf(column)).any():
        raise ValueError(
            f"The column {column.name!r} is infinite in row {first_row(infinite)}. "
            "Correct it, or leave the cell empty."
        )
    return column


def first_row(flags: pd.Series) -> Any:
    """The index label of the first flagged row."""
    return flags.index[flags.to_numpy().argmax()]


def text(column: pd.Series) -> pd.Series:
    """A column as stripped text, with "" for empty cells."""
    cells = column.astype(object).where(column.notna(), "").astype(str)
    return cells.str.strip().str.normalize("NFC")
