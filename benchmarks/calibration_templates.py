"""Simulation-based calibration of a template: finite differences with NUTS, and `update`.

Specimens decay as level * exp(-rate * time), each at its own rate. The noise ranges from what
pins a rate down to what barely shows it, so that every kind of centring comes up.
"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm

import pymc_multilevel as pmm
import ranks
import reused_nuts

TIMES, SPECIMENS = np.array([0.3, 1.0, 2.0]), 6
#: The draws of a fit that no update follows, and the step between those that are ranked.
FEW, THIN = 300, 6

TEMPLATE = pmm.Multilevel(
    pmm.ForwardModel(
        lambda level, rate, time: level[:, None] * np.exp(-rate[:, None] * time), vectorized=True
    ),
    inputs={
        "level": pm.LogNormal.dist(0, 0.3),
        "rate": pmm.Population(
            pm.LogNormal, mu=pm.Normal.dist(0, 0.4), sigma=pm.HalfNormal.dist(0.4)
        ),
        "time": "time",
    },
    observed={"y": pmm.Noise(sigma=pm.LogNormal.dist(-3, 0.8))},
    experiment="specimen",
    along="time",
)


def simulate(rng, correlation=0.0):
    """The truth, and tables of two batches of specimens, made without the package."""
    truth = {
        "level": rng.lognormal(0, 0.3),
        "rate_mu": rng.normal(0, 0.4),
        "rate_sigma": abs(rng.normal(0, 0.4)),
        "y_sigma": rng.lognormal(-3, 0.8),
    }
    rate = truth["rate"] = rng.lognormal(truth["rate_mu"], truth["rate_sigma"], 2 * SPECIMENS)
    own, common = rng.normal(size=(len(rate), len(TIMES))), rng.normal(size=(len(rate), 1))
    errors = np.sqrt(1 - correlation) * own + np.sqrt(correlation) * common
    y = truth["level"] * np.exp(-rate[:, None] * TIMES) + truth["y_sigma"] * errors
    y[::3, -1] = np.nan
    index = pd.MultiIndex.from_product([range(len(rate)), TIMES], names=["specimen", "time"])
    table = pd.DataFrame({"y": y.ravel()}, index).reset_index()
    return truth, table[table["specimen"] < SPECIMENS], table[table["specimen"] >= SPECIMENS]


def quantities(truth, idata):
    """The shared variables, the first specimen's rate, and where that lies in the population."""
    posterior = idata["posterior"]
    drawn = {name: posterior[name].to_numpy()[0, ::THIN] for name in truth}
    true = truth | {"rate": truth["rate"][int(posterior["specimen"][0])]}
    drawn["rate"] = drawn["rate"][:, 0]
    for values in (true, drawn):
        values["score"] = (np.log(values["rate"]) - values["rate_mu"]) / values["rate_sigma"]
    return {name: (true[name], drawn[name]) for name in true}


@cache
def first_stage(seed, sampler):
    truth, first, second = simulate(np.random.default_rng(seed))
    return truth, sampler(TEMPLATE.build(first), seed), second


def nuts(rng, sampler=reused_nuts.sample):
    truth, idata, _ = first_stage(int(rng.integers(2**31)), sampler)
    return quantities(truth, idata)


def update(rng, sampler=reused_nuts.sample):
    truth, idata, second = first_stage(seed := int(rng.integers(2**31)), sampler)
    return quantities(truth, TEMPLATE.update(idata, second, seed + 1, sampler=sampler, draws=FEW))


def wrong(rng, sampler=reused_nuts.sample):
    """The errors of one specimen are correlated, which the likelihood ignores."""
    truth, first, _ = simulate(rng, correlation=0.9)
    return quantities(truth, sampler(TEMPLATE.build(first), int(rng.integers(2**31)), draws=FEW))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="data sets; a fifth for `wrong`")
    count = parser.parse_args().count
    print("| Method | Data sets | Refused | Coverage of 90% | p | Calibrated | p by quantity")
    for label, trial, size in [
        ("Differences with NUTS", nuts, count),
        ("`update`", update, count),
        ("NUTS, ignoring a correlation of 0.9", wrong, count // 5),
    ]:
        found = ranks.rank(trial, size, refusals=(pmm.FidelityError,))
        print(found.row(label), {k: f"{p:.2g}" for k, p in found.p_values.items()}, flush=True)


if __name__ == "__main__":
    main()
