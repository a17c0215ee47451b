"""Multilevel models of real data: warfarin against Monolix, and Virkler's cracks left out."""

import argparse
import time
from pathlib import Path

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm

import pymc_multilevel as pmm

# Monolix 2023R1, without and with weight; the populations' medians are exp(mu).
MONOLIX = {
    "Tlag_mu": (0.764, 0.78),
    "ka_mu": (1.46, 1.36),
    "V_mu": (7.96, 8.06),
    "Cl_mu": (0.132, 0.134),
    "V_exponent": (None, 0.899),
    "Cl_exponent": (None, 0.595),
    "Tlag_sigma": (0.605, 0.542),
    "ka_sigma": (1.08, 0.85),
    "V_sigma": (0.223, 0.137),
    "Cl_sigma": (0.286, 0.264),
    "conc_mg_per_l_sigma": (0.247, 0.239),
    "conc_mg_per_l_relative": (0.0503, 0.0527),
}


def concentration(Tlag, ka, V, Cl, dose, t):
    k, u = Cl / V, np.maximum(t - Tlag, 0)
    return dose * ka / (V * (ka - k)) * (np.exp(-k * u) - np.exp(-ka * u))


def warfarin_template(weight):
    def lognormal(name, median):
        def mu(table):
            scaling = pm.Normal(f"{name}_exponent", 0, 2) * np.log(
                table["weight_kg"].to_numpy() / 70
            )
            return pm.Normal(f"{name}_mu", np.log(median), 1) + scaling

        covariate = weight and name in ("V", "Cl")
        location = mu if covariate else pm.Normal.dist(np.log(median), 1)
        return pmm.Population(pm.LogNormal, mu=location, sigma=pm.HalfNormal.dist(1))

    medians = {"Tlag": 1, "ka": 1, "V": 10, "Cl": 0.1}
    noise = pmm.Noise(pm.HalfNormal.dist(1), relative=pm.HalfNormal.dist(0.2))
    return pmm.Multilevel(
        pmm.ForwardModel(
            lambda Tlag, ka, V, Cl, dose, t: concentration(
                *(x[:, None] for x in (Tlag, ka, V, Cl, dose)), t
            ),
            vectorized=True,
        ),
        {name: lognormal(name, x) for name, x in medians.items()}
        | {"dose": "dose_mg", "t": "time_h"},
        {"conc_mg_per_l": noise},
        experiment="subject",
        along="time_h",
    )


def sample(study, table, options, adaptation="diag"):
    start = time.process_time()
    idata = nutpie.sample(
        nutpie.compile_pymc_model(study.build(table)),
        draws=options.draws,
        tune=options.tune,
        chains=options.chains,
        cores=1,
        adaptation=adaptation,
        target_accept=options.target_accept,
        seed=1,
        progress_bar=False,
    )
    shared = [name for name, x in idata["posterior"].data_vars.items() if x.ndim == 2]
    summary = az.summary(idata, shared, kind="diagnostics", round_to="none").astype(float)
    print(
        f"Shared variables: least ESS {summary['ess_bulk'].min():.0f}, greatest R-hat "
        f"{summary['r_hat'].max():.3f}; "
        f"{int(idata['sample_stats']['diverging'].sum())} divergences, "
        f"{study.forward.runs:,} runs, {time.process_time() - start:.0f} s"
    )
    return idata


def warfarin(options):
    table = pd.read_csv(options.data / "warfarin" / "warfarin.csv")
    # On one grid of times for all subjects, the simulator runs as a single array operation.
    grid = pd.MultiIndex.from_product([table["subject"].unique(), table["time_h"].unique()])
    table = table.merge(grid.to_frame(name=["subject", "time_h"], index=False), how="right")
    for weight in (False, True):
        print(f"\nWarfarin, {'with' if weight else 'without'} weight")
        posterior = sample(warfarin_template(weight), table, options)["posterior"]
        for name, estimates in MONOLIX.items():
            if (estimate := estimates[weight]) is not None:
                draws = np.exp(posterior[name]) if name.endswith("_mu") else posterior[name]
                low, middle, high = np.quantile(draws, [0.025, 0.5, 0.975])
                verdict = "covered" if low < estimate < high else "MISSED"
                print(
                    f"  {name:<24}{middle:>7.3g} ({low:.3g} to {high:.3g})"
                    f"  Monolix {estimate}  {verdict}"
                )


