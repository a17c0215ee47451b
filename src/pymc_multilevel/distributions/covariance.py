"""Errors with a known covariance matrix for each experiment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import linalg

from ..numerics.memory import require_memory
from .dependence import Independent, Points


class Blocks(Independent):
    """A known covariance matrix for each experiment."""

    def __init__(self, points: Points, matrices: Sequence[np.ndarray]) -> None:
        groups = points.groups()
        # Experiments of one size are stacked, so that the graph stays small.
        self.rows, self.roots = [], []
        for size in sorted(set(map(len, groups))):
            chosen = [i for i, rows in enumerate(groups) if len(rows) == size]
            first = matrices[chosen[0]]
            alike = all(matrices[i] is first or np.array_equal(matrices[i], first) for i in chosen)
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


def is_exchangeable(matrices: Any) -> bool:
    """Whether a matrix, or each of several, stays the same when its measurements are reordered."""
    if isinstance(matrices, list | np.ndarray) and np.ndim(matrices[0]) == 2:
        return all(map(is_exchangeable, matrices))
    matrix = np.asarray(matrices, float)
    parts = matrix.diagonal(), matrix[np.triu_indices_from(matrix, 1)]
    return all(np.allclose(x, x[:1], rtol=1e-9, atol=0) for x in parts)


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
    # Experiments that use the same part of the same matrix share one copy of it.
    keys = [(id(one), own.tobytes()) for one, own in zip(stack, used, strict=True)]
    parts = dict(zip(keys, zip(stack, used, strict=True), strict=True))
    if len(parts) > 1:
        advice = "If its correlation decays with distance, `correlation_length` needs no matrix."
        require_memory(4 * sum(len(own) ** 2 for own in used), where, advice)
    blocks = {key: one[np.ix_(own, own)] for key, (one, own) in parts.items()}
    return [blocks[key] for key in keys if blocks[key].size]
