"""The NASA Langley challenge: eight unknowns from 50 noise-free outputs (stand-in function).

The uncertainty model is that of subproblem A of Crespo, Kenny and Giesy (2014), as equation 6.25
of Nagel (2017) states it. The challenge's function is not public. `stand_in` is NOT that function:
it only shares its traits, so no result here says anything about the challenge itself.
"""

import pkgutil
from argparse import ArgumentParser, Namespace
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from matplotlib.figure import Figure

import pymc_multilevel as pmm

from . import Outcome

#: The challenge's interval for each unknown, which is also its uniform prior.
INTERVALS = {
    "p2": (0, 1),
    "p1_mean": (3 / 5, 4 / 5),
    "p1_var": (1 / 50, 1 / 25),
    "p4_mean": (-5, 5),
    "p4_var": (1 / 400, 4),
    "p5_mean": (-5, 5),
    "p5_var": (1 / 400, 4),
    "rho": (-1, 1),
}
#: The values behind the synthetic observations.
TRUTH = dict(zip(INTERVALS, (0.85, 0.65, 0.035, 1.0, 1.0, 3.0, 0.5, 0.3), strict=True))
#: The arguments of `build` for each likelihood.
LIKELIHOODS: dict[str, dict[str, Any]] = {
    "roots": {},
    "kde": {"method": "kde", "points": 4096},
    "augmented": {"method": "kde", "points": 64, "augmented": True},
}


def stand_in(p1: Any, p2: Any, p3: Any, p4: Any, p5: Any) -> Any:
    """Strongly monotone in p1, weak in p3 and p4, and symmetric about p2 = 0.5 and p5 = -0.5."""
    gain = (0.12 + 0.6 * (p2 - 0.5) ** 2) * (0.95 + 0.1 * p3)
    offset = 0.25 * (p5 + 0.5) ** 2 / (6 + (p5 + 0.5) ** 2)
    return gain * (1 - np.cos(2.5 * p1)) + offset + 0.005 * p4 / np.sqrt(4 + p4**2)


def aleatory(unknowns: dict[str, Any]) -> dict[Any, Any]:
    """The simulator's inputs, given numbers or variables for the unknowns."""
    var4, var5 = unknowns["p4_var"], unknowns["p5_var"]
    covariance = unknowns["rho"] * pt.sqrt(var4 * var5)
    return {
        "p1": pm.Beta.dist(*_shapes(unknowns["p1_mean"], unknowns["p1_var"])),
        "p2": unknowns["p2"],
        "p3": pm.Uniform.dist(0, 1),
        ("p4", "p5"): pm.MvNormal.dist(
            pt.stack([unknowns["p4_mean"], unknowns["p5_mean"]]),
            pt.stacklists([[var4, covariance], [covariance, var5]]),
        ),
    }


def observations(simulator: Any = stand_in, seed: int = 2014) -> np.ndarray:
    """Fifty synthetic outputs of a vectorised function at `TRUTH`."""
    rng, sds = np.random.default_rng(seed), np.sqrt([TRUTH["p4_var"], TRUTH["p5_var"]])
    cov = np.outer(sds, sds) * np.array([[1, TRUTH["rho"]], [TRUTH["rho"], 1]])
    p4, p5 = rng.multivariate_normal(
        [TRUTH["p4_mean"], TRUTH["p5_mean"]], cov, 50, method="cholesky"
    ).T
    p1 = rng.beta(*_shapes(TRUTH["p1_mean"], TRUTH["p1_var"]), 50)
    return simulator(p1, TRUTH["p2"], rng.random(50), p4, p5)


def build(simulator: Any, y: Any = None, *, augmented: bool = False, **options: Any) -> pm.Model:
    """The challenge's model for a function, or `ForwardModel`, of p1 to p5.

    With ``augmented``, each observation's p1 is sampled and not integrated out (section 6.7).
    The options go to `PushForward`. Without ``y``, the data are `observations`.
    """
    y = observations() if y is None else y
    with pm.Model(coords={"observation": range(len(y))}) as model:
        unknowns = {name: pm.Uniform(name, *ends) for name, ends in INTERVALS.items()}
        alpha, beta = _shapes(unknowns["p1_mean"], unknowns["p1_var"])
        pm.Potential("unimodal", pt.switch((alpha > 1) & (beta > 1), 0.0, -np.inf))
        inputs = aleatory(unknowns)
        if augmented:
            inputs["p1"] = pm.Beta("p1", alpha, beta, dims="observation")
        pmm.PushForward("y", simulator, inputs, observed=y, dims="observation", **options)
    return model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--function",
        metavar="MODULE:NAME",
        help="the real function, of arrays p1 to p5, or a ForwardModel, in place of the stand-in",
    )
    parser.add_argument(
        "--observations", metavar="CSV", help="a table whose last column holds the outputs"
    )
    parser.add_argument(
        "--likelihoods",
        nargs="+",
        choices=list(LIKELIHOODS),
        default=["roots"],
        help="those to compare; the first one's draws are saved",
    )


def run(options: Namespace) -> Outcome:
    function = pkgutil.resolve_name(options.function) if options.function else stand_in
    simulator = function
    if not isinstance(simulator, pmm.ForwardModel):
        simulator = pmm.ForwardModel(function, vectorized=True)
    if options.observations:
        y = pd.read_csv(options.observations).iloc[:, -1].to_numpy(float)
    else:
        y = observations(simulator)
    results, findings = {}, []
    for name in dict.fromkeys(options.likelihoods):
        before = simulator.runs
        model = build(simulator, y, **LIKELIHOODS[name])
        results[name] = idata = sample(model, options.draws, options.chains, options.seed)
        runs = simulator.runs - before
        findings.append(f"{name}, {runs:,} runs:\n{pmm.check(idata, model=model)}")
    if function is stand_in:
        findings.append("The function is a stand-in: this is not the challenge's posterior.")
    figure = _plot(results, None if options.observations else TRUTH, function is stand_in)
    first = next(iter(results.values()))
    return Outcome(first, list(INTERVALS), simulator.runs, figure, "\n\n".join(findings))


def sample(model: pm.Model, draws: int, chains: int, seed: int) -> Any:
    """Through emulators. An augmented model goes to NUTS, where each chain stays in one mode."""
    if "p1" in model.named_vars:
        return pm.sample(draws, tune=draws, chains=chains, model=model, random_seed=seed)
    return pmm.sample_emulated(draws, chains=chains, model=model, random_seed=seed)


def _plot(results: dict[str, Any], truth: dict[str, float] | None, standing_in: bool) -> Figure:
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    for axes, (name, ends) in zip(figure.subplots(2, 4).flat, INTERVALS.items(), strict=True):
        for label, idata in results.items():
            draws = az.extract(idata, var_names=name).to_numpy()
            axes.hist(draws, 25, range=ends, density=True, histtype="step", label=label)
        axes.axhline(1 / np.ptp(ends), color="grey", linestyle=":", label="prior interval")
        if truth:
            axes.axvline(truth[name], color="black", linestyle="--", label="truth")
        axes.set(xlabel=name, yticks=[], xlim=ends)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    note = ", with a stand-in for its function" if standing_in else ""
    figure.suptitle(f"Posterior of the NASA challenge's uncertainty model{note}")
    return figure


def _shapes(mean: Any, variance: Any) -> tuple[Any, Any]:
    concentration = mean * (1 - mean) / variance - 1
    return mean * concentration, (1 - mean) * concentration
