"""Outputs at given conditions, from posterior draws or from chosen values."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from .._compat import Draws
from ..simulation.signature import suggest
from . import draws, labels
from .assembly import Assembly
from .population import Population
from .table import Table
from .transfer import Transfer

if TYPE_CHECKING:
    from .multilevel import Multilevel


def predict(
    template: "Multilevel",
    idata: Draws,
    table: Table,
    new: bool,
    noise: bool,
    discrepancy: bool,
    count: int | None,
    rng: np.random.Generator,
) -> xr.Dataset:
    transfer = Transfer(template, idata, table, known=not new)
    transfer.posterior = draws.thinned(transfer.posterior, count)
    populations = [name for name, x in template.each_input.items() if isinstance(x, Population)]
    arrays = 4 * len(template.observed) + 2 * len(populations)
    draws.require_room(transfer.posterior, len(table.owners), arrays, "Predicting")
    if not new:
        _refuse_unknown(template, transfer.posterior, table.dim, table.labels)
    assembly = transfer.assembly.forecast(noise, discrepancy)
    model, posterior = assembly.model, transfer.posterior

    def known(variable: Any) -> np.ndarray:
        for dim in () if new else model.named_vars_to_dims.get(variable.name, ()):
            _refuse_unknown(template, posterior, dim, model.coords[dim])
        return draws.carry(posterior, model, variable, unseen=table.dim if new else None)

    outputs, values = _draw(assembly, known, rng)
    order, lead = np.argsort(table.positions), (posterior.sizes["chain"], posterior.sizes["draw"])
    inputs = draws.evaluate([assembly.inputs[name] for name in populations], values)
    columns = {name: (x, order) for name, x in outputs.items()}
    for name, x in zip(populations, inputs, strict=True):
        columns.setdefault(name, (x, table.owners[order]))
    coords: dict[str, Any] = {name: posterior[name].to_numpy() for name in ("chain", "draw")}
    coords["row"] = table.row_labels[order]
    for name in [*[table.dim] * bool(template.experiment), *table.along]:
        coords.setdefault(name, ("row", table.by_row(name)[order]))
    variables = {
        name: (("chain", "draw", "row"), _by_chain(x, lead).take(rows, axis=-1))
        for name, (x, rows) in columns.items()
        if name not in coords
    }
    return xr.Dataset(variables, coords)


def _by_chain(values: np.ndarray, lead: tuple[int, int]) -> np.ndarray:
    """Values of shape (draws, n), or (1, n) if they are the same for all, as (*lead, n)."""
    return np.broadcast_to(values, (lead[0] * lead[1], values.shape[1])).reshape(*lead, -1)


def simulate(
    assembly: Assembly, truth: Mapping[str, Any], rng: np.random.Generator
) -> pd.DataFrame:
    table, unknowns = assembly.table, {x.name: x for x in assembly.model.free_RVs}
    given = {}
    for name, value in truth.items():
        if name not in unknowns:
            raise ValueError(
                f"`truth` names {name!r}, which the model lacks. "
                + suggest(name, unknowns, "unknowns")
            )
        given[name] = _true_value(assembly.model, name, value)

    def known(variable: Any) -> np.ndarray:
        return np.full((1, *draws.size_of(variable)), given.get(variable.name, np.nan))

    outputs, values = _draw(assembly, known, rng)
    result = table.source.iloc[table.positions].copy()
    for name, column in outputs.items():
        result[name] = column[0]
    # The truth of an earlier simulation is replaced, but never what may be a condition.
    conditions = result if assembly.unknowns.calls else assembly.template.condition_columns
    names = [
        name
        for name in assembly.inputs
        if name in unknowns and not (name in conditions or name in outputs)
        if not assembly.core_dims(name)
    ]
    inputs = draws.evaluate([assembly.inputs[name] for name in names], values)
    for name, (own,) in zip(names, inputs, strict=True):
        result[name] = own[table.owners] if own.ndim else own
    return result.iloc[np.argsort(table.positions)]


def _true_value(model: pm.Model, name: str, value: Any) -> np.ndarray:
    dims, shape = model.named_vars_to_dims.get(name, ()), draws.size_of(model[name])
    if isinstance(value, pd.Series | Mapping) and len(dims) == 1:
        series, wanted = pd.Series(value), model.coords[dims[0]]
        if (places := labels.positions(wanted, series.index)).min() < 0:
            raise ValueError(
                f"`truth` gives {name!r} no value for {dims[0]} {wanted[places.argmin()]}. Label "
                f"its values by {dims[0]}, or give an array in the order of the sorted labels."
            )
        value = series.to_numpy()[places]
    array = np.asarray(value, float)
    if array.shape not in ((), shape) or not np.isfinite(array).all():
        raise ValueError(
            f"`truth` gives {name!r} as {value!r}. Give finite numbers of shape {shape}."
        )
    return array


def _draw(
    assembly: Assembly, known: Callable[[Any], np.ndarray], rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], draws.Values]:
    """Each output (draws, rows), and the values of the variables behind them."""
    outputs = assembly.outputs
    parameters = [x for own in outputs.values() if own.law for x in own.law.parameters.values()]
    graphs = [*[own.mean for own in outputs.values()], *parameters]
    values = draws.complete(assembly.model, graphs, known, rng)
    count, results, innovations = draws.length_of(values), [], {}
    for own in outputs.values():
        if own.law is None:
            results.append(own.mean)
            continue
        z, size = pt.tensor(shape=own.rows.shape, dtype="float64"), (count, len(own.rows))
        if (nu := own.law.parameters.get("nu")) is None:
            innovations[z] = rng.normal(size=size)
        else:
            innovations[z] = rng.standard_t(
                draws.evaluate([nu], values)[0].reshape(count, -1), size
            )
        results.append(own.law.perturb(own.mean, z))
    return dict(zip(outputs, draws.evaluate(results, values | innovations), strict=True)), values


def _refuse_unknown(template: "Multilevel", posterior: xr.Dataset, dim: str, names: Any) -> None:
    if dim not in posterior.dims or names is None:
        if template.is_noise_free and dim == (template.experiment or "experiment"):
            raise ValueError(
                f"With noise-free data the posterior holds no values for each {dim}. Pass "
                "new=True to predict new ones."
            )
        return
    if len(unknown := np.flatnonzero(labels.positions(names, posterior[dim]) < 0)):
        fitted = labels.spelled(posterior[dim])
        raise ValueError(
            f"The posterior has no {dim} {names[unknown[0]]!s}; it has "
            f"{', '.join(fitted[:8])}{', ...' * (len(fitted) > 8)}. Correct the label, or pass "
            "new=True to predict unseen ones."
        )
