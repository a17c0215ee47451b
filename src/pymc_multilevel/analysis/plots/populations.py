"""A population with its specimens, and what the specimens borrow from each other."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from matplotlib.axes import Axes
from pytensor.graph.replace import clone_replace
from scipy import stats

from ..._compat import Draws
from ...distributions.priors import is_prior
from ...inference.given_model import given_model
from ...templates import draws
from ...templates.multilevel import Multilevel
from ...templates.transfer import Transfer
from .canvas import NAMED, band, choose, dots, interval, legend, one_axes, percent
from .measured import fitted_table

#: A specimen whose own data give less than this share of its precision has no estimate of its own.
_LEAST_OWN = 0.15


class _Level:
    """A population's distribution given posterior draws, and the draws of its specimens."""

    def __init__(self, idata: Draws, model: Any, name: Any, dist: Any, table: Any) -> None:
        self.posterior = draws.posterior_of(idata)
        if isinstance(model, Multilevel):
            transfer = Transfer(model, idata, fitted_table(idata, model, table), known=False)
            assembly = transfer.assembly.forecast(discrepancy=False)
            self.posterior, self.model = transfer.posterior, assembly.model
            if not assembly.unknowns.levels:
                raise ValueError("The template has no Population. Plot its constants with ArviZ.")
            self.name = choose(name, list(assembly.unknowns.levels), "name")
            self.dist = assembly.unknowns.levels[self.name].marginal
        else:
            self.model = given_model(model)
            names = [x.name for x in self.model.free_RVs if x.ndim and not x.owner.op.ndim_supp]
            if dist is None and name in self.model.named_vars and name not in names:
                raise ValueError(
                    f"{name!r} is not a vector of draws from one distribution. Give its population "
                    "too, as in dist=pm.Normal.dist(mu, sigma)."
                )
            self.name = choose(name, names, "name") if dist is None else name or "value"
            self.dist = self.model[self.name] if dist is None else dist
        if not is_prior(self.dist) and self.dist not in self.model.free_RVs:
            raise TypeError(f"`dist` is {dist!r}. Give one such as pm.Normal.dist(mu, sigma).")
        self.parents = draws.parents(self.dist.owner.inputs, self.model)
        #: Of shape (draws, specimens); None if they were integrated out.
        self.own, self.dim, self.labels = None, "specimen", pd.Index([])
        if self.name in self.posterior:
            own = self.posterior[self.name]
            self.own = own.to_numpy().reshape(draws.count_of(self.posterior), -1)
            self.labels = pd.RangeIndex(self.own.shape[1])
            if own.ndim == 3 and "_dim_" not in str(own.dims[2]):
                self.dim, self.labels = str(own.dims[2]), pd.Index(own[own.dims[2]].to_numpy())

    def _values(self, count: int) -> draws.Values:
        posterior = draws.thinned(self.posterior, count)
        return {x: draws.carry(posterior, self.model, x) for x in self.parents}

    def new(self, count: int) -> np.ndarray:
        """Values (count, specimens or 1) of new specimens that are like the tested ones."""
        inputs, values = {x: x.type() for x in self.parents}, self._values(count)
        draw = pm.compile(
            list(inputs.values()),
            clone_replace(self.dist, inputs),
            random_seed=0,
            mode="FAST_COMPILE",
        )
        rows = np.arange(count) % draws.length_of(values)
        return np.array(
            [draw(*[np.asarray(values[x][i], x.dtype) for x in inputs]).ravel() for i in rows]
        )

    def densities(self, grid: np.ndarray, count: int) -> np.ndarray:
        """Of shape (draws, grid), averaged over the specimens if their populations differ."""
        points = grid.reshape(-1, *[1] * self.dist.ndim)
        density = pm.math.exp(pm.logp(self.dist, points, warn_rvs=False)).reshape((len(grid), -1))
        density, values = density.mean(axis=1), self._values(count)
        evaluate, size = draws.evaluator([density], values), draws.length_of(values)
        step = max(1, 2000 // int(np.prod(draws.size_of(self.dist))))
        blocks = ({x: a[i : i + step] for x, a in values.items()} for i in range(0, size, step))
        return np.vstack([evaluate(block)[0] for block in blocks])


def plot_population(
    idata: Draws,
    model: pm.Model | Multilevel | None = None,
    name: str | None = None,
    *,
    dist: Any = None,
    table: Any = None,
    level: float = 0.9,
    ax: Any = None,
) -> Axes:
    """The density of a population with its credible band, and below it each tested specimen.

    With covariates or batches, the density is averaged over the tested specimens. Nothing is run.

    Parameters
    ----------
    idata : InferenceData or DataTree
    model : pymc.Model or Multilevel, optional
    name : str, optional
        The input or variable, if there are several.
    dist : tensor, optional
        For a model in which ``name`` is non-centred or integrated out, its population, such as
        ``pm.LogNormal.dist(mu, sigma)`` of the model's variables.
    table : DataFrame or Dataset, optional
        For a template; by default the one that it built.
    level : float
        The probability of the band and of the specimens' intervals.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> pmm.plot_population(idata, template, "E").set_xlabel("E (Pa)")  # doctest: +SKIP
    """
    population, ax = _Level(idata, model, name, dist, table), one_axes(ax)
    own = None if population.own is None else interval(population.own, level)
    ends = np.quantile(population.new(400), [0.01, 0.99])
    if own is not None:
        ends = np.array([min(ends[0], own[1].min()), max(ends[1], own[2].max())])
    grid = ends[0] + np.ptp(ends) * np.linspace(-0.12, 1.12, 160)
    densities = population.densities(grid, 400)
    band(ax, grid, densities, level, "population, median")
    top = min(interval(densities, level)[2].max(), 4 * np.median(densities, axis=0).max())
    ax.set(xlabel=population.name, ylabel="Density", xlim=grid[[0, -1]], ylim=(0, 1.05 * top))
    if own is not None:
        ticks, count = ax.get_yticks(), own.shape[1]
        # In the order of their labels, so that the strip does not suggest a trend.
        y = -0.4 * top * (np.arange(count) + 1) / (count + 1)
        style = dots(count)
        ax.hlines(
            y,
            own[1],
            own[2],
            color="k",
            linewidth=0.8,
            alpha=style["alpha"] ** 3 * (0.6 if count <= NAMED else 0.2),
        )
        ax.plot(own[0], y, color="k", label=f"each {population.dim}, {percent(level)}", **style)
        for label, x, height in (
            zip(population.labels, own[2], y, strict=True) if count <= 8 else ()
        ):
            ax.text(x, height, f" {label}", fontsize="x-small", va="center", clip_on=True)
        ax.axhline(0, color="k", linewidth=0.8)
        ax.set(yticks=ticks[ticks >= 0], ylim=(-0.4 * top, 1.05 * top))
    legend(ax)
    return ax


def plot_shrinkage(
    idata: Draws,
    model: pm.Model | Multilevel | None = None,
    name: str | None = None,
    *,
    dist: Any = None,
    table: Any = None,
    ax: Any = None,
) -> Axes:
    """How far the population pulls each specimen from what its own data say.

    Nothing is run or sampled again. The estimate from a specimen's own data is its posterior with
    the population divided out, taking both as normal or as lognormal. It is left out where those
    data give under 15% of the precision. `plot_borrowing` shows one specimen without approximation.

    Parameters
    ----------
    idata, model, name, dist, table
        As for `plot_population`.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = pmm.plot_shrinkage(idata, template, "E")  # doctest: +SKIP
    """
    population = _Level(idata, model, name, dist, table)
    if (own := population.own) is None:
        raise ValueError(f"The posterior has no {population.name!r} of each specimen to shrink.")
    new, count = population.new(4000), own.shape[1]
    logs = min(new.min(), own.min()) > 0
    logs = logs and abs(stats.skew(np.log(new)).mean()) < abs(stats.skew(new).mean())
    there, back = (np.log, np.exp) if logs else (np.asarray, np.asarray)
    centres, pooled = there(new).mean(axis=0), there(own).mean(axis=0)
    shares = 1 - there(own).var(axis=0) / there(new).var(axis=0)
    alone = back(centres + (pooled - centres) / np.where(shares > _LEAST_OWN, shares, np.nan))
    pooled = back(pooled)
    y = np.argsort(np.argsort(pooled)) + 1
    ax, style = one_axes(ax, 4 if count <= 15 else 5.5), dots(count)
    ax.hlines(y, alone, pooled, color="0.5", linewidth=1 if count <= NAMED else 0.4)
    ax.plot(alone, y, color="C1", label="own data alone (approximate)", **style)
    ax.plot(pooled, y, color="C0", label="multilevel", **style)
    if (weak := np.isnan(alone)).any():
        ax.plot(
            pooled[weak],
            y[weak],
            "kx",
            markersize=style["markersize"] + 2,
            label="own data say little",
        )
    ax.axvline(back(centres.mean()), color="k", linestyle=":", label="centre of the population")
    ax.set(xlabel=population.name, ylabel=f"{population.dim}, ranked")
    if count <= NAMED:
        ax.set_yticks(y, [str(x) for x in population.labels])
        ax.set_ylabel(population.dim)
    legend(ax, loc="upper left")
    return ax


def plot_borrowing(
    estimates: xr.Dataset, name: str | None = None, *, level: float = 0.9, ax: Any = None
) -> Axes:
    """One specimen's posterior from its own data, from staged updating, and from all the data.

    Parameters
    ----------
    estimates : Dataset
        The result of `Multilevel.borrow_strength`.
    name : str, optional
        The input, if there are several.
    level : float
        The probability of the intervals that are drawn below the densities.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = pmm.plot_borrowing(template.borrow_strength(table, specimen=1))  # doctest: +SKIP
    """
    if not isinstance(estimates, xr.Dataset) or "approach" not in estimates.dims:
        raise TypeError("The first argument must be the result of template.borrow_strength.")
    name, ax = choose(name, [str(x) for x in estimates], "name"), one_axes(ax)
    samples = estimates[name].transpose(..., "approach").to_numpy()
    samples = samples.reshape(-1, samples.shape[-1])
    ends = interval(samples, level)
    grid = np.linspace(*_span(samples), 300)
    densities = [_smoothed(x, grid) for x in samples.T]
    top = np.max(densities)
    for i, approach in enumerate(estimates["approach"].to_numpy()):
        style = {"color": f"C{i}", "linestyle": ["-", "--", "-"][i % 3]}
        ax.plot(grid, densities[i], label=str(approach), zorder=3 - i % 3 // 2, **style)
        ax.plot(ends[1:, i], [-0.05 * top * (i + 1)] * 2, **style)
        ax.plot(ends[0, i], -0.05 * top * (i + 1), "o", color=f"C{i}", markersize=4)
    ax.set(xlabel=name, ylabel="Posterior density", xlim=grid[[0, -1]])
    ax.set_yticks([x for x in ax.get_yticks() if 0 <= x <= 1.05 * top])
    legend(ax, title=f"with {percent(level)} intervals", title_fontsize="small")
    return ax


def _span(samples: np.ndarray) -> tuple[float, float]:
    """A range that holds most of each column, and that one long tail does not stretch."""
    low, lower, upper, high = np.quantile(samples, [0.002, 0.25, 0.75, 0.998], axis=0)
    reach = 3 * (upper - lower)
    return np.maximum(low, lower - reach).min(), np.minimum(high, upper + reach).max()


def _smoothed(sample: np.ndarray, grid: np.ndarray) -> np.ndarray:
    spread = min(1, stats.iqr(sample, scale="normal") / sample.std())
    return stats.gaussian_kde(sample, spread * len(sample) ** -0.2)(grid)
