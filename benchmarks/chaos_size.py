"""CPU time, peak memory and error of large fits. Each runs in a process of its own."""

import argparse
import resource
import subprocess
import sys
import time

import numpy as np

import pymc_multilevel as pmm
from chaos_functions import Problem, uniform
from pymc_multilevel.cases import drainage


def thirty(*x):
    return np.exp(sum(u / k for k, u in enumerate(x, start=1))) + x[9] * x[19] * x[29]


DRAINAGE = Problem(
    lambda *x: drainage.outflow(np.column_stack(x)), list(drainage.MARGINALS.values()), 2048, 10
)
FITS = {
    "drainage-99": (DRAINAGE, {"degree": 10, "explained": 0.99, "standardize": False}),
    "drainage-10": (DRAINAGE, {"degree": 10}),
    "thirty": (Problem(thirty, uniform(*[(-1, 1)] * 30), 2000, 10), {"degree": 10}),
}


def measure(name):
    problem, options = FITS[name]
    rng = np.random.default_rng(1)
    (x, y), (x_new, y_new) = problem.sample(problem.runs, rng), problem.sample(2000, rng)
    start = time.process_time()
    chaos = pmm.fit_chaos(x, y, problem.marginals, **options)
    seconds = time.process_time() - start
    error = ((chaos(x_new) - y_new) ** 2).mean(axis=0).sum() / y_new.var(axis=0).sum()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # kB on Linux
    print(
        f"| {name} | {seconds:.1f} s | {megabytes:.0f} MB | {chaos.components} components "
        f"| {chaos.terms} terms | loo_error {chaos.loo_error:.2g} | validation {error:.2g} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=FITS)
    if only := parser.parse_args().only:
        measure(only)
    else:
        for name in FITS:
            subprocess.run([sys.executable, __file__, "--only", name], check=True)
