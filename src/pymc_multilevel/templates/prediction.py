"""Outputs at given conditions, from posterior draws or from chosen values."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from .._compat import Draws
from ..simulation.signature import suggest
from . import draws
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
    for name, value in assembly.inputs.items():
        if isinstance(template.each_input[name], Population):
            outputs.setdefault(name, draws.evaluate([value], values)[0][:, table.owners])
    coords: dict[str, Any] = {name: posterior[name].to_numpy() for name in ("chain", "draw")}
    coords["row"] = table.row_labels[order]
    for name in [*[table.dim] * bool(template.experiment), *table.along]:
        coords.setdefault(name, ("row", table.by_row(name)[order]))
    size = lead[0] * lead[1], len(order)
    arrays = {
        name: (("chain", "draw", "row"), np.broadcast_to(x, size)[:, order].reshape(*lead, -1))
        for name, x in outputs.items()
        if name not in coords
    }
    return xr.Dataset(arrays, coords)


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
        array, shape = np.asarray(value, float), draws.size_of(unknowns[name])
        if array.shape not in ((), shape) or not np.isfinite(array).all():
            raise ValueError(
                f"`truth` gives {name!r} as {value!r}. Give finite numbers of shape {shape}."
            )
        given[name] = array

    def known(variable: Any) -> np.ndarray:
        return np.full((1, *draws.size_of(variable)), given.get(variable.name, np.nan))

    outputs, values = _draw(assembly, known, rng)
    result = table.source.iloc[table.positions].copy()
    for name, column in outputs.items():
        result[name] = column[0]
    for name, value in assembly.inputs.items():
        if name in unknowns and name not in result and not assembly.core_dims(name):
            own = draws.evaluate([value], values)[0][0]
            result[name] = own[table.owners] if own.ndim else own
    return result.iloc[np.argsort(table.positions)]


def _draw(
    assembly: Assembly, known: Callable[[Any], np.ndarray], rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], draws.Values]:
    """Each output (draws, rows), and the values of the variables behind them."""
    outputs = assembly.outputs
    parameters = [x for own in outputs.values() if own.law for x in own.law.parameters.values()]
    graphs = [*[own.mean for own in outputs.values()], *parameters]
    values = draws.complete(assembly.model, graphs, known, rng)
    count, results, innovations = len(next(iter(values.values()), [None])), [], {}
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


def _refuse_unknown(template: "Multilevel", posterior: xr.Dataset, dim: str, labels: Any) -> None:
    if dim not in posterior.dims or labels is None:
        if template.is_noise_free and dim == (template.experiment or "experiment"):
            raise ValueError(
                f"With noise-free data the posterior holds no values for each {dim}. Pass "
                "new=True to predict new ones."
            )
        return
    if len(unknown := np.flatnonzero(draws.positions(labels, posterior[dim]) < 0)):
        fitted = [str(label) for label in posterior[dim].to_numpy()]
        raise ValueError(
            f"The posterior has no {dim} {labels[unknown[0]]!s}; it has "
            f"{', '.join(fitted[:8])}{', ...' * (len(fitted) > 8)}. Correct the label, or pass "
            "new=True to predict unseen ones."
        )
