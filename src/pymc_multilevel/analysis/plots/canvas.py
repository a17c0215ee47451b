"""What the plots share: axes, bands, and choosing among names."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ...numerics.nested import interval_levels
from ...simulation.signature import suggest
from ..statistic import checked_level

#: Up to so many specimens are named on an axis.
NAMED = 30


def one_axes(ax: Any, height: float = 4.0) -> Axes:
    """The given axes, or those of a new figure."""
    if ax is None:
        return _figure(6.4, height).subplots()
    if np.size(ax) != 1:
        raise ValueError(f"`ax` holds {np.size(ax)} axes, but this plot takes one.")
    return panels(ax, 1)[0]


def panels(ax: Any, count: int, **options: Any) -> np.ndarray:
    """A flat array of ``count`` axes: the first of those given, or a grid in a new figure."""
    if ax is None:
        rows = math.ceil(count / 4)
        columns = math.ceil(count / rows)
        figure = _figure(min(11, 2 + 4 * columns), 3.8 if rows == 1 else 0.6 + 2.2 * rows)
        grid = figure.subplots(rows, columns, squeeze=False, **options).ravel()
        for i in range(count, len(grid)):
            grid[i].remove()
            grid[i - columns].tick_params(labelbottom=True)
        return grid[:count]
    given = np.ravel(np.asarray(ax, object))
    if not all(isinstance(x, Axes) for x in given):
        raise TypeError(f"`ax` is {ax!r}. Give Matplotlib axes, as plt.subplots()[1] is.")
    if len(given) < count:
        raise ValueError(f"`ax` holds {len(given)} axes, but this plot needs {count}.")
    return given[:count]


def _figure(width: float, height: float) -> Any:
    from matplotlib import pyplot  # it picks a backend, which those who pass axes do not need

    return pyplot.figure(figsize=(width, height), layout="constrained")


def interval(draws: np.ndarray, level: float) -> np.ndarray:
    """The median and the ends of a central interval over the first axis, without failed runs."""
    quantile = np.nanquantile if np.isnan(draws).any() else np.quantile
    return quantile(draws, interval_levels(checked_level(level)), axis=0)


def band(ax: Axes, x: np.ndarray, curves: np.ndarray, level: float, label: str) -> None:
    """The median of curves (draws, points), in a band."""
    median, lower, upper = interval(curves, level)
    (line,) = ax.plot(x, median, label=label)
    shade: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
    ax.fill_between(x, lower, upper, label=f"{percent(level)} band", **shade)


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def dots(count: int) -> dict[str, Any]:
    """A style of markers that stays readable for so many points."""
    size, alpha = np.clip([45 / count**0.5, 25 / count**0.5], [1.8, 0.2], [5, 1]).tolist()
    style = {"marker": "o", "linestyle": "", "markeredgewidth": 0, "markersize": size}
    return style | {"alpha": alpha, "rasterized": count > 2000}


def legend(ax: Axes, **options: Any) -> None:
    """A legend whose markers can be seen, however small they are in the plot."""
    for handle in ax.legend(fontsize="small", **options).legend_handles:
        if isinstance(handle, Line2D):
            handle.set(markersize=5, alpha=1)


def choose(name: Any, names: Sequence[str], argument: str) -> str:
    """The given name, or the only one that there is."""
    if name is None and len(names) == 1:
        return names[0]
    if not names:
        raise ValueError(
            f"This plot has nothing to show: there is no variable of the kind that `{argument}` "
            "names. Check that the model and the draws belong together."
        )
    if name is None:
        raise ValueError(f"Choose one of {list(names)} with `{argument}`.")
    if name not in names:
        raise ValueError(f"`{argument}` is {name!r}. " + suggest(str(name), names, "choices"))
    return name
