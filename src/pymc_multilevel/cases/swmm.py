"""An EPA SWMM drainage model, calibrated on measured water depths (needs a model folder).

The folder holds one ``.inp`` file, the files that it names, and ``observed_depth.csv``. That table
has the columns ``node`` and ``depth_obs_m``, and for each node a row for every reporting step, in
order, blank where nothing was measured. About the first half of the period is fitted, and the
rest is kept to judge the result.
"""

import importlib.util
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.figure import Figure

import pymc_multilevel as pmm

from . import Outcome, _swmm_engine

#: The prior standard deviation of the logarithm of each factor on the model as it is given.
SPREAD = 0.5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a SWMM model with observed_depth.csv")
    factors = list(_swmm_engine.FACTORS)
    parser.add_argument("--factors", nargs="+", choices=factors, default=["width", "roughness"])
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="runs at a time")
    parser.add_argument("--store", type=Path, help="by default swmm.sqlite in the output folder")
    parser.add_argument("--tolerance", type=float, default=0.25, help="of the emulation")
    parser.add_argument("--max-runs", type=int, default=3000)


def read_depths(folder: Path) -> pd.DataFrame:
    """The measurements, with the reporting ``step`` of each and whether it is ``fitted``."""
    path = folder / "observed_depth.csv"
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}. Give the folder of a model that has one.")
    table = pd.read_csv(path, dtype={"node": str})
    if missing := {"node", "depth_obs_m"} - set(table):
        raise ValueError(f"{path} lacks the column(s) {sorted(missing)}.")
    table["step"] = table.groupby("node").cumcount()
    middle = table["step"].max() / 2
    table = table.dropna(subset="depth_obs_m").reset_index(drop=True)
    steps = np.unique(table["step"])
    if not (steps < middle).any() or not (steps > middle).any():
        raise ValueError(f"{path} needs measurements in both halves of the period.")
    # A storm is not cut in two if there is a break in the record nearby.
    starts = [step for step in steps[1:][np.diff(steps) > 1] if abs(step - middle) < middle / 4]
    cut = min(starts, key=lambda step: abs(step - middle), default=middle)
    return table.assign(fitted=table["step"] < cut)


def engine(folder: Path, table: pd.DataFrame, factors: Sequence[str]) -> "pmm.Program":
    """SWMM as a function from the factors to the depth at each measurement."""
    if importlib.util.find_spec("pyswmm") is None:
        raise ImportError("This case needs: pip install 'pymc-multilevel[swmm]'")
    models = [path for path in folder.iterdir() if path.suffix.lower() == ".inp"]
    if len(models) != 1:
        raise ValueError(f"{folder} has {len(models)} .inp files. Give a folder with one.")
    text = models[0].read_text("latin-1")
    named = [p for p in folder.iterdir() if re.search(rf'[\s"]{re.escape(p.name)}[\s"/]', text)]
    if "retention" in factors and not re.search(r"(?im)^\s*INFILTRATION\s+CURVE_NUMBER", text):
        raise ValueError(f"{models[0]} has no curve numbers. Leave the factor 'retention' out.")
    values = [name + "={{" + name + "}}" for name in factors]
    (rows, nodes), steps = pd.factorize(table["node"]), table["step"].to_numpy()
    return pmm.Program(
        # -P keeps this module off the path, where it would hide SWMM's package of the same name.
        [sys.executable, "-P", Path(_swmm_engine.__file__), models[0].name, *values, "--", *nodes],
        files=sorted({*models, *named}),
        read=lambda run: np.loadtxt(run / "depths.txt", ndmin=2)[rows, steps],
    )


def build(swmm: "pmm.ForwardModel", table: pd.DataFrame) -> pm.Model:
    fitted = table[table["fitted"]]
    with pm.Model() as model:
        depth = swmm(**{name: pm.LogNormal(name, 0, SPREAD) for name in swmm.names})
        # Correlated errors would fit the changes of depth, which a small lag in the rain spoils.
        noise = pmm.Noise(sigma=pm.HalfNormal.dist(0.3))
        noise("depth", depth[fitted.index.to_numpy()], observed=fitted["depth_obs_m"].to_numpy())
    return model


def efficiency(rows: pd.DataFrame, column: str) -> float:
    """Nash-Sutcliffe efficiency, against the mean depth of each node."""
    depth = rows["depth_obs_m"]
    spread = depth - depth.groupby(rows["node"]).transform("mean")
    return float(1 - ((rows[column] - depth) ** 2).sum() / (spread**2).sum())


def run(options: Namespace) -> Outcome:
    table = read_depths(options.folder)
    program = engine(options.folder, table, options.factors)
    swmm = pmm.ForwardModel(
        program,
        ",".join("()" for _ in program.inputs) + f"->({len(table)})",
        workers=options.workers,
        store=options.store or options.output / "swmm.sqlite",
    )
    try:
        idata = pmm.sample_emulated(
            options.draws,
            chains=options.chains,
            model=build(swmm, table),
            tolerance=options.tolerance,
            max_runs=options.max_runs,
            random_seed=options.seed,
        )
        medians = {name: float(idata["posterior"][name].median()) for name in swmm.names}
        table["given"], table["calibrated"] = swmm(*[[1.0, medians[n]] for n in swmm.names])
    finally:
        swmm.close()
    variables = [*swmm.names, "depth_sigma"]
    return Outcome(idata, variables, swmm.runs, _plot(table), _findings(table))


def _findings(table: pd.DataFrame) -> str:
    left_out = table[~table["fitted"]]
    groups = {"Fitted, all nodes": table[table["fitted"]], "Left out, all nodes": left_out}
    groups |= {f"Left out, {node}": rows for node, rows in left_out.groupby("node")}
    lines = [
        f"{name} ({len(rows)} depths): "
        f"{efficiency(rows, 'given'):.3f} -> {efficiency(rows, 'calibrated'):.3f}"
        for name, rows in groups.items()
    ]
    return "\n".join(["Nash-Sutcliffe efficiency, as given -> at the posterior medians", *lines])


def _plot(table: pd.DataFrame) -> Figure:
    nodes = table.groupby("node")
    figure = Figure(figsize=(10, 0.6 + 2 * nodes.ngroups), layout="constrained")
    panels: Any = figure.subplots(nodes.ngroups, squeeze=False)[:, 0]
    for axes, (node, rows) in zip(panels, nodes, strict=True):
        rows = rows.reset_index(drop=True)
        axes.plot(rows["depth_obs_m"], "k.", markersize=3, label="Measured")
        axes.plot(rows["given"], color="tab:orange", linewidth=1, label="As given")
        axes.plot(rows["calibrated"], color="tab:blue", linewidth=1, label="Calibrated")
        edges = rows["fitted"].sum() - 0.5, len(rows) - 0.5
        axes.axvspan(*edges, color="0.92", zorder=0, label="Left out of the fit")
        axes.set(ylabel=f"Depth at {node} (m)", xlim=(-0.5, edges[1]))
    figure.legend(*panels[0].get_legend_handles_labels(), ncols=4, loc="outside upper center")
    panels[-1].set(xlabel="Measurement, in order of time")
    return figure
