"""Staged estimation: an earlier posterior as the prior for new experiments."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from .._compat import Draws, group
from ..distributions.centering import Recentered
from ..distributions.fitted import FittedDensity
from ..errors import FidelityError
from . import draws, labels
from .table import Table
from .transfer import Transfer

if TYPE_CHECKING:
    from .multilevel import Multilevel

_SEEN, _CARRIED = "earlier_experiments", "carried_over"
#: The old draws support a new one unless fewer than this many lie beyond it.
_BEYOND = 3
#: The share of new draws that may be unsupported.
_UNSUPPORTED = 0.2
#: The least effective number of old draws, which chains that disagree do not reach.
_LEAST_EFFECTIVE = 20


@dataclass(frozen=True)
class _Shared:
    """A variable's old draws, with the bounds that map its elements to the real line."""

    old: xr.DataArray
    lower: float
    upper: float

    def unbounded(self, x: Any, xp: Any = np) -> tuple[Any, Any]:
        """The values on the real line, and the logs of the slopes."""
        above = xp.log(x - self.lower) if np.isfinite(self.lower) else 0.0
        below = xp.log(self.upper - x) if np.isfinite(self.upper) else 0.0
        bounded = np.isfinite([self.lower, self.upper]).any()
        return above - below if bounded else x, -above - below

    def bounded(self, u: np.ndarray) -> np.ndarray:
        if np.isfinite(self.lower) and np.isfinite(self.upper):
            return self.lower + (self.upper - self.lower) / (1 + np.exp(-u))
        if np.isfinite(self.lower):
            return self.lower + np.exp(u)
        return self.upper - np.exp(-u) if np.isfinite(self.upper) else u

    def table(self, array: xr.DataArray) -> np.ndarray:
        """Draws of the old elements on the real line, of shape (draws, elements)."""
        x = array.to_numpy().reshape(array.sizes["chain"] * array.sizes["draw"], -1)
        inside = x.clip(np.nextafter(self.lower, np.inf), np.nextafter(self.upper, -np.inf))
        return self.unbounded(inside)[0]


