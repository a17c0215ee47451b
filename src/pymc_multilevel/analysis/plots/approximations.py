"""How good an approximation is: a surrogate, an emulated posterior, a kernel's bandwidth."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ..._compat import Draws
from ...forward.chaos import Chaos
from ...templates.draws import posterior_of
from .canvas import choose, dots, legend, one_axes

_BARS, _CURVES, _POINTS, _TRUSTED = 20, 8, 20_000, 20


def plot_validation(
    chaos: Chaos, x: Any, y: Any, *, output: int | None = None, ax: Any = None
) -> Axes:
    """A surrogate against runs that it was not fitted to, with its error on them.

    Parameters
    ----------
    chaos : Chaos
    x, y : array_like or DataFrame
        The runs, as for `fit_chaos`. Failed ones are left out.
    output : int, optional
        The position of one output; by default all are drawn together.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = pmm.plot_validation(chaos, x_held_back, y_held_back)  # doctest: +SKIP
    """
    name, runs, surrogate = (
        getattr(y, "name", None) or "output",
        np.asarray(y, float),
        _is(chaos)(x),
    )
    if runs.shape != np.shape(surrogate) or runs.ndim != 1 + len(chaos.output_shape):
        raise ValueError(
            f"`y` has shape {runs.shape}, but the surrogate gives {np.shape(surrogate)} at `x`. "
            "Give one row for each run."
        )
    runs, surrogate, loo = (
        runs.reshape(len(runs), -1),
        surrogate.reshape(len(runs), -1),
        chaos.loo_error,
    )
    if output is not None:
        if output not in range(runs.shape[1]):
            raise ValueError(f"`output` is {output!r}. Give a position below {runs.shape[1]}.")
        name = y.columns[output] if isinstance(y, pd.DataFrame) else f"output {output}"
        runs, surrogate = runs[:, [output]], surrogate[:, [output]]
        loo = np.ravel(chaos.loo_errors)[output]
    answered = np.isfinite(runs).all(axis=1)
    runs, surrogate, ax = runs[answered], surrogate[answered], one_axes(ax, 4.6)
    error = ((surrogate - runs) ** 2).mean(axis=0).sum() / runs.var(axis=0).sum()
    # Of very many points, the worst are kept along with a random share of the rest.
    worst = np.argsort(-np.abs(surrogate - runs), axis=None)
    rest = np.random.default_rng(0).permutation(worst[_POINTS // 100 :])[:_POINTS]
    shown = np.append(worst[: _POINTS // 100], rest)
    ax.plot(runs.flat[shown], surrogate.flat[shown], **dots(len(shown)))
    ax.axline((runs.mean(),) * 2, slope=1, color="k", linewidth=0.8)
    ax.set(xlabel=f"Simulated {name}", ylabel=f"Surrogate of {name}")
    text = f"Error over variance\non these {len(runs)} runs: {error:.2g}\nleave-one-out: {loo:.2g}"
    ax.text(0.03, 0.97, text, transform=ax.transAxes, va="top", fontsize="small")
    return ax


def plot_sobol(chaos: Chaos, along: Any = None, *, ax: Any = None) -> Axes:
    """First-order and total Sobol indices, of the 20 inputs that matter most.

    Parameters
    ----------
    chaos : Chaos
    along : array_like of shape (outputs,), optional
        The times or positions of several outputs. With it, the total indices of up to eight inputs
        are curves; without it, the outputs are aggregated.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import numpy as np, pymc_multilevel as pmm
    >>> from matplotlib.figure import Figure
    >>> from scipy import stats
    >>> x = np.random.default_rng(1).normal(size=(30, 2))
    >>> chaos = pmm.fit_chaos(x, x @ [1, 2], {"a": stats.norm(), "b": stats.norm()})
    >>> ax = pmm.plot_sobol(chaos, ax=Figure().subplots())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['b', 'a']
    """
    overall = _is(chaos).sobol(aggregate=True)[["first", "total"]].to_dataframe()
    ranked = overall.sort_values("total", ascending=False)
    if along is not None:
        if not chaos.output_shape or np.shape(along) != chaos.output_shape:
            raise ValueError(
                f"`along` has shape {np.shape(along)}, but the outputs have {chaos.output_shape}."
            )
        ax, totals, shown = one_axes(ax), chaos.sobol()["total"], ranked.index[:_CURVES]
        for name in shown:
            ax.plot(along, totals.sel(input=name), label=name)
        ax.set(xlabel=getattr(along, "name", None) or "position", ylabel="Total Sobol index")
        ax.set_ylim(bottom=0)
        legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    else:
        shown, places = ranked.index[:_BARS], np.arange(min(len(ranked), _BARS))
        ax = one_axes(ax, max(2.5, 1 + 0.3 * len(shown)))
        ax.barh(places, ranked.loc[shown, "total"], color="C0", alpha=0.35, label="total")
        ax.barh(places, ranked.loc[shown, "first"], 0.45, color="C0", label="first order")
        ax.set_yticks(places, shown)
        ax.set(xlabel="Sobol index", ylim=(len(shown) - 0.4, -0.6))
        legend(ax, loc="lower right")
    if len(shown) < len(ranked):
        ax.set_title(f"The largest {len(shown)} of {len(ranked)} inputs", fontsize="medium")
    return ax


def plot_emulation(idata: Draws, *, ax: Any = None) -> Axes:
    """The error that `sample_emulated` measured in each round, against the runs made by then.

    Parameters
    ----------
    idata : InferenceData or DataTree
        Its result, or that of its `FidelityError`.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = pmm.plot_emulation(pmm.sample_emulated(model=model))  # doctest: +SKIP
    """
    attrs = posterior_of(idata).attrs
    if not np.size(attrs.get("error_by_round", [])):
        raise ValueError("These draws have no rounds of emulation. Pass those of sample_emulated.")
    runs, errors = np.atleast_1d(attrs["runs_by_round"], attrs["error_by_round"])
    tolerance, ax = attrs["emulation_tolerance"], one_axes(ax)
    # An exact emulator and one that fails are both drawn at the edge of the axis.
    least, most = 1e-5 * tolerance, 1e5 * tolerance
    shown = np.nan_to_num(errors, nan=most).clip(least, most)
    ax.plot(runs, shown, "o-", label="measured in each round")
    for number, (x, y, error) in enumerate(zip(runs, shown, errors, strict=True), start=1):
        text = f"{number}" if y == error else f"{number}: {error:.1g}"
        ax.annotate(text, (x, y), (5, 5), textcoords="offset points", fontsize="small")
    bound = np.clip(attrs["emulation_error_bound"], least, most)
    ax.plot(runs[-1], bound, "k_", markersize=14, label="95% bound of the last")
    ax.axhline(tolerance, color="C3", linestyle="--", label="tolerance")
    ax.set(xlabel="Simulator runs", ylabel="Emulation error, in posterior sds", yscale="log")
    ax.set(
        xlim=(0, 1.15 * runs.max()),
        ylim=(min(*shown, tolerance) / 3, 3 * max(*shown, bound, tolerance)),
    )
    legend(ax, loc="lower left")
    return ax


def plot_bandwidth(sweep: pd.DataFrame, name: str | None = None, *, ax: Any = None) -> Axes:
    """A KDE likelihood's error, or a variable's posterior, against the bandwidth.

    Parameters
    ----------
    sweep : DataFrame
        The result of `sweep_bandwidth`. With several outputs, the first one's bandwidth is shown.
    name : str, optional
        Draw this variable's posterior mean and sd in place of the error.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = pmm.plot_bandwidth(pmm.sweep_bandwidth(idata, model))  # doctest: +SKIP
    """
    if not isinstance(sweep, pd.DataFrame) or "scatter" not in sweep:
        raise TypeError("The first argument must be the result of pmm.sweep_bandwidth.")
    sweep = sweep.set_axis([np.ravel(h)[0] for h in sweep.index]).sort_index()
    sweep, ax = sweep.replace(np.inf, np.nan), one_axes(ax)
    if name is None:
        ax.plot(sweep["error"], "o-", label="error")
        ax.plot(sweep["scatter"], "o--", markersize=4, label="part due to the choice of points")
        ax.set(ylabel="Error of the log-likelihood (sd)", yscale="log")
    else:
        names = [x.removesuffix("_mean") for x in sweep if x.endswith("_mean")]
        name, trusted = choose(name, names, "name"), sweep["effective_draws"] >= _TRUSTED
        parts = {"mean ± sd": sweep[trusted], "too few draws to tell": sweep[~trusted]}
        for (label, part), colour in zip(parts.items(), ["C0", "0.7"], strict=True):
            if len(part):
                mean, sd = part[f"{name}_mean"], part[f"{name}_sd"]
                ax.errorbar(part.index, mean, sd, fmt="o", color=colour, capsize=3, label=label)
        ax.set(ylabel=name)
    if sweep["error"].notna().any():
        ax.axvline(sweep["error"].idxmin(), color="k", linestyle=":", label="least error")
    ax.set(xlabel="Bandwidth", xscale="log")
    legend(ax)
    return ax


def _is(chaos: Any) -> Chaos:
    if not isinstance(chaos, Chaos):
        raise TypeError("The first argument must be the result of pmm.fit_chaos.")
    return chaos
