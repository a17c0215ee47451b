"""Urban drainage: a surrogate of 601 outflows from stored runs, then two error models.

The chain is that of Nagel (2017), chapter 10. Its runs of the Adliswil catchment are not public,
so the rain, the runs and the measurements here are synthetic: they come from the small
rainfall-runoff model below, whose inputs have the meanings and ranges of Table 10.1.
"""

from argparse import ArgumentParser, Namespace
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.figure import Figure
from scipy import signal, stats

import pymc_multilevel as pmm

from . import Outcome

#: Factors on the catchment's average properties.
BOUNDS = {
    "impervious": (0.5, 1.1),
    "width": (0.5, 1.5),
    "slope": (0.5, 1.5),
    "paved_storage": (0.5, 1.5),
    "roughness": (0.5, 1.5),
    "soil_storage": (0.5, 1.5),
    "no_storage": (0.5, 1.5),
    "channel_roughness": (1.0, 1.5),
}
LOWER, UPPER = np.transpose(list(BOUNDS.values()))
MARGINALS = {name: stats.uniform(low, high - low) for name, (low, high) in BOUNDS.items()}
STEPS = np.arange(601.0)  # of two minutes each

TRUTH = np.array([0.85, 1.1, 0.9, 1.2, 0.9, 0.8, 1.0, 1.2])
TRUE_SIGMA, TRUE_LENGTH = 20.0, 2.5  # l/s and steps
TRUE_DISCREPANCY = np.array([-5.0, -9.0, 8.0, 23.0, -4.0, -22.0])  # l/s


def rainfall() -> np.ndarray:
    """Five showers, in mm/h at each step."""
    showers = [(130, 22, 3.0), (185, 9, 7.5), (240, 25, 4.0), (320, 12, 5.5), (395, 30, 2.0)]
    return np.sum([peak * np.exp(-(((STEPS - at) / span) ** 2)) for at, span, peak in showers], 0)


def outflow(x: np.ndarray) -> np.ndarray:
    """The outflow in l/s, (runs, 601), for inputs (runs, 8).

    Three surfaces (bare paving, paving with puddles, and soil) are non-linear reservoirs with
    Manning's law. They drain through two linear reservoirs, which stand for the channels.
    """
    impervious, width, slope, paved_storage, roughness, soil_storage, no_storage, channel = x.T
    paved, bare = 0.36 * impervious, 0.19 * no_storage
    areas = 160e4 * np.array([paved * bare, paved * (1 - bare), 0.1 * (1 - paved)])  # m2
    storages = 2e-3 * np.array([0 * paved, paved_storage, soil_storage])  # m
    manning = np.array([0.12 * roughness, 0.12 * roughness, 0.3 + 0 * paved])
    conveyance = width * np.sqrt(0.114 * slope) / (35.7 * manning)
    infiltration = np.array([[0.0], [0.0], [1.5 / 3.6e6]])  # m/s
    seconds, depths, flows = 30.0, np.zeros_like(areas), np.zeros((2, len(x)))
    passed = 1 - np.exp(-seconds / (300 * channel))
    series = np.empty((len(x), len(STEPS)))
    for step, rain in enumerate(rainfall() / 3.6e6):
        for _ in range(4):
            runoff = conveyance * np.maximum(depths - storages, 0) ** (5 / 3)
            depths = np.maximum(depths + seconds * (rain - infiltration - runoff), 0)
            flows += passed * (np.array([(areas * runoff).sum(axis=0), flows[0]]) - flows)
        series[:, step] = 60 + 1000 * flows[1]  # on top of the dry-weather flow
    return series


