"""``fit_transport``: the posterior as a monotone map of a normal distribution."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm
from scipy import special

from .._compat import smooth_weights
from ..numerics.designs import Seed, sobol
from ..numerics.frames import Design, Frame, Proposal, log_density
from ..numerics.map_choice import CLOSE_ENOUGH, choose_map, variance_diagnostic
from ..numerics.quadrature import REPLICATES, Quadrature, resample
from ..numerics.triangular import Triangular
from .fit import Fit, require_count, require_tolerance
from .modes import find_modes
from .refinement import LogDensity, refine, require_mass
from .target import Target

MAX_UNKNOWNS = 16
_PARETO_LIMIT = 0.7
#: Below this variance diagnostic the map's own moments, which are free, are a control variate.
_CLOSE = 0.2
_NODES = 2048


@dataclass(frozen=True)
class _Transported:
    density: LogDensity
    proposal: Proposal
    degree: int
    rule: Quadrature
    points: np.ndarray
    log_weights: np.ndarray
    variance: float
    pareto_k: float

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Resample the fit's points, and as many new ones as make them worth ``count`` draws."""
        points, log_weights = self.points, self.log_weights
        worth = 1 / (special.softmax(log_weights) ** 2).sum()
        if (missing := int(len(points) * (count / worth - 1))) > 0:
            more, log_proposal = self.proposal.sobol(missing, rng)
            points = np.vstack([points, more])
            log_weights = np.r_[log_weights, self.density(more) - log_proposal]
        return points[resample(_smoothed(log_weights)[0], count, rng)]


def _smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Pareto-smoothed weights, and Pareto k."""
    weights, finite = np.zeros(len(log_weights)), np.isfinite(log_weights)
    if finite.sum() < 25:  # too few to fit a tail to
        return np.exp(log_weights - log_weights.max()), np.inf
    with np.errstate(all="ignore"):
        smoothed, k = smooth_weights(log_weights[finite])
    weights[finite] = np.exp(smoothed)
    return weights, k


class _Refiner:
    """Draws from a map, and replaces the map while that lowers the variance diagnostic.

    Only points that a map was not fitted to enter its estimates, so they have no adaptation bias.
    """

    def __init__(self, density: LogDensity, frame: Frame, rng: np.random.Generator) -> None:
        self.density, self.frame, self.rng = density, frame, rng
        self.design, self.reliable, self.variance = Design(len(frame)), False, np.inf
        self._adopt(Triangular.linear(frame, np.arange(len(frame))))

    def _adopt(self, mapping: Triangular) -> None:
        self.mapping, self.first = mapping, len(self.design)
        self.known: Quadrature | None = None
        self.scrambles = self.rng.integers(2**63, size=REPLICATES).tolist()

    def refine(self, allowance: int, shortfall: float) -> _Transported:
        design, size = self.design, len(self.frame)
        # Close to the tolerance, more points from the same map are the cheaper way.
        if design and (shortfall > 1.5 or not self.reliable):
            self._improve()
        wanted = len(design) - self.first or 1 << max(len(design) - 1, 48 * size, 64).bit_length()
        each, skip = min(wanted, allowance) // REPLICATES, (len(design) - self.first) // REPLICATES
        uniform = np.stack([sobol(each, size, seed, skip) for seed in self.scrambles], axis=1)
        proposal = Proposal(self.mapping)
        points, _ = proposal.at(uniform.reshape(-1, size))
        design.add(proposal, points, self.density(points))

        points, log_values = design.points[self.first :], design.log_values[self.first :]
        require_mass(log_values)
        log_proposal = proposal.log_density(points)
        log_weights = log_values - log_proposal
        groups = np.arange(len(points)) % REPLICATES
        rule = Quadrature.sampled(points, log_values, log_weights, groups)
        _, k = _smoothed(log_weights)
        # Among nearly equal weights k describes rounding, not a tail that matters.
        self.reliable = k < _PARETO_LIMIT or rule.weights.max() * len(points) < 3
        variance = self.variance = variance_diagnostic(
            self.mapping, design, slice(self.first, None)
        )
        if variance < _CLOSE:
            own = partial(log_density, self.mapping)
            nodes = max(_NODES, len(points) // 2)
            if self.known is None or len(self.known.points) < nodes * REPLICATES:
                self.known = Quadrature.of(own, proposal, nodes, self.rng)
            log_own = own(points)
            control = Quadrature.sampled(points, log_own, log_own - log_proposal, groups)
            controlled = rule.controlled(self.known, control)
            plain, other = (each.moments(each.points) for each in (rule, controlled))
            scale = np.linalg.norm(self.frame.factor, axis=1)
            if (other[2:] / scale).max() < (plain[2:] / scale).max():
                rule = controlled
        degree = self.mapping.degree
        return _Transported(self.density, proposal, degree, rule, points, log_weights, variance, k)

    def _improve(self) -> None:
        """A new map sets the points so far aside, so it has to be much better."""
        self.frame = self.frame.matched(self.design.points, self.design.weights)
        to_beat = self.variance / 2 if self.reliable else np.inf
        if to_beat > CLOSE_ENOUGH / 2 and (
            new := choose_map(self.design, self.frame, self.rng, to_beat)
        ):
            self._adopt(new)


@dataclass(frozen=True, eq=False, repr=False)
class TransportFit(Fit):
    """A `Fit` with the diagnostics of its map; with several modes, the largest of each."""

    @property
    def degree(self) -> int:
        """The total degree of the map."""
        return max(piece.degree for piece in self._pieces)

    @property
    def variance_diagnostic(self) -> float:
        """The variance of the log-ratio of the posterior to the map's density; 0 is perfect."""
        return max(piece.variance for piece in self._pieces)

    @property
    def pareto_k(self) -> float:
        """The shape of the importance weights' upper tail; below 0.7 they can be relied on."""
        return max(piece.pareto_k for piece in self._pieces)


