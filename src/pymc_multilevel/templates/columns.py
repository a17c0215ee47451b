"""The cells of a table as people keep it, turned into numbers and labels."""

import re
from typing import Any

import numpy as np
import pandas as pd

_BLANK = {"", "-", ".", "na", "n/a", "#n/a", "nan", "<na>", "none", "null"}
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}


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
        advice = "Correct it, or leave the cell empty."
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


def labels(column: pd.Series) -> pd.Categorical:
    """A column as labels in natural order, so that B2 comes before B10."""
    cells = pd.Categorical(column.astype(object).map(_label, na_action="ignore").astype(object))
    names = cells.categories.tolist()
    if any(isinstance(name, str) for name in names):
        names = [str(_label(name)) for name in names]
        order = sorted(set(names), key=_natural)
    else:
        order = sorted(names := [_label(name) for name in names])
    codes = np.append(pd.Index(order).get_indexer(pd.Index(names)), -1)[cells.codes]
    return pd.Categorical.from_codes(codes, order, ordered=True)


def finite(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f" and (infinite := np.isinf(column)).any():
        raise ValueError(
            f"The column {column.name!r} is infinite in row {first_row(infinite)}. "
            "Correct it, or leave the cell empty."
        )
    return column


def refuse_summary(column: pd.Series) -> None:
    """Refuse a spreadsheet's closing row of totals, which would pass for an experiment."""
    cells = text(column.dropna().tail(2)).str.lower().str.rstrip(":").tolist()
    if len(set(cells)) == 2 and cells[-1] in _SUMMARIES:
        raise ValueError(
            f"The last label in the column {column.name!r} is {column.dropna().iloc[-1]!r}, which "
            "looks like a summary of the other rows. Drop that row, or rename the experiment."
        )


def first_row(flags: pd.Series) -> Any:
    """The index label of the first flagged row."""
    return flags.index[flags.to_numpy().argmax()]


def text(column: pd.Series) -> pd.Series:
    """A column as stripped text, with "" for empty cells."""
    return column.astype(object).where(column.notna(), "").astype(str).str.strip()


def _label(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.strip() or None
    # One blank row is enough for pandas to read whole numbers as floats.
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _natural(label: str) -> tuple[list[Any], str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", label))], label
