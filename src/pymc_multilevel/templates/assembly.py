"""The PyMC model of a template for one table, and its parts."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from ..distributions.centering import Plan
from ..distributions.covariance import is_exchangeable
from ..distributions.error_law import ErrorLaw
from ..distributions.noise import Noise
from ..errors import SimulatorError
from . import calling
from .pilot import choose_centering
from .population import Correlated, Population
from .table import Table, Units
from .unknowns import Unknowns

if TYPE_CHECKING:
    from .multilevel import Multilevel

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Output:
    """One output at some rows of the table."""

    rows: np.ndarray
    mean: Any
    law: ErrorLaw | None = None
    data: np.ndarray | None = None


class Assembly:
    """A model under construction. `observe` completes it for data, and `forecast` for none.

    Parameters
    ----------
    template : Multilevel
    table : Table
    stand_in : callable, optional
        See `Unknowns`.
    domains : callable, optional
        Gives the domain that an output's discrepancy had in an earlier fit.
    """

    def __init__(
        self,
        template: "Multilevel",
        table: Table,
        stand_in: Callable[[str, Any, Units], Any] = lambda *_: None,
        domains: Callable[[str], Any] = lambda _: None,
    ) -> None:
        self.template, self.table, self._domains = template, table, domains
        self.model = pm.Model(coords={table.dim: table.labels}, model=None)
        self.unknowns = Unknowns(table, self._plan, stand_in)
        self.inputs: dict[Any, Any] = {}
        self.outputs: dict[str, Output] = {}
        #: Draws of the shared variables that take the place of their priors.
        self.earlier: xr.Dataset | None = None
        self._is_observed = False

    def observe(self) -> "Assembly":
        """Add the unknowns, and the likelihood of the table's measurements."""
        table, observed = self.table, self.template.observed
        with self.model as model:
            if self.template.is_noise_free:
                from . import noise_free  # it takes a second to import

                self._add_inputs(integrate=True)
                noise_free.observe(list(observed), self._shaped(), self.inputs, table)
                return self
            self._add_inputs()
            for name, mean in self.simulate(self.inputs).items():
                noise, data = observed[name], table.measurements(name)
                assert noise is not None
                rows = np.flatnonzero(~np.isnan(data))
                points = table.points().take(rows)
                mean = mean if len(rows) == len(data) else mean[rows]
                law = self.law(name, noise, rows)
                mean = noise.corrected(name, mean, points, self.domain(name, noise))
                if len(rows):
                    data = noise.checked(name, data[rows], points)
                    model.add_coord(f"{name}_row", table.row_labels[rows])
                    law.register(name, mean, rows.shape, observed=data, dims=f"{name}_row")
                    self.outputs[name] = Output(rows, mean, law, data)
            used = {dim for dims in model.named_vars_to_dims.values() for dim in dims}
            if self.template.experiment and table.dim not in used:
                # No variable carries the labels, which a later update must know.
                pm.Data(f"{table.dim}_rows", table.lengths, dims=table.dim)
        self._is_observed = True
        return self

    def forecast(self, noise: bool = True, discrepancy: bool = True) -> "Assembly":
        """Add the unknowns, and find each output at every row."""
        rows = np.arange(len(self.table.owners))
        with self.model:
            self._add_inputs()
            for name, mean in self.simulate(self.inputs).items():
                own = self.template.observed[name]
                if own is not None and discrepancy:
                    mean = own.corrected(name, mean, self.table.points(), self.domain(name, own))
                self.outputs[name] = Output(rows, mean)
                if own is not None and noise:
                    self.outputs[name] = replace(self.outputs[name], law=self.law(name, own, rows))
        return self

    def simulate(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The simulator's outputs, each with one element for each row of the table."""
        names = list(self.template.observed)
        return calling.at_rows(self._shaped(), inputs, self._cores(), names, self.table)

    def core_dims(self, name: str) -> list[str]:
        """The dimensions that an input has within one experiment."""
        given, value = self.template.each_input[name], self.inputs.get(name, 0.0)
        per_row = name in self.unknowns.calls and self.unknowns.calls[name][1].dim is None
        if per_row or (isinstance(given, str) and given in self.table.along):
            return ["along"]
        if isinstance(given, str | Population):
            return []
        # A function gives one value per experiment, or one for all; the rest are shared.
        return [f"{name}_{axis}" for axis in range(callable(given), np.ndim(value))]

    def _add_inputs(self, integrate: bool = False) -> None:
        unknowns = self.unknowns
        for key, value in self.template.inputs.items():
            first = value.populations[0] if isinstance(value, Correlated) else value
            if integrate and isinstance(first, Population) and first.by in (None, self.table.dim):
                self.inputs[key] = unknowns.integrated(key, value)
            elif isinstance(value, Correlated):
                self.inputs |= unknowns.resolve_joint(key, value)
            else:
                self.inputs[key] = unknowns.resolve(key, value, self.table.experiments, True)

    def law(self, name: str, noise: Noise, rows: np.ndarray) -> ErrorLaw:
        """Add the unknowns of an output's noise; return its distribution at some rows."""
        table, parameters = self.table, {}
        for key, given in noise.parameters.items():
            value = self.unknowns.resolve(f"{name}_{key}", given, table.each_row(rows))
            if value.ndim and not (isinstance(given, str | Population) or callable(given)):
                raise ValueError(
                    f"The `{key}` of {name!r} is an array. In a template, give a value per "
                    "measurement as a column, and an unknown per group as a Population with `by`."
                )
            parameters[key] = value
        covariance = self._covariance(name, noise.covariance) if len(rows) else None
        return noise.law(name, parameters, table.points(), rows, covariance)

    def _covariance(self, name: str, given: Any) -> Any:
        table = self.table
        if callable(given):

            def each(frame: pd.DataFrame) -> list[np.ndarray]:
                parts = (frame.iloc[own] for own in table.points().groups())
                return [np.asarray(given(part.reset_index(drop=True))) for part in parts]

            return table.apply(each, table.each_row(np.arange(len(table.owners))), {})
        if given is not None and table.has_replicates and not is_exchangeable(given):
            raise ValueError(
                f"Nothing says which row of the covariance of {name!r} belongs to which "
                f"measurement of a {table.dim}. Name a column that tells them apart in `along`."
            )
        return given

    def domain(self, name: str, noise: Noise) -> Any:
        """The range of every row, measured or not, unless an earlier fit has settled it."""
        if noise.discrepancy is None or noise.discrepancy.domain is not None:
            return None
        if (domain := self._domains(name)) is not None:
            return domain
        along = self.table.points().coordinates(f"The discrepancy of {name!r}")
        return along.min(), along.max()

    def _cores(self) -> calling.Cores:
        return {name: self.core_dims(name) for name in self.template.each_input}

    def _shaped(self) -> Any:
        template = self.template
        return calling.shaped(template.forward, self._cores(), list(template.observed), self.table)

    def _plan(self, name: str) -> Plan:
        # PyMC applies a transform as soon as it is given one, but only to learn a type.
        return self._plans.get(name, Plan(True)) if self._is_observed else Plan(True)

    @cached_property
    def _plans(self) -> dict[str, Plan]:
        try:
            return choose_centering(self)
        except SimulatorError as error:
            return dict.fromkeys(self.unknowns.levels, Plan(True, errors=[error]))
        except Exception as error:  # the model is valid without the fit, if perhaps slower
            _log.warning("The populations stay centred, as the fit that decides failed: %r", error)
            return {}