def fit_transport(
    model: pm.Model | None = None,
    *,
    tolerance: float = 0.005,
    max_evaluations: int = 50_000,
    starts: int = 8,
    random_seed: Seed = None,
) -> TransportFit:
    """Map a normal distribution onto the posterior, and correct the rest by importance weights.

    The map is triangular and polynomial (Nagel 2017, chapter 9), monotone by construction, and
    acts on unconstrained coordinates, so it respects bounds. It is fitted with exact gradients to
    likelihood values that are computed once. Its degree rises while the variance diagnostic falls.

    Parameters
    ----------
    model : pm.Model, optional
        By default the current one. It may have up to 16 continuous unknowns.
    tolerance : float
        The largest acceptable `Fit.error`.
    max_evaluations : int
        The budget of likelihood evaluations, with the search for modes.
    starts : int
        The number of searches for a mode. Each mode gets its own map.
    random_seed : int or Generator, optional

    Returns
    -------
    TransportFit
        A `Fit` that also has ``pareto_k``, ``degree`` and ``variance_diagnostic``. Its ``sample``
        evaluates the likelihood again for draws beyond what the fit's points are worth.

    Raises
    ------
    FidelityError
        If the budget does not suffice.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model():
    ...     x = pm.Normal("x")
    ...     y = pm.Normal("y", x**2, 0.5)
    ...     fit = pmm.fit_transport(tolerance=0.02, random_seed=1)
    >>> fit.degree, round(float(fit.mean["y"]), 1)
    (2, 1.0)
    """
    require_tolerance(tolerance)
    require_count(max_evaluations=max_evaluations, starts=starts)
    target, rng = Target(model, "fit_transport", MAX_UNKNOWNS), np.random.default_rng(random_seed)
    peaks, begin = find_modes(target, starts, rng, max_evaluations), partial(_Refiner, rng=rng)
    advice = "use pm.sample and pmm.fit_bridge."
    return refine(TransportFit, begin, target, peaks, tolerance, max_evaluations, advice)
