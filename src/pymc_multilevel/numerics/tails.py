"""Finding where a function of normal scores is low, and an importance density for each draw.

A `Response` gives a function's values at posterior draws (n,) and scores (n, width). A point is in
the tail if its value is at most a threshold. A failed run (NaN) counts as in the tail here, so that
regions without an answer are found and weighed like any other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri, softmax

from .designs import normal_sobol
from .quantiles import LIMIT

Response = Callable[[np.ndarray, np.ndarray], np.ndarray]

#: With scores of this sd, a half-space of probability 1e-6 holds 6% of the points.
_WIDE = 3.0
_SCOUTS, _PARTICLES, _DIRECTIONS = 32, 512, 32
#: The shares of a mixture that go to the wide component, and equally to all directions.
_DEFENSIVE, _EQUAL = 0.1, 0.2


class Particles(NamedTuple):
    """Points in the tail, each with its own draw and threshold."""

    draws: np.ndarray
    scores: np.ndarray
    thresholds: np.ndarray

    def take(self, rows: np.ndarray) -> "Particles":
        return Particles(*(x[rows] for x in self))

    def join(self, other: "Particles") -> "Particles":
        return Particles(*map(np.concatenate, zip(self, other, strict=True)))


def in_tail(values: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    return ~(values > thresholds)


def search_below(
    response: Response,
    threshold: float,
    count: int,
    width: int,
    rng: np.random.Generator,
    effort: int,
) -> Particles:
    """Points at or below a threshold, from a wide design that moves downhill if it finds few."""
    size = 512 * effort
    draws, scores = rng.integers(count, size=size), _WIDE * normal_sobol(size, width, rng)
    values = response(draws, scores)
    for _ in range(12):
        if (in_tail(values, threshold) & (np.abs(scores) < LIMIT).all(axis=1)).sum() >= 12:
            break
        lowest = np.lexsort([rng.random(len(values)), values])[:16].repeat(8)
        steps = rng.uniform(0.05, 0.7, (len(lowest), 1))
        moved = np.sqrt(1 - steps**2) * scores[lowest]
        moved += steps * _WIDE * rng.normal(size=moved.shape)
        others = np.where(steps[:, 0] > 0.5, rng.integers(count, size=len(lowest)), draws[lowest])
        draws, scores = np.append(draws, others), np.vstack([scores, moved])
        values = np.append(values, response(others, moved))
    found = Particles(draws, scores, np.full(len(draws), threshold))
    return _scout(response, found.take(in_tail(values, threshold)), rng)


def search_lowest(
    response: Response,
    probability: float,
    count: int,
    width: int,
    rng: np.random.Generator,
    effort: int,
) -> Particles:
    """Points in about the lowest ``probability`` of the distributions of a few draws."""
    depth = -ndtri(probability)
    sd, each = float(np.clip(depth / 1.6, 1, _WIDE)), effort * (32 if depth < 2 else 64)
    draws = rng.integers(count, size=8).repeat(each)
    scores = sd * normal_sobol(len(draws), width, rng)
    values = response(draws, scores)
    rank = max(3, int(each * ndtr(-depth / sd)))
    thresholds = np.sort(values.reshape(8, each))[:, rank].repeat(each)
    found = Particles(draws, scores, thresholds)
    return _scout(response, found.take(in_tail(values, thresholds)), rng)


def _scout(response: Response, found: Particles, rng: np.random.Generator) -> Particles:
    """Pull a varied few of the points towards the likely parts of their regions."""
    if not len(found.draws):
        return found
    scouts, width = found.take(_spread(found.scores, _SCOUTS, rng)), found.scores.shape[1]
    blocks = min(width, 6)
    for _ in range(2):
        members = rng.permuted(np.tile(np.arange(width) % blocks, (len(scouts.draws), 1)), axis=1)
        for block in range(blocks):
            factors = np.where(members == block, rng.uniform(0, 0.6, members.shape), 1)
            _try(response, scouts, factors * scouts.scores)
        _try(response, scouts, rng.uniform(0.7, 0.95, (len(members), 1)) * scouts.scores)
    return scouts


def _try(response: Response, particles: Particles, scores: np.ndarray) -> None:
    """Move the particles whose new scores are still in the tail."""
    stays = in_tail(response(particles.draws, scores), particles.thresholds)
    particles.scores[stays] = scores[stays]


def _spread(scores: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The rows of up to ``count`` points, each at the widest angle from those before it."""
    units, rows = _unit(scores), [int(rng.integers(len(scores)))]
    while len(rows) < min(count, len(scores)):
        nearness = (units @ units[rows].T).max(axis=1)
        nearness[rows] = np.inf
        rows.append(int(nearness.argmin()))
    return np.array(rows)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)


def centres(response: Response, scouts: Particles, rng: np.random.Generator) -> np.ndarray:
    """The centres (k, width) of the tail's likely parts, from Markov chains and k-means."""
    width = scouts.scores.shape[1]
    if not len(scouts.draws):
        return np.vstack([np.eye(1, width), -np.eye(1, width)]) * _WIDE
    # No particle is ever resampled, so a region that was found cannot be lost.
    particles = scouts.take(np.arange(_PARTICLES) % len(scouts.draws))
    for step in range(24 + 2 * min(width, 24)):
        scores = particles.scores
        if step % 2:  # some scores are drawn afresh, or all are moved a little
            share = rng.uniform(0.5 / max(width, 2), 0.5, (_PARTICLES, 1))
            steps = (rng.random(scores.shape) < share).astype(float)
        else:
            steps = rng.uniform(0.05, 0.6, (_PARTICLES, 1))
        _try(
            response,
            particles,
            np.sqrt(1 - steps**2) * scores + steps * rng.normal(size=scores.shape),
        )
    scores = particles.scores
    means = scores[_spread(scores, 2 if width == 1 else min(2 * width + 4, _DIRECTIONS), rng)]
    for _ in range(8):
        nearest = (scores @ _unit(means).T).argmax(axis=1)
        means = np.array([scores[nearest == k].mean(axis=0) for k in np.unique(nearest)])
    return np.vstack([means, _merged(scores, means)])


