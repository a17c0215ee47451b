"""``plot_fit`` and ``plot_residuals``: how the model meets the measurements."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..._compat import Draws
from ...templates.labels import positions
from ...templates.multilevel import Multilevel
from .canvas import NAMED, dots, interval, legend, one_axes, panels, percent
from .measured import Measured, Rows, measured

_PANELS, _OVERLAID, _MOST_PANELS, _LAGS = 12, 6, 60, 30


def plot_fit(
    idata: Draws,
    template: Multilevel | None = None,
    table: Any = None,
    *,
    output: str | None = None,
    experiments: Any = None,
    along: Any = None,
    level: float = 0.9,
    draws: int = 100,
    ax: Any = None,
) -> Any:
    """Each experiment's measurements, with bands for the output and for a new measurement.

    Of more than 12 experiments it shows 12, from the best fitted to the worst. Without an ``along``
    column, all experiments stand side by side in one panel.

    Parameters
    ----------
    idata : InferenceData or DataTree
    template : Multilevel, optional
        Without it, the groups ``posterior_predictive`` and ``observed_data`` are used, and the last
        dimension runs along one experiment.
    table : DataFrame or Dataset, optional
        By default, the one that the template built. Rows without a measurement fill in the curves.
    output : str, optional
        Needed if there are several.
    experiments : list of labels, optional
    along : array_like, optional
        Without a template, the times or positions; by default the last dimension's coordinates.
    level : float
        The probability of the bands.
    draws : int
        A template's simulator runs so many times for each experiment shown, and four times for each
        if some must be chosen.
    ax : Axes or array of Axes, optional
        One for each experiment, or one in which up to six are overlaid.

    Returns
    -------
    Axes, or an array of them if there are several panels

    Examples
    --------
    >>> axes = pmm.plot_fit(idata, template, experiments=["B3", "B7"])  # doctest: +SKIP
    """
    source = measured(idata, template, table, output, along)
    rows = source.rows
    if rows.along is None:
        chosen = _chosen(source, experiments, len(rows.labels))
        return _side_by_side(one_axes(ax), source, chosen, level, draws)
    overlaid = isinstance(ax, Axes)
    room = _PANELS if ax is None else _OVERLAID if overlaid else np.size(ax)
    chosen = _chosen(source, experiments, room)
    if len(chosen) > _MOST_PANELS:
        raise ValueError(f"`experiments` has {len(chosen)} labels. Give at most {_MOST_PANELS}.")
    axes = np.repeat(ax, len(chosen)) if overlaid else panels(ax, len(chosen), sharex=True)
    kept = np.isin(rows.owners, chosen)
    outputs, new = source.predictions(kept, draws)
    bands = None if outputs is None else interval(outputs, level), interval(new, level)
    colours = overlaid and len(chosen) > 1
    for i, (panel, number) in enumerate(zip(axes, chosen, strict=True)):
        own, name = rows.owners[kept] == number, f"{rows.experiment} {rows.labels[number]}"
        inner, outer = (None if x is None else x[:, own] for x in bands)
        x, y = rows.x[kept][own], rows.y[kept][own]
        _one_experiment(panel, x, y, inner, outer, level, (f"C{i}", name) if colours else None)
        if not colours and len(rows.labels) > 1:
            panel.set_title(name, fontsize="medium")
    note = ""
    if experiments is None and len(chosen) < len(rows.labels):
        note = f"{len(chosen)} of {len(rows.labels)}, from the best fit to the worst"
    if ax is None and len(axes) > 1:
        figure = axes[0].figure
        figure.supxlabel(rows.along, fontsize="medium")
        figure.supylabel(rows.output, fontsize="medium")
        handles, _ = axes[0].get_legend_handles_labels()
        figure.legend(handles=handles, loc="outside upper center", ncols=3, title=note or None)
        return axes
    for panel in axes:
        panel.set(xlabel=rows.along, ylabel=rows.output)
    legend(axes[0], title=note or None, title_fontsize="small")
    return axes[0] if overlaid or len(axes) == 1 else axes


def _one_experiment(
    ax: Axes, x: Any, y: Any, inner: Any, outer: Any, level: float, own: tuple[str, str] | None
) -> None:
    colour, name = own or ("C0", None)
    labels: list[Any] = [name, None, None] if own else _labels(level)
    style = dots(4 * len(x))
    style.update(alpha=1, zorder=3, color=colour if own else "k")
    ax.plot(x, y, label=labels[0], **style)
    ax.plot(x, (outer if inner is None else inner)[0], color=colour, linewidth=1)
    for ends, alpha, label in (inner, 0.45, labels[1]), (outer, 0.18, labels[2]):
        if ends is not None and len(np.unique(x)) > 1:
            ax.fill_between(x, *ends[1:], color=colour, alpha=alpha, linewidth=0, label=label)
        elif ends is not None:
            ax.vlines(x[0], *ends[1:, 0], color=colour, alpha=alpha, linewidth=8, label=label)


def _labels(level: float) -> list[Any]:
    return ["measured", f"output, {percent(level)}", f"new measurement, {percent(level)}"]


def _side_by_side(ax: Axes, source: Measured, chosen: np.ndarray, level: float, draws: int) -> Axes:
    rows = source.rows
    kept = np.isin(rows.owners, chosen)
    numbers, firsts, owners = np.unique(rows.owners[kept], return_index=True, return_inverse=True)
    outputs, new = source.predictions(kept, draws)
    centres = interval(new if outputs is None else outputs, level)[0, firsts]
    # Noise-free specimens of equal conditions have one prediction, so they keep their order.
    order = np.arange(len(numbers)) if outputs is None else np.argsort(centres, kind="stable")
    places, labels = np.argsort(order) + 1, _labels(level)
    ax.plot(places[owners], rows.y[kept], color="k", label=labels[0], zorder=3, **dots(len(owners)))
    for x, alpha, label in (outputs, 0.6, labels[1]), (new, 0.2, labels[2]):
        if x is not None:
            _, lower, upper = interval(x[:, firsts], level)
            style: dict[str, Any] = {"color": "C0", "alpha": alpha, "linewidth": 0, "label": label}
            if len(numbers) <= NAMED:
                ax.bar(places, upper - lower, 0.6, lower, **style)
            else:
                ax.fill_between(places[order], lower[order], upper[order], step="mid", **style)
    ax.use_sticky_edges = False
    ax.set(xlabel=rows.experiment, ylabel=rows.output)
    if len(numbers) <= NAMED:
        names = [str(x) for x in rows.labels[numbers]]
        ax.set_xticks(places, names, rotation=90 * (sum(map(len, names)) > 50))
    elif outputs is not None:
        ax.set_xlabel(f"{rows.experiment}, ranked by predicted {rows.output}")
    legend(ax)
    return ax


def _chosen(source: Measured, experiments: Any, room: int) -> np.ndarray:
    """The numbers of the experiments to show."""
    rows = source.rows
    if experiments is not None:
        wanted = list(experiments) if np.ndim(experiments) else [experiments]
        if not wanted or (numbers := positions(wanted, rows.labels)).min() < 0:
            raise ValueError(
                f"`experiments` is {experiments!r}. Give labels of the {rows.experiment} column, "
                f"such as {rows.labels[:3].tolist()}."
            )
        return numbers
    if len(rows.labels) <= room:
        return np.arange(len(rows.labels))
    owners = rows.owners[~np.isnan(rows.y)]
    squares = np.nan_to_num(source.residuals(4)[1].mean(axis=0) ** 2, nan=np.inf)
    present = np.unique(owners)
    ranked = present[
        np.argsort(np.bincount(owners, squares)[present] / np.bincount(owners)[present])
    ]
    return ranked[np.unique(np.linspace(0, len(ranked) - 1, room).round().astype(int))]


def plot_residuals(
    idata: Draws,
    template: Multilevel | None = None,
    table: Any = None,
    *,
    output: str | None = None,
    along: Any = None,
    draws: int = 20,
    ax: Any = None,
) -> Any:
    """Residuals in units of the noise's sd, and their autocorrelation within experiments.

    Under correlated noise, the autocorrelation that the error model leaves is drawn too. Without
    an ``along`` column there is one panel, of the residuals against the output at one draw.

    Parameters
    ----------
    idata, template, table, output, along
        As for `plot_fit`. Without a template, the unit is the predictive sd.
    draws : int
        A template's simulator runs so many times for each experiment.
    ax : Axes or pair of Axes, optional
        A single one gets the residuals only.

    Returns
    -------
    Axes, or an array of two

    Examples
    --------
    >>> residuals, autocorrelation = pmm.plot_residuals(idata, template)  # doctest: +SKIP
    """
    source = measured(idata, template, table, output, along)
    rows, known = source.rows, ~np.isnan(source.rows.y)
    outputs, errors, white = source.residuals(draws if rows.along else 1)
    owners = rows.owners[known]
    series = rows.along is not None and np.bincount(owners).max() > 1
    axes = panels(ax, 2) if series and not isinstance(ax, Axes) else [one_axes(ax)]
    if rows.along:
        _scatter(axes[0], rows, owners, rows.x[known], np.nanmean(errors, axis=0))
    else:  # between posterior means, shrinkage would make a trend of its own
        _scatter(axes[0], rows, owners, outputs[-1], errors[-1])
    if len(axes) == 1:
        return axes[0]
    lags = np.arange(1, min(_LAGS, max(2, int(np.bincount(owners).max()) // 2)) + 1)
    pairs = np.array([np.sum(owners[lag:] == owners[:-lag]) for lag in lags])
    lags, panel = lags[pairs > 0], axes[1]
    reach = np.repeat(1.96 / np.sqrt(pairs[pairs > 0]), 2).clip(max=1)
    edges = (lags[:, None] + [-0.5, 0.5]).ravel()
    panel.fill_between(edges, -reach, reach, color="0.88", label="95% if independent")
    curves = {"residuals": errors}
    if not np.allclose(errors, white, equal_nan=True):
        curves["left by the error model"] = white
    for label, own in curves.items():
        panel.plot(lags, _autocorrelation(own, owners, lags), "o-", markersize=4, label=label)
    panel.axhline(0, color="k", linewidth=0.8)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set(xlabel=f"Lag, in measurements along {rows.along}", ylabel="Autocorrelation")
    legend(panel)
    return axes


def _scatter(ax: Axes, rows: Rows, owners: np.ndarray, x: np.ndarray, errors: np.ndarray) -> None:
    ax.axhspan(-2, 2, color="0.92", zorder=0)
    ax.axhline(0, color="k", linewidth=0.8)
    if rows.along and 1 < len(rows.labels) <= _OVERLAID:
        style = dots(len(x))
        style.update(linestyle="-", linewidth=0.6)
        for number in np.unique(owners):
            ax.plot(
                x[owners == number],
                errors[owners == number],
                label=str(rows.labels[number]),
                **style,
            )
        ax.set_ylim(top=ax.get_ylim()[1] + 0.25 * np.ptp(ax.get_ylim()))
        legend(ax, title=rows.experiment, title_fontsize="small", ncols=3, loc="upper center")
    else:
        ax.plot(x, errors, **dots(len(x)))
        if x.dtype.kind in "fiu" and len(x) >= 120:
            cuts = np.unique(np.quantile(x, np.linspace(0, 1, min(len(x) // 40, 25) + 1)[:-1]))
            bins = np.unique(np.searchsorted(cuts, x, side="right"), return_inverse=True)[1]
            means = [np.bincount(bins, a) / np.bincount(bins) for a in (x, errors)]
            ax.plot(*means, color="C1", label="local mean")
            legend(ax)
    ax.set(
        xlabel=rows.along or f"Predicted {rows.output}", ylabel=f"Residual of {rows.output}, in sds"
    )


def _autocorrelation(errors: np.ndarray, owners: np.ndarray, lags: np.ndarray) -> list[float]:
    """Pooled over experiments and draws (draws, rows), about zero and not about their means."""
    products = (
        (errors[:, lag:] * errors[:, :-lag])[:, owners[lag:] == owners[:-lag]] for lag in lags
    )
    return [np.nanmean(x) / np.nanmean(errors**2) for x in products]
