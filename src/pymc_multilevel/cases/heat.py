"""Conductivities of inclusions from temperatures, without MCMC and by NUTS (synthetic data).

Sizes, priors and noise follow Nagel (2017), sections 8.5.3, 8.5.4 and 9.5. The thesis gives neither
its geometry nor its data, so the numbers differ.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.figure import Figure
from scipy import linalg

import pymc_multilevel as pmm

from . import Outcome

TOP_TEMPERATURE, FLUX, NOISE = 200.0, 2000.0, 0.25
HEIGHT = 0.6
#: Square cells along the width of 1 m, and along the side of an inclusion.
CELLS, SIDE = 30, 4


@dataclass(frozen=True)
class Setup:
    """Conductivities in W/m/K, and the cell at the lower left corner of each inclusion."""

    matrix: float
    truth: tuple[float, ...]
    corners: tuple[tuple[int, int], ...]
    sensors: int


SETUPS = {
    2: Setup(15.0, (32.0, 28.0), ((8, 7), (18, 7)), 12),
    4: Setup(15.0, (20.0, 27.0, 33.0, 40.0), ((7, 3), (19, 3), (7, 11), (19, 11)), 16),
    6: Setup(
        30.0,
        (20.0, 24.0, 28.0, 32.0, 36.0, 40.0),
        ((4, 3), (13, 3), (22, 3), (4, 11), (13, 11), (22, 11)),
        20,
    ),
}


class Plate:
    """Steady heat conduction by bilinear finite elements: held at the top, heated from below.

    The stiffness is linear in the conductivities, so it is assembled once, in banded form.
    """

    def __init__(self, setup: Setup, refinement: int = 1) -> None:
        try:
            import skfem
            from skfem.models.poisson import laplace, unit_load
        except ImportError as error:
            raise ImportError(
                "This case needs scikit-fem: pip install 'pymc-multilevel[fem]'"
            ) from error
        columns, rows = CELLS * refinement, round(CELLS * HEIGHT) * refinement
        mesh = skfem.MeshQuad.init_tensor(
            np.linspace(0, 1, columns + 1), np.linspace(0, HEIGHT, rows + 1)
        )
        basis = skfem.Basis(mesh, skfem.ElementQuad1())
        cells = mesh.p[:, mesh.t].mean(axis=1).T * CELLS
        region = np.zeros(len(cells), int)
        for number, corner in enumerate(setup.corners, start=1):
            region[((cells > corner) & (cells < np.add(corner, SIDE))).all(axis=1)] = number
        free = np.flatnonzero(mesh.p[1] < HEIGHT - 1e-9)
        bands = []
        for number in range(len(setup.corners) + 1):
            part = basis.with_elements(np.flatnonzero(region == number))
            stiffness = laplace.assemble(part)[free][:, free]
            bands.append([np.pad(stiffness.diagonal(k), (0, k)) for k in range(rows + 2)])
        self.matrix = setup.matrix * np.array(bands[0])
        self.inclusions: np.ndarray = np.array(bands[1:])
        bottom = basis.boundary(mesh.facets_satisfying(lambda x: x[1] == 0))
        self.load = FLUX * unit_load.assemble(bottom)[free]
        across = (np.arange(setup.sensors // 2) + 0.5) / (setup.sensors // 2)
        sensors = np.array([np.tile(across, 2), np.repeat([0.05, HEIGHT - 0.05], len(across))])
        self.probes = basis.probes(sensors).tocsr()[:, free]

    def __call__(self, k: np.ndarray) -> np.ndarray:
        """The temperatures at the sensors, for one conductivity per inclusion."""
        stiffness = self.matrix + np.tensordot(k, self.inclusions, 1)
        rise = linalg.solveh_banded(stiffness, self.load, lower=True, check_finite=False)
        return TOP_TEMPERATURE + self.probes @ rise


def build(inclusions: int, seed: int = 1) -> tuple[pm.Model, "pmm.ForwardModel"]:
    """The model for 2, 4 or 6 inclusions, with synthetic data, and its simulator."""
    setup = SETUPS[inclusions]
    plate = Plate(setup)
    data = np.random.default_rng(seed).normal(plate(np.array(setup.truth)), NOISE)
    forward = pmm.ForwardModel(plate, f"(k)->({setup.sensors})", bounds={"k": (1e-3, None)})
    with pm.Model(coords={"inclusion": range(1, inclusions + 1)}) as model:
        if inclusions == 2:
            k = pm.Uniform("k", 20.0, 40.0, dims="inclusion")
        elif inclusions == 4:
            k = pm.Normal("k", 30.0, 5.0, dims="inclusion")
        else:
            variance = np.log1p((6 / 30) ** 2)
            k = pm.LogNormal("k", np.log(30) - variance / 2, np.sqrt(variance), dims="inclusion")
        pm.Normal("temperature", forward(k), NOISE, observed=data)
    return model, forward


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--inclusions", type=int, choices=list(SETUPS), default=4)


def run(options: Namespace) -> Outcome:
    model, forward = build(options.inclusions, options.seed)
    methods: dict[str, Any] = {"Laplace": pmm.fit_laplace, "Spectral": pmm.fit_spectral}
    methods["Transport"] = pmm.fit_transport
    fits = {name: fit(model, random_seed=options.seed) for name, fit in methods.items()}
    before = forward.runs
    idata = pm.sample(
        options.draws,
        chains=options.chains,
        model=model,
        nuts_sampler="nutpie",
        random_seed=options.seed,
    )
    runs = {name: fit.runs for name, fit in fits.items()}
    try:
        fits["NUTS, bridge"] = pmm.fit_bridge(idata, model, random_seed=options.seed)
    except pmm.FidelityError as error:
        raise SystemExit(f"{error} Raise --draws.") from error
    runs["NUTS, bridge"] = forward.runs - before
    table = pd.DataFrame(
        {
            name: {"runs": f"{runs[name]:,}"}
            | {"log evidence": f"{fit.log_evidence:.3f} ± {fit.log_evidence_error:.3f}"}
            | {label: f"{x['mean']:.2f}, sd {x['sd']:.2f}" for label, x in fit.summary().iterrows()}
            for name, fit in fits.items()
        }
    )
    figure = _plot(fits, idata, SETUPS[options.inclusions].truth)
    return Outcome(idata, ["k"], forward.runs, figure, table.to_string())


def _plot(fits: dict[str, Any], idata: Any, truth: tuple[float, ...]) -> Figure:
    figure = Figure(figsize=(10, 1.5 * len(truth) + 0.5), layout="constrained")
    nuts = az.extract(idata, var_names="k").values
    others = {
        name: az.extract(fits[name].sample(draws, random_seed=1), var_names="k").values
        for name, draws in (("Laplace", 20_000), ("Transport", 2000))
    }
    for i, axes in enumerate(figure.subplots(len(truth) // 2, 2).ravel()):
        _, edges, _ = axes.hist(nuts[i], 25, density=True, color="0.85", label="NUTS")
        for name, draws in others.items():
            axes.hist(draws[i], edges, density=True, histtype="step", label=name)
        grid = np.linspace(edges[0], edges[-1], 200)
        axes.plot(grid, fits["Spectral"].marginal(f"k[{i + 1}]")(grid), "k", label="Spectral")
        axes.axvline(truth[i], color="k", linestyle=":", label="Truth")
        axes.set(xlabel=f"Conductivity of inclusion {i + 1} (W/m/K)", ylabel="Density")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure
