"""sample_emulated over seeds, beside NUTS with differences on the true simulator.

    python benchmarks/emulated.py --data FOLDER [--seeds 10] [--keep FOLDER] [PROBLEM ...]

The long NUTS fit is both the reference and a contender. Lynx and hare have a published reference.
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

import problems
import pymc_multilevel as pmm

ROUGHLY = {"V_mu": np.log(30), "sigma": 0.3}

#: Each problem's model, its number of experiments, and where NUTS starts if not at the default.
PROBLEMS = {
    "beams": (problems.beams, 100, None),
    "theophylline": (problems.theophylline, 12, None),
    "michaelis-menten-40": (problems.michaelis_menten, 40, ROUGHLY),
    "michaelis-menten-400": (partial(problems.michaelis_menten, count=400), 400, ROUGHLY),
    "lynx-hare": (problems.lynx_hare, 1, {"theta": [0.55, 0.03, 0.8, 0.02], "z_init": [34, 6]}),
    "warfarin": (problems.warfarin, 32, None),
    "oscillators": (problems.oscillators, 15, {"w": np.full(15, 6.0)}),
    "hardening": (problems.hardening, 60, None),
    "tracer": (problems.tracer, 1, {"v": 0.9, "D": 0.4, "k": 0.03, "mass": 5.0}),
}


def counted(build, data):
    """A model and its simulator."""
    made = []

    def wrap(function, signature):
        made.append(problems.black_box(function, signature))
        return made[0]

    return build(data, wrap), made[0]


def moments(idata, model, name):
    """Means, sds and the smallest bulk ESS."""
    columns = [idata["posterior"][rv.name].to_numpy() for rv in model.free_RVs]
    x = np.concatenate([c.reshape(*c.shape[:2], -1) for c in columns], axis=2)
    # Some rates have such heavy tails that their own sd is mostly Monte Carlo error.
    if name in ("theophylline", "warfarin"):
        positive = [
            np.full(c[0, 0].size, "mu" not in rv.name)
            for rv, c in zip(model.free_RVs, columns, strict=True)
        ]
        x = np.log(x, out=x.copy(), where=np.concatenate(positive))
    ess = min(float(az.ess(x[..., i])) for i in range(x.shape[2]))
    return x.mean(axis=(0, 1)), x.std(axis=(0, 1)), ess


def long_fit(name, options):
    path = options.keep and options.keep / f"{name}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    build, _, start = PROBLEMS[name]
    (model, simulator), clock = counted(build, options.data), time.process_time()
    hard, ridged = name == "warfarin", name.startswith(("michaelis", "tracer"))
    settings = {"target_accept": 0.9 if hard else 0.8} | (
        {"adaptation": "low_rank"} if ridged else {}
    )
    idata = pm.sample(
        3000 if hard else 600 if ridged else 1500,
        tune=250 if ridged else 500,
        chains=4,
        cores=1,
        model=model,
        nuts_sampler="nutpie",
        nuts=settings,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
        **({"initvals": start, "compile_kwargs": {"jitter_rvs": set()}} if start else {}),
    )
    seconds, (mean, sd, ess) = time.process_time() - clock, moments(idata, model, name)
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
        print(f"\n{name}: NUTS has ESS {nuts['ess']:.0f}; runs per experiment for 1000:", end=" ")
        print(f"{1000 * nuts['runs'] / nuts['ess'] / count:,.0f}", flush=True)
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            (model, simulator), clock = counted(build, options.data), time.process_time()
            try:
                idata = pmm.sample_emulated(model=model, random_seed=seed, progressbar=False)
            except pmm.FidelityError as error:
                print(f"  seed {seed}: {error}", flush=True)
                continue
            seconds = time.process_time() - clock
            mean, sd, ess = moments(idata, model, name)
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