def stored_runs(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A Latin hypercube and its outflows."""
    x = stats.qmc.scale(stats.qmc.LatinHypercube(8, rng=rng).random(count), LOWER, UPPER)
    return x, outflow(x)


def discrepancy(coefficients: np.ndarray) -> np.ndarray:
    """Curves (..., 601) from coefficients (6, ...) of normalised Legendre polynomials."""
    basis = np.polynomial.legendre.legvander(STEPS / 300 - 1, 5) * np.sqrt(2 * np.arange(6) + 1)
    return (basis @ coefficients).T


def measurements(rng: np.random.Generator) -> np.ndarray:
    """The outflow at TRUTH, with a smooth discrepancy and correlated noise."""
    memory = np.exp(-1 / TRUE_LENGTH)
    shocks = rng.normal(0, TRUE_SIGMA, len(STEPS))
    shocks[1:] *= np.sqrt(1 - memory**2)
    noise = signal.lfilter([1], [1, -memory], shocks)
    return outflow(TRUTH[None])[0] + discrepancy(TRUE_DISCREPANCY) + noise


def calibration(chaos: "pmm.Chaos", data: np.ndarray, systematic: bool) -> pm.Model:
    """Independent errors (10.18), or a discrepancy with correlated errors (10.23)."""
    with pm.Model(coords={"input": list(BOUNDS)}) as model:
        centre, spread = (LOWER + UPPER) / 2, (UPPER - LOWER) / 6
        x = pm.TruncatedNormal("x", centre, spread, lower=LOWER, upper=UPPER, dims="input")
        noise = pmm.Noise(
            sigma=pm.Uniform.dist(0, 100),
            correlation_length=pm.Uniform.dist(0, 100) if systematic else None,
            discrepancy=pmm.Legendre(degree=5, scale=10) if systematic else None,
        )
        noise("outflow", chaos(x), along=STEPS, observed=data)
    return model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=2048, help="stored runs for the surrogate")


def run(options: Namespace) -> Outcome:
    rng = np.random.default_rng(options.seed)
    data = measurements(rng)
    chaos = pmm.fit_chaos(*stored_runs(options.runs, rng), MARGINALS, degree=10, explained=0.9999)
    simple, full = (
        pm.sample(
            options.draws,
            chains=options.chains,
            model=calibration(chaos, data, systematic),
            nuts_sampler="nutpie",
            target_accept=0.9,
            random_seed=options.seed,
        )
        for systematic in (False, True)
    )
    draws = {"independent errors": az.extract(simple), "discrepancy": az.extract(full)}
    columns = {"truth": TRUTH, "total Sobol": chaos.sobol(aggregate=True)["total"].to_numpy()}
    for label, posterior in draws.items():
        x = posterior["x"].transpose(..., "input").to_numpy()
        columns[f"z, {label}"] = (x.mean(axis=0) - TRUTH) / x.std(axis=0)
    findings = (
        "The table above is for the model with a discrepancy and correlated errors. The runs and "
        f"the measurements are synthetic.\n{chaos}\n\n"
        f"{pd.DataFrame(columns, index=list(BOUNDS)).round(2).to_string()}\n"
        "z is the posterior mean's distance from the truth, in posterior sds. With independent "
        f"errors sigma is {float(draws['independent errors']['outflow_sigma'].mean()):.1f} l/s; "
        f"the truth is {TRUE_SIGMA:g}."
    )
    variables = ["x", "outflow_sigma", "outflow_correlation_length", "outflow_discrepancy"]
    return Outcome(full, variables, options.runs, _plot(chaos, data, draws), findings)


def _plot(chaos: "pmm.Chaos", data: np.ndarray, draws: dict[str, Any]) -> Figure:
    figure, hours = Figure(figsize=(11, 8), layout="constrained"), STEPS / 30
    upper, lower = figure.subfigures(2, 1, squeeze=False)[:, 0]
    left, right = upper.subplots(1, 2, width_ratios=(3, 2))
    left.plot(hours, data, "k.", markersize=2, label="measured")
    marginals = lower.subplots(2, 4).ravel()
    for label, posterior in draws.items():
        x = posterior["x"].transpose(..., "input").to_numpy()
        curves = chaos(x)
        if "outflow_discrepancy" in posterior:
            offsets = discrepancy(posterior["outflow_discrepancy"].transpose(..., "sample").values)
            curves = curves + offsets
            band = np.quantile(offsets, [0.05, 0.95], axis=0)
            right.fill_between(hours, *band, color="C1", alpha=0.4, label="90% band")
        left.plot(hours, curves.mean(axis=0), linewidth=1.2, label=label)
        for axes, values, bounds in zip(marginals, x.T, BOUNDS.values(), strict=True):
            axes.hist(values, bins=40, range=bounds, density=True, histtype="step")
    right.plot(hours, discrepancy(TRUE_DISCREPANCY), "k--", label="truth")
    for axes, label in (left, "Outflow (l/s)"), (right, "Discrepancy (l/s)"):
        axes.set(xlabel="Time (h)", ylabel=label)
        axes.legend()
    for axes, name, truth in zip(marginals, BOUNDS, TRUTH, strict=True):
        axes.axvline(truth, color="k", linestyle="--")
        axes.set(xlabel=name, yticks=[])
    upper.suptitle("A synthetic catchment under two error models")
    lower.suptitle("Posteriors of the inputs, with the truth dashed")
    return figure
