"""``Statistic`` and ``VarianceShares``: the figures that a propagation gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from ..numerics.attribution import shapley_shares
from ..numerics.nested import interval_levels

_LABELS = ["predictive", "median", "lower", "upper"]


@dataclass(frozen=True, eq=False, repr=False)
class Statistic:
    """A quantile or a failure probability of a population, which is itself uncertain.

    Attributes
    ----------
    name : str
    predictive : float
        The figure for the next specimen, with variability and ignorance taken together. For a
        probability it is the posterior mean.
    median, lower, upper : float
        The posterior median of the population's own figure, and its central credible interval.
    level : float
        The probability of that interval.
    error : Series
        The Monte Carlo error of each of the four: about one standard error, from the inner samples,
        the emulator and the limited number of posterior draws.
    draws : DataArray of shape (chain, draw)
        The figure at each posterior draw.
    sources : Series
        The share of its posterior variance that comes from each parameter. For a probability it is
        the variance of the reliability index.
    runs : int
        The runs that this figure added.
    resolution : float
        Values below it say only that the figure is that small.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model():
    ...     load = pm.Normal.dist(pm.Normal("mean", 0, 0.1), 1)
    ...     prior = pm.sample_prior_predictive(100, random_seed=1)
    ...     prior["posterior"] = prior["prior"]  # in place of pm.sample, to keep this short
    ...     margin = pmm.propagate(lambda load: 3 - load, prior, inputs={"load": load})
    >>> risk = margin.failure_probability()
    >>> f"{risk.median:.0e}", risk.lower < risk.predictive < risk.upper, risk.sources.idxmax()
    ('1e-03', True, 'mean')
    """

    name: str
    predictive: float
    median: float
    lower: float
    upper: float
    level: float
    error: pd.Series
    draws: xr.DataArray
    sources: pd.Series
    runs: int
    resolution: float = -np.inf

    def summary(self) -> pd.DataFrame:
        """The four figures and their Monte Carlo errors."""
        values = pd.Series({label: getattr(self, label) for label in _LABELS})
        return pd.DataFrame({"value": values, "error": self.error})

    def __repr__(self) -> str:
        predictive, median, lower, upper = (
            _with_error(value, error) if value >= self.resolution else f"below {self.resolution:g}"
            for value, error in self.summary().itertuples(index=False)
        )
        rows = {
            "predictive": predictive,
            "median": median,
            f"{100 * self.level:g}% interval": f"{lower} to {upper}",
            "uncertain through": _listed(self.sources),
            "runs": f"{self.runs:,}",
        }
        lines = [f"  {label:<19}{text}" for label, text in rows.items()]
        return "\n".join([f"{self.name} (± Monte Carlo error)", *lines])


@dataclass(frozen=True, eq=False, repr=False)
class VarianceShares:
    """The predictive variance of a quantity, split by whether more tests could remove it.

    Attributes
    ----------
    total : float
    reducible, error : float
        The share that is ignorance, the variance over the posterior of the population's mean; and
        its Monte Carlo error. The rest is variability.
    sources : Series
        The share of the total that comes from each parameter. They add up to ``reducible``.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model():
    ...     load = pm.Normal.dist(pm.Normal("mean", 0, 1), 3)
    ...     prior = pm.sample_prior_predictive(500, random_seed=1)
    ...     prior["posterior"] = prior["prior"]  # in place of pm.sample, to keep this short
    ...     shares = pmm.propagate(lambda load: load, prior, inputs={"load": load}).variance()
    >>> round(shares.reducible, 1), shares.sources.idxmax()
    (0.1, 'mean')
    """

    total: float
    reducible: float
    error: float
    sources: pd.Series

    def __repr__(self) -> str:
        return (
            f"Predictive sd {np.sqrt(self.total):.4g}. More tests could remove "
            f"{self.reducible:.1%} ± {self.error:.1%} of the variance: {_listed(self.sources)}"
        )


def checked_level(level: Any) -> float:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"`level` is {level!r}. Give a probability, such as 0.9.")
    return float(level)


def sources_of(values: np.ndarray, parameters: Mapping[str, np.ndarray]) -> pd.Series:
    """Shares of the variance of values (draws,), largest first, and what none explains alone."""
    finite = np.isfinite(values)
    if not finite.any() or not np.ptp(values[finite]):
        return pd.Series(0.0, [*parameters, "unexplained"], name="share")
    shares = shapley_shares([x[finite] for x in parameters.values()], values[finite])
    named = pd.Series(shares, list(parameters), float).sort_values(ascending=False)
    return pd.Series({**named, "unexplained": max(1 - shares.sum(), 0.0)}, name="share")


def effective_draws(draws: np.ndarray) -> float:
    """The effective size of draws (chain, draw), at most their number."""
    if draws.shape[1] < 8 or not np.isfinite(draws).all() or not np.ptp(draws):
        return draws.size
    return float(np.fmin(az.ess(draws), draws.size))


@np.errstate(invalid="ignore")
def outer_errors(draws: np.ndarray, parts: np.ndarray, level: float) -> pd.Series:
    """The errors of the four figures that come from having only these draws (chain, draw)."""
    size, levels = effective_draws(draws), interval_levels(level)
    step = np.sqrt(levels * (1 - levels) / size)
    ends = np.clip([levels - 2 * step, levels + 2 * step], 0, 1)
    low, high = np.quantile(draws, ends, method="inverted_cdf")
    widths = np.where(high == low, 0, high - low)
    return pd.Series([parts.std() / np.sqrt(size), *widths / 4], _LABELS, name="error")


def _with_error(value: float, error: float) -> str:
    digits = 4
    if value and np.isfinite(value) and 0 < error < np.inf:
        digits = int(np.clip(np.floor(np.log10(abs(value))) - np.floor(np.log10(error)) + 1, 2, 9))
    return f"{value:#.{digits}g}".replace(".e", "e").rstrip(".") + f" ± {error:.1g}"


def _listed(shares: pd.Series) -> str:
    large = shares[shares > 0.02 * shares.sum()].head(5)
    return (
        ", ".join(f"{name} {100 * share:.{int(share < 0.1)}f}%" for name, share in large.items())
        or "nothing"
    )
