"""Model discrepancy: an unknown smooth function that is added to a simulator's output."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from ..numerics.memory import require_memory
from ..numerics.polynomials import Basis, legendre
from .priors import check_positive, is_prior, register

_MOST_TERMS = 2000


class Discrepancy:
    """A function of time or position on an interval. Subclasses define ``_expand``."""

    parameters: dict[str, Any]

    def __init__(self, domain: Any, **parameters: Any) -> None:
        if domain is not None and not (
            np.shape(domain) == (2,) and np.isfinite(domain).all() and domain[0] < domain[1]
        ):
            raise ValueError(f"`domain` is {domain!r}. Give (lower, upper).")
        for key, value in parameters.items():
            if isinstance(value, str) or callable(value) or np.ndim(value):
                raise TypeError(
                    f"The discrepancy's `{key}` is {value!r}. Give a number or a prior."
                )
            check_positive(f"The discrepancy's `{key}`", value)
        self.domain, self.parameters = domain, parameters

    def __call__(self, name: str, along: Any, domain: Any = None) -> TensorVariable:
        """Add the unknowns to the current model; return the function's values at ``along``.

        The coefficients become the variable ``name``. Unless a domain was given, it is the range
        of ``along``, and is kept as the data ``<name>_domain``.
        """
        along = np.asarray(along, float)
        if self.domain is None:
            domain = (along.min(), along.max()) if domain is None else domain
            if not domain[0] < domain[1]:
                raise ValueError(f"{name!r} needs two different times or positions, or a `domain`.")
            pm.Data(f"{name}_domain", np.array(domain, float))
        lower, upper = domain if self.domain is None else self.domain
        if len(outside := along[~((along >= lower) & (along <= upper))]):
            raise ValueError(
                f"{name!r} is defined from {lower:g} to {upper:g}, but is needed at "
                f"{outside[0]:g}. Fit it with a wider `domain=`, or predict with discrepancy=False."
            )
        given = {
            key: register(f"{name}_{key}", value) if is_prior(value) else value
            for key, value in self.parameters.items()
        }
        # Experiments often share their times, and the basis is needed only once for each.
        distinct, back = np.unique(along, return_inverse=True)
        half = (upper - lower) / 2
        return self._expand(name, (distinct - lower) / half - 1, half, **given)[back]

    def _expand(self, name: str, x: np.ndarray, half: float, **parameters: Any) -> TensorVariable:
        """The values at ``x`` in [-1, 1], for a domain of half-width ``half``."""
        raise NotImplementedError


class Legendre(Discrepancy):
    """A discrepancy in normalised Legendre polynomials, with Laplace priors on the coefficients.

    Parameters
    ----------
    degree : int
    scale : float or prior
        The scale of each coefficient's prior, in the units of the output.
    domain : (float, float), optional
        Where the function is needed; by default the range of the data.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> noise = pmm.Noise(sigma=0.1, discrepancy=pmm.Legendre(degree=2, scale=1.0))
    >>> with pm.Model() as model:
    ...     y = noise("y", pm.Normal("level"), along=[0, 1, 2, 3], observed=[0.9, 1.2, 1.1, 0.7])
    >>> model.free_RVs
    [level, y_discrepancy]
    """

    def __init__(self, degree: int, scale: Any, domain: Any = None) -> None:
        super().__init__(domain, scale=scale)
        self.degree = _count("degree", degree, 0, 200)

    def _expand(self, name: str, x: np.ndarray, half: float, **parameters: Any) -> TensorVariable:
        terms = np.arange(self.degree + 1)
        basis = Basis(terms[:, None], [legendre(self.degree)])(x[:, None])
        prior = pm.Laplace.dist(0, parameters["scale"], size=len(terms))
        return pt.dot(basis, register(name, prior))


class GaussianProcess(Discrepancy):
    """A discrepancy that is a Gaussian process, in PyMC's Hilbert space approximation.

    Parameters
    ----------
    amplitude : float or prior
        The sd of the function, in the units of the output.
    length : float or prior
        Its length scale, in the units of ``along``.
    kernel : PyMC covariance class
        One with a spectral density: Matern52, Matern32 or ExpQuad.
    terms : int, optional
        The size of the basis. By default it, and the margin around the domain, suit the central
        90% of the prior of ``length`` (Riutort-Mayol et al., arXiv:2004.11408).
    domain : (float, float), optional
        Where the function is needed; by default the range of the data.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> bias = pmm.GaussianProcess(amplitude=pm.HalfNormal.dist(1), length=2.0)
    >>> with pm.Model() as model:
    ...     values = bias("bias", [0.0, 1.0, 2.0, 3.0])
    >>> model.free_RVs
    [bias_amplitude, bias]
    """

    def __init__(
        self,
        amplitude: Any,
        length: Any,
        kernel: Any = pm.gp.cov.Matern52,
        terms: int | None = None,
        domain: Any = None,
    ) -> None:
        super().__init__(domain, amplitude=amplitude, length=length)
        if getattr(kernel, "__name__", None) not in ("Matern52", "Matern32", "ExpQuad"):
            raise TypeError(
                f"`kernel` is {kernel!r}. Give pm.gp.cov.Matern52, Matern32 or ExpQuad."
            )
        self.kernel = kernel
        self.terms = None if terms is None else _count("terms", terms, 1, _MOST_TERMS)

    def _expand(self, name: str, x: np.ndarray, half: float, **parameters: Any) -> TensorVariable:
        lengths = self.parameters["length"]
        if isinstance(lengths, TensorVariable):
            lengths = pm.draw(lengths, 400, random_seed=0, mode="FAST_COMPILE")
        shortest, longest = np.quantile(lengths, [0.05, 0.95]) / half
        terms, margin = pm.gp.hsgp_approx.approx_hsgp_hyperparams(
            [-1, 1], [shortest * (1 - 1e-9), longest], self.kernel.__name__.lower()
        )
        # The approximation vanishes at its boundary, which must be some lengths from the data.
        wider = max(margin, 1 + 2 * longest)
        terms, margin = self.terms or int(np.ceil(terms * wider / margin)), wider
        if terms > _MOST_TERMS:
            raise ValueError(
                f"{name!r} would need {terms} terms for lengths from {shortest * half:.3g} to "
                f"{longest * half:.3g}. Give `length` a prior that stays away from 0, such as a "
                "LogNormal, or set `terms`."
            )
        what = f"The basis of {name!r}, {terms} terms at {len(x):,} points,"
        require_memory(4 * terms * len(x), what, "Set fewer `terms`, or thin the measurements.")
        kernel = self.kernel(1, ls=parameters["length"] / half)
        # HSGP centres its points, so the domain's ends go along to hold the centre still.
        points = np.r_[-1.0, 1.0, x][:, None]
        basis, weights = pm.gp.HSGP(m=[terms], L=[margin], cov_func=kernel).prior_linearized(points)
        coefficients = parameters["amplitude"] * weights * pm.Normal(name, size=terms)
        return pt.dot(basis.eval(mode="FAST_COMPILE")[2:], coefficients)


def _count(name: str, value: Any, least: int, most: int) -> int:
    if value not in range(least, most + 1):
        raise ValueError(f"`{name}` is {value!r}. Give a whole number from {least} to {most}.")
    return int(value)
