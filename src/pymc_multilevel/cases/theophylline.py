"""Theophylline in 12 subjects: a shared constant and two inputs that vary (real data).

The data are from a study by R. Upton, reported by Boeckmann, Sheiner and Beal (1994), as
distributed in R's ``datasets`` package.
"""

from argparse import Namespace
from importlib.resources import files
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.figure import Figure

import pymc_multilevel as pmm

from . import Outcome


def concentration(ke: Any, ka: Any, Cl: Any, dose: Any, t: Any) -> np.ndarray:
    """One compartment with first-order absorption, for runs along the first axis."""
    scale = dose * ke * ka / (Cl * (ka - ke))
    return scale[:, None] * (np.exp(-ke[:, None] * t) - np.exp(-ka[:, None] * t))


def load() -> pd.DataFrame:
    with (files(__package__) / "data" / "theophylline.csv").open() as file:
        return pd.read_csv(file)


def template() -> "pmm.Multilevel":
    def lognormal(median: float) -> "pmm.Population":
        mu = pm.Normal.dist(np.log(median), 1)
        return pmm.Population(pm.LogNormal, mu=mu, sigma=pm.HalfNormal.dist(1))

    return pmm.Multilevel(
        pmm.ForwardModel(concentration, vectorized=True),
        inputs={
            "ke": pm.LogNormal.dist(np.log(0.1), 1),
            "ka": lognormal(1.5),
            "Cl": lognormal(0.04),
            "dose": "dose_mg_per_kg",
            "t": "time_h",
        },
        observed={"conc_mg_per_l": pmm.Noise(sigma=pm.HalfNormal.dist(1))},
        experiment="subject",
        along="time_h",
    )


def run(options: Namespace) -> Outcome:
    table, study = load(), template()
    idata = pm.sample(
        options.draws,
        chains=options.chains,
        model=study.build(table),
        nuts_sampler="nutpie",
        random_seed=options.seed,
    )
    variables = ["ke", "ka_mu", "ka_sigma", "Cl_mu", "Cl_sigma", "conc_mg_per_l_sigma"]
    return Outcome(idata, variables, study.forward.runs, _plot(idata, table))


def _plot(idata: Any, table: pd.DataFrame) -> Figure:
    draws, hours = az.extract(idata), np.linspace(0, 25, 200)
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels = figure.subplots(3, 4, sharex=True, sharey=True).flat
    for axes, (subject, rows) in zip(panels, table.groupby("subject"), strict=True):
        own = draws.sel(subject=subject)
        ke, ka, Cl = (own[name].to_numpy() for name in ("ke", "ka", "Cl"))
        curves = concentration(ke, ka, Cl, rows["dose_mg_per_kg"].iloc[0], hours)
        axes.fill_between(hours, *np.quantile(curves, [0.05, 0.95], axis=0), alpha=0.4)
        axes.plot(rows["time_h"], rows["conc_mg_per_l"], "k.")
        axes.set_title(f"Subject {subject}", fontsize=10)
    figure.suptitle("Theophylline: measurements, and the 90% band of each subject's curve")
    figure.supxlabel("Time (h)")
    figure.supylabel("Concentration (mg/l)")
    return figure
