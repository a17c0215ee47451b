"""``Multilevel``: a simulator and what is known of its inputs, ready for any table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace

from ..distributions.noise import Noise
from ..distributions.priors import register
from ..forward.model import ForwardModel, as_forward
from ..simulation.signature import suggest
from . import noise_free, values
from .population import Population
from .table import Table


class Multilevel:
    """A template that builds a plain PyMC model from a long table.

    Parameters
    ----------
    forward : callable or ForwardModel
        The simulator, written for one experiment. Its parameters match ``inputs`` by name.
        With several outputs it returns a dict keyed like ``observed``.
    inputs : dict
        For each input: a `Population` (its own unknown value in each experiment), a prior such as
        ``pm.Normal.dist(0, 1)`` (one unknown constant), a column name (a known condition), a
        number (a known constant), or a function that is called inside the model with a table of
        one row per experiment.
    observed : dict
        For each measured column, its `Noise`.
    experiment : str, optional
        The column that labels experiments. It names their dimension in the results.
    along : str or sequence of str, optional
        The columns that reach the simulator as one vector per experiment, sorted by the first.

    Attributes
    ----------
    forward : ForwardModel
        The wrapped simulator; ``forward.runs`` counts its runs.

    Examples
    --------
    >>> import pandas as pd, pymc as pm, pymc_multilevel as pmm
    >>> template = pmm.Multilevel(
    ...     lambda k, load: load / k,
    ...     inputs={"k": pmm.Population(pm.LogNormal, mean=pm.Uniform.dist(0, 9), sd=1), "load": "N"},
    ...     observed={"stretch": pmm.Noise(sigma=0.1)},
    ...     experiment="spring",
    ...     along="N",
    ... )
    >>> table = pd.DataFrame({"spring": ["a", "a", "b"], "N": [1, 2, 2], "stretch": [0.3, 0.5, 0.7]})
    >>> template.build(table).free_RVs
    [k_mean, k]
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        inputs: Mapping[str, Any],
        observed: Mapping[str, Noise | None],
        experiment: str | None = None,
        along: str | Sequence[str] = (),
    ) -> None:
        self.forward = as_forward(forward)
        self.inputs, self.observed, self.experiment = dict(inputs), dict(observed), experiment
        self.along = (along,) if isinstance(along, str) else tuple(along or ())
        self.forward.parameters.check(list(self.inputs))
        for name, value in self.inputs.items():
            if not isinstance(value, Population):
                values.check(f"The input {name!r}", value)
        if not self.observed:
            raise ValueError("`observed` is empty. Name the measured column and give its Noise.")
        for name, noise in self.observed.items():
            if not isinstance(noise, Noise | None):
                raise TypeError(
                    f"observed[{name!r}] is {noise!r}. Give pmm.Noise(sigma=...), or None for "
                    "noise-free data."
                )

    def build(self, table: Any) -> pm.Model:
        """Build the model for some measurements. The simulator is not run.

        Parameters
        ----------
        table : DataFrame or Dataset
            One row per measurement, in any order. NaN marks a missing measurement.

        Returns
        -------
        pymc.Model
        """
        return self._model(self._read(table, list(self.observed)), measured=True)

    def simulate(
        self, conditions: Any, truth: Mapping[str, Any] | None = None, random_seed: Any = None
    ) -> pd.DataFrame:
        """Draw a synthetic table from the model.

        Parameters
        ----------
        conditions : DataFrame or Dataset
            A table as for `build`, without the measurements.
        truth : dict, optional
            Values for variables of the model, by name. The rest are drawn from their priors.
        random_seed : int or Generator, optional

        Returns
        -------
        DataFrame
            The conditions, the measured columns, and a column with the true value of each unknown
            input.
        """
        table = self._read(conditions, [])
        model = self._model(table, measured=False)
        unknowns = {x.name: x for x in model.free_RVs if x.name not in self.observed}
        fixed = {}
        for name, value in (truth or {}).items():
            if name not in unknowns:
                raise ValueError(
                    f"`truth` names {name!r}, which the model lacks. "
                    + suggest(name, unknowns, "unknowns")
                )
            variable = unknowns[name]
            fixed[variable] = pt.broadcast_to(np.asarray(value, variable.dtype), variable.shape)
        inputs = [
            name
            for name in self.inputs
            if name in unknowns and name not in table.source
            if unknowns[name].ndim == isinstance(self.inputs[name], Population)
        ]
        names = [*self.observed, *inputs]
        graph = clone_replace([model[name] for name in names], fixed, rebuild_strict=False)
        draws = pm.draw(graph, random_seed=random_seed, mode="FAST_COMPILE")
        result = table.source.iloc[table.positions].copy()
        for name, draw in zip(names, draws, strict=True):
            result[name] = draw[table.owners] if name in inputs and draw.ndim else draw
        return result.iloc[np.argsort(table.positions)]

    def _read(self, source: Any, outputs: Sequence[str]) -> Table:
        conditions = list(values.column_names(self.inputs))
        return Table(source, self.experiment, self.along, outputs, conditions)

    def _model(self, table: Table, measured: bool) -> pm.Model:
        with pm.Model(coords={table.dim: table.labels}, model=None) as model:
            if None in self.observed.values():
                inputs = {
                    name: value.dist(name, table)
                    if isinstance(value, Population)
                    else self._input(name, value, table)
                    for name, value in self.inputs.items()
                }
                noise_free.observe(
                    list(self.observed), self._shaped(inputs, table), inputs, table, measured
                )
                return model
            inputs = {name: self._input(name, value, table) for name, value in self.inputs.items()}
            predictions = self._predict(inputs, table)
            for name, noise in self.observed.items():
                assert noise is not None
                data = table.measurements(name) if measured else np.zeros(len(table.owners))
                rows = np.flatnonzero(~np.isnan(data))
                model.add_coord(f"{name}_row", table.row_labels[rows])
                parameters = {
                    key: values.resolve(f"{name}_{key}", value, table, rows)
                    for key, value in noise.parameters.items()
                }
                Noise(**parameters)(
                    name,
                    predictions[name] if len(rows) == len(data) else predictions[name][rows],
                    observed=data[rows] if measured else None,
                    dims=f"{name}_row",
                )
        return model

    def _input(self, name: str, value: Any, table: Table) -> Any:
        if isinstance(value, Population):
            return register(name, value.dist(name, table), dims=(table.dim,))
        if isinstance(value, str) and value in self.along:
            return table.vectors(value)
        return values.resolve(name, value, table)

    def _predict(self, inputs: Mapping[str, Any], table: Table) -> dict[str, Any]:
        """The simulator's outputs, each with one element for each row of the table."""
        forward = self._shaped(inputs, table)
        if not any(isinstance(value, pt.TensorVariable) for value in inputs.values()):
            raise ValueError("Every input is known. Give one a prior or a Population.")
        if self.along and not isinstance(forward, ForwardModel) and not forward.output_shape:
            # A surrogate has scalar inputs, so it is evaluated row by row.
            inputs = {name: self._per_row(name, value, table) for name, value in inputs.items()}
        outputs = forward(**inputs)
        if not isinstance(outputs, dict):
            outputs = dict.fromkeys(self.observed, outputs)
        if missing := [name for name in self.observed if name not in outputs]:
            raise ValueError(
                f"The simulator has no output {missing[0]!r}. {suggest(missing[0], outputs, 'outputs')}"
            )
        return {name: _by_row(name, outputs[name], table) for name in self.observed}

    def _per_row(self, name: str, value: Any, table: Table) -> Any:
        if isinstance(self.inputs[name], str):
            return table.by_row(self.inputs[name])
        return value[table.owners] if value.ndim else value

    def _shaped(self, inputs: Mapping[str, Any], table: Table) -> Any:
        """The simulator with output names, and with a signature unless it has its own."""
        forward = self.forward
        if not isinstance(forward, ForwardModel):
            return forward
        outputs = forward.outputs or tuple(self.observed)
        if forward.signature is not None:
            return forward.with_signature(forward.signature, outputs)
        dims = dict.fromkeys([*forward.names, *inputs], "")
        for name, value in self.inputs.items():
            if isinstance(value, str):
                dims[name] = "along" * (value in self.along)
            elif not isinstance(value, Population):
                # A function gives one value per experiment, or one for all; the rest are shared.
                axes = range(callable(value), inputs[name].ndim)
                dims[name] = ",".join(f"{name}_{axis}" for axis in axes)
        output = "along" if "along" in dims.values() else str(table.lengths[0]) * bool(self.along)
        sides = dims.values(), [output] * len(outputs)
        signature = "->".join(",".join(f"({part})" for part in side) for side in sides)
        return forward.with_signature(signature, outputs)


def _by_row(name: str, output: Any, table: Table) -> Any:
    """Spread an output over the rows: it is per row, per experiment, or the same for all."""
    count, rows, shape = len(table.labels), len(table.owners), output.type.shape
    width = table.lengths[0] if np.ptp(table.lengths) == 0 else -1
    if table.along and shape == (width,):
        return output if count == 1 else pt.tile(output, count)
    if table.along and shape in ((count, width), (rows,)):
        return output.reshape((rows,))
    if shape in ((), (count,)):
        return pt.broadcast_to(output, (count,))[table.owners]
    raise ValueError(
        f"The output {name!r} has shape {shape}, but the table has {rows} rows in {count} "
        "experiments. The simulator must give one value for each row, or for each experiment."
    )
