"""``fit_bridge``: the evidence from MCMC draws, for models too large for the other methods."""

from dataclasses import dataclass

import arviz as az
import numpy as np
import pymc as pm
from scipy import optimize, special

from .._compat import Draws, group
from ..errors import FidelityError
from ..numerics.designs import Seed
from ..numerics.frames import Frame, log_density
from ..numerics.quadrature import Quadrature, resample
from .fit import Fit
from .options import require_tolerance
from .target import Target, flatten

MAX_UNKNOWNS = 5000
_FEWEST_DRAWS = 100
_BATCHES = 20
_WORST_R_HAT = 1.1


@dataclass(frozen=True)
class _Sampled:
    points: np.ndarray
    rule: Quadrature

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Evenly spaced draws in their own order, which keeps their autocorrelation in view."""
        return self.points[np.sort(resample(np.ones(len(self.points)), count, rng))]


def fit_bridge(
    idata: Draws,
    model: pm.Model | None = None,
    *,
    tolerance: float = 0.1,
    random_seed: Seed = None,
) -> Fit:
    """Estimate the evidence from posterior draws, by bridge sampling (Meng and Wong 1996).

    The first half of each chain fixes a normal distribution. The second half and as many normal
    draws are bridged, each with its mirror image, so that skewness does no harm. That costs two
    likelihood evaluations per posterior draw.

    Parameters
    ----------
    idata : InferenceData or DataTree
        From ``pm.sample`` or `sample_emulated`, with all free variables.
    model : pm.Model, optional
        The model that was sampled; by default the current one. Up to 5,000 continuous unknowns.
    tolerance : float
        The largest acceptable standard error of the log-evidence.
    random_seed : int or Generator, optional

    Returns
    -------
    Fit
        Its moments are those of the bridged half of the draws, with their Monte Carlo errors.

    Raises
    ------
    FidelityError
        If the chains disagree, or the draws are too few for the tolerance.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("level"), 1.0, observed=2.0)
    ...     idata = pmm.fit_laplace(random_seed=1).sample(1000, random_seed=1)  # or pm.sample()
    ...     print(f"{pmm.fit_bridge(idata, random_seed=1).log_evidence:.1f}")
    -2.3
    """
    require_tolerance(tolerance)
    if not hasattr(idata, "groups") or "posterior" not in idata:
        raise TypeError("fit_bridge takes what pm.sample returns first, and the model second.")
    target = Target(model, "fit_bridge", MAX_UNKNOWNS, tolerance)
    rng = np.random.default_rng(random_seed)
    chains = _locate(idata, target)
    count, length, size = chains.shape
    early, late = (part.reshape(-1, size) for part in np.split(chains, [length // 2], axis=1))
    frame = _normal(early)
    log_values = target.log_density(late)
    if not np.isfinite(log_values).all():
        raise ValueError(_FOREIGN + "The model has no density at some of them.")

    def log_ratios(points: np.ndarray, known: np.ndarray) -> np.ndarray:
        mirrored = target.log_density(2 * frame.centre - points)
        return np.logaddexp(known, mirrored) - np.log(2) - log_density(frame, points)

    proposed = frame.points(rng.standard_normal(late.shape))
    log_evidence, error = _bridge(
        log_ratios(late, log_values).reshape(count, -1),
        log_ratios(proposed, target.log_density(proposed)),
    )
    batches = np.arange(len(late)) * _BATCHES // len(late)
    rule = Quadrature.sampled(late, log_values, np.zeros(len(late)), batches)
    rule = rule.with_mass(log_evidence, np.expm1(error))
    fit = Fit.of(target, [_Sampled(chains.reshape(-1, size), rule)], rule)
    halves = chains[:, : length // 2 * 2].reshape(2 * count, -1, size)
    r_hat = np.sqrt(halves.var(axis=(0, 1)) / halves.var(axis=1).mean(axis=0).clip(min=1e-300))
    if r_hat.max() > _WORST_R_HAT:
        raise FidelityError(
            f"The chains disagree (R-hat {r_hat.max():.3g}), so they give no evidence. Sample for "
            "longer; if there are several modes, use pm.sample_smc.",
            fit,
        )
    if not (error := fit.log_evidence_error) <= tolerance:
        raise FidelityError(
            f"The log-evidence has an error of {error:.2g}, above the tolerance of {tolerance:g}. "
            "Take more draws, or raise tolerance.",
            fit,
        )
    return fit


_FOREIGN = "These are not draws of all of this model's free variables. "


def _locate(idata: Draws, target: Target) -> np.ndarray:
    """The draws as points of shape (chains, draws, size)."""
    posterior = group(idata)
    count, length = posterior.sizes["chain"], posterior.sizes["draw"]
    values = {}
    for name in target.free:
        shape = target.shapes[name]
        if name not in posterior or posterior[name].size != count * length * np.prod(shape):
            raise ValueError(_FOREIGN + f"They lack {name}, of shape {shape}.")
        values[name] = posterior[name].transpose("chain", "draw", ...).values.reshape(-1, *shape)
    observed = group(idata, "observed_data") if "observed_data" in idata else {}
    for name, data in target.observed.items():
        if name in observed and not np.array_equal(np.ravel(observed[name]), data.ravel()):
            raise ValueError(_FOREIGN + f"They were drawn for other values of {name}.")
    if count * length < _FEWEST_DRAWS or length < 8:
        raise ValueError(f"Bridge sampling needs {_FEWEST_DRAWS} draws or more. Sample for longer.")
    points = target.locate(flatten(values))
    if not np.isfinite(points).all():
        raise ValueError(_FOREIGN + "Some are missing or outside the bounds.")
    return points.reshape(count, length, -1)


def _normal(points: np.ndarray) -> Frame:
    """A normal fit, its correlations shrunk as far as held-out points favour."""
    centre, sd = points.mean(axis=0), points.std(axis=0)
    if not np.all(sd > 0):
        raise FidelityError("The chains did not move. Check the sampler's warnings.")
    z = (points - centre) / sd
    first, second = np.array_split(z, 2)
    variances, axes = np.linalg.eigh(first.T @ first / len(first))
    shrinkage = np.geomspace(1e-12, 1, 100)[:, None]
    shrunk = (1 - shrinkage) * variances.clip(min=0) + shrinkage
    loss = np.log(shrunk) + ((second @ axes) ** 2).mean(axis=0) / shrunk
    best = shrinkage[loss.sum(axis=1).argmin(), 0]
    correlation = (1 - best) * z.T @ z / len(z) + best * np.eye(len(sd))
    return Frame(centre, sd[:, None] * np.linalg.cholesky(correlation))


def _bridge(sampled: np.ndarray, proposed: np.ndarray) -> tuple[float, float]:
    """The log-evidence and its error, from log-ratios of the posterior to the proposal.

    ``sampled`` (chains, draws) are those at posterior draws, and ``proposed`` at as many others.
    """

    def terms(log_evidence: float) -> tuple[np.ndarray, np.ndarray]:
        return special.log_expit(log_evidence - sampled), special.log_expit(proposed - log_evidence)

    def imbalance(log_evidence: float) -> float:
        own, other = terms(log_evidence)
        return special.logsumexp(own) - special.logsumexp(other)

    finite = np.r_[sampled.ravel(), proposed[np.isfinite(proposed)]]
    if len(finite) == sampled.size:
        raise FidelityError("The posterior is too far from normal. Use pm.sample_smc.")
    log_evidence = optimize.brentq(imbalance, finite.min() - 50, finite.max() + 50)
    own, other = (special.softmax(term) * term.size for term in terms(log_evidence))
    worth = min(float(az.ess(own, method="mean")), own.size) if own.std() else own.size
    return log_evidence, float(np.sqrt(own.var() / worth + other.var() / other.size))
