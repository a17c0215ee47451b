"""Curvature for unknowns that are either shared or belong to one of many independent blocks.

Such a Hessian has the shape of an arrow, so its cost is linear in the number of blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np

#: The least curvature, in units of each unknown's scale.
_FLOOR = 0.25


@dataclass(frozen=True)
class Partition:
    """The positions of the shared unknowns (shared,) and of the others (blocks, width)."""

    shared: np.ndarray
    local: np.ndarray
    #: A typical spread for each unknown.
    scale: np.ndarray


@dataclass(frozen=True)
class Curvature:
    """Minus a Hessian, in units of the partition's scales."""

    partition: Partition
    corner: np.ndarray  # (shared, shared)
    edge: np.ndarray  # (blocks, width, shared)
    blocks: np.ndarray  # (blocks, width, width)

    @classmethod
    def measure(
        cls, gradient: Callable[[np.ndarray], np.ndarray], points: np.ndarray, partition: Partition
    ) -> "Curvature":
        """The mean over some points, from one gradient per shared unknown and per block column."""
        shared, local = partition.shared, partition.local
        moves = [*shared, *local.T]
        found = [_columns(gradient, point, moves, partition.scale)[1] for point in points]
        columns = np.mean(found, axis=0)
        corner, blocks = columns[shared, : len(shared)], columns[local][..., len(shared) :]
        edge = columns[local][..., : len(shared)]
        return cls(partition, (corner + corner.T) / 2, edge, (blocks + blocks.mT) / 2)

    def frame(
        self, centre: np.ndarray, shared_damping: Any = 0.0, block_damping: Any = 0.0
    ) -> "Frame":
        """The normal distribution with this curvature, made positive.

        ``shared_damping`` is added to the diagonal. ``block_damping`` is relative to each block's
        largest curvature; where it is infinite, the block is held fixed.
        """
        shared, local, scale = self.partition.shared, self.partition.local, self.partition.scale
        bends, axes = np.linalg.eigh(self.blocks)
        bends = np.maximum(np.abs(bends), _FLOOR)
        bends = bends + np.reshape(block_damping, (-1, 1)) * bends.max(1, keepdims=True, initial=0)
        roots = axes / np.sqrt(bends)[:, None] @ axes.mT
        half = roots @ self.edge
        corner = self.corner - np.einsum("nbi,nbj->ij", half, half)
        bends, axes = np.linalg.eigh(corner)
        corner = axes * np.maximum(np.abs(bends), _FLOOR) @ axes.T
        bends, axes = np.linalg.eigh(corner + np.diag(shared_damping + np.zeros(len(shared))))
        root = axes / np.sqrt(np.maximum(bends, _FLOOR)) @ axes.T
        rows = scale[local][..., None]
        factors = scale[shared, None] * root, -rows * (roots @ half @ root), rows * roots
        return Frame(self.partition, centre, *factors)


def block_curvature(
    gradient: Callable[[np.ndarray], np.ndarray], point: np.ndarray, partition: Partition
) -> tuple[np.ndarray, np.ndarray]:
    """The blocks' slopes and their part of a `Curvature`, at one point."""
    slope, columns = _columns(gradient, point, list(partition.local.T), partition.scale)
    blocks = columns[partition.local]
    return slope[partition.local], (blocks + blocks.mT) / 2


def inverse_roots(matrices: np.ndarray, floor: float) -> np.ndarray:
    """The inverse square roots of symmetric matrices, with their eigenvalues made positive."""
    values, axes = np.linalg.eigh(matrices)
    return axes / np.sqrt(np.maximum(np.abs(values), floor))[..., None, :] @ axes.mT


def _columns(
    gradient: Callable[[np.ndarray], np.ndarray],
    point: np.ndarray,
    moves: list[Any],
    scale: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient, and minus its change along each move, in units of the scale."""
    moved = np.tile(point, (1 + len(moves), 1))
    for row, move in zip(moved[1:], moves, strict=True):
        row[move] += 1e-7 * scale[move]
    slopes = np.array([gradient(row) for row in moved]) * scale
    slopes, columns = slopes[0], (slopes[0] - slopes[1:]).T * 1e7
    return np.where(np.isfinite(slopes), slopes, 0.0), np.where(np.isfinite(columns), columns, 0.0)


@dataclass(frozen=True)
class Frame:
    """A normal distribution: ``centre + push(z)`` for standard normal scores ``z``."""

    partition: Partition
    centre: np.ndarray
    corner: np.ndarray
    edge: np.ndarray
    blocks: np.ndarray

    def push(self, scores: np.ndarray) -> np.ndarray:
        """The displacement that has these scores."""
        p = self.partition
        return multiply(scores, p.shared, p.local, self.corner, self.edge, self.blocks, False)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient with respect to the scores."""
        p = self.partition
        return multiply(gradient, p.shared, p.local, self.corner, self.edge, self.blocks, True)

    def shared_scores(self, point: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.corner, (point - self.centre)[self.partition.shared])

    def scores(self, point: np.ndarray) -> np.ndarray:
        shared, local, scores = self.partition.shared, self.partition.local, np.empty(len(point))
        scores[shared] = self.shared_scores(point)
        rest = (point - self.centre)[local] - self.edge @ scores[shared]
        scores[local] = np.linalg.solve(self.blocks, rest[..., None])[..., 0]
        return scores

    def stretched(self, factors: np.ndarray) -> "Frame":
        """The frame with each score's unit multiplied by a factor."""
        shared, local = factors[self.partition.shared], factors[self.partition.local][:, None]
        return replace(
            self, corner=self.corner * shared, edge=self.edge * shared, blocks=self.blocks * local
        )

    @property
    def block_volumes(self) -> np.ndarray:
        return np.linalg.slogdet(self.blocks)[1]

    @property
    def log_volume(self) -> float:
        return float(np.linalg.slogdet(self.corner)[1] + self.block_volumes.sum())


@numba.njit(cache=True)
def multiply(
    vector: np.ndarray,
    shared: np.ndarray,
    local: np.ndarray,
    corner: np.ndarray,
    edge: np.ndarray,
    blocks: np.ndarray,
    transposed: bool,
) -> np.ndarray:
    """A frame's factor, or its transpose, times a vector."""
    result, ends, sums = np.zeros(len(vector)), vector[shared], np.zeros(len(shared))
    for i in range(len(shared)):
        for j in range(len(shared)):
            sums[i] += (corner[j, i] if transposed else corner[i, j]) * ends[j]
    for n in range(local.shape[0]):
        for i in range(local.shape[1]):
            total, own = 0.0, vector[local[n, i]]
            for j in range(local.shape[1]):
                total += (blocks[n, j, i] if transposed else blocks[n, i, j]) * vector[local[n, j]]
            if transposed:
                for j in range(len(shared)):
                    sums[j] += edge[n, i, j] * own
            else:
                for j in range(len(shared)):
                    total += edge[n, i, j] * ends[j]
            result[local[n, i]] = total
    result[shared] = sums
    return result
