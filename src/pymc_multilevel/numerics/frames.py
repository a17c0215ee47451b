"""Gaussian frames, and the designs that are drawn around a posterior."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import linalg, special

from .designs import Seed, sobol

#: The logistic distribution of this scale is the best importance density for a standard normal.
_LOGISTIC = 0.58


def log_normal(z: np.ndarray) -> np.ndarray:
    """The standard normal log-density of points (..., variables)."""
    return -0.5 * (z**2 + np.log(2 * np.pi)).sum(axis=-1)


class Map(Protocol):
    """A bijection between points (n, variables) and scores that are close to standard normal."""

    def scores(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The scores, and the log-determinant of their Jacobian."""

    def points(self, scores: np.ndarray) -> np.ndarray: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Frame:
    """A normal distribution, as a centre and a lower triangular factor of its covariance.

    Examples
    --------
    >>> Frame.of(np.ones(2), np.diag([4.0, 9.0])).points(np.ones((1, 2)))
    array([[3., 4.]])
    """

    centre: np.ndarray
    factor: np.ndarray

    @classmethod
    def of(cls, centre: np.ndarray, covariance: np.ndarray) -> "Frame":
        return cls(centre, np.linalg.cholesky(covariance))

    @classmethod
    def spanned(cls, centre: np.ndarray, axes: np.ndarray) -> "Frame":
        """The frame of covariance ``axes @ axes.T``, without squaring the condition number."""
        factor = np.transpose(np.linalg.qr(axes.T, mode="r"))
        return cls(centre, factor * np.sign(np.diag(factor)))

    def __len__(self) -> int:
        return len(self.centre)

    @property
    def log_volume(self) -> float:
        return float(np.log(np.diag(self.factor)).sum())

    def scores(self, points: np.ndarray) -> tuple[np.ndarray, float]:
        shifted = (points - self.centre).T
        z = linalg.solve_triangular(self.factor, shifted, lower=True, check_finite=False)
        return z.T, -self.log_volume

    def points(self, scores: np.ndarray) -> np.ndarray:
        return self.centre + scores @ self.factor.T

    def squared_distance(self, points: np.ndarray) -> np.ndarray:
        return (self.scores(points)[0] ** 2).sum(axis=-1)

    def matched(self, points: np.ndarray, weights: np.ndarray) -> "Frame":
        """The frame with the moments of weighted points; if they are few, part of the way there."""
        trust = 1 / (1 + len(self) * (weights @ weights))
        z, _ = self.scores(points)
        mean = weights @ z
        covariance = (z - mean).T * weights @ (z - mean)
        inner = np.linalg.cholesky(trust * covariance + (1 - trust) * np.eye(len(self)))
        return Frame(self.points(mean), self.factor @ inner)


def log_density(mapping: Map, points: np.ndarray) -> np.ndarray:
    """The log-density of the distribution whose scores are standard normal."""
    z, log_slope = mapping.scores(points)
    return log_normal(z) + log_slope


@dataclass(frozen=True, eq=False)
class Proposal:
    """The distribution whose scores are logistic: wider in the tails than what the map fits."""

    mapping: Map
    #: A factor on the scores; one for all, or one each.
    width: float | np.ndarray = 1.0

    def at(self, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points that uniform numbers (n, variables) stand for, and their log-densities."""
        points = self.mapping.points(self.width * _LOGISTIC * special.logit(uniform))
        return points, self.log_density(points)

    def sobol(self, count: int, rng: Seed, skip: int = 0) -> tuple[np.ndarray, np.ndarray]:
        return self.at(sobol(count, len(self.mapping), rng, skip))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        z, log_slope = self.mapping.scores(points)
        scale = self.width * _LOGISTIC
        size = np.abs(z) / scale
        return log_slope - (size + 2 * np.log1p(np.exp(-size)) + np.log(scale)).sum(axis=1)


@dataclass(frozen=True, eq=False)
class NormalProposal(Proposal):
    """Normal scores. Logistic ones waste 1.5% of the points per variable, which compounds."""

    def at(self, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = self.mapping.points(self.width * special.ndtri(uniform))
        return points, self.log_density(points)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        z, log_slope = self.mapping.scores(points)
        widths = np.broadcast_to(self.width, len(self.mapping))
        return log_slope + log_normal(z / widths) - np.log(widths).sum()


class Design:
    """All the points at which a density was evaluated, as one sample from the mixed proposals."""

    def __init__(self, variables: int) -> None:
        self.points = np.empty((0, variables))
        self.log_values = np.empty(0)
        #: The logarithm of the expected number of points per unit volume, at each point.
        self.log_crowding = np.empty(0)
        self._rounds: list[tuple[Proposal, int]] = []

    def __len__(self) -> int:
        return len(self.points)

    def add(self, proposal: Proposal, points: np.ndarray, log_values: np.ndarray) -> None:
        self._rounds.append((proposal, len(points)))
        old = np.logaddexp(
            self.log_crowding, np.log(len(points)) + proposal.log_density(self.points)
        )
        terms = [np.log(count) + each.log_density(points) for each, count in self._rounds]
        self.log_crowding = np.r_[old, special.logsumexp(terms, axis=0)]
        self.points = np.vstack([self.points, points])
        self.log_values = np.r_[self.log_values, log_values]

    @property
    def log_mass(self) -> float:
        """The importance sampling estimate of the logarithm of the density's integral."""
        return float(special.logsumexp(self.log_values - self.log_crowding))

    @property
    def weights(self) -> np.ndarray:
        return special.softmax(self.log_values - self.log_crowding)

    def confine(self, points: np.ndarray) -> np.ndarray:
        """Points moved in to a little more than the range of the design's that have any mass."""
        own = self.points[self.weights > 1e-12]
        margin = np.ptp(own, axis=0) / 4
        return points.clip(own.min(axis=0) - margin, own.max(axis=0) + margin)
