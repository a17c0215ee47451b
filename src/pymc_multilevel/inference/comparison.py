"""``compare_models``: Bayes factors, model probabilities and averaged predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import special

from .._compat import Draws, from_groups, group
from ..numerics.designs import Seed
from ..numerics.memory import require_memory
from ..numerics.quadrature import resample
from .fit import Estimate, Fit, frozen
from .options import require_count


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Models of the same data, weighed by their evidence; see `compare_models`.

    Attributes
    ----------
    fits : mapping of str to Fit
    probabilities : mapping of str to float
        The posterior probability of each model.
    """

    fits: Mapping[str, Fit]
    probabilities: Mapping[str, float]

    @property
    def table(self) -> pd.DataFrame:
        """One row per model, the most probable first.

        The log-evidence is the mean log-likelihood, for the fit to the data, less the information
        gain, for the model's complexity.
        """
        best = max(self.fits, key=lambda name: self.probabilities[name])
        rows = {
            name: {
                "probability": self.probabilities[name],
                "log_bayes_factor": self.log_bayes_factor(name, best).value,
                "log_evidence": fit.log_evidence,
                "error": fit.log_evidence_error,
                "mean_log_likelihood": fit.log_evidence + fit.information_gain,
                "information_gain": fit.information_gain,
            }
            for name, fit in self.fits.items()
        }
        return pd.DataFrame(rows).T.sort_values(["probability", "log_evidence"], ascending=False)

    def log_bayes_factor(self, first: str, second: str) -> Estimate:
        """The logarithm of the Bayes factor of one model over another, and its error."""
        if not {first, second} <= set(self.fits):
            raise ValueError(f"The models are {list(self.fits)}, not {first!r} and {second!r}.")
        a, b = self.fits[first], self.fits[second]
        error = 0.0 if a is b else float(np.hypot(a.log_evidence_error, b.log_evidence_error))
        return Estimate(a.log_evidence - b.log_evidence, error)

    def bayes_factor(self, first: str, second: str) -> float:
        """The ratio of two models' evidence; infinite beyond 1e308."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_bayes_factor(first, second).value))

    def average(
        self, predictions: Mapping[str, xr.Dataset], draws: int = 1000, random_seed: Seed = None
    ) -> xr.Dataset:
        """Mix each model's draws of the same quantities in proportion to its probability.

        Parameters
        ----------
        predictions : mapping of str to Dataset
            By model, with the dimensions ``chain`` and ``draw``, such as a group of what
            ``pm.sample_posterior_predictive`` returns.
        draws : int
        random_seed : int or Generator, optional

        Returns
        -------
        Dataset
            One chain of the variables that all models have. The coordinate ``model`` names the
            source of each draw.
        """
        _require_each(self.fits, predictions, "predictions")
        rng = np.random.default_rng(random_seed)
        sets = {name: xr.Dataset(dict(x.data_vars)) for name, x in predictions.items()}
        names = _shared([list(dataset.data_vars) for dataset in sets.values()])
        parts = []
        for name, count in self._allot(draws, rng).items():
            pool = sets[name][names].stack(sample=("chain", "draw"), create_index=False)
            parts.append(
                (name, pool.isel(sample=resample(np.ones(pool.sizes["sample"]), count, rng)))
            )
        return _mix(parts, rng)

    def predict(
        self, draws: int = 1000, *, var_names: Sequence[str] | None = None, random_seed: Seed = None
    ) -> Draws:
        """Model-averaged draws, in the group ``posterior_predictive``.

        Parameters
        ----------
        draws : int
        var_names : sequence of str, optional
            Observed or deterministic variables that all models have; by default the observed.
        random_seed : int or Generator, optional
        """
        rng, models = np.random.default_rng(random_seed), [fit.model for fit in self.fits.values()]
        if var_names is None:
            var_names = _shared([[rv.name for rv in model.observed_RVs] for model in models])
        names = [var_names] if isinstance(var_names, str) else list(var_names)
        if lacking := [name for name in names if any(name not in m.named_vars for m in models)]:
            raise ValueError(f"Not every model has a variable {lacking[0]!r}.")
        parts = []
        for name, count in self._allot(draws, rng).items():
            fit = self.fits[name]
            free = [rv.name for rv in fit.model.free_RVs]
            predicted = pm.sample_posterior_predictive(
                fit.sample(count, var_names=free, random_seed=rng),
                fit.model,
                var_names=names,
                random_seed=rng,
                progressbar=False,
            )
            dataset = group(predicted, "posterior_predictive")
            parts.append((name, dataset.stack(sample=("chain", "draw"), create_index=False)))
        return from_groups({"posterior_predictive": _mix(parts, rng)})

    def _allot(self, draws: int, rng: np.random.Generator) -> dict[str, int]:
        require_count(draws=draws)
        require_memory(4 * draws, f"{draws:,} draws", "Take fewer.")
        owners = resample(np.array(list(self.probabilities.values())), draws, rng)
        return {name: int(n) for name, n in zip(self.fits, np.bincount(owners), strict=False) if n}

    def __repr__(self) -> str:
        return self.table.to_string(float_format="{:.4g}".format)


def compare_models(fits: Mapping[str, Fit], prior: Mapping[str, float] | None = None) -> Comparison:
    """Weigh models of the same data by their evidence (Nagel 2017, section 3.4).

    Parameters
    ----------
    fits : mapping of str to Fit
        By a name for each model. They may come from different methods.
    prior : mapping of str to float, optional
        The models' prior probabilities, or numbers proportional to them. Equal by default.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> def fit(width):
    ...     with pm.Model():
    ...         pm.Normal("y", pm.Normal("level", 0.0, width), 1.0, observed=2.0)
    ...         return pmm.fit_laplace(random_seed=1)
    >>> comparison = pmm.compare_models({"narrow": fit(1.0), "wide": fit(10.0)})
    >>> print(f"{comparison.bayes_factor('narrow', 'wide'):.2f}")
    2.67
    """
    if not isinstance(fits, Mapping) or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise TypeError(
            "compare_models takes a dict from names to fits. Make a fit from the draws of "
            "pm.sample with pmm.fit_bridge."
        )
    if len(fits) < 2:
        raise ValueError(f"A comparison needs at least two models, not {len(fits)}.")
    prior = dict.fromkeys(fits, 1.0) if prior is None else prior
    _require_each(fits, prior, "prior")
    odds = np.array([prior[name] for name in fits], float)
    if not (np.all(np.isfinite(odds) & (odds >= 0)) and odds.any()):
        raise ValueError(f"prior must be finite, not negative and not all zero, but is {prior}.")
    _require_same_data(fits)
    with np.errstate(divide="ignore"):
        probabilities = special.softmax(np.log(odds) + [fit.log_evidence for fit in fits.values()])
    return Comparison(
        MappingProxyType(dict(fits)), frozen(dict(zip(fits, probabilities, strict=True)))
    )


def _require_each(fits: Mapping[str, Fit], given: Mapping[str, Any], what: str) -> None:
    if not isinstance(given, Mapping) or set(given) != set(fits):
        raise ValueError(f"{what} must be a dict with one entry for each of {list(fits)}.")


def _require_same_data(fits: Mapping[str, Fit]) -> None:
    """Models may group their data differently. Data inside a Potential cannot be seen."""
    data = {
        name: np.sort(np.hstack([np.ravel(x) for x in fit.observed.values()]))
        for name, fit in fits.items()
        if fit.observed and not fit.model.potentials
    }
    for (first, a), (second, b) in pairwise(data.items()):
        if a.shape != b.shape or not np.allclose(a, b, rtol=1e-6, atol=0):
            raise ValueError(
                f"{first!r} and {second!r} observe different data, so their evidence cannot be "
                "compared. Observe the same numbers in both: for errors on a log scale, use "
                "pm.LogNormal and not the logarithm of the data."
            )


def _shared(names: Sequence[Sequence[Any]]) -> list[Any]:
    if not (shared := [name for name in names[0] if all(name in each for each in names)]):
        raise ValueError("The models share no variable to predict. Give it one name in all.")
    return shared


def _mix(parts: Sequence[tuple[str, xr.Dataset]], rng: np.random.Generator) -> xr.Dataset:
    """One shuffled chain from datasets along ``sample``."""
    labelled = [
        part.drop_vars(["chain", "draw"], errors="ignore")
        .rename(sample="draw")
        .assign_coords(model=("draw", [name] * part.sizes["sample"]))
        for name, part in parts
    ]
    mixed = xr.concat(labelled, "draw", join="exact")
    count = mixed.sizes["draw"]
    mixed = mixed.isel(draw=rng.permutation(count)).assign_coords(draw=np.arange(count))
    return mixed.expand_dims(chain=[0]).transpose("chain", "draw", ...)
