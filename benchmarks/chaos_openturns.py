"""Sparse chaos beside OpenTURNS's LARS: the same runs, the same degree, one thread, CPU time."""

import argparse
import time
import warnings

import numpy as np
import openturns as ot

import pymc_multilevel as pmm
from chaos_functions import PROBLEMS


def fit_ours(x, y, problem):
    return pmm.fit_chaos(x, y, problem.marginals, degree=problem.degree)


def fit_openturns(x, y, problem):
    marginals = [
        ot.Normal(*m.args) if m.dist.name == "norm" else ot.Uniform(*m.support())
        for m in problem.marginals
    ]
    basis = ot.OrthogonalProductPolynomialFactory(marginals)
    size = basis.getEnumerateFunction().getBasisSizeFromTotalDegree(problem.degree)
    selection = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
    algorithm = ot.FunctionalChaosAlgorithm(
        x,
        y[:, None],
        ot.JointDistribution(marginals),
        ot.FixedStrategy(basis, size),
        ot.LeastSquaresStrategy(selection),
    )
    algorithm.run()
    return algorithm.getResult().getMetaModel()


def timed(function, *args, repeats=1):
    start = time.process_time()
    for _ in range(repeats):
        result = function(*args)
    return result, (time.process_time() - start) / repeats


def measure(problem, seed):
    """For each contender: validation error, and seconds to fit and to predict 1 and 10,000."""
    rng = np.random.default_rng(seed)
    (x, y), (x_new, y_new) = problem.sample(problem.runs, rng), problem.sample(10_000, rng)
    # Each gets the points in its own type, so that conversion is not timed.
    contenders = [
        (fit_ours, x_new[0], x_new),
        (fit_openturns, ot.Point(x_new[0]), ot.Sample(x_new)),
    ]
    for fit, one, many in contenders:
        surrogate, fitting = timed(fit, x, y, problem)
        error = np.mean((np.ravel(surrogate(many)) - y_new) ** 2) / y_new.var()
        yield error, fitting, timed(surrogate, one, repeats=2000)[1], timed(surrogate, many)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    options = parser.parse_args()
    ot.TBB.SetThreadsNumber(1)
    ot.Log.Show(ot.Log.NONE)
    warnings.simplefilter("ignore")
    list(measure(PROBLEMS["oscillator"], 0))  # loads the compiled kernels

    print("Medians over the seeds, as ours / OpenTURNS (how many times better ours is)")
    print("| Function, runs, degree | Error | Fit, ms | 1 point, µs | 10,000, ms | Worst ratio |")
    for name in options.problems:
        problem = PROBLEMS[name]
        results = np.array([list(measure(problem, seed)) for seed in range(options.seeds)])
        medians = np.median(results, axis=0) * [1, 1e3, 1e6, 1e3]
        cells = [f"{ours:.3g} / {other:.3g} ({other / ours:.1f})" for ours, other in medians.T]
        worst = (results[:, 0, 0] / results[:, 1, 0]).max()
        label = f"{name}, {problem.runs}, {problem.degree}"
        print(f"| {label} | {' | '.join(cells)} | {worst:.2f} |", flush=True)


if __name__ == "__main__":
    main()
