"""``fit_laplace``: the normal distribution at the posterior's mode."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

from ..errors import FidelityError
from ..numerics.ascent import Peak
from ..numerics.designs import Seed, normal_sobol
from ..numerics.frames import Design, Frame, NormalProposal, Proposal, log_density
from ..numerics.quadrature import REPLICATES, Quadrature
from .fit import Fit, frozen
from .importance import Sampler, Weighted
from .modes import find_modes
from .options import require_count, require_tolerance
from .refinement import LogDensity, join, refine, require_mass
from .target import Target

MAX_UNKNOWNS = 1000
_CHECKS = 192
_STEP = 1e-3
_NODES = 512
_MANY = 32
#: Beyond this error the posterior may have mass where no weight could bring it into view.
_CORRECTABLE = 1.0


@dataclass(frozen=True)
class _Normal:
    frame: Frame
    rule: Quadrature

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.frame.points(rng.standard_normal((count, len(self.frame))))


@dataclass(frozen=True)
class _Corrected(Weighted):
    frame: Frame


class _Refiner:
    """Weights points around a mode, and follows their moments while the weights are erratic."""

    def __init__(self, density: LogDensity, frame: Frame, rng: np.random.Generator) -> None:
        self.density, self.frame, self.rng = density, frame, rng
        self.design, self.reliable, self.matched = Design(len(frame)), False, frame

    def refine(self, allowance: int, shortfall: float) -> _Corrected:
        design = self.design
        if not self.reliable:
            if design:
                self.matched = self.matched.matched(design.points, design.weights)
            size = len(self.frame)
            proposal = (NormalProposal if size > _MANY else Proposal)(self.matched, 1 + 0.5 / size)
            self.sampler = Sampler(self.density, proposal, design, self.rng)
        sample = self.sampler.doubled(allowance).with_tail(self.matched)
        self.reliable = sample.reliable
        return _Corrected(**vars(sample), frame=self.frame)


@dataclass(frozen=True, eq=False, repr=False)
class LaplaceFit(Fit):
    """A `Fit` with the mode and the curvature."""

    @property
    def corrected(self) -> bool:
        """Whether evidence, moments and draws are importance-corrected, or the normal's own."""
        return isinstance(self._pieces[0], _Corrected)

    @property
    def mode(self) -> Mapping[str, Any]:
        """The free variables, in their own units, where the unconstrained density is largest.

        Unlike ``pm.find_MAP`` this includes the Jacobian of the constraints.
        """
        values = self._target.values(self._pieces[0].frame.centre[None])
        return frozen({name: x[0] for name, x in values.items()})

    @property
    def curvature(self) -> pd.DataFrame:
        """Minus the Hessian of the log-density at the mode, converted to the variables' units.

        For variables without constraints, it is the inverse of the covariance.
        """
        frame, labels = self._pieces[0].frame, self._target.labels
        steps = _STEP * np.eye(len(frame))
        ahead, behind = (self._target.flat_values(frame.points(x)) for x in (steps, -steps))
        axes = (ahead - behind) / (2 * _STEP)
        sd = np.linalg.norm(axes, axis=0).clip(min=1e-150)
        inverse = np.linalg.pinv(axes / sd, rcond=1e-9) / sd[:, None]
        return pd.DataFrame(inverse @ inverse.T, labels, labels)


