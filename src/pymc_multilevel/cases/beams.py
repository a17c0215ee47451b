"""The scatter of Young's modulus in 100 beams, from three-point bending (synthetic data).

The set-up is that of Nagel (2017), section 4.8.
"""

from argparse import Namespace
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.figure import Figure

import pymc_multilevel as pmm

from . import Outcome

TRUTH = {"E_mean": 15e9, "E_sd": 3e9}


def deflection(E: Any, F: Any, s: Any, L: float = 1.0, b: float = 0.1, h: float = 0.1) -> Any:
    """Simply supported beams loaded at midspan, for runs along the first axis."""
    near = np.minimum(s, L - s)
    return (F / (4 * E * b * h**3))[:, None] * near * (3 * L**2 - 4 * near**2)


def conditions(beams: int = 100) -> pd.DataFrame:
    rows = [range(1, beams + 1), [0.25, 0.5, 0.75]]
    return pd.MultiIndex.from_product(rows, names=["beam", "position"]).to_frame(index=False)


def template() -> "pmm.Multilevel":
    modulus = pmm.Population(
        pm.LogNormal, mean=pm.Uniform.dist(0, 100e9), sd=pm.Uniform.dist(0, 30e9)
    )
    return pmm.Multilevel(
        pmm.ForwardModel(deflection, vectorized=True),
        inputs={"E": modulus, "F": 30e3, "s": "position"},
        observed={"deflection": pmm.Noise(sigma=1e-4)},
        experiment="beam",
        along="position",
    )


def run(options: Namespace) -> Outcome:
    table, study = template().simulate(conditions(), TRUTH, random_seed=options.seed), template()
    idata = pm.sample(
        options.draws,
        chains=options.chains,
        model=study.build(table),
        nuts_sampler="nutpie",
        random_seed=options.seed,
    )
    findings = "The data were drawn with E_mean = 15 GPa and E_sd = 3 GPa."
    return Outcome(idata, list(TRUTH), study.forward.runs, _plot(idata, table), findings)


def _plot(idata: Any, table: pd.DataFrame) -> Figure:
    draws = az.extract(idata) / 1e9
    figure = Figure(figsize=(10, 4), layout="constrained")
    population, beams = figure.subplots(1, 2)
    population.plot(draws["E_mean"], draws["E_sd"], ".", alpha=0.2, label="Posterior draws")
    population.plot(*np.array(list(TRUTH.values())) / 1e9, "k*", markersize=12, label="Truth")
    population.set(xlabel="Mean of E (GPa)", ylabel="Standard deviation of E (GPa)")
    population.legend()
    true = table.groupby("beam")["E"].first() / 1e9
    beams.errorbar(true, draws["E"].mean("sample") - true, 2 * draws["E"].std("sample"), fmt=".")
    beams.axhline(0, color="k", linewidth=0.8)
    beams.set(xlabel="True E of each beam (GPa)", ylabel="Error of its estimate, with 2 sd (GPa)")
    return figure
