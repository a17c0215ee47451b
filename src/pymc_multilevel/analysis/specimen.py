"""One specimen of a template under given conditions, as graphs of its inputs and outputs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from .._compat import Draws
from ..distributions.noise import Noise
from ..simulation.signature import suggest
from ..templates import draws
from ..templates.labels import positions
from ..templates.multilevel import Multilevel
from ..templates.population import Correlated, Population
from ..templates.source import as_frame
from ..templates.table import Table
from ..templates.transfer import Transfer

#: The label of a specimen or batch that has not been tested.
_NEW = "(new)"


class Specimen:
    """A new specimen, or the tested one that the conditions name. ``given`` replaces inputs.

    Conditions are needed only for the inputs that are used.
    """

    def __init__(
        self,
        template: Multilevel,
        idata: Draws,
        count: int | None,
        given: Mapping[str, Any],
        conditions: Any,
        noise: bool,
    ) -> None:
        self.template, self.given, self.noise = template, given, noise
        self.table = _table(template, draws.posterior_of(idata), given, conditions)
        transfer = Transfer(template, idata, self.table, known=False)
        self.posterior, self.assembly = draws.thinned(transfer.posterior, count), transfer.assembly
        self.model, self._errors = self.assembly.model, dict[str, Exception]()
        with self.model:
            for key, value in template.inputs.items():
                self._add(key if isinstance(key, tuple) else (key,), value)

    @property
    def names(self) -> list[str]:
        return [*self.template.observed, *self.template.each_input, *self.model.named_vars]

    def find(self, name: str) -> Any:
        """An input, output, condition or variable, without the axes that have one element."""
        template = self.template
        if name in self.given:
            return self.given[name]
        if name in template.observed:
            value = self._output(name)
        elif name in template.each_input:
            value = self._input(name)
            if np.ndim(value) > len(self.assembly.core_dims(name)):
                value = value[0]
            if "along" not in self.assembly.core_dims(name):
                return value
        elif name in self.table.source:
            value = self.table.by_row(name)
        elif name in self.model.named_vars:
            return self.model[name]
        else:
            return None
        return value[0] if len(self.table.owners) == 1 else value

    def known(self, output: Any) -> draws.Values:
        """The draws of the variables behind a graph that the posterior holds."""
        known, varying, pending = {}, set(), draws.parents([output], self.model)
        while pending:
            if (variable := pending.pop(0)) in known or variable in varying:
                continue
            new = any(_NEW in (self.model.coords[dim] or ()) for dim in self._dims(variable))
            if (
                not new
                and np.isfinite(values := draws.carry(self.posterior, self.model, variable)).all()
            ):
                known[variable] = values
            elif new or np.isnan(values).all():
                varying.add(variable)
                pending += draws.parents(variable.owner.inputs, self.model)
            else:
                raise ValueError(
                    f"The posterior has only some of the elements of {variable.name!r} that these "
                    "conditions need. Keep to fitted labels, or to new ones."
                )
        for potential in self.model.potentials:
            if names := [x.name for x in draws.parents([potential], self.model) if x in varying]:
                raise ValueError(
                    f"The potential {potential.name!r} constrains {names[0]!r}, which cannot be "
                    "propagated. Truncate its population with `lower` and `upper` instead."
                )
        return known

    def marginals(self) -> dict[Any, Any]:
        """For the members of a copula that have left their family: it, and their score's law."""
        variables = {
            self.model[name]: x.marginal for name, x in self.assembly.unknowns.levels.items()
        }
        return {
            variable: (marginal, *variable.owner.inputs[1:3])
            for variable, marginal in variables.items()
            if type(variable.owner.op) is not type(marginal.owner.op)
        }

    def _dims(self, variable: Any) -> list[str]:
        return [dim for dim in self.model.named_vars_to_dims.get(variable.name, ()) if dim]

    def _add(self, names: tuple[str, ...], value: Any) -> None:
        assembly = self.assembly
        try:
            if isinstance(value, Correlated):
                if 0 < sum(name in self.given for name in names) < len(names):
                    raise ValueError(
                        f"`inputs` replaces only some of the correlated inputs {names}. Give all "
                        "of them, or none."
                    )
                if names[0] not in self.given:
                    assembly.inputs |= assembly.unknowns.resolve_joint(names, value)
            elif names[0] not in self.given:
                units = self.table.experiments
                assembly.inputs[names[0]] = assembly.unknowns.resolve(names[0], value, units, True)
        except (ValueError, LookupError) as error:
            self._errors |= dict.fromkeys(names, error)
        for name in set(names) & set(self.given):
            assembly.inputs[name] = own = self.given[name]
            if not isinstance(own, str):
                # Functions of the table that ask for this input get the new value too.
                pm.Deterministic(name, pt.as_tensor(own))

    def _input(self, name: str) -> Any:
        if (error := self._errors.get(name)) is not None:
            raise ValueError(
                f"The template's input {name!r} has no value here. Give it in `inputs`, or its "
                f"columns in `conditions`. {_reason(error)}"
            ) from error
        return self.assembly.inputs[name]

    @cached_property
    def _outputs(self) -> dict[str, Any]:
        if missing := [name for name in self.template.along if name not in self.table.along]:
            raise ValueError(
                f"The simulator needs the column {missing[0]!r}. Give it in `conditions`."
            )
        inputs = {name: self._input(name) for name in self.template.each_input}
        return self.assembly.simulate(inputs)

    def _output(self, name: str) -> Any:
        noise: Noise | None = self.template.observed[name]
        value, rows = self._outputs[name], np.arange(len(self.table.owners))
        if noise is None:
            return value
        with self.model:
            domain = self.assembly.domain(name, noise)
            value = noise.corrected(name, value, self.table.points(), domain)
            if not self.noise:
                return value
            if isinstance(law := self._laws[name], Exception):
                raise ValueError(
                    f"The noise of {name!r} has no value here. Give its columns in `conditions`. "
                    + _reason(law)
                ) from law
            return law.perturb(value, law.innovations(len(rows)))

    @cached_property
    def _laws(self) -> dict[str, Any]:
        """Every output's noise, or why there is none: one may use the variables of another."""
        laws: dict[str, Any] = {}
        for name, noise in self.template.observed.items():
            assert noise is not None
            try:
                laws[name] = self.assembly.law(name, noise, np.arange(len(self.table.owners)))
            except (ValueError, LookupError) as error:
                laws[name] = error
        return laws


