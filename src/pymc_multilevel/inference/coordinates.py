"""Unbounded coordinates in which a posterior that touches a bound still has normal tails.

PyMC's logits and logarithms give it exponential tails, which polynomials follow badly. A variable
between two bounds takes the probit here, so that a uniform prior is standard normal. One whose
prior reaches down to a bound takes the normal score of an exponential distribution.
"""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pytensor.tensor import TensorVariable
from scipy import special

from ..numerics.frames import log_normal

_REACHING_ZERO = (pm.HalfNormal, pm.Exponential, pm.HalfCauchy, pm.HalfStudentT, pm.Gamma)


@dataclass(frozen=True, eq=False)
class Coordinates:
    """An elementwise change from points (n, size) to PyMC's unconstrained values."""

    bounded: np.ndarray
    one_sided: np.ndarray
    #: PyMC's initial values; the logarithm of the scale of a one-sided variable.
    initial: np.ndarray

    @classmethod
    def of(cls, model: pm.Model, sizes: list[int], initial: np.ndarray) -> "Coordinates":
        bounds = np.repeat([_bounds_within_reach(model, rv) for rv in model.free_RVs], sizes)
        return cls(bounds == 2, bounds == 1, initial)

    @np.errstate(all="ignore")
    def to_pymc(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """PyMC's values, the logarithms of their derivatives, and the derivatives of those."""
        values, log_stretch, bend = np.array(points, float), *np.zeros((2, *points.shape))
        changed = self.bounded | self.one_sided
        z, bounded = points[:, changed], self.bounded[changed]
        below, above = special.log_ndtr(z), special.log_ndtr(-z)
        log_hazard = log_normal(z[..., None]) - above
        # The logarithm of the probability, or of the exponential quantile, which is close to it.
        lower = np.where(bounded | (z < -8), below, np.log(-above))
        values[:, changed] = lower + np.where(bounded, -above, self.initial[changed])
        log_stretch[:, changed] = log_hazard - lower
        bend[:, changed] = np.exp(log_hazard) - z - np.exp(log_hazard - lower + bounded * above)
        return values, log_stretch, bend

    @np.errstate(all="ignore")
    def from_pymc(self, values: np.ndarray) -> np.ndarray:
        probit = -np.sign(values) * special.ndtri_exp(special.log_expit(-np.abs(values)))
        score = -special.ndtri_exp(-np.exp(values - self.initial))
        return np.where(self.bounded, probit, np.where(self.one_sided, score, values))


def _bounds_within_reach(model: pm.Model, rv: TensorVariable) -> int:
    transform = model.rvs_to_transforms[rv]
    if isinstance(transform, IntervalTransform):
        count = sum(bound is not None for bound in transform.args_fn(*rv.owner.inputs))
        return 0 if isinstance(rv.owner.op, pm.Pareto) else count
    if isinstance(transform, LogTransform):
        return int(isinstance(rv.owner.op, _REACHING_ZERO))
    return 2 * isinstance(transform, LogOddsTransform)
