"""Errors and simulator runs of the fits without MCMC, beside pm.sample_smc at equal cost.

python benchmarks/without_mcmc.py [--seeds 10] [PROBLEM ...]
"""

import argparse
import logging
import time
import warnings

import numpy as np
import pymc as pm

import pymc_multilevel as pmm
from without_mcmc_problems import PROBLEMS, Answer


def fitted(method, problem, seed):
    fit = method(problem.model, random_seed=seed)
    table = fit.summary()
    return Answer(fit.log_evidence, table["mean"].to_numpy(), table["sd"].to_numpy()), fit.error


def smc(particles, problem, seed):
    with warnings.catch_warnings(action="ignore"):
        idata = pm.sample_smc(
            particles,
            model=problem.model,
            chains=1,
            cores=1,
            random_seed=seed,
            progressbar=False,
            compute_convergence_checks=False,
            compile_kwargs={"mode": "FAST_COMPILE"},
        )
    stages = np.hstack(list(idata["sample_stats"]["log_marginal_likelihood"].values.ravel()))
    draws = np.column_stack([idata["posterior"][rv.name][0] for rv in problem.model.free_RVs])
    stages = stages.astype(float)
    return Answer(stages[np.isfinite(stages)][-1], draws.mean(axis=0), draws.std(axis=0)), np.nan


def measure(label, contender, setting, problem, reference, seeds):
    """Print one row, and return the mean number of runs."""
    rows = []
    for seed in range(1, seeds + 1):
        runs, start = problem.forward.runs, time.process_time()
        answer, claimed = contender(setting, problem, seed)
        cost = problem.forward.runs - runs, time.process_time() - start
        rows.append((*cost, *reference.errors(answer), claimed))
    runs, seconds, evidence, moments, claimed = np.transpose(rows)
    print(
        f"  {label:10} runs {runs.mean():.0f} (most {runs.max():.0f}), {np.median(seconds):.1f} s; "
        f"log evidence rms {np.sqrt(np.mean(evidence**2)):.1e} (worst {evidence.max():.1e}); "
        f"moments worst {moments.max():.1e} sd; own estimate {np.median(claimed):.1e}",
        flush=True,
    )
    return runs.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for name in options.problems:
        print(name, flush=True)
        problem = PROBLEMS[name]()
        task = problem, problem.reference(), options.seeds
        runs = [
            measure(label, fitted, method, *task)
            for label, method in (("spectral", pmm.fit_spectral), ("transport", pmm.fit_transport))
        ]
        if name.startswith("heat"):
            measure("Laplace", fitted, pmm.fit_laplace, *task)
            before = problem.forward.runs
            smc(100, problem, 0)
            # SMC gets a little more than the costlier of the two.
            particles = int(110 * max(runs) / (problem.forward.runs - before))
            measure(f"SMC, {particles}", smc, particles, *task)


if __name__ == "__main__":
    main()
