"""NUTS on 100 beams with differences and with surrogate gradients, good and 10% off."""

import argparse
import logging

import arviz as az
import numpy as np
import pymc as pm
from scipy import stats

import pymc_multilevel as pmm

SENSORS = np.array([0.25, 0.5, 0.75])
MARGINALS = {"E": stats.lognorm(0.5, scale=15)}


def deflection(E):
    """In mm, for a modulus in GPa."""
    s = np.minimum(SENSORS, 1 - SENSORS)
    return 75 / E[:, None] * s * (3 - 4 * s**2)


def beam(function=deflection, **options):
    return pmm.ForwardModel(function, "()->(3)", vectorized=True, **options)


def surrogate(factor):
    simulator = beam(lambda E: factor * deflection(E))
    return pmm.fit_chaos(simulator, MARGINALS, max_runs=64, random_seed=0)


def unwatched(chaos):
    """The surrogate's Jacobian as a user's function, which nothing corrects."""
    return lambda E: {"E": chaos.jacobian(E=E)[..., 0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=500)
    draws = parser.parse_args().draws
    logging.getLogger("pymc").setLevel(logging.ERROR)
    rng = np.random.default_rng(1)
    data = rng.normal(deflection(rng.lognormal(2.7, 0.2, 100)), 0.1)
    gradients = {
        "differences": "auto",
        "surrogate": surrogate(1.0),
        "surrogate 10% off": surrogate(1.1),
        "the same, uncorrected": unwatched(surrogate(1.1)),
    }
    print("| Gradient | Runs per beam | Smallest ESS | ESS per 1,000 runs | Mean of mu |")
    for name, gradient in gradients.items():
        forward = beam(gradient=gradient, bounds={"E": (1e-3, 1e5)})
        with pm.Model():
            mu, sigma = pm.Normal("mu", 2.7, 1), pm.HalfNormal("sigma", 0.5)
            E = pm.LogNormal("E", mu, sigma, shape=100)
            pm.Normal("v", forward(E), 0.1, observed=data)
            idata = pm.sample(
                draws,
                tune=draws,
                chains=2,
                cores=1,
                nuts_sampler="pymc",
                max_treedepth=5,  # or the uncorrected case takes very long
                random_seed=1,
                progressbar=False,
                compute_convergence_checks=False,
            )
        ess = min(float(values.min()) for values in az.ess(idata).data_vars.values())
        runs, mean = forward.runs / 100, float(idata["posterior"]["mu"].mean())
        print(f"| {name} | {runs:,.0f} | {ess:.0f} | {1000 * ess / runs:.2g} | {mean:.3f} |")


if __name__ == "__main__":
    main()
