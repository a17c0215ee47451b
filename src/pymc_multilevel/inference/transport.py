"""``fit_transport``: the posterior as a monotone map of a normal distribution."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pymc as pm

from ..numerics.designs import Seed
from ..numerics.frames import Design, Frame, Proposal, log_density
from ..numerics.map_choice import CLOSE_ENOUGH, choose_map, variance_diagnostic
from ..numerics.quadrature import REPLICATES, Quadrature
from ..numerics.triangular import Triangular
from .fit import Fit
from .importance import Sampler, Weighted, replicates
from .modes import find_modes
from .options import require_count, require_tolerance
from .refinement import LogDensity, refine
from .target import Target

MAX_UNKNOWNS = 16
#: Below this variance diagnostic the map's own moments, which are free, are a control variate.
_CLOSE = 0.2
_NODES = 2048


@dataclass(frozen=True)
class _Transported(Weighted):
    degree: int
    variance: float


class _Refiner:
    """Draws from a map, and replaces the map while that lowers the variance diagnostic."""

    def __init__(self, density: LogDensity, frame: Frame, rng: np.random.Generator) -> None:
        self.density, self.frame, self.rng = density, frame, rng
        self.design, self.reliable = Design(len(frame)), False
        self._adopt(Triangular.linear(frame, np.arange(len(frame))))

    def _adopt(self, mapping: Triangular) -> None:
        self.mapping, proposal = mapping, Proposal(mapping, 1 + 0.8 / len(mapping))
        self.sampler = Sampler(self.density, proposal, self.design, self.rng)
        self.known: Quadrature | None = None

    def refine(self, allowance: int, shortfall: float) -> _Transported:
        # Close to the tolerance, more points from the same map are the cheaper way.
        if self.design and (shortfall > 1.5 or not self.reliable):
            self._improve()
        sample = self.sampler.doubled(allowance)
        self.reliable = sample.reliable
        variance = variance_diagnostic(self.mapping, self.design, self.sampler.rows)
        if variance < _CLOSE:
            sample = replace(sample, rule=self._controlled(sample))
        sample = sample.with_tail(self.frame)
        return _Transported(**vars(sample), degree=self.mapping.degree, variance=variance)

    def _controlled(self, sample: Weighted) -> Quadrature:
        """The sample's rule with the map as a control variate, if that has the smaller errors."""
        own, points, proposal = partial(log_density, self.mapping), sample.points, sample.proposal
        nodes = max(_NODES, len(points) // 2)
        if self.known is None or len(self.known.points) < nodes * REPLICATES:
            self.known = Quadrature.of(own, proposal, nodes, self.rng)
        log_own = own(points)
        log_weights = log_own - proposal.log_density(points)
        control = Quadrature.sampled(points, log_own, log_weights, replicates(len(points)))
        scale = np.linalg.norm(self.frame.factor, axis=1)
        # Far out, a speck of the map's mass can swamp the moments of a variable on a log scale.
        known, control = (
            replace(rule, points=self.design.confine(rule.points)) for rule in (self.known, control)
        )
        rules = sample.rule, sample.rule.controlled(known, control)
        return min(rules, key=lambda rule: (rule.moments(rule.points)[2:] / scale).max())

    def _improve(self) -> None:
        """A new map sets the points so far aside, so it has to be much better."""
        self.frame = self.frame.matched(self.design.points, self.design.weights)
        present = variance_diagnostic(self.mapping, self.design, self.sampler.rows, self.frame)
        to_beat = present / 2 if self.reliable else np.inf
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
    target = Target(model, "fit_transport", MAX_UNKNOWNS, tolerance)
    rng = np.random.default_rng(random_seed)
    peaks, begin = find_modes(target, starts, rng, max_evaluations), partial(_Refiner, rng=rng)
    advice = "use pm.sample and pmm.fit_bridge."
    return refine(TransportFit, begin, target, peaks, tolerance, max_evaluations, advice)
