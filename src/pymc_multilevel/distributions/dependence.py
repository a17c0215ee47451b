"""How the errors of neighbouring measurements depend on each other.

Each kind maps errors to independent innovations and back. All work on the last axis, along which
the measurements of every experiment lie end to end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import linalg


@dataclass(frozen=True)
class Points:
    """Where some measurements were taken."""

    #: The number of each one's experiment.
    series: np.ndarray
    along: np.ndarray | None
    #: Names a measurement by its position here, for messages.
    describe: Callable[[int], str]
    along_name: str = "along"

    def take(self, rows: np.ndarray) -> "Points":
        along = None if self.along is None else self.along[rows]
        return Points(self.series[rows], along, lambda i: self.describe(rows[i]), self.along_name)

    def coordinates(self, purpose: str) -> np.ndarray:
        """The times or positions, as numbers."""
        if self.along is None or self.along.dtype.kind not in "fiu":
            raise ValueError(
                f"{purpose} needs times or positions. Give them, as numbers, in `along`."
            )
        if len(bad := np.flatnonzero(~np.isfinite(self.along))):
            raise ValueError(
                f"{self.along_name!r} is missing in {self.describe(bad[0])}. Fill it in."
            )
        return self.along.astype(float)

    def groups(self) -> list[np.ndarray]:
        """The positions of each experiment's measurements."""
        order = np.argsort(self.series, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.series[order])) + 1)


class Independent:
    """No dependence. ``length`` is the correlation length, which only `Markov` uses."""

    def whiten(self, errors: Any, length: Any) -> tuple[Any, Any]:
        """Each error's innovation given the earlier ones, and the log of its sd."""
        return errors, 0.0

    def isolate(self, errors: Any, length: Any) -> tuple[Any, Any]:
        """The same given all other errors, if they are normal."""
        return errors, 0.0

    def color(self, innovations: Any, length: Any) -> Any:
        """The inverse of `whiten`."""
        return innovations


class Markov(Independent):
    """Correlation exp(-distance / length), under which only the previous error matters."""

    def __init__(self, name: str, points: Points) -> None:
        times = points.coordinates(f"The correlated noise of {name!r}")
        order = np.lexsort([times, points.series])
        linked = np.diff(points.series[order]) == 0
        earlier, later = order[:-1][linked], order[1:][linked]
        self.previous, self.following = np.tile(np.arange(len(times)), (2, 1))
        self.previous[later], self.following[earlier] = earlier, later
        self.has_previous = np.isin(np.arange(len(times)), later)
        self.gaps = np.where(self.has_previous, times - times[self.previous], 1.0)
        if len(repeats := np.flatnonzero(self.gaps == 0)):
            i = repeats[0]
            raise ValueError(
                f"{name!r} has two measurements at {points.along_name} = {times[i]:g} in one "
                f"experiment: {points.describe(self.previous[i])} and {points.describe(i)}. "
                "Correlated noise would make them equal. Average them, or drop one."
            )
        self.longest = int(np.bincount(points.series).max())

    def _step(self, length: Any) -> tuple[Any, Any]:
        """The correlation with the previous error, and the variance that it leaves."""
        decay = pt.expm1(-self.gaps / length)
        correlation = self.has_previous * (1 + decay)
        return correlation, pt.switch(self.has_previous, -decay * (2 + decay), 1.0)

    def whiten(self, errors: Any, length: Any) -> tuple[Any, Any]:
        correlation, variance = self._step(length)
        innovations = errors - correlation * errors[..., self.previous]
        return innovations / pt.sqrt(variance), pt.log(variance) / 2

    def isolate(self, errors: Any, length: Any) -> tuple[Any, Any]:
        correlation, variance = self._step(length)
        pull = (errors - correlation * errors[..., self.previous]) / variance
        last = self.following == np.arange(len(self.following))
        ahead = ~last * correlation[..., self.following]
        precision = 1 / variance + ahead**2 / variance[..., self.following]
        pull = pull - ahead * pull[..., self.following]
        return pull / pt.sqrt(precision), -pt.log(precision) / 2

    def color(self, innovations: Any, length: Any) -> Any:
        correlation, variance = self._step(length)
        errors, back = innovations * pt.sqrt(variance), self.previous
        for _ in range((self.longest - 1).bit_length()):  # each pass doubles the reach
            errors = errors + correlation * errors[..., back]
            correlation, back = correlation * correlation[..., back], back[back]
        return errors


