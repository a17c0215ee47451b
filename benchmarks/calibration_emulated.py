"""Simulation-based calibration of sample_emulated.

python benchmarks/calibration_emulated.py [DATA_SETS]
"""

import logging
import sys

import numpy as np
import pymc as pm

import pymc_multilevel as pmm
from ranks import rank

TIMES = np.array([0.3, 1.0, 2.5])


def decay(rate, level, t):
    return level[:, None] / (1 + rate[:, None] * t) ** 2


def trial(rng, draws=50):
    """Four specimens in a centred hierarchy, with a shared input and unknown noise."""
    truth = {"mu": rng.normal(0, 0.5), "spread": abs(rng.normal(0, 0.5))}
    truth |= {"level": rng.lognormal(0, 0.3), "noise": rng.lognormal(np.log(0.05), 0.5)}
    rate = rng.lognormal(truth["mu"], truth["spread"], 4)
    y = rng.normal(decay(rate, np.full(4, truth["level"]), TIMES), truth["noise"])
    forward = pmm.ForwardModel(decay, "(),(),(t)->(t)", vectorized=True)
    with pm.Model():
        rates = pm.LogNormal("rate", pm.Normal("mu", 0, 0.5), pm.HalfNormal("spread", 0.5), shape=4)
        mean = forward(rates, pm.LogNormal("level", 0, 0.3), TIMES)
        pm.Normal("y", mean, pm.LogNormal("noise", np.log(0.05), 0.5), observed=y)
        posterior = pmm.sample_emulated(draws, random_seed=rng, progressbar=False)["posterior"]
    found = {name: (value, posterior[name].to_numpy()[:, ::4]) for name, value in truth.items()}
    return found | {"rate": (rate[0], posterior["rate"].to_numpy()[:, ::4, 0])}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    ranks = rank(trial, int(sys.argv[1]) if sys.argv[1:] else 200, refusals=(pmm.FidelityError,))
    print(ranks.row("`sample_emulated`"), ranks.p_values, sep="\n")
