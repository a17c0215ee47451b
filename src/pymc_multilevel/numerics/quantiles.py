"""Quantile functions that PyTensor cannot differentiate in their shape parameters.

They take a standard normal score in place of a probability, which keeps both tails exact.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from .windows import interpolate

#: Beyond this score, the probability of the upper tail is lost to rounding.
LIMIT = 8.0
_STEP = 1e-7


class _Family(NamedTuple):
    #: The quantile on an unbounded scale, where it is close to a line in the score.
    linked: Callable[..., np.ndarray]
    unlink: Callable[[np.ndarray], np.ndarray]
    #: The length of a table that is good to about five digits.
    size: int


def _beta(z: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    low, tail = z <= 0, special.ndtr(-np.abs(z))
    mirrored = special.logit(special.betaincinv(np.where(low, a, b), np.where(low, b, a), tail))
    return np.where(low, mirrored, -mirrored)


def _gamma(z: np.ndarray, a: np.ndarray) -> np.ndarray:
    tail = special.ndtr(-np.abs(z))
    return np.log(np.where(z <= 0, special.gammaincinv(a, tail), special.gammainccinv(a, tail)))


def _student(z: np.ndarray, nu: np.ndarray) -> np.ndarray:
    return -np.sign(z) * np.arcsinh(special.stdtrit(nu, special.ndtr(-np.abs(z))))


_FAMILIES = {
    "beta": _Family(_beta, special.expit, 49),
    "gamma": _Family(_gamma, np.exp, 49),
    "student": _Family(_student, np.sinh, 97),
}


@np.errstate(all="ignore")
def quantile(family: str, z: np.ndarray, *shapes: np.ndarray) -> np.ndarray:
    """Quantiles of the standard ``"beta"``, ``"gamma"`` or ``"student"`` distribution.

    ``z`` has shape (points, 1 or sets) and each shape parameter (1 or sets,). Each exact quantile
    takes microseconds, so they are interpolated in a table.

    Examples
    --------
    >>> quantile("gamma", np.zeros((1, 1)), np.ones(1)).round(4)
    array([[0.6931]])
    """
    linked, unlink, size = _FAMILIES[family]
    z, sets = z.clip(-LIMIT, LIMIT), list(zip(*np.broadcast_arrays(*shapes), strict=True))
    if (len(sets) == 1 or len(z) > size) and not np.isnan(z).any():
        tables = [_table(family, *own) for own in sets]
        if all(table is not None for table in tables):
            positions = (z.T + LIMIT) * ((size - 1) / 2 / LIMIT)
            columns = [
                interpolate(tables[i % len(tables)], positions[i % len(positions)].copy())
                for i in range(max(len(tables), len(positions)))
            ]
            return unlink(np.column_stack(columns))
    return unlink(linked(z, *shapes))


@lru_cache(maxsize=256)
def _table(family: str, *shapes: float) -> np.ndarray | None:
    linked, _, size = _FAMILIES[family]
    table = linked(np.linspace(-LIMIT, LIMIT, size), *shapes)
    return table if np.isfinite(table).all() else None


def quantile_slope(family: str, position: int, x: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
    """The derivative of ``x = quantile(family, *arguments)`` in one of the arguments."""
    moved = list(arguments)
    step = _STEP * (arguments[position] if position else 1.0)
    moved[position] = arguments[position] + step
    with np.errstate(all="ignore"):
        return np.nan_to_num((quantile(family, *moved) - x) / step, posinf=0.0, neginf=0.0)
