"""The labels of experiments and batches: reading them, and matching them between tables."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from .columns import text

_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum", "mean", "average"}


def read(column: pd.Series) -> pd.Categorical:
    """A column as labels in natural order, so that B2 comes before B10."""
    codes, cells = pd.factorize(column)
    names = [_tidy(cell) for cell in cells]
    if any(isinstance(name, str) for name in names):
        names = [None if name is None else str(name) for name in names]
        order = sorted({name for name in names if name is not None}, key=_natural)
        if column.dtype != "category":
            refuse_lookalikes(column.name, order, " If they do differ, make the column a category.")
    else:
        order = sorted({name for name in names if name is not None})
    places = {name: i for i, name in enumerate(order)}
    codes = np.array([*[places.get(name, -1) for name in names], -1])[codes]
    return pd.Categorical.from_codes(codes, order, ordered=True)


def spelled(labels: Any) -> list[str]:
    """Labels as text, which is the same however a table, a model or a file has stored them."""
    return [str(_tidy(label)) for label in pd.Index(np.asarray(labels))]


def positions(labels: Any, among: Any) -> np.ndarray:
    """Where labels are among others, or -1. A number and its text are the same label."""
    return pd.Index(spelled(among)).get_indexer(pd.Index(spelled(labels)))


def refuse_lookalikes(name: Any, labels: list[str], advice: str = "") -> None:
    """Refuse distinct labels that differ only in case, spaces or a closing full stop."""
    seen: dict[str, str] = {}
    for label in labels:
        if (twin := seen.setdefault(_gist(label), label)) != label:
            raise ValueError(
                f"The labels {twin!r} and {label!r} of {name!r} look like one, typed in two ways. "
                f"Spell them alike.{advice}"
            )


def refuse_respelled(name: str, labels: Any, fitted: Any) -> None:
    """Refuse a label that would pass for a new one, but looks like a fitted one."""
    known = set(spelled(fitted))
    twins = {_gist(label): label for label in known}
    for label in spelled(labels):
        if label not in known and _gist(label) in twins:
            pair = [twins[_gist(label)], label]
            refuse_lookalikes(name, pair, " If the second is new, give it another label.")


def refuse_summary(column: pd.Series) -> None:
    """Refuse a spreadsheet's closing row of totals, which would pass for an experiment."""
    if column.dtype.kind != "O" or column.dtype == "category":
        return
    last = column.dropna().tail(4)
    for cell in last[text(last).str.lower().str.rstrip(":").isin(_SUMMARIES)]:
        if len(last) > 1 and (column == cell).sum() == 1:
            raise ValueError(
                f"The column {column.name!r} ends with {cell!r}, which looks like a summary of the "
                "other rows. Drop that row; if it is an experiment, make the column a category."
            )


def _tidy(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.number | np.bool_) else cell
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip()) or None
    # One blank row is enough for pandas to read whole numbers as floats.
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _gist(label: str) -> str:
    folded = unicodedata.normalize("NFKC", label).casefold()
    folded = re.sub(r"(?<=[^\W\d_])[-_](?=\d)", "", folded)  # A-10 and A10
    return "".join(x for x in folded if x.isprintable() and not x.isspace()).rstrip(".")


def _natural(label: str) -> tuple[list[Any], str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", label))], label
