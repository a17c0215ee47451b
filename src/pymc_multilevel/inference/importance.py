"""Importance sampling around one mode: what corrects a transport map or a normal distribution."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from .._compat import smooth_weights
from ..numerics.designs import sobol
from ..numerics.frames import Design, Frame, Proposal, log_density
from ..numerics.quadrature import OUTERMOST, REPLICATES, Quadrature, resample
from .refinement import LogDensity, require_mass

_PARETO_LIMIT = 0.7
#: Below this log-ratio of the posterior to the map, the map has gone astray.
_ASTRAY = -1.5


@dataclass(frozen=True)
class Weighted:
    """A sample from a proposal, weighted towards a density."""

    density: LogDensity
    proposal: Proposal
    rule: Quadrature
    points: np.ndarray
    log_weights: np.ndarray
    pareto_k: float

    @property
    def reliable(self) -> bool:
        # Among nearly equal weights k describes rounding, not a tail that matters.
        heaviest = special.softmax(self.log_weights).max() * len(self.points)
        return bool(self.pareto_k < _PARETO_LIMIT or heaviest < 3)

    def with_tail(self, frame: Frame) -> "Weighted":
        """Count the mass at the outermost points as error, and more where the map goes astray.

        It may have left the arm of a curved posterior there, and no weight would show that.
        """
        points, proposal = self.points, self.proposal
        log_own = log_density(proposal.mapping, points) - proposal.log_density(points)
        held = self.log_weights - self.rule.log_mass - log_own > _ASTRAY
        order, count = np.argsort(-frame.squared_distance(points)), math.isqrt(len(points)) // 2
        outer, doubt = order[held[order]][:count], min(2 * np.mean(~held[order[:count]]), 1)
        doubts = np.where(np.arange(len(outer)) < OUTERMOST, 1.0, doubt)
        masses = doubts * special.softmax(self.log_weights)[outer]
        return replace(self, rule=self.rule.checked(points[outer], masses))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Resample the points, and as many new ones as make them worth ``count`` draws."""
        points, log_weights = self.points, self.log_weights
        worth = 1 / (special.softmax(log_weights) ** 2).sum()
        if (missing := int(len(points) * (count / worth - 1))) > 0:
            more, log_proposal = self.proposal.sobol(missing, rng)
            points = np.vstack([points, more])
            log_weights = np.r_[log_weights, self.density(more) - log_proposal]
        return points[resample(_smoothed(log_weights)[0], count, rng)]


class Sampler:
    """Adds points from one proposal to a design, in independent scrambles of a Sobol sequence.

    Earlier points of the design, to which the proposal may have been fitted, stay out of the
    estimates, so these have no adaptation bias.
    """

    def __init__(
        self, density: LogDensity, proposal: Proposal, design: Design, rng: np.random.Generator
    ) -> None:
        self.density, self.proposal, self.design = density, proposal, design
        self.rows = slice(len(design), None)
        self.scrambles = rng.integers(2**63, size=REPLICATES).tolist()

    def doubled(self, allowance: int) -> Weighted:
        """The sample with twice the points, or with ``allowance`` more if that is less."""
        design, size = self.design, len(self.proposal.mapping)
        own = len(design) - self.rows.start
        wanted = own or 1 << max(len(design) - 1, min(48 * size, 1000), 64).bit_length()
        each, skip = min(wanted, allowance) // REPLICATES, own // REPLICATES
        uniform = np.stack([sobol(each, size, seed, skip) for seed in self.scrambles], axis=1)
        points, _ = self.proposal.at(uniform.reshape(-1, size))
        design.add(self.proposal, points, self.density(points))

        points, log_values = design.points[self.rows], design.log_values[self.rows]
        require_mass(log_values)
        log_weights = log_values - self.proposal.log_density(points)
        rule = Quadrature.sampled(points, log_values, log_weights, replicates(len(points)))
        _, pareto_k = _smoothed(log_weights)
        return Weighted(self.density, self.proposal, rule, points, log_weights, pareto_k)


def replicates(count: int) -> np.ndarray:
    """The scramble that each point of a sample comes from."""
    return np.arange(count) % REPLICATES


def _smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Pareto-smoothed weights, and Pareto k."""
    weights, finite = np.zeros(len(log_weights)), np.isfinite(log_weights)
    if finite.sum() < 25:  # too few to fit a tail to
        return np.exp(log_weights - log_weights.max()), np.inf
    with np.errstate(all="ignore"):
        smoothed, k = smooth_weights(log_weights[finite])
    weights[finite] = np.exp(smoothed)
    return weights, k
