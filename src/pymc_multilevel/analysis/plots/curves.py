"""Uncertain curves: a probability box, a discrepancy, and the marginals of a spectral fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from matplotlib.axes import Axes

from ..._compat import Draws, group
from ...distributions.discrepancy import Discrepancy
from ...distributions.noise import Noise
from ...templates import draws
from ...templates.multilevel import Multilevel
from ..propagation import Propagated
from .canvas import band, choose, legend, one_axes, panels, percent


def plot_box(
    propagated: Propagated, values: Any = None, *, level: float = 0.9, ax: Any = None
) -> Axes:
    """A probability box. Its slope shows the variability, and its width the ignorance.

    Parameters
    ----------
    propagated : Propagated
        The result of `propagate`.
    values, level
        As for `Propagated.box`.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = pmm.plot_box(pmm.propagate("E", idata, template))  # doctest: +SKIP
    """
    if not isinstance(propagated, Propagated):
        raise TypeError("The first argument must be the result of pmm.propagate.")
    box, ax = propagated.box(values, level=level), one_axes(ax)
    (line,) = ax.plot(box["value"], box["predictive"], label="predictive")
    shade: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
    label = f"{percent(level)} credible bounds"
    ax.fill_between(box["value"], box["lower"], box["upper"], label=label, **shade)
    ax.set(xlabel=propagated.name, ylabel="Probability of at most this value", ylim=(0, 1))
    ax.margins(x=0)
    legend(ax, loc="lower right")
    return ax


def plot_discrepancy(
    idata: Draws,
    source: Multilevel | Noise | Discrepancy,
    output: str | None = None,
    *,
    level: float = 0.9,
    ax: Any = None,
) -> Axes:
    """What the simulator gets systematically wrong, over the discrepancy's domain. Nothing is run.

    Parameters
    ----------
    idata : InferenceData or DataTree
    source : Multilevel, Noise, Legendre or GaussianProcess
        The template, or what the hand-written model called.
    output : str, optional
        The name that it was called with, if there are several.
    level : float
        The probability of the band.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = pmm.plot_discrepancy(idata, template)  # doctest: +SKIP
    """
    posterior, along, logs = draws.thinned(draws.posterior_of(idata), 1000), "position", False
    names, suffix = [str(x) for x in posterior if posterior[x].ndim == 3], "_discrepancy"
    if isinstance(source, Multilevel | Noise):
        outputs = [x.removesuffix(suffix) for x in names if x.endswith(suffix)]
        if not outputs:
            raise ValueError(
                "The posterior has no discrepancy. Fit one with Noise(discrepancy=...)."
            )
        output = choose(output, outputs, "output")
        noise: Any = source.observed[output] if isinstance(source, Multilevel) else source
        along = source.along[0] if isinstance(source, Multilevel) else along
        name, source, logs = output + suffix, noise.discrepancy, noise.log
    else:
        name = output = choose(output, names, "output")
    if not isinstance(source, Discrepancy):
        raise TypeError("`source` must be the template, Noise or discrepancy that was fitted.")
    if (domain := source.domain) is None:
        if "constant_data" not in idata or f"{name}_domain" not in idata["constant_data"]:
            raise ValueError(
                f"The draws lack '{name}_domain' in their constant_data. Give the discrepancy the "
                "`domain=` that it was fitted on."
            )
        domain = group(idata, "constant_data")[f"{name}_domain"].to_numpy()
    grid = np.linspace(domain[0], domain[1], 300)
    with pm.Model(model=None) as model:
        curve = source(name, grid, domain)
    values = {x: draws.carry(posterior, model, x) for x in draws.parents([curve], model)}
    ax = one_axes(ax)
    band(ax, grid, draws.evaluate([curve], values)[0], level, "median")
    ax.axhline(0, color="k", linewidth=0.8)
    ax.set(xlabel=along, ylabel=f"Discrepancy of {'ln ' * logs}{output}", xlim=grid[[0, -1]])
    legend(ax)
    return ax


def plot_marginals(fit: Any, names: Sequence[str] | str | None = None, *, ax: Any = None) -> Any:
    """The marginal densities of a spectral fit, from its coefficients. Nothing is run.

    Parameters
    ----------
    fit : Fit
        The result of `fit_spectral`.
    names : list of str, optional
        Variables, or elements such as ``"k[0]"``; by default all.
    ax : Axes or array of Axes, optional
        One for each element.

    Returns
    -------
    Axes, or an array of them if there are several elements

    Examples
    --------
    >>> axes = pmm.plot_marginals(pmm.fit_spectral(model=model))  # doctest: +SKIP
    """
    if not hasattr(fit, "marginal"):
        raise TypeError(
            "Only the result of pmm.fit_spectral has marginal densities. For another fit, give "
            "fit.sample(4000) to ArviZ."
        )
    table = fit.summary().loc[fit.covariance.index]
    members: dict[str, list[str]] = {}
    for label in table.index:
        members.setdefault(label.partition("[")[0], []).append(label)
    members |= {label: [label] for label in table.index}
    wanted = table.index if names is None else np.atleast_1d(names).tolist()
    labels = [x for name in wanted for x in members[choose(name, list(members), "names")]]
    axes = panels(ax, len(labels))
    for panel, label in zip(axes, labels, strict=True):
        density, (mean, sd) = fit.marginal(label), table.loc[label, ["mean", "sd"]]
        wide = np.linspace(mean - 8 * sd, mean + 8 * sd, 161)
        seen = np.flatnonzero((rough := density(wide)) > 0.003 * rough.max())
        grid = np.linspace(wide[max(seen[0] - 1, 0)], wide[min(seen[-1] + 1, 160)], 200)
        (line,) = panel.plot(grid, values := density(grid))
        panel.fill_between(grid, values, color=line.get_color(), alpha=0.15, linewidth=0)
        panel.set(xlabel=label)
        panel.margins(x=0)
        panel.set_ylim(0, 1.05 * panel.dataLim.ymax)
        if (place := panel.get_subplotspec()) is None or place.is_first_col():
            panel.set_ylabel("Posterior density")
    return axes[0] if len(axes) == 1 else axes
