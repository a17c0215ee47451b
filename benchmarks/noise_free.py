"""Likelihoods for noise-free data on the NASA-shaped problem: error, runs and sampling speed.

The baseline is the method of Nagel (2017), sections 6.6.2 and 6.6.3: a KDE of 10,000 fresh draws
with bandwidth 0.002, sampled by blockwise independence proposals from the prior.

python benchmarks/noise_free.py
"""

import argparse
import time
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pymc_multilevel as pmm
from pymc_multilevel.analysis.at_draws import Sample
from pymc_multilevel.cases import nasa
from pymc_multilevel.distributions.push_forward_density import log_density
from pymc_multilevel.distributions.push_forward_inputs import sort_inputs
from pymc_multilevel.numerics.density_rules import Rule

THESIS = {"points": 10_000, "bandwidth": 0.002, "fresh": True}
BLOCKS = [[0], [1, 2], [3, 4, 7], [5, 6]]
#: The thesis spent 30 hours on 100,000 sweeps of four blocks, at 10,000 runs each.
SECONDS_PER_RUN = 30 * 3600 / (100_000 * 4 * 10_000)


def thesis_sampler(model, sweeps, seed):
    """Returns the draws (sweeps, 8), and the CPU time without compilation."""
    logp = model.compile_fn(model.datalogp)
    names, rng = [value.name for value in model.value_vars], np.random.default_rng(seed)

    def at(x):
        return logp({name: np.array(value) for name, value in zip(names, x, strict=True)})

    state, draws = np.zeros(8), []
    current, start = at(state), time.process_time()
    for _ in range(sweeps):
        for block in BLOCKS:
            proposal = state.copy()
            proposal[block] = rng.logistic(size=len(block))  # uniform, on PyMC's logit scale
            proposed = at(proposal)
            if np.log(rng.random()) < proposed - current:
                state, current = proposal, proposed
        draws.append(state)
    return np.array(draws), time.process_time() - start


def errors(idata, model, draws, scrambles):
    """For each likelihood, the sd over the posterior of its distance from a very fine one."""
    own, sample = model.y.owner.op.likelihood.rule, Sample(idata, model, draws)
    reference = sample.log_likelihoods(model.y, [replace(own, points=4096, nodes=10, seed=99)])
    rules = {
        "thesis: KDE, fresh draws": Rule("kde", 10_000, bandwidth=(0.002,), fresh=True),
        "KDE, Sobol points": Rule("kde", 8192),
        "default: roots": own,
    }
    rows = {}
    for name, rule in rules.items():
        variants = [replace(rule, seed=seed) for seed in range(scrambles)]
        before = SIMULATOR.runs
        spreads = np.std(sample.log_likelihoods(model.y, variants) - reference, axis=0)
        rows[name] = {
            "runs": (SIMULATOR.runs - before) / sample.size / scrambles,
            "error": spreads[0],
            "mean over scrambles": spreads.mean(),
            "worst scramble": spreads.max(),
        }
    rows["augmented KDE"] = augmented_error(model, sample, reference[:, 0])
    print(f"\nThe log-likelihood varies with sd {reference.std():.2f} over the posterior.")
    return pd.DataFrame(rows).T


def augmented_error(model, sample, reference):
    """What augmentation leaves in the hyperparameters' likelihood, with p1 summed on a grid."""
    rule = nasa.build(SIMULATOR, **nasa.LIKELIHOODS["augmented"]).y.owner.op.likelihood.rule
    grid, y = (np.arange(400) + 0.5) / 400, nasa.observations()
    with model:
        inputs = nasa.aleatory(model.named_vars)
        given = log_density(sort_inputs(SIMULATOR, inputs | {"p1": grid}), rule, y[:, None])
    logp = pm.math.logsumexp(given + pm.logp(inputs["p1"], grid), axis=1).sum()
    error = np.std(np.ravel(sample.evaluate([logp])) - reference)
    return {"runs": len(y) * rule.points, "error": error}


def speed(ess, seconds, runs):
    return {
        "smallest ESS": ess,
        "CPU s": seconds,
        "runs per ESS": runs / ess,
        "ESS per s": ess / seconds,
        "ESS per s at the thesis's cost per run": ess / (seconds + SECONDS_PER_RUN * runs),
    }


SIMULATOR = pmm.ForwardModel(nasa.stand_in, vectorized=True)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=5000)
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()

    model = nasa.build(SIMULATOR)
    print(f"{pmm.PushForward.describe(model.y)}, chosen in {SIMULATOR.runs} runs")
    start = time.process_time()
    idata = pmm.sample_emulated(options.draws, model=model, random_seed=1, progressbar=False)
    seconds = time.process_time() - start  # with compilation, which the baseline is spared
    ess = min(float(az.ess(idata["posterior"][name].to_numpy())) for name in nasa.INTERVALS)
    speeds = {"roots, emulated": speed(ess, seconds, SIMULATOR.runs)}

    baseline, before = nasa.build(SIMULATOR, **THESIS), SIMULATOR.runs
    draws, seconds = thesis_sampler(baseline, options.sweeps, 1)
    ess = min(float(az.ess(column[None, 100:])) for column in draws.T)
    speeds["thesis"] = speed(ess, seconds, SIMULATOR.runs - before)

    print(pd.DataFrame(speeds).to_string(float_format="{:.4g}".format))
    print(errors(idata, model, 150, 5).to_string(float_format="{:.4g}".format))
