"""What must hold for draws from one table to serve the model of another.

A function of the table may look across its rows, as ``weight / weight.mean()`` or the codes of
``pd.factorize`` do. On another table it would then mean something else, and the draws would not
fit it. Such a function is found by calling it on single experiments.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import xarray as xr

from .._compat import Draws, group
from . import draws, labels
from .assembly import Assembly
from .population import Population
from .table import Table, Units

if TYPE_CHECKING:
    from .multilevel import Multilevel


class Transfer:
    """Assembles the model of a table so that it means what the fitted model meant.

    With ``known``, the table's experiments are fitted ones, and keep their own values.
    """

    def __init__(self, template: "Multilevel", idata: Draws, table: Table, known: bool) -> None:
        self.template, self.idata, self.table, self.known = template, idata, table, known
        self.posterior = draws.posterior_of(idata)
        names = self.posterior[table.dim] if table.dim in self.posterior.dims else None
        self.fitted = template.table_with(names)
        self.assembly = Assembly(template, table, self._stand_in, self.domain)

    def domain(self, output: str) -> np.ndarray:
        name = f"{output}_discrepancy_domain"
        if "constant_data" not in self.idata or name not in self.idata["constant_data"]:
            raise ValueError(
                f"The draws lack {name!r} in their constant_data. Give the discrepancy the "
                "`domain=` that it was fitted on: the range of the table's first `along` column."
            )
        return group(self.idata, "constant_data")[name].to_numpy()

    def _stand_in(self, name: str, value: Any, units: Units) -> Any:
        if value is None:  # a function asks for a parameter of a population that was left out
            held = self.known and name in self.posterior and self.posterior[name].ndim == 2
            return pm.Flat(name) if held else None
        if isinstance(value, Population):
            if self.known and self.table.batches(value.by) is self.table.experiments:
                return pm.Flat(name, dims=self.table.dim)[
                    self.table.membership(units, self.table.experiments)
                ]
        elif callable(value) and not self._is_row_wise(name):
            return self._as_fitted(name, units)
        return None

    def _as_fitted(self, name: str, units: Units) -> Any:
        """The values that a function had for the fitted experiments, if they still apply."""
        table, fitted = self.table, self.fitted
        if fitted is None:
            raise ValueError(
                f"The function for {name!r} may depend on the table as a whole. Call "
                "template.build on the fitted table first, which runs nothing, so that it can be "
                "checked."
            )
        result, per = self._whole.unknowns.calls[name]
        places = labels.positions(table.labels, fitted.labels)
        same = self.known and places.min() >= 0
        if same and units is table.experiments and per is fitted.experiments:
            old, new = (x.view(x.experiments)[0] for x in (fitted, table))
            old = old.iloc[places]
            shared = set(old) & set(new) - {table.dim, *self.template.observed}
            if all(old[column].tolist() == new[column].tolist() for column in shared):
                return self._held(name, result, fitted)
        raise ValueError(
            f"The function for {name!r} gives an experiment a value that depends on the others in "
            "the table, so the draws do not carry over to this one. Use fixed references, such as "
            "weight / 70, and for batches a Population with `by`, or variables with labelled dims."
        )

    def _held(self, name: str, result: Any, fitted: Table) -> Any:
        """A variable that stands for a function's result, whose draws join the posterior."""
        model, sizes, dim = self._whole.model, self.posterior.sizes, self.table.dim
        needed = {x: draws.carry(self.posterior, model, x) for x in draws.parents([result], model)}
        (values,) = draws.evaluate([result], needed)
        core = values.shape[1:]
        values = np.broadcast_to(values, (draws.count_of(self.posterior), *core))
        dims = [dim, *[f"{name}_{axis}" for axis in range(1, len(core))]][: len(core)]
        key = f"{name}_as_fitted"
        array = ["chain", "draw", *dims], values.reshape(sizes["chain"], sizes["draw"], *core)
        self.posterior = self.posterior.assign_coords({dim: fitted.labels}).assign({key: array})
        return pm.Flat(key, dims=dims, shape=(len(self.table.labels), *core[1:])[: len(core)])

    def _is_row_wise(self, name: str) -> bool:
        """Whether the experiments with the least and the greatest value get the same alone."""
        whole = self._whole
        if name not in whole.unknowns.calls:
            return False
        (values,) = draws.evaluate([whole.unknowns.calls[name][0]], self._point)
        units, table = whole.unknowns.calls[name][1], whole.table
        values = values[0] if values.ndim > 1 else np.repeat(values, len(units))
        if not len(values):
            return True
        sizes = values.reshape(len(values), -1) @ np.cos(np.arange(values[0].size))
        if self.fitted is None and np.ptp(sizes) == 0:
            return False
        for unit in {sizes.argmin(), sizes.argmax()}:
            experiment = table.owners[units.rows[units.firsts[unit]]]
            own = np.unique(units.owners[table.owners[units.rows] == experiment])
            alone = self._alone(name, experiment)
            if alone is None or not np.allclose(alone, values[own], rtol=1e-9, atol=0):
                return False
        return True

    def _alone(self, name: str, experiment: int) -> np.ndarray | None:
        table, model = self._whole.table, self._whole.model
        source = table.subset(table.owners == experiment)
        named = {
            x.name: (["chain", "draw", *self._dims(x)], a[None]) for x, a in self._point.items()
        }
        point = xr.Dataset(named, {k: list(v) for k, v in model.coords.items() if v is not None})
        try:
            part = self._assemble(self.template.read(source, table.outputs))
            result = part.unknowns.calls[name][0]
            needed = draws.parents([result], part.model)
            return draws.evaluate([result], {x: draws.carry(point, part.model, x) for x in needed})[
                0
            ][0]
        except (LookupError, ValueError):  # it expects the whole table
            return None

    def _dims(self, variable: Any) -> list[str]:
        dims = self._whole.model.named_vars_to_dims.get(variable.name, [None] * variable.ndim)
        return [dim or f"{variable.name}_{axis}" for axis, dim in enumerate(dims)]

    def _assemble(self, table: Table) -> Assembly:
        assembly = Assembly(self.template, table)
        if table.outputs and not self.template.is_noise_free:
            return assembly.observe()
        return assembly.forecast(discrepancy=False)

    @cached_property
    def _whole(self) -> Assembly:
        return self._assemble(self.fitted or self.table)

    @cached_property
    def _point(self) -> draws.Values:
        """Distinct values for every variable. They need not be likely, only valid."""
        model, rng = self._whole.model, np.random.default_rng(0)
        return {x: rng.uniform(0.3, 0.7, (1, *draws.size_of(x))) for x in model.free_RVs}