def _reason(error: Exception) -> str:
    return f"It reads {error}." if isinstance(error, KeyError) else str(error)


def _table(
    template: Multilevel, posterior: Any, given: Mapping[str, Any], conditions: Any
) -> Table:
    """The conditions as a table of one experiment, with new labels where it gives none."""
    if isinstance(conditions, Mapping | pd.Series | None):
        columns = {} if conditions is None else dict(conditions)
        rows = max([np.size(x) for x in columns.values()], default=1)
        conditions = pd.DataFrame(columns, index=range(rows))
    frame = as_frame(conditions, [])
    for name in set(given) & set(template.each_input):
        if isinstance(column := template.each_input[name], str) and column in template.along:
            raise ValueError(f"{name!r} is the column {column!r}. Give that in `conditions`.")
    experiment = template.experiment or "experiment"
    noises = [noise for noise in template.observed.values() if noise is not None]
    for column in dict.fromkeys([experiment, *_batches([*template.inputs.values(), *noises])]):
        if column not in frame:
            frame = frame.assign(**{column: _NEW})
            continue
        labels = frame[column].unique()
        if column not in posterior.dims or (positions(labels, posterior[column]) < 0).any():
            fitted = [str(x) for x in posterior[column].values] if column in posterior.dims else []
            raise ValueError(
                f"The posterior has no {column} {labels[0]!s}. Leave {column!r} out of "
                f"`conditions` for a new one. {suggest(str(labels[0]), fitted[:20], 'labels')}"
            )
    if frame[experiment].nunique() > 1:
        raise ValueError(f"`conditions` has more than one {experiment}. Give the rows of one.")
    return Table(frame, experiment, [name for name in template.along if name in frame])


def _batches(values: Any) -> list[str]:
    """The columns that populations, or those within them, are grouped by."""
    columns = []
    for value in values:
        columns += [value.by] if isinstance(value, Population) and value.by else []
        if isinstance(value, Population | Correlated | Noise):
            columns += _batches(value.parameters.values())
    return columns
