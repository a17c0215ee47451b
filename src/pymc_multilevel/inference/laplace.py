"""``fit_laplace``: the normal distribution at the posterior's mode."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

from ..errors import FidelityError
from ..numerics.ascent import Peak
from ..numerics.designs import Seed, normal_sobol
from ..numerics.frames import Frame, log_density
from ..numerics.quadrature import REPLICATES, Quadrature
from .fit import Fit, frozen, require_count, require_tolerance
from .modes import find_modes
from .refinement import join, require_mass
from .target import Target

MAX_UNKNOWNS = 1000
_CHECKS = 192
_STEP = 1e-3
_NODES = 512


@dataclass(frozen=True)
class _Normal:
    frame: Frame
    rule: Quadrature

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.frame.points(rng.standard_normal((count, len(self.frame))))


@dataclass(frozen=True, eq=False, repr=False)
class LaplaceFit(Fit):
    """A `Fit` with the mode and the curvature."""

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
    tolerance: float = 1.0,
    starts: int = 8,
    random_seed: Seed = None,
) -> LaplaceFit:
    """Approximate the posterior by a normal distribution at each mode.

    The distribution is normal in unconstrained coordinates, so it respects bounds. The curvature
    comes from differences of gradients, which works through a `ForwardModel`. The error is
    measured by importance sampling, at 384 more evaluations per mode.

    Parameters
    ----------
    model : pm.Model, optional
        By default the current one. It may have up to 1,000 continuous unknowns.
    tolerance : float
        The largest acceptable `Fit.error`. The approximation is rough, and cannot be refined.
    starts : int
        The number of searches for a mode, from the initial point and from prior draws.
    random_seed : int or Generator, optional

    Returns
    -------
    LaplaceFit
        A `Fit` that also has ``mode`` and ``curvature``.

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
    require_count(starts=starts)
    target, rng = Target(model, "fit_laplace", MAX_UNKNOWNS), np.random.default_rng(random_seed)
    peaks = find_modes(target, starts, rng)
    pieces = [_approximate(peak, rng) for peak in peaks]
    fit = LaplaceFit.of(target, pieces, _checked(join(peaks, pieces), target, peaks, rng))
    if not fit.error <= tolerance:
        cause = (
            "is not normal enough"
            if all(peak.regular for peak in peaks)
            else "has a mode at an edge, on a ridge or in a funnel"
        )
        raise FidelityError(
            f"The posterior {cause}: the error of Laplace's approximation is {fit.error:.2g}, "
            f"above the tolerance of {tolerance:g}. Use pmm.fit_transport or pmm.fit_spectral for "
            "a few unknowns, or pm.sample and pmm.fit_bridge for many.",
            fit,
        )
    return fit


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