def fit_laplace(
    model: pm.Model | None = None,
    *,
    tolerance: float = 0.1,
    max_evaluations: int = 20_000,
    starts: int = 8,
    random_seed: Seed = None,
) -> LaplaceFit:
    """Approximate the posterior by a normal distribution at each mode.

    The distribution is normal in unconstrained coordinates, so it respects bounds. The curvature
    comes from differences of gradients, which works through a `ForwardModel`. The error is
    measured by importance sampling, at 384 more evaluations per mode. If it is above the
    tolerance, further weighted points correct the evidence, the moments and the draws.

    Parameters
    ----------
    model : pm.Model, optional
        By default the current one. It may have up to 1,000 continuous unknowns.
    tolerance : float
        The largest acceptable `Fit.error`.
    max_evaluations : int
        The budget of likelihood evaluations for the correction.
    starts : int
        The number of searches for a mode, from the initial point and from prior draws.
    random_seed : int or Generator, optional

    Returns
    -------
    LaplaceFit
        A `Fit` that also has ``mode``, ``curvature`` and ``corrected``.

    Raises
    ------
    FidelityError
        If the posterior is too far from normal.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model():
    ...     y = pm.Normal("y", 2 * pm.Normal("level"), 1.0, observed=5.0)
    ...     fit = pmm.fit_laplace(random_seed=1)
    >>> print(f"{fit.mode['level']:.2f} {fit.curvature.loc['level', 'level']:.2f}")
    2.00 5.00
    """
    require_tolerance(tolerance)
    require_count(max_evaluations=max_evaluations, starts=starts)
    target = Target(model, "fit_laplace", MAX_UNKNOWNS, tolerance)
    rng = np.random.default_rng(random_seed)
    peaks = find_modes(target, starts, rng)
    pieces = [_approximate(peak, rng) for peak in peaks]
    fit = LaplaceFit.of(target, pieces, _checked(join(peaks, pieces), target, peaks, rng))
    if fit.error <= tolerance:
        return fit
    advice = (
        "pmm.fit_transport or pmm.fit_spectral for a few unknowns, or pm.sample and "
        "pmm.fit_bridge for many."
    )
    if fit.error <= _CORRECTABLE:
        begin, budget = partial(_Refiner, rng=rng), target.evaluations + max_evaluations
        return refine(LaplaceFit, begin, target, peaks, tolerance, budget, f"use {advice}")
    regular = all(peak.regular for peak in peaks)
    cause = (
        "is not normal enough" if regular else "has a mode at an edge, on a ridge or in a funnel"
    )
    raise FidelityError(
        f"The posterior {cause}: the error of Laplace's approximation is {fit.error:.2g}, above "
        f"the tolerance of {tolerance:g}. Use {advice}",
        fit,
    )


def _nodes(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Normal points, mirrored and whitened so that they integrate every cubic exactly."""
    half = normal_sobol(count, size, rng)
    half, _ = Frame.of(np.zeros(size), half.T @ half / count).scores(half)
    return np.vstack([half, -half])


def _approximate(peak: Peak, rng: np.random.Generator) -> _Normal:
    frame, log_mass = peak.frame, peak.log_mass
    count = max(_NODES, len(frame) + 32)
    nodes = frame.points(np.vstack([_nodes(count, len(frame), rng) for _ in range(REPLICATES)]))
    groups, log_values = np.arange(REPLICATES).repeat(2 * count), log_density(frame, nodes)
    rule = Quadrature.sampled(nodes, log_mass + log_values, np.full(len(nodes), log_mass), groups)
    return _Normal(frame, rule)


def _checked(
    rule: Quadrature, target: Target, peaks: list[Peak], rng: np.random.Generator
) -> Quadrature:
    """Add the difference between the posterior and its approximation on one importance sample."""
    # The wider half reaches mass that a curved posterior has far from its mode.
    widths = np.sqrt(1 + 1 / np.sqrt(target.size)), 1 + 4 / np.sqrt(target.size)
    frames = [Frame(p.frame.centre, width * p.frame.factor) for p in peaks for width in widths]
    points = np.vstack([frame.points(normal_sobol(_CHECKS, target.size, rng)) for frame in frames])
    crowding = special.logsumexp([log_density(frame, points) for frame in frames], axis=0)
    true = target.log_density(points) - crowding
    require_mass(true)
    parts = [peak.log_mass + log_density(peak.frame, points) for peak in peaks]
    own = special.logsumexp(parts, axis=0) - crowding
    residuals = special.softmax(true) - special.softmax(own)
    error = np.hypot(special.logsumexp(true) - special.logsumexp(own), np.linalg.norm(residuals))
    return rule.with_mass(rule.log_mass, np.expm1(min(error, 300))).checked(points, residuals)
