"""sample_emulated over seeds, beside NUTS with differences on the true simulator.

    python benchmarks/emulated.py --data FOLDER [--seeds 10] [--keep FOLDER] [PROBLEM ...]

The long NUTS fit is both the reference and a contender. Lynx and hare have a published reference,
nasa has one by importance sampling, and the problems that defeat NUTS have one from long_chains.py.
"""

import argparse
import json
import logging
import time
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

import long_chains
import problems
import pymc_multilevel as pmm
from pymc_multilevel.cases.nasa import INTERVALS

ROUGHLY = {"V_mu": np.log(30), "sigma": 0.3}

#: Each problem's model, its number of experiments, and where NUTS starts if not at the default.
PROBLEMS = {
    "beams": (problems.beams, 100, None),
    "theophylline": (problems.theophylline, 12, None),
    "michaelis-menten-40": (problems.michaelis_menten, 40, ROUGHLY),
    "michaelis-menten-400": (partial(problems.michaelis_menten, count=400), 400, ROUGHLY),
    "lynx-hare": (problems.lynx_hare, 1, {"theta": [0.55, 0.03, 0.8, 0.02], "z_init": [34, 6]}),
    "warfarin": (problems.warfarin, 32, None),
    "nasa": (problems.nasa, 1, None),
    "oscillators": (problems.oscillators, 15, {"w": np.full(15, 6.0)}),
    "hardening": (problems.hardening, 60, None),
    "tracer": (problems.tracer, 1, None),
}

LONG_CHAINS = {
    "warfarin": lambda data: long_chains.sample(long_chains.warfarin(data), 32, 60_000, thin=30),
    "tracer": lambda data: long_chains.tracer(),
    "michaelis-menten-400": lambda data: long_chains.sample(
        long_chains.michaelis_menten(data, 400), 4, 30_000, simulated=1
    ),
}


def counted(build, data):
    """A model and its simulator."""
    made = []

    def wrap(function, signature):
        made.append(problems.black_box(function, signature))
        return made[0]

    return build(data, wrap), made[0]


def moments(posterior, model, name):
    """Means, sds and the smallest bulk ESS."""
    columns = [np.asarray(posterior[rv.name]) for rv in model.free_RVs]
    x = np.concatenate([c.reshape(*c.shape[:2], -1) for c in columns], axis=2)
    # Some rates have such heavy tails that their own sd is mostly Monte Carlo error.
    if name in ("theophylline", "warfarin", "tracer"):
        positive = [
            np.full(c[0, 0].size, "mu" not in rv.name)
            for rv, c in zip(model.free_RVs, columns, strict=True)
        ]
        x = np.log(x, out=x.copy(), where=np.concatenate(positive))
    ess = min(float(az.ess(x[..., i])) for i in range(x.shape[2]))
    return x.mean(axis=(0, 1)), x.std(axis=(0, 1)), ess


def nuts_fit(model, start, ridged, draws=1500):
    return pm.sample(
        draws * 2 // 5 if ridged else draws,
        tune=250 if ridged else 500,
        chains=4,
        cores=1,
        model=model,
        nuts_sampler="nutpie",
        nuts={"adaptation": "low_rank"} if ridged else {},
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
        **({"initvals": start, "compile_kwargs": {"jitter_rvs": set()}} if start else {}),
    )["posterior"]


def weighted_prior(model, count=300_000):
    """Moments of the nasa problem by importance sampling from its uniform prior."""
    shares = np.random.default_rng(0).random((count, len(INTERVALS)))
    logp, names = model.compile_logp(jacobian=False), [value.name for value in model.value_vars]
    weights = special.softmax(
        [logp(dict(zip(names, special.logit(u), strict=True))) for u in shares]
    )
    low, high = np.transpose(list(INTERVALS.values()))
    x = low + (high - low) * shares
    return weights @ x, np.sqrt(weights @ (x - weights @ x) ** 2), 1 / (weights @ weights)


def long_fit(name, options):
    path = options.keep and options.keep / f"{name}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    build, _, start = PROBLEMS[name]
    (model, simulator), clock = counted(build, options.data), time.process_time()
    if name == "nasa":
        mean, sd, ess = weighted_prior(model)
    elif name in LONG_CHAINS:
        mean, sd, ess = moments(LONG_CHAINS[name](options.data), model, name)
    else:
        posterior = nuts_fit(model, start, ridged=name.startswith("michaelis"))
        mean, sd, ess = moments(posterior, model, name)
    seconds = time.process_time() - clock
    if name == "lynx-hare":
        published = pd.read_csv(options.data / "lynx-hare" / "reference_posterior.csv")
        mean, sd = published["mean"].to_numpy(), published["sd"].to_numpy()
    found = {"mean": list(mean), "sd": list(sd), "ess": ess, "runs": simulator.runs, "s": seconds}
    if path:
        path.write_text(json.dumps(found))
    return found


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=101)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the long fits")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in options.names:
        (build, count, _), nuts, rows = PROBLEMS[name], long_fit(name, options), []
        print(f"\n{name}: the reference has an ESS of {nuts['ess']:.0f}", flush=True)
        if name not in (*LONG_CHAINS, "nasa"):
            print(f"  NUTS needs {1000 * nuts['runs'] / nuts['ess'] / count:,.0f} runs for 1000")
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            (model, simulator), clock = counted(build, options.data), time.process_time()
            try:
                idata = pmm.sample_emulated(model=model, random_seed=seed, progressbar=False)
            except pmm.FidelityError as error:
                print(f"  seed {seed}: {error}", flush=True)
                continue
            seconds = time.process_time() - clock
            mean, sd, ess = moments(idata["posterior"], model, name)
            rows.append(
                {
                    "runs/experiment": simulator.runs / count,
                    "ESS": ess,
                    "mean error": np.abs((mean - nuts["mean"]) / nuts["sd"]).max(),
                    "sd error": np.abs(sd / nuts["sd"] - 1).max(),
                    "CPU s": seconds,
                    "s at 10 ms": seconds + 0.01 * simulator.runs,
                }
            )
            figures = ", ".join(f"{key} {value:.4g}" for key, value in rows[-1].items())
            print(f"  seed {seed}: {figures}, {idata['posterior'].attrs['correction']}", flush=True)
        if rows:
            print(pd.DataFrame(rows).agg(["min", "median", "max"]).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
