"""``fit_laplace``: the normal distribution at the posterior's mode."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import linalg, sparse

from ..errors import FidelityError
from ..numerics.ascent import Peak
from ..numerics.designs import Seed, normal_sobol
from ..numerics.frames import Frame, log_density
from ..numerics.quadrature import Quadrature
from .fit import Fit, frozen, require_count, require_tolerance
from .modes import find_modes, log_claims
from .refinement import join
from .target import Target

MAX_UNKNOWNS = 1000
_CHECKS = 256
_NODES = 2048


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
        """Minus the Hessian of the log-density at the mode, in the unconstrained coordinates."""
        factor, labels = self._pieces[0].frame.factor, self._target.labels
        matrix = linalg.cho_solve((factor, True), np.eye(len(factor)))
        return pd.DataFrame(matrix, *[labels if len(labels) == len(matrix) else None] * 2)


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
    measured by importance sampling, at 256 more evaluations per mode.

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
    ...     y = pm.Poisson("y", pm.Gamma("rate", 2.0, 1.0), observed=[9, 12, 7])
    ...     fit = pmm.fit_laplace(random_seed=1)
    >>> print(f"{fit.mode['rate']:.2f}")
    7.50
    """
    require_tolerance(tolerance)
    require_count(starts=starts)
    target, rng = Target(model, "fit_laplace", MAX_UNKNOWNS), np.random.default_rng(random_seed)
    peaks = find_modes(target, starts, rng)
    pieces = [_approximate(target, peaks, mode, rng) for mode in range(len(peaks))]
    fit = LaplaceFit.of(target, pieces, join(peaks, pieces))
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


def _approximate(target: Target, peaks: list[Peak], mode: int, rng: np.random.Generator) -> _Normal:
    frame, log_mass = peaks[mode].frame, peaks[mode].log_mass
    # Mirrored and whitened nodes integrate every cubic exactly.
    half = normal_sobol(_NODES, len(frame), rng)
    half, _ = Frame.of(np.zeros(len(frame)), half.T @ half / _NODES).scores(half)
    nodes = frame.points(np.vstack([half, -half]))
    log_values, weights = log_mass + log_density(frame, nodes), np.full(len(nodes), 0.5 / _NODES)
    rule = Quadrature(log_mass, nodes, log_values, weights, sparse.csr_array((0, len(nodes))))

    wider = Frame(frame.centre, frame.factor * np.sqrt(1 + 1 / np.sqrt(len(frame))))
    points = wider.points(normal_sobol(_CHECKS, len(frame), rng))
    crowding = log_density(wider, points) + np.log(_CHECKS)
    true = target.log_density(points) + log_claims(peaks, points)[mode] - log_mass - crowding
    residuals = np.exp(true.clip(max=100)) - np.exp(log_density(frame, points) - crowding)
    return _Normal(frame, rule.checked(points, residuals))
