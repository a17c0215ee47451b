"""Mixtures of Student distributions, fitted to weighted points, as proposals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

#: Tails heavier than the exponential ones that transforms of bounded unknowns leave.
_FREEDOM = 7
_MOST_COMPONENTS = 12


@dataclass(frozen=True)
class Mixture:
    shares: np.ndarray  # (components,)
    centres: np.ndarray  # (components, size)
    factors: np.ndarray  # (components, size, size)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        own = rng.choice(len(self.shares), count, p=self.shares)
        scores = rng.standard_normal((count, self.centres.shape[1], 1))
        scores /= np.sqrt(rng.chisquare(_FREEDOM, (count, 1, 1)) / _FREEDOM)
        return self.centres[own] + (self.factors[own] @ scores)[..., 0]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant that depends on the size alone."""
        return np.logaddexp.reduce(self._parts(points)[0], axis=0)

    @classmethod
    def fit(cls, points: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> "Mixture":
        """Expectation-maximisation, with as many components as the effective points can bear."""
        effective, size = 1 / (weights @ weights), points.shape[1]
        kept = weights > 1e-3 / len(weights)
        points, weights = points[kept], effective * weights[kept]
        count = int(np.clip(effective / (8 * size + 16), 1, _MOST_COMPONENTS))
        owned = np.eye(count)[:, _clusters(points, weights, count, rng)] * weights
        pulls = owned
        for _ in range(25):
            masses = owned.sum(axis=1)
            live = masses >= min(masses.max(), 2.0)
            masses, pulls = masses[live], pulls[live]
            centres = pulls @ points / pulls.sum(axis=1, keepdims=True)
            gaps = points - centres[:, None]
            scatter = (gaps.mT * pulls[:, None]) @ gaps
            # Each borrows a few points' worth of the mean shape, so that none collapses.
            typical = scatter.sum(axis=0) / masses.sum()
            typical += np.diag(1e-9 * np.diag(typical) + 1e-24 * (1 + centres[0] ** 2))
            shapes = (scatter + size * typical) / (masses + size)[:, None, None]
            # Even shares keep a light mode in view.
            shares = 0.9 * masses / masses.sum() + 0.1 / len(masses)
            mixture = cls(shares, centres, 1.05 * np.linalg.cholesky(shapes))
            parts, squares = mixture._parts(points)
            owned = special.softmax(parts, axis=0) * weights
            pulls = owned * (_FREEDOM + size) / (_FREEDOM + 1.05**2 * squares)
        return mixture._guarded()

    def _guarded(self) -> "Mixture":
        """With one more component that spans the others, which bounds the weights between them."""
        centre = self.shares @ self.centres
        gaps = (self.centres - centre)[..., None]
        shape = np.tensordot(self.shares, self.factors @ self.factors.mT + gaps @ gaps.mT, 1)
        factor = 1.2 * np.linalg.cholesky(shape + 1e-9 * np.diag(np.diag(shape)))
        centres, factors = np.vstack([self.centres, centre]), np.vstack([self.factors, [factor]])
        return Mixture(np.append(0.9 * self.shares, 0.1), centres, factors)

    @cached_property
    def _whiteners(self) -> tuple[np.ndarray, np.ndarray]:
        levels = np.log(self.shares) - np.linalg.slogdet(self.factors)[1]
        return np.linalg.inv(self.factors).mT.copy(), levels[:, None]

    def _parts(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each component's weighted log-density, and the squared scores (components, points)."""
        whiteners, levels = self._whiteners
        scores = (points - self.centres[:, None]) @ whiteners
        squares = np.einsum("cpi,cpi->cp", scores, scores)
        return levels - (_FREEDOM + points.shape[1]) / 2 * np.log1p(squares / _FREEDOM), squares


def _clusters(
    points: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """The nearest of some seeds, each drawn far from those before it (k-means++)."""
    shares = weights / weights.sum()
    scores = points / np.sqrt(shares @ (points - shares @ points) ** 2 + 1e-300)
    gaps, nearest = [], np.ones(len(points))
    for _ in range(count):
        chances = shares * nearest + 1e-300
        seed = scores[rng.choice(len(points), p=chances / chances.sum())]
        gaps.append(((scores - seed) ** 2).sum(axis=1))
        nearest = np.min(gaps, axis=0)
    return np.argmin(gaps, axis=0)
