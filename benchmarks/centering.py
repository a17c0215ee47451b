"""The default centring against both fixed choices, from strong data to weak, on 30 beams."""

import argparse

import arviz as az
import pymc as pm

import pymc_multilevel as pmm
from pymc_multilevel.cases import beams


def trial(table, sigma, centered, seed):
    modulus = pmm.Population(
        pm.LogNormal, mean=pm.Uniform.dist(0, 100e9), sd=pm.Uniform.dist(0, 30e9), centered=centered
    )
    study = pmm.Multilevel(
        pmm.ForwardModel(beams.deflection, vectorized=True),
        {"E": modulus, "F": 30e3, "s": "position"},
        {"deflection": pmm.Noise(sigma)},
        experiment="beam",
        along="position",
    )
    model = study.build(table)
    model.logp()
    pilot = study.forward.runs / len(model.coords["beam"])
    idata = pm.sample(
        model=model,
        tune=1000,
        chains=2,
        cores=1,
        nuts_sampler="nutpie",
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
    )
    summary = az.summary(idata, kind="diagnostics", round_to="none").astype(float)
    return (
        f"{summary['ess_bulk'].min():>8.0f}{summary['r_hat'].max():>8.2f}"
        f"{int(idata['sample_stats']['diverging'].sum()):>8}"
        f"{study.forward.runs / len(model.coords['beam']):>10,.0f}{pilot:>8.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, nargs="+", default=[1e-5, 1.5e-3, 5e-3], help="in m")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("noise (m) centered  min ESS   R-hat  diverg. runs/beam   pilot")
    for sigma in options.noise:
        table = beams.template(sigma=sigma).simulate(
            beams.conditions(30), beams.TRUTH, options.seed
        )
        for centered in (None, True, False):
            print(
                f"{sigma:<10g}{centered!s:<9}{trial(table, sigma, centered, options.seed)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
