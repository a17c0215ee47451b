"""Measurements beside the predictions of them, from a template or from predictive draws."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from ..._compat import Draws, group
from ...templates import draws
from ...templates.multilevel import Multilevel
from ...templates.table import Table
from ...templates.transfer import Transfer
from .canvas import choose


@dataclass(frozen=True)
class Rows:
    """One output's rows, in order of experiment and then of position."""

    output: str
    #: What experiments and positions are called.
    experiment: str
    along: str | None
    labels: pd.Index
    #: For each row: its experiment's number, its position, and its measurement or NaN.
    owners: np.ndarray
    x: np.ndarray
    y: np.ndarray


class Measured(Protocol):
    rows: Rows

    def predictions(self, kept: np.ndarray, count: int) -> tuple[np.ndarray | None, np.ndarray]:
        """Draws (draws, kept rows) of the output, if they are known, and of new measurements."""

    def residuals(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the measured rows (draws, rows): outputs, and errors in sds, plain and whitened."""


def measured(idata: Draws, template: Any, table: Any, output: Any, along: Any) -> Measured:
    if template is None:
        return _Predictive(idata, output, along)
    if not isinstance(template, Multilevel):
        raise TypeError(
            f"`template` is a {type(template).__name__}. For a hand-written model leave it out, "
            "and add predictive draws with pm.sample_posterior_predictive."
        )
    if along is not None:
        raise TypeError("`along` is for a hand-written model. A template has its own.")
    return _Templated(idata, template, fitted_table(idata, template, table), output)


def fitted_table(idata: Draws, template: Multilevel, source: Any) -> Table:
    """The given table, or the one that the template built for these draws."""
    if source is not None:
        return template.read(source, list(template.observed))
    posterior, dim = draws.posterior_of(idata), template.experiment or "experiment"
    table = template.table_with(posterior[dim] if dim in posterior.dims else None)
    if table is None or not _was_observed(table, idata):
        raise ValueError(
            "The template's latest table is not that of these draws. Pass that one as `table`."
        )
    return table


def _was_observed(table: Table, idata: Draws) -> bool:
    observed = group(idata, "observed_data") if "observed_data" in idata else {}
    for name in set(table.outputs) & set(observed):
        ours, theirs = table.measurements(name), observed[name].to_numpy().ravel()
        ours = ours[~np.isnan(ours)]
        if len(ours) != len(theirs) or not np.allclose(np.sort(ours), np.sort(theirs), 1e-6, 0):
            return False
    return True


class _Templated:
    def __init__(self, idata: Draws, template: Multilevel, table: Table, output: Any) -> None:
        self.idata, self.template, self.table = idata, template, table
        name, along = choose(output, list(template.observed), "output"), (*table.along, None)[0]
        x = table.by_row(along) if along else table.owners
        self.rows = Rows(
            name, table.dim, along, table.labels, table.owners, x, table.measurements(name)
        )

    def predictions(self, kept: np.ndarray, count: int) -> tuple[np.ndarray | None, np.ndarray]:
        name, rng = self.rows.output, np.random.default_rng(0)
        if self.template.is_noise_free:
            rows = self.table.source.iloc[self.table.positions[kept]]
            new = self.template.predict(self.idata, rows, new=True, draws=count, random_seed=rng)
            return None, new[name].to_numpy().reshape(-1, len(rows))
        # Unlabelled experiments are known by their place, so none of them can be left out.
        table = self.table
        if self.template.experiment and not kept.all():
            table, kept = self.template.read(table.subset(kept)), np.ones(kept.sum(), bool)
        transfer = Transfer(self.template, self.idata, table, known=True)
        own: Any = transfer.assembly.forecast().outputs[name]
        values = self._values(transfer, [own.mean, *own.law.parameters.values()], count)
        (means,) = draws.evaluate([own.mean], values)
        # Noise is cheap, so each run serves several draws of it.
        mean, z = (pt.tensor(shape=means.shape[1:], dtype="float64") for _ in range(2))
        repeats = max(1, min(20, 2_000_000 // means.size))
        values = {x: a.repeat(repeats, axis=0) for x, a in (values | {mean: means}).items()}
        size = values[mean].shape
        if (nu := own.law.parameters.get("nu")) is None:
            values[z] = rng.normal(size=size)
        else:
            values[z] = rng.standard_t(draws.evaluate([nu], values)[0].reshape(size[0], -1), size)
        return means[:, kept], draws.evaluate([own.law.perturb(mean, z)], values)[0][:, kept]

    def residuals(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.template.is_noise_free:
            raise ValueError("Noise-free data have no residuals. Use plot_fit or plot_population.")
        transfer = Transfer(self.template, self.idata, self.table, known=True)
        own: Any = transfer.assembly.observe().outputs[self.rows.output]
        law, mean, data = own.law, own.mean, own.data
        plain = (np.log(data) - pt.log(mean) if law.log else data - mean) / law.sd(mean)
        graphs = [mean, plain, law.residuals(data, mean)[0]]
        outputs, errors, white = draws.evaluate(graphs, self._values(transfer, graphs, count))
        return outputs, errors, white

    @staticmethod
    def _values(transfer: Transfer, graphs: list[Any], count: int) -> draws.Values:
        model, posterior = transfer.assembly.model, draws.thinned(transfer.posterior, count)
        values = {x: draws.carry(posterior, model, x) for x in draws.parents(graphs, model)}
        if any(np.isnan(x).any() for x in values.values()):
            raise ValueError(
                "The table has labels that the posterior lacks. Pass the table that was fitted."
            )
        return values


class _Predictive:
    """The last dimension of the observations is along one experiment, and the rest count them."""

    def __init__(self, idata: Draws, output: Any, along: Any) -> None:
        draws.posterior_of(idata)
        if "posterior_predictive" not in idata or "observed_data" not in idata:
            raise ValueError(
                "The draws have no posterior_predictive group. Pass the template, or call "
                "pm.sample_posterior_predictive(idata, extend_inferencedata=True) first."
            )
        predictive, observed = group(idata, "posterior_predictive"), group(idata, "observed_data")
        name = choose(output, [str(x) for x in observed if x in predictive], "output")
        data = observed[name] if observed[name].ndim else observed[name].expand_dims("measurement")
        *lead, last = map(str, data.dims)
        x = data[last].to_numpy() if along is None else np.asarray(along)
        if x.shape not in (data.shape, data.shape[-1:]):
            raise ValueError(f"`along` has shape {x.shape}, but {name!r} has shape {data.shape}.")
        count, x = data.size // data.shape[-1], np.broadcast_to(x, data.shape).ravel()
        owners = np.arange(count).repeat(data.shape[-1])
        order = np.lexsort([x if x.dtype.kind in "fiuM" else np.arange(len(x)), owners])
        labels = pd.Index(data[lead[0]].to_numpy() if len(lead) == 1 else range(count))
        experiment = lead[0] if len(lead) == 1 and "_dim_" not in lead[0] else "experiment"
        position = getattr(along, "name", None) or ("position" if "_dim_" in last else last)
        y = data.to_numpy().ravel()[order]
        self.rows = Rows(name, experiment, str(position), labels, owners, x[order], y)
        new = predictive[name].transpose("chain", "draw", ...).to_numpy()
        self._new = new.reshape(-1, data.size)[:, order]

    def predictions(self, kept: np.ndarray, count: int) -> tuple[np.ndarray | None, np.ndarray]:
        return None, self._new[:, kept]

    def residuals(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        known = ~np.isnan(self.rows.y)
        mean, sd = np.nanmean(self._new[:, known], axis=0), np.nanstd(self._new[:, known], axis=0)
        errors = ((self.rows.y[known] - mean) / sd)[None]
        return mean[None], errors, errors
