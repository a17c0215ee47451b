"""The strength of masonry from that of its bricks and mortar, and its 5% quantile (real data).

A wall's strength is k * brick**alpha * mortar**(1 - alpha), with lognormal components (Nagel 2017,
chapter 7). The walls of batch 5 are held back, and predicted.
"""

from argparse import Namespace
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.figure import Figure

import pymc_multilevel as pmm

from . import Outcome

COEFFICIENTS = {"k": pm.Uniform.dist(0, 1), "alpha": pm.Uniform.dist(0.5, 1)}


def medians(k: Any, alpha: Any, brick_mu: Any, mortar_mu: Any) -> dict[str, Any]:
    wall = k * np.exp(alpha * brick_mu + (1 - alpha) * mortar_mu)
    return {"wall": wall, "brick": np.exp(brick_mu), "mortar": np.exp(mortar_mu)}


def wall_sigma(alpha: Any, brick_sigma: Any, mortar_sigma: Any) -> Any:
    return ((alpha * brick_sigma) ** 2 + ((1 - alpha) * mortar_sigma) ** 2) ** 0.5


def load() -> pd.DataFrame:
    """The tests, with the mean and the sample sd of the logs of each batch's components."""
    with (files(__package__) / "data" / "masonry.csv").open() as file:
        table = pd.read_csv(file)
    for name in ("brick", "mortar"):
        logs = np.log(table[name]).groupby(table["batch"])
        table[f"{name}_mu"], table[f"{name}_sigma"] = logs.transform("mean"), logs.transform("std")
    return table


def known_components() -> "pmm.Multilevel":
    """The components' distributions are taken from their samples (equation 7.5)."""

    def sigma(rows: pd.DataFrame, alpha: Any) -> Any:
        return wall_sigma(alpha, rows["brick_sigma"].to_numpy(), rows["mortar_sigma"].to_numpy())

    return pmm.Multilevel(
        pmm.ForwardModel(medians, vectorized=True),
        inputs=COEFFICIENTS | {"brick_mu": "brick_mu", "mortar_mu": "mortar_mu"},
        observed={"wall": pmm.Noise(sigma, log=True)},
        experiment="batch",
    )


def unknown_components() -> "pmm.Multilevel":
    """The components' distributions are inferred along with the coefficients (equation 7.7)."""

    def sigma(rows: pd.DataFrame, alpha: Any, brick_sigma: Any, mortar_sigma: Any) -> Any:
        return wall_sigma(alpha, brick_sigma, mortar_sigma)[rows["batch"].cat.codes.to_numpy()]

    mu = pmm.Population(pm.Uniform, lower=1, upper=5)
    component = pmm.Noise(pmm.Population(pm.Uniform, lower=0, upper=0.5), log=True)
    return pmm.Multilevel(
        pmm.ForwardModel(medians, vectorized=True),
        inputs=COEFFICIENTS | {"brick_mu": mu, "mortar_mu": mu},
        observed={"brick": component, "mortar": component, "wall": pmm.Noise(sigma, log=True)},
        experiment="batch",
    )


def run(options: Namespace) -> Outcome:
    table = load()
    last = table[table["batch"] == 5]
    studies = {
        "Known components, batches 1 and 2": (known_components(), table[table["batch"] <= 2]),
        "Unknown components, batches 1 to 4": (
            unknown_components(),
            table.assign(wall=table["wall"].mask(table["batch"] == 5)),
        ),
    }
    fits, walls, findings = {}, {}, []
    for name, (study, data) in studies.items():
        idata = fits[name] = pm.sample(
            options.draws,
            chains=options.chains,
            model=study.build(data),
            nuts_sampler="nutpie",
            target_accept=0.95,
            random_seed=options.seed,
        )
        predicted = study.predict(idata, last, noise=True, random_seed=options.seed)
        walls[name] = predicted["wall"].to_numpy().ravel()
        k, alpha = idata["posterior"]["k"], idata["posterior"]["alpha"]
        strength = np.quantile(walls[name], 0.05)
        findings.append(
            f"{name}: k = {float(k.mean()):.4f} (sd {float(k.std()):.4f}), alpha = "
            f"{float(alpha.mean()):.3f} (sd {float(alpha.std()):.3f}).\n"
            f"  The characteristic strength (5% quantile) of batch 5 is {strength:.2f} MPa; "
            f"{(last['wall'] < strength).sum()} of its {last['wall'].count()} walls are weaker.\n"
            f"  Their predicted mean is {walls[name].mean():.2f} MPa, and the measured one "
            f"{last['wall'].mean():.2f} MPa."
        )
    runs = sum(study.forward.runs for study, _ in studies.values())
    figure = _plot(fits, walls, last["wall"].dropna())
    return Outcome(idata, list(COEFFICIENTS), runs, figure, "\n".join(findings))


def _plot(fits: dict[str, Any], walls: dict[str, np.ndarray], measured: pd.Series) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    *panels, strength = figure.subplots(1, 3, width_ratios=[1, 1, 1.4])
    style: dict[str, Any] = {"density": True, "histtype": "step", "linewidth": 1.5}
    for i, (name, idata) in enumerate(fits.items()):
        for axes, variable in zip(panels, COEFFICIENTS, strict=True):
            axes.hist(idata["posterior"][variable].to_numpy().ravel(), 30, **style)
            axes.set(xlabel=variable)
        strength.hist(walls[name], np.linspace(3, 9, 80), label=name, **style)
        strength.axvline(np.quantile(walls[name], 0.05), color=f"C{i}", linestyle=":")
    strength.plot(
        measured, 0 * measured + 0.04, "k|", markersize=12, label="Measured walls of batch 5"
    )
    strength.set(xlabel="Batch 5 (MPa), with 5% quantiles")
    panels[0].set(ylabel="Density")
    figure.legend(loc="outside upper center", ncols=3)
    return figure