def _merged(scores: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The means of whole regions, which in many dimensions are far less noisy than their parts."""
    for _ in range(4):
        reach = np.linalg.norm(means, axis=1, keepdims=True)
        members = _unit(means) @ scores.T >= 0.6 * reach
        means = members @ scores / members.sum(axis=1, keepdims=True).clip(1)
    units = _unit(means)
    return means[~np.tril(units @ units.T > 0.995, -1).any(axis=1)]


def rough_quantiles(
    response: Response, means: np.ndarray, probability: float, count: int
) -> np.ndarray:
    """For each draw, the least value in any direction at the distance of a half-space's edge."""
    scores = np.tile(-ndtri(probability) * _unit(means), (count, 1))
    values = response(np.arange(count).repeat(len(means)), scores)
    return np.fmin.reduce(values.reshape(count, -1), axis=1)


@dataclass(frozen=True)
class Mixture:
    """For each draw, unit normals along some directions, and a wide normal at the origin."""

    directions: np.ndarray
    #: Of shapes (draws, directions), (draws, directions + 1) and (draws,).
    radii: np.ndarray
    shares: np.ndarray
    sds: np.ndarray

    @classmethod
    def towards(cls, response: Response, means: np.ndarray, thresholds: np.ndarray) -> "Mixture":
        """Centre a component wherever a ray towards one of the means enters a draw's tail."""
        directions = _unit(means)
        radii = _crossings(response, directions, thresholds)
        crossed = np.isfinite(radii)
        radii = np.where(crossed, radii, np.linalg.norm(means, axis=1))
        # A ray adds little if it enters the tail behind the tangent plane of a nearer entry.
        ranks = np.where(crossed, radii, np.inf).argsort(axis=1).argsort(axis=1)
        needed = crossed.copy()
        for k, cosines in enumerate(directions @ directions.T):
            behind = radii[:, [k]] * cosines > radii - 0.3
            needed[:, k] &= ~(behind & (ranks < ranks[:, [k]])).any(axis=1)
        likely = softmax(np.where(needed, log_ndtr(-radii), -1e9), axis=1)
        shares = (1 - _DEFENSIVE - _EQUAL) * likely + _EQUAL / len(means)
        sds = np.sqrt(1 + (likely * radii**2).sum(axis=1) / means.shape[1]).clip(max=_WIDE)
        return cls(directions, radii, np.column_stack([shares, np.full(len(sds), _DEFENSIVE)]), sds)

    def components(self, draws: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """The component that each point comes from."""
        return (uniforms[:, :1] > self.shares.cumsum(axis=1)[draws, :-1]).sum(axis=1)

    def points(self, draws: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scores (n, width) and their importance weights, from uniforms (n, width).

        The first uniform picks the component and the distance along its direction. Where the tail's
        edge is flat the integrand then has one dimension, which Sobol points fill evenly.
        """
        radii, shares, sds = self.radii[draws], self.shares[draws], self.sds[draws]
        chosen, rows = self.components(draws, uniforms), np.arange(len(draws))
        within = (self.shares.cumsum(axis=1)[draws, chosen] - uniforms[:, 0]) / shares[rows, chosen]
        wide, ray = chosen == radii.shape[1], chosen % radii.shape[1]
        scores = ndtri(np.column_stack([within.clip(1e-12, 1 - 1e-12), uniforms[:, 1:]]))
        scores *= np.where(wide, sds, 1)[:, None]
        scores[:, 0] += ~wide * radii[rows, ray]
        # A reflection turns the first axis into the direction.
        mirrors = _unit(np.eye(1, scores.shape[1]) - self.directions)[ray]
        scores -= 2 * mirrors * np.einsum("ij,ij->i", mirrors, scores)[:, None]
        along = np.exp(radii * (scores @ self.directions.T - radii / 2))
        around = (scores**2).sum(axis=1) * (1 - sds**-2) / 2 - scores.shape[1] * np.log(sds)
        ratios = np.einsum("ij,ij->i", shares[:, :-1], along)
        return scores, 1 / (ratios + shares[:, -1] * np.exp(around))


def _crossings(response: Response, directions: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How far out each ray enters each draw's tail; infinite if not soon after the first."""
    count = len(thresholds)
    origin = response(np.arange(count), np.zeros((count, directions.shape[1])))
    radii = np.where(in_tail(origin, thresholds), 0.0, np.inf)[:, None].repeat(len(directions), 1)
    for radius in np.arange(1, LIMIT + 1):
        wanted = np.isinf(radii) & (radius < radii.min(axis=1, keepdims=True) + 2.5)
        if not wanted.any():
            break
        draws, rays = np.nonzero(wanted)
        inside = in_tail(response(draws, radius * directions[rays]), thresholds[draws])
        radii[draws, rays] = np.where(inside, radius, np.inf)
    draws, rays = np.nonzero(np.isfinite(radii) & (radii > 0))
    for step in 0.5 ** np.arange(1, 6) if len(draws) else ():
        nearer = (radii[draws, rays] - step)[:, None] * directions[rays]
        radii[draws, rays] -= step * in_tail(response(draws, nearer), thresholds[draws])
    return radii
