"""A distribution as weighted points that know their own error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special

from .designs import sobol
from .frames import Design, Proposal

#: Independent scrambles of a Sobol design; their spread is the error of their mean.
REPLICATES = 8
#: The mass at so many outermost points stands for that of a heavy tail beyond them.
OUTERMOST = 3


@dataclass(frozen=True, eq=False)
class Quadrature:
    """A quadrature rule for an unnormalised density.

    Attributes
    ----------
    log_mass : float
        The logarithm of the density's integral.
    points : array, shape (n, variables)
    log_values : array, shape (n,)
        The log-density at the points.
    weights : array, shape (n,)
        Of sum one. They are negative only in a control variate.
    deviations : sparse array, shape (sources, n)
        For each independent source of error, a change of the weights that is typical of it.
    """

    log_mass: float
    points: np.ndarray
    log_values: np.ndarray
    weights: np.ndarray
    deviations: sparse.csr_array

    @classmethod
    def sampled(
        cls, points: np.ndarray, log_values: np.ndarray, log_weights: np.ndarray, groups: np.ndarray
    ) -> "Quadrature":
        """An importance sample, whose points fall into independent groups numbered from 0."""
        weights, count = special.softmax(log_weights), groups.max() + 1
        member = groups == np.arange(count)[:, None]
        spread = (member - member.mean(axis=1, keepdims=True)) * weights
        log_mass = float(special.logsumexp(log_weights) - np.log(len(points)))
        deviations = sparse.csr_array(spread * np.sqrt(count / (count - 1)))
        return cls(log_mass, points, log_values, weights, deviations)

    @classmethod
    def of(
        cls,
        density: Callable[[np.ndarray], np.ndarray],
        proposal: Proposal,
        count: int,
        rng: np.random.Generator,
    ) -> "Quadrature":
        """A rule for a cheap log-density, from about ``count`` points in each replicate."""
        drawn = [
            proposal.at(_periodic_design(count, len(proposal.mapping), rng))
            for _ in range(REPLICATES)
        ]
        points, log_proposal = map(np.concatenate, zip(*drawn, strict=True))
        log_values, groups = density(points), np.arange(REPLICATES).repeat(len(drawn[0][0]))
        return cls.sampled(points, log_values, log_values - log_proposal, groups)

    @classmethod
    def of_design(cls, design: Design, rows: np.ndarray) -> "Quadrature":
        """The rule for the part of a density at some points, each a source of error of its own."""
        log_weights = (design.log_values - design.log_crowding)[rows]
        weights, log_mass = special.softmax(log_weights), float(special.logsumexp(log_weights))
        deviations = sparse.diags_array(weights, format="csr")
        return cls(log_mass, design.points[rows], design.log_values[rows], weights, deviations)

    @classmethod
    def joined(cls, rules: Sequence["Quadrature"]) -> "Quadrature":
        """The rule for a sum of densities."""
        masses = [rule.log_mass for rule in rules]
        pairs = list(zip(special.softmax(masses), rules, strict=True))
        return cls(
            float(special.logsumexp(masses)),
            np.vstack([rule.points for rule in rules]),
            np.concatenate([rule.log_values for rule in rules]),
            np.concatenate([share * rule.weights for share, rule in pairs]),
            sparse.block_diag([share * rule.deviations for share, rule in pairs], format="csr"),
        )

    def level(self, share: float) -> float:
        """The log-density below which a share of the mass lies."""
        order = np.argsort(self.log_values)
        return float(self.log_values[order[np.searchsorted(np.cumsum(self.weights[order]), share)]])

    def part(self, inside: np.ndarray) -> "Quadrature":
        """The rule for the part of the density at some of the points."""
        share = self.weights[inside].sum()
        weights, deviations = self.weights[inside] / share, self.deviations[:, inside] / share
        log_mass = self.log_mass + np.log(share)
        return Quadrature(
            log_mass, self.points[inside], self.log_values[inside], weights, deviations
        )

    def controlled(self, known: "Quadrature", control: "Quadrature") -> "Quadrature":
        """Remove the noise that this sample shares with one of a similar density.

        ``control`` has this rule's groups, and ``known`` is a better rule for the same
        normalised density.
        """
        log_mass = self.log_mass - control.log_mass
        own = sparse.hstack([self.deviations, -control.deviations])
        return Quadrature(
            log_mass,
            np.vstack([self.points, control.points, known.points]),
            np.r_[self.log_values, log_mass + control.log_values, log_mass + known.log_values],
            np.r_[self.weights, -control.weights, known.weights],
            sparse.block_diag([own, known.with_mass(0.0).deviations], format="csr"),
        )

    def with_mass(self, log_mass: float, error: float = 0.0) -> "Quadrature":
        """The same distribution, with an integral that is known from elsewhere."""
        shifts = self.deviations.toarray()
        shifts -= np.outer(shifts.sum(axis=1), self.weights)
        deviations = sparse.csr_array(np.vstack([shifts, error * self.weights]))
        return replace(self, log_mass=log_mass, deviations=deviations)

    def checked(self, points: np.ndarray, residuals: np.ndarray) -> "Quadrature":
        """Add the error of an approximate density, from an importance sample of what it lacks.

        The residuals are relative to the integral. Their sum is a bias, and each is a source of
        noise in it.
        """
        if not len(points):
            return self
        errors = sparse.vstack([sparse.csr_array(residuals[None]), sparse.diags_array(residuals)])
        return Quadrature(
            self.log_mass,
            np.vstack([self.points, points]),
            np.r_[self.log_values, np.full(len(points), -np.inf)],
            np.r_[self.weights, np.zeros(len(points))],
            sparse.block_diag([self.deviations, errors], format="csr"),
        )

    @property
    def log_mass_error(self) -> float:
        return float(np.linalg.norm(np.log1p(self.deviations.sum(axis=1).clip(min=1e-15 - 1))))

    def mean(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means of values (n, quantities), and their errors."""
        values = self._without_gaps(values)
        mean = self.weights @ values
        return mean, np.linalg.norm(self.deviations @ (values - mean), axis=0)

    @np.errstate(over="ignore", invalid="ignore")
    def moments(self, values: np.ndarray) -> np.ndarray:
        """The means, standard deviations and the errors of both, of shape (4, quantities)."""
        origin = values[self.weights.argmax()]  # so that a constant has a deviation of exactly 0
        mean, mean_error = self.mean(values - origin)
        squares = (values - origin - mean) ** 2
        variance, variance_error = self.mean(squares)
        if (negative := variance < 0).any():  # a control variate has overshot, as its error shows
            variance[negative] = self.weights.clip(min=0) @ squares[:, negative]
        sd = np.sqrt(variance)
        return np.array([origin + mean, sd, mean_error, np.sqrt(variance + variance_error) - sd])

    def covariance(self, values: np.ndarray) -> np.ndarray:
        values = self._without_gaps(values)
        centred = values - self.weights @ values
        return centred.T * self.weights @ centred

    def _without_gaps(self, values: np.ndarray) -> np.ndarray:
        """A quantity need not be defined where there is no mass."""
        return np.where((self.weights != 0)[:, None] | np.isfinite(values), values, 0.0)


def _periodic_design(count: int, variables: int, rng: np.random.Generator) -> np.ndarray:
    """Points in the unit cube for an integrand that vanishes on its faces.

    In one and two variables a shifted Fibonacci lattice converges far faster than Sobol points.
    """
    if variables > 2:
        return sobol(count, variables, rng)
    step, size = 1, 2
    while size < count:
        step, size = size, step + size
    lattice = np.outer(np.arange(size), [1, step][:variables]) / size
    return ((lattice + rng.random(variables)) % 1).clip(min=1e-16)


def resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Rows in random order, each as often as its weight says; repeats are neighbours.

    That way the usual estimates of the effective sample size notice the repeats.

    Examples
    --------
    >>> np.bincount(resample(np.array([0.25, 0.75]), 8, np.random.default_rng(1)))
    array([2, 6])
    """
    order = rng.permutation(np.flatnonzero(weights))
    edges = np.cumsum(weights[order])
    return order[np.searchsorted(edges, (rng.random() + np.arange(count)) / count * edges[-1])]
