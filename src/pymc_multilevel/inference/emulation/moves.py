"""Metropolis moves between NUTS transitions, for what one step size cannot follow."""

from dataclasses import dataclass

import numpy as np

from ...numerics.arrow import Frame, block_curvature, inverse_roots
from .density import Density

#: A shared unknown makes a funnel if one sd of it changes a block's log-volume by this much.
_TAPER = 0.04


@dataclass(frozen=True)
class Funnel:
    """Changes a population's spread, and carries its experiments along.

    Each block keeps its scores under a normal approximation given the shared unknowns: its exact
    prior times a fixed likelihood. In the neck that is the non-centred move of Yu and Meng (2011),
    and where the data dominate it is the centred one.
    """

    density: Density
    frame: Frame
    #: The likelihood's slope (blocks, width) and curvature at the frame's centre, in scale units.
    slope: np.ndarray
    bends: np.ndarray
    #: One sd of the shared unknowns (shared, spreads), in the direction of each spread.
    directions: np.ndarray

    @classmethod
    def measure(cls, density: Density, frame: Frame, points: np.ndarray) -> "Funnel | None":
        """From some draws; None if no spread matters."""
        partition, weights = frame.partition, 1.0 * ~density.is_prior
        if not partition.local.size:
            return None

        def gradient(point: np.ndarray) -> np.ndarray:
            return density(point, weights)[1]

        scale = partition.scale[partition.local]
        found = [block_curvature(gradient, point, partition) for point in points]
        values, axes = np.linalg.eigh(np.mean([bends for _, bends in found], axis=0))
        bends = axes * np.maximum(values, 0)[:, None] @ axes.mT
        shift = (points.mean(axis=0) - frame.centre)[partition.local] / scale
        slope = np.mean([slope for slope, _ in found], axis=0) + _times(bends, shift)
        covariance = frame.corner @ frame.corner.T
        spreads = np.sqrt(np.diag(covariance))
        trial, tapers = cls(density, frame, slope, bends, covariance), []
        for shift in np.diag(spreads):
            wide, narrow = (
                trial._conditional(frame.centre[partition.shared] + side * shift)[1]
                for side in (1, -1)
            )
            tapers.append(np.mean(np.linalg.slogdet(wide)[1] - np.linalg.slogdet(narrow)[1]) / 2)
        chosen = np.abs(tapers) > _TAPER
        directions = (covariance / spreads)[:, chosen]
        return cls(density, frame, slope, bends, directions) if chosen.any() else None

    def propose(self, point: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """A new point, and the log of the map's Jacobian."""
        partition, moved = self.frame.partition, point.copy()
        direction = self.directions[:, rng.integers(self.directions.shape[1])]
        moved[partition.shared] += 2 * rng.standard_t(4) * direction
        (old_mean, old), (new_mean, new) = (
            self._conditional(p[partition.shared]) for p in (point, moved)
        )
        scores = np.linalg.solve(old, (point[partition.local] - old_mean)[..., None])
        moved[partition.local] = new_mean + (new @ scores)[..., 0]
        return moved, float(np.sum(np.linalg.slogdet(new)[1] - np.linalg.slogdet(old)[1]))

    def _conditional(self, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each block's mean (blocks, width) and factor (blocks, width, width)."""
        partition, point = self.frame.partition, self.frame.centre.copy()
        point[partition.shared], scale = shared, partition.scale[partition.local]
        slope, bends = block_curvature(self.density.prior_gradient, point, partition)
        roots = inverse_roots(bends + self.bends, 1e-4)
        factors = scale[..., None] * roots
        return point[partition.local] + _times(factors @ roots, slope + self.slope), factors


def differential_moves(archive: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Symmetric steps (count, blocks, width) from earlier draws (draws, blocks, width).

    Differences of draws suit curved ridges and walls, and whole ones cross between a block's modes
    (ter Braak and Vrugt 2008).
    """
    draws, blocks, _ = archive.shape
    one, other = archive[rng.integers(draws, size=(2, count, blocks)), np.arange(blocks)]
    return (one - other) * rng.choice([0.06, 0.2, 0.4, 0.7, 1.0], (count, blocks, 1))


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]
