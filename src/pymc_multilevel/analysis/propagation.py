"""``propagate``: from a posterior to quantiles and failure probabilities, on two levels."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import ndtri

from .._compat import Draws
from ..errors import FidelityError
from ..inference.given_model import given_model
from ..numerics.nested import FLOOR, REPLICATES, interval_levels, mean_and_error
from ..numerics.risk import Answer, Study
from ..templates.draws import count_of, posterior_of, thinned
from ..templates.multilevel import Multilevel
from . import quantity
from .statistic import (
    Statistic,
    VarianceShares,
    checked_level,
    effective_draws,
    outer_errors,
    sources_of,
)
from .two_level import TwoLevels

_MOST_DRAWS = 32_768


def propagate(
    function: Callable[..., Any] | str,
    idata: Draws,
    model: pm.Model | Multilevel | None = None,
    inputs: Mapping[Any, Any] | None = None,
    *,
    conditions: Any = None,
    noise: bool = False,
    name: str | None = None,
    draws: int | None = 1000,
    tolerance: float = 0.05,
    failed: float | None = None,
    emulate: bool = True,
    max_runs: int | None = None,
    random_seed: Any = None,
) -> "Propagated":
    """Carry a posterior through a function, keeping variability and ignorance apart.

    Each posterior draw describes a population, and so gives the quantity a distribution. Nothing is
    run until a figure is asked of the result.

    Parameters
    ----------
    function : callable, ForwardModel, Chaos or str
        Gives one number for one specimen. Its arguments are found by name: in ``inputs``, then
        among a template's outputs, inputs and conditions, then among the model's variables. With a
        template it may be the name of an output or input.
    idata : InferenceData or DataTree
    model : pymc.Model or Multilevel, optional
        What was sampled; by default the model of the enclosing ``with``.
    inputs : dict, optional
        By name: a ``.dist()`` for what varies, whose parameters may be the model's variables; a
        variable of the model for what is unknown; a number; or an expression of these. A tuple of
        names takes an ``MvNormal.dist``. They replace a template's inputs of the same names.
    conditions : dict or DataFrame, optional
        For a template, the columns that one experiment needs. The specimen and its batch are new,
        unless their columns name fitted ones.
    noise : bool
        A template's outputs include their `Noise`, as variability. They always include a
        discrepancy.
    name : str, optional
        The quantity's name in results and plots.
    draws : int, optional
        Use about so many of the draws; None for all.
    tolerance : float
        The relative error allowed in a tail's probability, from the emulator and from the inner
        samples each. A probability box is held to a fifth of it.
    failed : float, optional
        The value that a failed run stands for, such as ``-np.inf``. By default, failed runs that
        could change a figure are an error.
    emulate : bool
        Share the runs between the draws through an emulator, where fresh runs confirm it. Without
        one, each draw takes some hundreds of runs.
    max_runs : int, optional
        The limit for all figures together.
    random_seed : int or Generator, optional

    Returns
    -------
    Propagated

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 3.5, 0.02)
    ...     idata = pm.sample_prior_predictive(100, random_seed=1)
    >>> idata["posterior"] = idata["prior"]  # in place of pm.sample, to keep this short
    >>> inputs = {"R": pm.LogNormal.dist(mu, 0.1), "S": pm.Normal.dist(15, 2)}
    >>> margin = pmm.propagate(lambda R, S: R - S, idata, model, inputs, random_seed=1)
    >>> 1e-8 < margin.failure_probability().median < 1e-7, margin.runs < 2000
    (True, True)
    """
    if not (isinstance(tolerance, Real) and 0 < tolerance < 1):
        raise ValueError(f"`tolerance` is {tolerance!r}. Give a relative error, such as 0.05.")
    if not isinstance(failed, Real | None):
        raise TypeError(f"`failed` is {failed!r}. Give the number that a failed run stands for.")
    if not isinstance(model, pm.Model | Multilevel | None):
        raise TypeError(
            f"`model` is a {type(model).__name__}. Give the pm.Model or the template that was "
            "sampled, and then `inputs`."
        )
    posterior = thinned(posterior_of(idata), draws)
    if (count := count_of(posterior)) > _MOST_DRAWS:
        raise ValueError(f"There are {count:,} draws. Set `draws` to at most {_MOST_DRAWS:,}.")
    if isinstance(model, Multilevel):
        graph = quantity.of_template(function, idata, draws, model, inputs, conditions, noise)
    elif conditions is not None or noise:
        raise TypeError("`conditions` and `noise` are for a template. With a model, use `inputs`.")
    else:
        graph = quantity.of_model(function, posterior, given_model(model), inputs)
    levels = TwoLevels(graph.output, graph.known, count, graph.marginals)
    levels.check()
    study = Study(
        levels.inputs,
        levels.function,
        count,
        levels.width,
        tolerance,
        np.nan if failed is None else float(failed),
        np.inf if max_runs is None or not levels.simulates else max_runs,
        levels.simulates,
        emulate and levels.simulates,
        np.random.default_rng(random_seed),
    )
    coords = {dim: posterior[dim].to_numpy() for dim in ("chain", "draw")}
    return Propagated(name or _name_of(function), levels, study, coords)


class Propagated:
    """A quantity's distribution at each posterior draw. `propagate` makes it.

    Its methods run the function as they need to, and later ones reuse the runs of earlier ones.
    They raise `FidelityError` if they cannot reach the tolerance.

    Attributes
    ----------
    name : str

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model():
    ...     strength = pm.Normal.dist(pm.Normal("mean", 30, 0.5), 3)
    ...     idata = pm.sample_prior_predictive(100, random_seed=1)
    ...     idata["posterior"] = idata["prior"]  # in place of pm.sample, to keep this short
    ...     result = pmm.propagate(lambda f: f, idata, inputs={"f": strength}, random_seed=1)
    >>> round(result.quantile(0.05).median)
    25
    >>> result.box([25, 30])["predictive"].values.round(1)
    array([0.1, 0.5])
    """

    def __init__(self, name: str, levels: TwoLevels, study: Study, coords: dict[str, Any]) -> None:
        self.name, self._levels, self._study, self._coords = name, levels, study, coords
        self._shape = tuple(len(x) for x in coords.values())

    def __repr__(self) -> str:
        return f"Propagated({self.name!r}, draws={self._study.count}, runs={self.runs})"

    @property
    def runs(self) -> int:
        """The runs of the function so far. A surrogate, or a template's input, takes none."""
        return self._study.runs * self._levels.simulates

    @property
    def failures(self) -> int:
        """How many of them had no answer."""
        return self._study.failures

    def failure_probability(
        self, *, below: float | None = None, above: float | None = None, level: float = 0.9
    ) -> Statistic:
        """The probability that the quantity is at or below a limit, or above one.

        Parameters
        ----------
        below, above : float, optional
            One of them. By default the quantity is a margin, which fails at or below 0.
        level : float
            The probability of the credible interval.

        Returns
        -------
        Statistic
            Probabilities under 1e-12 are not resolved.
        """
        if below is not None and above is not None:
            raise ValueError(
                "Give `below` or `above`, not both. For two limits, let the function return the "
                "lesser of the two margins."
            )
        limit = next(x for x in (below, above, 0.0) if x is not None)
        if not (isinstance(limit, Real) and np.isfinite(limit)):
            raise ValueError(f"The limit is {limit!r}. Give a finite number.")
        before, name = self.runs, f"P({self.name} {'≤' if above is None else '>'} {limit:g})"
        sign, threshold = (1, limit) if above is None else (-1, np.nextafter(-limit, -np.inf))
        answer = self._study.probability(sign, float(threshold), checked_level(level))
        p = answer.figures.values
        if not p.any() and answer.problem is None:
            reach = f"below {FLOOR:g} or lies in a region too small to be found"
            warnings.warn(
                f"No run reached the limit, so {name} is given as 0. It is "
                + (
                    reach
                    if self._levels.width
                    else f"below about 3 / {len(p)}, the number of draws"
                )
                + ". Check the limit, its units and its sign.",
                stacklevel=2,
            )
        index = -ndtri(p.clip(FLOOR, 1 - FLOOR))
        return self._statistic(name, answer, 1, index, level, before)

    def quantile(self, probability: float = 0.05, *, level: float = 0.9) -> Statistic:
        """A quantile, by default the characteristic value that 5% of specimens fall short of.

        Parameters
        ----------
        probability : float
            From 1e-9 to 1 - 1e-9.
        level : float
            The probability of the credible interval.

        Returns
        -------
        Statistic
        """
        if not (isinstance(probability, Real) and 1e-9 <= probability <= 1 - 1e-9):
            raise ValueError(
                f"`probability` is {probability!r}. Give one number between 1e-9 and 1 - 1e-9, "
                "such as 0.05."
            )
        before, sign = self.runs, 1 if probability <= 0.5 else -1
        answer = self._study.quantile(sign, min(probability, 1 - probability), checked_level(level))
        name = f"{100 * probability:.9g}% quantile of {self.name}"
        return self._statistic(name, answer, sign, answer.figures.values, level, before)

    def box(self, values: Any = None, *, level: float = 0.9) -> xr.Dataset:
        """The probability box: credible bounds on the distribution function.

        Parameters
        ----------
        values : array_like of shape (n,), optional
            Where to give it; by default at 200 values that span it.
        level : float
            The probability between the bounds, at each value. With 1 they enclose every draw.

        Returns
        -------
        Dataset
            ``lower``, ``median``, ``upper`` and ``predictive`` along ``value``, and the ``error``
            of one draw's curve. It is absolute, so for the far tails use `failure_probability`.
        """
        levels = interval_levels(level if level == 1 else checked_level(level))
        sample, bias = self._study.bulk()
        if values is None:
            low, high = np.quantile(sample[np.isfinite(sample)], [0.001, 0.999])
            values = np.linspace(low, high, 200)
        values = np.atleast_1d(np.asarray(values, float))
        if values.ndim > 1 or np.isnan(values).any():
            raise ValueError("`values` must be a list of numbers, without NaN.")
        count, size = len(sample), sample.shape[1] // REPLICATES
        parts = np.sort(sample.reshape(count, size, REPLICATES).transpose(0, 2, 1))
        below = [np.searchsorted(part, values, side="right") for part in parts.reshape(-1, size)]
        curves = np.reshape(below, (count, REPLICATES, -1)) / size
        variance = curves.var(axis=1, ddof=1).mean(axis=0) / REPLICATES
        median, lower, upper = np.quantile(curves.mean(axis=1), levels, axis=0)
        columns = {
            "lower": lower,
            "median": median,
            "upper": upper,
            "predictive": curves.mean(axis=(0, 1)),
            "error": np.sqrt(variance + bias**2 / (2 * np.pi)),
        }
        return xr.Dataset(
            {key: ("value", x) for key, x in columns.items()},
            {"value": values},
            {"name": self.name, "level": level},
        )

    def variance(self) -> VarianceShares:
        """The share of the predictive variance that more tests could remove, and its sources."""
        sample, bias = self._study.bulk()
        if not np.isfinite(sample).all():
            raise ValueError("Failed runs stand for an infinite value, so there is no variance.")
        (means, noise), total = mean_and_error(sample), float(sample.var())
        if not np.ptp(sample):
            return VarianceShares(0.0, 0.0, 0.0, sources_of(means, self._parameters))
        share = float(np.clip((means.var() - np.mean(noise**2)) / total, 0, 1))
        # To first order, the share's error is that of the mean of these.
        terms = ((1 - share) * (means - means.mean()) ** 2 - share * sample.var(axis=1)) / total
        outer = terms.std() / np.sqrt(effective_draws(terms.reshape(self._shape)))
        error = float(np.hypot(outer, 2 * bias * np.sqrt(share * (1 - share))))
        return VarianceShares(total, share, error, share * sources_of(means, self._parameters))

    @cached_property
    def _parameters(self) -> dict[str, np.ndarray]:
        return self._levels.parameters()

    def _statistic(
        self, name: str, answer: Answer, sign: int, scaled: np.ndarray, level: float, before: int
    ) -> Statistic:
        figures, order = answer.figures, [0, 1, 2, 3] if sign > 0 else [0, 1, 3, 2]
        values = sign * figures.values.reshape(self._shape)
        predictive, median, lower, upper = (sign * np.array(figures.summary(level))[order]).tolist()
        errors = np.hypot(outer_errors(values, figures.parts, level), answer.errors[order])
        resolution = -np.inf
        if figures.slopes is None:
            resolution = FLOOR if self._levels.width else 1 / values.size
        result = Statistic(
            name,
            predictive,
            median,
            lower,
            upper,
            level,
            errors.clip(lower=resolution),
            xr.DataArray(values, self._coords, name=name),
            sources_of(scaled, self._parameters),
            self.runs - before,
            resolution,
        )
        if answer.problem is not None:
            raise FidelityError(answer.problem, result)
        return result


def _name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    name = getattr(getattr(function, "function", function), "__name__", "")
    return name if name.isidentifier() else "quantity"