NODES, WEIGHTS = np.polynomial.legendre.leggauss(3)


def cycles(C, m, a):
    """Paris' law, integrated from 9 mm between successive crack lengths a (in mm)."""
    a = a[:1] if (a == a[0]).all() else a
    edges = np.c_[np.full(len(a), 9.0), a] / 1e3
    half = np.diff(edges)[..., None] / 2
    x = edges[:, :-1, None] + half * (1 + NODES)
    intensity = 48.28 * np.sqrt(np.pi * x / np.cos(np.pi * x / (2 * 0.0762)))
    return (
        np.cumsum(half * np.exp(-m[:, None, None] * np.log(intensity)) @ WEIGHTS, axis=1)
        / C[:, None]
    )


def virkler_template():
    C = pmm.Population(pm.LogNormal, mu=pm.Normal.dist(-23, 3), sigma=pm.HalfNormal.dist(1))
    m = pmm.Population(pm.Normal, mu=pm.Normal.dist(3, 0.5), sigma=pm.HalfNormal.dist(0.5))
    noise = pmm.Noise(pm.HalfNormal.dist(5e3), correlation_length=pm.LogNormal.dist(np.log(5), 1))
    return pmm.Multilevel(
        pmm.ForwardModel(cycles, vectorized=True),
        {("C", "m"): pmm.Correlated(C, m), "a": "a_mm"},
        {"cycles": noise},
        experiment="specimen",
        along="a_mm",
    )


def virkler(options):
    table = pd.read_csv(options.data / "virkler" / "virkler.csv")
    lengths = np.sort(table["a_mm"].unique())[: 0 : -options.every]
    table, study = table[table["a_mm"].isin(lengths)], virkler_template()
    out = table["specimen"] % 4 == 0
    print(f"\nVirkler: {table['specimen'][~out].nunique()} specimens at {len(lengths)} lengths")
    # Each specimen's C and m lie on a thin ridge, which a diagonal mass matrix follows slowly.
    idata = sample(study, table[~out], options, adaptation="low_rank")
    for name, draws in idata["posterior"].data_vars.items():
        if draws.ndim == 2 and not name.endswith("__"):
            print(f"  {name:<28}{float(draws.mean()):>10.4g} (sd {float(draws.std()):.2g})")
    predicted = study.predict(idata, table[out], new=True, noise=True, random_seed=1)["cycles"]
    last = (table[out]["a_mm"] == lengths[0]).to_numpy()
    life, lives = predicted[..., last].to_numpy(), table[out]["cycles"][last]
    print(
        f"Life to {lengths[0]} mm: predicted {life.mean():,.0f} (sd {life.std():,.0f}), "
        f"left out {lives.mean():,.0f} (sd {lives.std():,.0f})"
    )
    for level in (0.5, 0.9, 0.95, 0.99):
        low, high = np.quantile(life, [(1 - level) / 2, (1 + level) / 2])
        print(
            f"  {level:.0%} interval {low:,.0f} to {high:,.0f}: "
            f"{lives.between(low, high).sum()} of {len(lives)}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["warfarin", "virkler"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of reference data")
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--tune", type=int, default=500)
    parser.add_argument("--chains", type=int, default=2)
    parser.add_argument("--target-accept", type=float, default=0.8)
    parser.add_argument("--every", type=int, default=8, help="use every so-manyth crack length")
    options = parser.parse_args()
    {"warfarin": warfarin, "virkler": virkler}[options.study](options)


if __name__ == "__main__":
    main()