class Blocks(Independent):
    """A known covariance matrix for each experiment."""

    def __init__(self, points: Points, matrices: Sequence[np.ndarray]) -> None:
        groups = points.groups()
        # Experiments of one size are stacked, so that the graph stays small.
        self.rows, self.roots = [], []
        for size in sorted(set(map(len, groups))):
            chosen = [i for i, rows in enumerate(groups) if len(rows) == size]
            alike = all(np.array_equal(matrices[i], matrices[chosen[0]]) for i in chosen)
            self.rows.append(np.array([groups[i] for i in chosen]))
            self.roots.append(np.linalg.cholesky([matrices[i] for i in chosen[: alike or None]]))
        self.order = np.argsort(np.concatenate([rows.ravel() for rows in self.rows]))
        self.inverses = [
            linalg.solve_triangular(root, np.eye(root.shape[-1]), lower=True) for root in self.roots
        ]

    def whiten(self, errors: Any, length: Any) -> tuple[Any, Any]:
        return self._multiply(self.inverses, errors), np.log(self._diagonal(self.roots))

    def isolate(self, errors: Any, length: Any) -> tuple[Any, Any]:
        precisions = [inverse.mT @ inverse for inverse in self.inverses]
        diagonal = self._diagonal(precisions)
        return self._multiply(precisions, errors) / np.sqrt(diagonal), -np.log(diagonal) / 2

    def color(self, innovations: Any, length: Any) -> Any:
        return self._multiply(self.roots, innovations)

    def _multiply(self, stacks: Sequence[np.ndarray], x: Any) -> Any:
        parts = []
        for rows, stack in zip(self.rows, stacks, strict=True):
            own = x[..., rows]
            product = own @ stack[0].T if len(stack) == 1 else (stack * own[..., None, :]).sum(-1)
            parts.append(product.reshape((*tuple(x.shape)[:-1], rows.size)))
        return pt.concatenate(parts, axis=-1)[..., self.order]

    def _diagonal(self, stacks: Sequence[np.ndarray]) -> np.ndarray:
        parts = [
            np.broadcast_to(stack.diagonal(0, 1, 2), rows.shape).ravel()
            for rows, stack in zip(self.rows, stacks, strict=True)
        ]
        return np.concatenate(parts)[self.order]


def check_covariance(where: str, matrix: Any) -> np.ndarray:
    """One matrix or a stack as an array, if each is symmetric and positive definite."""
    try:
        array = np.asarray(matrix, float)
    except (TypeError, ValueError):
        raise TypeError(f"{where} must be a matrix of known numbers, not {matrix!r}.") from None
    if array.ndim not in (2, 3) or array.shape[-1] != array.shape[-2] or not array.size:
        raise ValueError(f"{where} has shape {array.shape}. Give a square matrix.")
    variances = array.diagonal(0, -2, -1)
    if not (np.isfinite(array).all() and (variances > 0).all()):
        raise ValueError(
            f"{where} is not positive definite: it needs finite entries and a positive diagonal."
        )
    correlation = array / np.sqrt(variances[..., None] * variances[..., None, :])
    if len(bad := np.argwhere(np.abs(correlation - correlation.mT) > 1e-8)):
        raise ValueError(f"{where} is not symmetric, at entry {bad[0].tolist()}. Correct it.")
    if (least := np.linalg.eigvalsh(correlation).min()) < 1e-14:
        raise ValueError(
            f"{where} is not positive definite: scaled to a unit diagonal, its least eigenvalue is "
            f"{least:.3g}. Check the entries, or add independent noise to the diagonal."
        )
    return array


def covariance_blocks(name: str, matrix: Any, points: Points, kept: np.ndarray) -> list[np.ndarray]:
    """Cut, from what the user gave, the matrix of each experiment that has a kept measurement."""
    where, groups = f"The covariance of {name!r}", points.groups()
    if isinstance(matrix, list) and np.ndim(matrix[0]) == 2:
        stack = [check_covariance(where, one) for one in matrix]
    else:
        array = check_covariance(where, matrix)
        stack = list(array) if array.ndim == 3 else [array] * len(groups)
    if len(stack) != len(groups):
        raise ValueError(
            f"{where} has {len(stack)} matrices for {len(groups)} experiments. Give one in all, or "
            "one for each."
        )
    labelled = isinstance(matrix, pd.DataFrame) and not isinstance(matrix.index, pd.RangeIndex)
    if not labelled and all(len(one) == len(rows) for one, rows in zip(stack, groups, strict=True)):
        places = [np.arange(len(rows)) for rows in groups]
    else:  # experiments lack some of the sensors
        along = np.zeros(len(points.series)) if points.along is None else points.along
        found = (matrix.index if labelled else pd.Index(np.unique(along))).get_indexer(along)
        places = [found[rows] for rows in groups]
        fits = labelled or all(len(one) == found.max() + 1 for one in stack)
        if not fits or found.min() < 0 or any(len(set(p)) < len(p) for p in places):
            raise ValueError(
                f"{where} has {len(stack[0])} rows, which do not match the measurements, "
                f"{sorted(set(map(len, groups)))} per experiment. Give it one row for each value "
                f"of {points.along_name!r}, in ascending order or as the index of a DataFrame."
            )
    wanted = np.isin(np.arange(len(points.series)), kept)
    used = [place[wanted[rows]] for place, rows in zip(places, groups, strict=True)]
    return [one[np.ix_(own, own)] for one, own in zip(stack, used, strict=True) if len(own)]
