"""The scatter of Young's modulus in 100 beams, from three-point bending (synthetic data).

The set-up and the four studies are those of Nagel (2017), section 4.8.
"""

from argparse import ArgumentParser, Namespace
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.figure import Figure

import pymc_multilevel as pmm

from . import Outcome

TRUTH = {"E_mean": 15e9, "E_sd": 3e9}
UNCERTAIN_LOAD = pmm.Population(pm.Normal, mu=30e3, sigma=3e3)


def deflection(E: Any, F: Any, s: Any, L: float = 1.0, b: float = 0.1, h: float = 0.1) -> Any:
    """Simply supported beams loaded at midspan, for runs along the first axis."""
    near = np.minimum(s, L - s)
    return (F / (4 * E * b * h**3))[:, None] * near * (3 * L**2 - 4 * near**2)


def conditions(beams: int = 100) -> pd.DataFrame:
    rows = [range(1, beams + 1), [0.25, 0.5, 0.75]]
    return pd.MultiIndex.from_product(rows, names=["beam", "position"]).to_frame(index=False)


def template(load: Any = 30e3, sigma: Any = 1e-4) -> "pmm.Multilevel":
    modulus = pmm.Population(
        pm.LogNormal, mean=pm.Uniform.dist(0, 100e9), sd=pm.Uniform.dist(0, 30e9)
    )
    return pmm.Multilevel(
        pmm.ForwardModel(deflection, vectorized=True),
        inputs={"E": modulus, "F": load, "s": "position"},
        observed={"deflection": pmm.Noise(sigma=sigma)},
        experiment="beam",
        along="position",
    )


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--study",
        choices=list(_STUDIES),
        default="scatter",
        help="the population alone, with unknown noise, with uncertain loads, or one poorly "
        "measured beam",
    )
    parser.add_argument("--beams", type=int, help="100 by default, and 50 for uncertain loads")


def run(options: Namespace) -> Outcome:
    study = getattr(options, "study", "scatter")
    count = getattr(options, "beams", None) or (50 if study == "loads" else 100)
    sampling = {
        "draws": options.draws,
        "chains": options.chains,
        "nuts_sampler": "nutpie",
        "random_seed": options.seed,
    }
    return _STUDIES[study](conditions(count), sampling)


def _scatter(plan: pd.DataFrame, sampling: dict[str, Any]) -> Outcome:
    """Probabilistic inversion (4.8.2)."""
    table, study = template().simulate(plan, TRUTH, sampling["random_seed"]), template()
    idata = pm.sample(model=study.build(table), **sampling)
    findings = "The data were drawn with E_mean = 15 GPa and E_sd = 3 GPa."
    return Outcome(idata, list(TRUTH), study.forward.runs, _plot(idata, table), findings)


def _noise(plan: pd.DataFrame, sampling: dict[str, Any]) -> Outcome:
    """Residual calibration (4.8.3)."""
    table = template().simulate(plan, TRUTH, sampling["random_seed"])
    study = template(sigma=pm.Uniform.dist(0, 5e-4))
    idata = pm.sample(model=study.build(table), **sampling)
    sigma = {"Posterior": 1e3 * idata["posterior"]["deflection_sigma"]}
    figure = _densities(sigma, 0.1, "Standard deviation of the noise (mm)")
    findings = "The data were drawn with E_mean = 15 GPa, E_sd = 3 GPa and noise of 0.1 mm."
    return Outcome(idata, [*TRUTH, "deflection_sigma"], study.forward.runs, figure, findings)


def _loads(plan: pd.DataFrame, sampling: dict[str, Any]) -> Outcome:
    """Uncertain conditions (4.8.4)."""
    table = template(UNCERTAIN_LOAD).simulate(plan, TRUTH, sampling["random_seed"])
    studies = {
        "Loads uncertain": template(UNCERTAIN_LOAD),
        "Loads known": template("F"),
        "Loads taken as nominal": template(),
    }
    fits = {name: pm.sample(model=x.build(table), **sampling) for name, x in studies.items()}
    sds = {name: idata["posterior"]["E_sd"] / 1e9 for name, idata in fits.items()}
    scatter = table.groupby("beam")["E"].first().std() / 1e9
    figure = _densities(
        sds, scatter, "Standard deviation of E (GPa); the truth is that of these beams"
    )
    runs = sum(study.forward.runs for study in studies.values())
    return Outcome(fits["Loads uncertain"], list(TRUTH), runs, figure, _compare("E_sd", sds))


def _borrowing(plan: pd.DataFrame, sampling: dict[str, Any]) -> Outcome:
    """Borrowing strength for the first beam, whose gauges are ten times as noisy (4.8.5)."""
    plan = plan.assign(sigma=np.where(plan["beam"] == 1, 1e-3, 1e-4))
    table = template(sigma="sigma").simulate(plan, TRUTH, sampling["random_seed"])
    study = template(sigma="sigma")
    draws = study.borrow_strength(table, 1, target_accept=0.95, **sampling)
    moduli = {str(name): draws["E"].sel(approach=name) / 1e9 for name in draws["approach"].values}
    figure = _densities(moduli, table["E"].iloc[0] / 1e9, "E of the first beam (GPa)")
    findings = f"{_compare('E', moduli)}\nIts true value is {table['E'].iloc[0] / 1e9:.2f} GPa."
    return Outcome(draws, ["E"], study.forward.runs, figure, findings)


_STUDIES = {"scatter": _scatter, "noise": _noise, "loads": _loads, "borrowing": _borrowing}


def _compare(variable: str, draws: dict[str, Any]) -> str:
    return "\n".join(
        f"{name:<24}{variable} = {float(x.mean()):.2f} GPa (sd {float(x.std()):.2f})"
        for name, x in draws.items()
    )


def _densities(draws: dict[str, Any], truth: float, label: str) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, values = figure.subplots(), [x.to_numpy().ravel() for x in draws.values()]
    low, high = np.quantile(np.concatenate(values), [0.0005, 0.998])
    edges = np.linspace(low, high, 30).tolist()
    for name, own in zip(draws, values, strict=True):
        axes.hist(own, edges, density=True, histtype="step", linewidth=1.5, label=name)
    axes.axvline(truth, color="k", linestyle=":", label="Truth")
    axes.set(xlabel=label, ylabel="Posterior density")
    axes.legend()
    return figure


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