class Update:
    """The model of new experiments, whose shared variables have an earlier posterior as prior."""

    def __init__(self, template: "Multilevel", idata: Draws, table: Table) -> None:
        transfer = Transfer(template, idata, table, known=False)
        self.posterior, self.dim = transfer.posterior, table.dim
        self.seen = self._seen(template, transfer, table)
        assembly = transfer.assembly.observe()
        assembly.earlier, self.model = self.posterior, assembly.model
        self.counted = self._counted(template, idata)
        self.places = {x: self._places(x) for x in self.model.free_RVs if not self._is_own(x)}
        self.shared = {x: _Shared(self.posterior[x.name], *self._bounds(x)) for x in self.places}
        if self.shared:
            self.old = np.hstack([own.table(own.old) for own in self.shared.values()])
            self._check_draws()
            self.density = FittedDensity(self.old)
            with self.model:
                self._replace_priors()

    def sample(self, sampler: Callable[..., Draws], options: Mapping[str, Any]) -> Draws:
        result = sampler(model=self.model, **options)
        sampled = draws.posterior_of(result)
        posterior = self._with_carried(sampled)
        posterior.attrs = sampled.attrs | {_SEEN: json.dumps(self.seen)}
        result["posterior"] = posterior
        if self.shared:
            self._check_support(posterior, result)
        return result

    def _is_own(self, variable: TensorVariable) -> bool:
        return self.dim in self.model.named_vars_to_dims.get(variable.name, ())

    def _seen(self, template: "Multilevel", transfer: Transfer, table: Table) -> list[str]:
        if template.experiment is None:
            return []
        seen = json.loads(self.posterior.attrs.get(_SEEN, "[]"))
        for name in ("posterior", "constant_data", "observed_data"):
            if name in transfer.idata and self.dim in (source := group(transfer.idata, name)).dims:
                seen += labels.spelled(source[self.dim])
        seen = list(dict.fromkeys(seen))
        if len(again := np.flatnonzero(labels.positions(table.labels, seen) >= 0)):
            raise ValueError(
                f"{table.experiments.describe(again[0])} is in the posterior already, so its data "
                "would count twice. Drop it from the new table, give a new specimen a new label, "
                "or build one model of all the data."
            )
        labels.refuse_respelled(self.dim, table.labels, seen)
        return seen + labels.spelled(table.labels)

    def _counted(self, template: "Multilevel", idata: Draws) -> list[TensorVariable]:
        """The terms that the old posterior holds: potentials, and data given in functions."""
        model, terms = self.model, list(self.model.potentials)
        old = group(idata, "observed_data") if "observed_data" in idata else {}
        outputs = {*template.observed, "_".join(template.observed)}
        for x in model.observed_RVs:
            data = model.rvs_to_values[x]
            if x.name not in old or not _same(old[x.name], data):
                continue
            if x.name not in outputs:
                terms.append(pm.logp(x, data, warn_rvs=False))
            elif template.experiment is None:
                raise ValueError(
                    f"The posterior was fitted to these very values of {x.name!r}, so they would "
                    "count twice. Pass only the new measurements."
                )
        return [x for x in terms if not any(map(self._is_own, draws.parents([x], model)))]

    def _places(self, variable: TensorVariable) -> np.ndarray:
        """For each element in the new model, its number among the old ones, or -1."""
        draws.carry(self.posterior.isel(draw=[0]), self.model, variable)  # refuses a mismatch
        first = self.posterior[[variable.name]].isel(chain=[0], draw=[0])
        array = first[variable.name]
        numbered = first.copy(data={variable.name: np.arange(array.size).reshape(array.shape)})
        return (
            np.nan_to_num(draws.carry(numbered, self.model, variable), nan=-1).astype(int).ravel()
        )

    def _bounds(self, variable: TensorVariable) -> tuple[float, float]:
        transform, name = self.model.rvs_to_transforms[variable], variable.name
        if (
            variable.dtype != "float64"
            or getattr(transform, "ndim_supp", 0)
            or getattr(transform, "name", "") in ("simplex", "zerosum")
        ):
            raise ValueError(
                f"The shared variable {name!r} is discrete or tied by a constraint, so its "
                "posterior has no smooth density. Build one model of all the data."
            )
        if transform is None or transform.name not in ("log", "logodds", "interval"):
            return -np.inf, np.inf
        transform = transform.plain() if isinstance(transform, Recentered) else transform
        far = [np.full(draws.size_of(variable), x) for x in (-1e3, 1e3)]
        ends = [transform.backward(pt.as_tensor(x), *variable.owner.inputs) for x in far]
        if draws.parents(ends, self.model):
            return -np.inf, np.inf
        low, high = np.sort(np.reshape(draws.evaluate(ends, {}), (2, -1)), axis=0)
        if self.posterior[name].size > draws.count_of(self.posterior):
            # Old elements that the new table lacks may have had other bounds.
            old = self.posterior[name]
            return (
                low.min() if old.min() >= low.min() else -np.inf,
                high.max() if old.max() <= high.max() else np.inf,
            )
        return low.min(), high.max()

    def _check_draws(self) -> None:
        import arviz as az  # it takes a second, and PyMC 6 does not import it

        count, size = self.old.shape
        if count < max(100, 20 * size) or not (
            np.isfinite(self.old).all() and np.ptp(self.old, axis=0).all()
        ):
            raise ValueError(
                f"{count} draws cannot describe the posterior of {size} shared values. Give at "
                f"least {max(100, 20 * size)} finite ones, from chains that have converged."
            )
        by_chain = self.old.T.reshape(size, self.posterior.sizes["chain"], -1)
        effective = np.array([float(az.ess(x)) for x in by_chain])
        if effective.min() < _LEAST_EFFECTIVE:
            raise ValueError(
                f"The draws of {self._names()[effective.argmin()]} are worth only "
                f"{effective.min():.0f} independent ones, too few to describe its posterior. "
                "Sample the earlier stage until its chains have converged."
            )

    def _names(self) -> list[str]:
        """The variable of each column of the old draws."""
        return [repr(x.name) for x, own in self.shared.items() for _ in range(own.old[0, 0].size)]

    def _replace_priors(self) -> None:
        """Add the fitted density, and take away the priors of what it describes."""
        parts, total = [], 0.0
        for term in self.counted:  # only its hard limits are kept
            total -= pt.switch(pt.isinf(term), 0.0, term).sum()
        absent = np.concatenate([self._absent(x) for x in self.shared])
        center, scale = self.old.mean(axis=0), self.old.std(axis=0)
        point = pt.as_tensor(center)
        if absent.any():
            # Batches that the new table lacks are sampled too, so that a later one can have them.
            carried = pm.Normal(_CARRIED, size=int(absent.sum()))
            point = point[np.flatnonzero(absent)].inc(scale[absent] * carried)
            total += (carried**2).sum() / 2
        start = 0
        for variable, own in self.shared.items():
            places = self.places[variable]
            if len(old := np.flatnonzero(places >= 0)):
                u, slopes = own.unbounded(variable.ravel()[old], pt)
                prior = pm.logp(variable, variable, warn_rvs=False)
                if variable.owner.op.ndim_supp and len(old) < len(places):
                    raise ValueError(
                        f"The joint variable {variable.name!r} has new labels. Build one model of "
                        "all the data."
                    )
                prior = (prior if len(old) == len(places) else prior.ravel()[old]).sum()
                total += pt.sum(slopes) - pt.switch(pt.isinf(prior), 0.0, prior)
                parts.append((start + places[old], u))
            start += own.old[0, 0].size
        if parts:
            point = point[np.concatenate([p for p, _ in parts])].set(
                pt.concatenate([u for _, u in parts])
            )
        pm.Potential("earlier_posterior", total + self.density.logp(point))

    def _absent(self, variable: TensorVariable) -> np.ndarray:
        return ~np.isin(np.arange(self.shared[variable].old[0, 0].size), self.places[variable])

    def _with_carried(self, posterior: xr.Dataset) -> xr.Dataset:
        """The new draws, with the batches that only the old table had."""
        if _CARRIED not in posterior:
            return posterior
        absent = np.concatenate([self._absent(x) for x in self.shared])
        u = np.full((*posterior[_CARRIED].shape[:2], len(absent)), np.nan)
        u[..., absent] = posterior[_CARRIED].to_numpy()
        u = self.old.mean(axis=0) + self.old.std(axis=0) * u
        ends, old = np.cumsum([own.old[0, 0].size for own in self.shared.values()]), {}
        for (variable, own), part in zip(
            self.shared.items(), np.split(u, ends[:-1], -1), strict=True
        ):
            if self._absent(variable).any():
                coords = {dim: own.old[dim] for dim in own.old.dims[2:]}
                values = own.bounded(part).reshape(*u.shape[:2], *own.old.shape[2:])
                old[variable.name] = xr.DataArray(values, coords, own.old.dims)
        return posterior.drop_dims(posterior[_CARRIED].dims[2:]).combine_first(xr.Dataset(old))

    def _check_support(self, posterior: xr.Dataset, result: Draws) -> None:
        tables = []
        for variable, own in self.shared.items():
            named = [
                dim
                for dim in self.model.named_vars_to_dims.get(variable.name, ())
                if dim in own.old.coords
            ]
            array = posterior[variable.name]
            tables.append(
                own.table(array.isel({d: labels.positions(own.old[d], array[d]) for d in named}))
            )
        new = np.hstack(tables)
        ordered = np.sort(self.old, axis=0)
        outside = (new < ordered[_BEYOND - 1]) | (new > ordered[-_BEYOND])
        sparse = self.density.at(new) < np.sort(self.density.at(self.old))[_BEYOND - 1]
        names = [*self._names(), "the shared variables, taken together,"]
        shares = np.append(outside.mean(axis=0), sparse.mean())
        if shares.max() > _UNSUPPORTED:
            worst = shares[:-1].argmax() if shares[:-1].max() > _UNSUPPORTED else -1
            raise FidelityError(
                f"The new data lie outside what the old draws support: {shares[worst]:.0%} of the "
                f"new draws of {names[worst]} are beyond "
                "nearly all the old ones, where the earlier posterior is only a guess. Check that "
                "the new experiments belong to the same population, and build one model of all "
                "the data. The unreliable draws are in this error's `result`.",
                result,
            )


def _same(old: xr.DataArray, data: TensorVariable) -> bool:
    return np.array_equal(old.to_numpy().ravel(), draws.evaluate([data], {})[0].ravel())
