"""Failure probabilities for 1,000 posterior draws: `propagate` beside OpenTURNS, draw by draw."""

import argparse
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import openturns as ot
from scipy import optimize

from risk_problems import PROBLEMS, Problem, margin_cdf, resistance

DRAWS, PEER_DRAWS = 1000, 5
#: A peer is stopped after so many runs for each draw.
_PATIENCE = 200_000


def form_then_sampling(event: Any, width: int) -> float:
    search = ot.Cobyla()
    search.setStartingPoint([0.01] * width)
    search.setMaximumCallsNumber(5000)
    form = ot.FORM(search, event)
    form.run()
    sampling = ot.PostAnalyticalImportanceSampling(form.getResult())
    sampling.setBlockSize(100)
    sampling.setMaximumOuterSampling(100)
    sampling.setMaximumCoefficientOfVariation(0.1)
    sampling.run()
    return sampling.getResult().getProbabilityEstimate()


def subset_sampling(event: Any, width: int) -> float:
    sampling = ot.SubsetSampling(event)
    sampling.setBlockSize(1000)
    sampling.setMaximumOuterSampling(10)
    sampling.run()
    return sampling.getResult().getProbabilityEstimate()


def peer(method: Callable[[Any, int], float], problem: Problem) -> str:
    """Runs and seconds scaled to all draws, and the typical ratio to the exact probability."""
    runs, ratios, start = 0, [], time.process_time()
    for draw in range(PEER_DRAWS):

        def margins(scores: Any, draw: int = draw) -> np.ndarray:
            nonlocal runs
            runs += len(scores)
            if runs > (draw + 1) * _PATIENCE:
                raise RuntimeError("no end in sight")
            return problem.function(*problem.arguments(draw, np.asarray(scores)))[:, None]

        function = ot.PythonFunction(problem.width, 1, func_sample=margins)
        output = ot.CompositeRandomVector(function, ot.RandomVector(ot.Normal(problem.width)))
        try:
            estimate = method(ot.ThresholdEvent(output, ot.LessOrEqual(), 0.0), problem.width)
        except (RuntimeError, TypeError):  # it found no failure, or was stopped
            continue
        ratios.append(estimate / problem.exact[draw])
    if len(ratios) < PEER_DRAWS / 2:
        return "fails | | "
    scale = DRAWS / PEER_DRAWS
    seconds = scale * (time.process_time() - start)
    return f"{scale * runs:,.0f} | {seconds:.1f} | {np.median(ratios):.2f}"


def ours(problem: Problem, seeds: int) -> tuple[str, str]:
    """The cost and the typical ratio; and the worst misses of the four figures over the seeds."""
    exact = np.append(problem.exact.mean(), np.quantile(problem.exact, [0.5, 0.05, 0.95]))
    runs, ratios, misses, scores, start = [], [], [], [], time.process_time()
    for seed in range(seeds):
        result = problem.propagate(random_seed=seed).failure_probability()
        table = result.summary()
        runs.append(result.runs)
        ratios.append(np.median(result.draws.to_numpy()[0] / problem.exact))
        misses.append(np.abs(table["value"] / exact - 1))
        scores.append(np.abs(table["value"] - exact) / table["error"])
    seconds = (time.process_time() - start) / seeds
    worst = " | ".join(f"{x:.0%}" for x in np.max(misses, axis=0))
    cost = f"{max(runs):,} | {seconds:.1f} | {np.median(ratios):.2f}"
    return cost, f"{exact[1]:.1e} | {worst} | {np.max(scores):.1f}"


def bulk() -> None:
    """The box and the characteristic value of the first problem."""
    problem = resistance(DRAWS)
    mu, sigma = (problem.idata["posterior"][name].to_numpy()[0] for name in ("mu", "sigma"))
    start, result = time.process_time(), problem.propagate(random_seed=0)
    box, runs, quantile = result.box(), result.runs, result.quantile(0.05)
    seconds = time.process_time() - start
    curves = np.array([margin_cdf(value, mu, sigma) for value in box["value"].to_numpy()])
    miss = np.abs(np.quantile(curves, [0.05, 0.95], axis=1) - [box["lower"], box["upper"]]).max()
    exact = optimize.brentq(lambda value: margin_cdf(value, mu, sigma).mean() - 0.05, 0, 30)
    print(f"Box: {runs} runs; its bounds miss by at most {miss:.4f}.")
    print(f"5% quantile: {quantile.runs} more; {quantile.predictive:.4f}, exact {exact:.4f}.")
    print(f"Both: {seconds:.1f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--accuracy", action="store_true", help="compare with the exact figures")
    parser.add_argument("names", nargs="*", help="such as resistance; by default all problems")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    ot.Log.Show(ot.Log.NONE)
    resistance(20).propagate().quantile()  # imports and loading of compiled code are not timed
    for make in PROBLEMS:
        if options.names and make.__name__ not in options.names:
            continue
        problem = make(DRAWS)
        cells, misses = ours(problem, options.seeds)
        if options.accuracy:
            cells = misses
        else:
            peers = [peer(method, problem) for method in (form_then_sampling, subset_sampling)]
            cells = " | ".join([cells, *peers])
        print(f"| {make.__doc__} | {cells} |", flush=True)
    if options.accuracy:
        bulk()
