"""Differences against independent answers: a native model, nlme, quadrature, NIST, posteriordb.

python benchmarks/accuracy.py --data FOLDER [theophylline beams nist lynx]
"""

import argparse
import json
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats
from scipy.integrate import solve_ivp

import problems
import pymc_multilevel as pmm
from pymc_multilevel.cases import theophylline as case

OPTIONS = {"nuts_sampler": "nutpie", "cores": 1, "random_seed": 1, "progressbar": False}


def estimate(draws):
    """The mean, the sd and the mean's Monte Carlo error, of (chain, draw) values."""
    draws = np.asarray(draws)
    return draws.mean(), draws.std(), draws.std() / np.sqrt(az.ess(draws, method="mean"))


def theophylline(data):
    def native(ke, ka, Cl, dose, t):
        shape = pt.exp(-ke * t) - pt.exp(-ka[:, None] * t)
        return (dose * ke * ka / (Cl * (ka - ke)))[:, None] * shape

    ours = pm.sample(model=case.template().build(case.load()), **OPTIONS, chains=4)["posterior"]
    theirs = pm.sample(model=problems.theophylline(data, lambda *_: native), **OPTIONS, chains=4)
    nlme = {"ke": np.exp(-2.455), "ka_mu": 0.466, "ka_sigma": 0.644, "Cl_mu": -3.227}
    for name, published in (nlme | {"Cl_sigma": 0.167, "sigma": 0.709}).items():
        mean, sd, error = estimate(ours[name if name != "sigma" else "conc_mg_per_l_sigma"])
        other, _, other_error = estimate(theirs["posterior"][name])
        errors, sds = (mean - other) / np.hypot(error, other_error), (mean - published) / sd
        print(f"  {name:9}{mean:8.4f}; native {errors:5.1f} Monte Carlo errors; nlme {sds:5.2f} sd")


def beams(data):
    model = problems.beams(data)
    posterior = pm.sample(model=model, **OPTIONS, chains=4)["posterior"]
    v, unit = (
        model.rvs_to_values[model["v"]].data,
        problems.deflection(np.ones(1), np.array([0.25, 0.5, 0.75]))[0],
    )
    # Each beam's likelihood is normal in 1 / E, so Gauss-Hermite quadrature integrates E out.
    nodes, weights = special.roots_hermitenorm(15)
    E = 1 / (v @ unit / (unit @ unit) + nodes[:, None] * 1e-4 / np.linalg.norm(unit))
    mean, sd = np.meshgrid(np.linspace(13e9, 17e9, 61), np.linspace(1.6e9, 4.2e9, 61))
    variance = np.log1p((sd / mean) ** 2)[..., None, None]
    population = stats.lognorm(variance**0.5, scale=mean[..., None, None] * np.exp(-variance / 2))
    density = special.softmax(np.log(weights @ (population.pdf(E) * E**2)).sum(axis=-1))
    for name, grid in {"E_mean": mean, "E_sd": sd}.items():
        exact = (density * grid).sum()
        spread, (found, found_sd, error) = (
            np.sqrt((density * (grid - exact) ** 2).sum()),
            estimate(posterior[name]),
        )
        print(
            f"  {name:7}{found / 1e9:7.3f} (sd {found_sd / 1e9:.3f}) GPa; "
            f"quadrature {exact / 1e9:.3f} (sd {spread / 1e9:.3f}); "
            f"{(found - exact) / error:.1f} Monte Carlo errors"
        )


NIST = {
    "Misra1a": lambda b, x: b[0] * (1 - np.exp(-b[1] * x)),
    "BoxBOD": lambda b, x: b[0] * (1 - np.exp(-b[1] * x)),
    "Eckerle4": lambda b, x: b[0] / b[1] * np.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Thurber": lambda b, x: np.polyval(b[3::-1], x) / np.polyval([*b[:3:-1], 1], x),
    "MGH10": lambda b, x: b[0] * np.exp(b[1] / (x + b[2])),
}


def nist(data):
    answers = json.loads((data / "nist" / "certified.json").read_text())
    for name, function in NIST.items():
        table, answer = pd.read_csv(data / "nist" / f"{name}.csv"), answers[name]
        forward = pmm.ForwardModel(function, "(k),(n)->(n)")
        with pm.Model(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`find_MAP` will")
            b = pm.Flat("b", shape=len(answer["start2"]), initval=np.array(answer["start2"]))
            pm.Normal("y", forward(b, table["x"]), answer["residual_sd"], observed=table["y"])
            found = pm.find_MAP(method="BFGS", progressbar=False)["b"]
        error = np.abs(found - answer["certified"])
        print(
            f"  {name:9} relative error {np.max(error / answer['certified']):.0e}, or "
            f"{np.max(error / answer['certified_sd']):.0e} certified sd, in {forward.runs} runs"
        )


def pelts(theta, start):
    """Hares and lynxes by an adaptive solver, for one set of parameters."""
    alpha, beta, gamma, delta = theta

    def growth(_, z):
        return (alpha - beta * z[1]) * z[0], (delta * z[0] - gamma) * z[1]

    solution = solve_ivp(growth, (0, 20), start, "LSODA", np.arange(21), rtol=1e-5, atol=1e-5)
    return solution.y.T if solution.success else np.nan


def lynx(data):
    model = problems.lynx_hare(data, pmm.ForwardModel, pelts)
    start = {"theta": [0.55, 0.03, 0.8, 0.02], "z_init": [30, 5]}
    compiled = nutpie.compile_pymc_model(model, initial_points=start, jitter_rvs=set())
    options = {"seed": 1, "progress_bar": False, "adaptation": "low_rank", "maxdepth": 6}
    fits = {
        "NUTS": nutpie.sample(compiled, draws=300, tune=150, chains=2, cores=1, **options),
        "sample_emulated": pmm.sample_emulated(model=model, random_seed=1, progressbar=False),
    }
    published = pd.read_csv(data / "lynx-hare" / "reference_posterior.csv")
    for name, idata in fits.items():
        draws = np.concatenate(
            [idata["posterior"][x] for x in ("theta", "z_init", "sigma")], axis=2
        )
        mean, sd, error = np.transpose([estimate(x) for x in np.moveaxis(draws, 2, 0)])
        gap = np.abs(mean - published["mean"])
        print(
            f"  {name}: means within {np.max(gap / published['sd']):.2f} sd "
            f"({np.max(gap / error):.1f} Monte Carlo errors), "
            f"sds within {np.max(np.abs(sd / published['sd'] - 1)):.0%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=["theophylline", "beams", "nist", "lynx"])
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    for name in options.names:
        print(name, flush=True)
        globals()[name](options.data)
