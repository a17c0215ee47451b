"""The log-likelihood of each measurement, and of each experiment as a whole."""

import math
from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import graph_replace

from .._compat import from_groups, group
from ..distributions.centering import Recentered
from . import draws
from .assembly import Assembly

#: Importance sampling: the proposal's degrees of freedom, and the points per round and in all.
_NU, _ROUND, _MOST = 8, 8, 256
_STEP = 0.01


def of_noise_free(assembly: Assembly, posterior: xr.Dataset) -> xr.DataArray:
    idata = from_groups({"posterior": posterior})
    pm.compute_log_likelihood(idata, model=assembly.model, progressbar=False)
    (array,) = group(idata, "log_likelihood").values()
    return array


def of_measurements(assembly: Assembly, posterior: xr.Dataset) -> xr.DataArray:
    """Each measurement's density given all others, or for Student-t errors the earlier ones."""
    model, table, outputs = assembly.model, assembly.table, assembly.outputs
    terms = [
        own.law.logp(own.data, own.mean, given_all="nu" not in own.law.parameters)
        for own in outputs.values()
        if own.law
    ]
    values = {x: _all_known(posterior, model, x) for x in model.free_RVs}
    orders = [np.argsort(table.positions[own.rows]) for own in outputs.values()]
    parts = [x[:, order] for x, order in zip(draws.evaluate(terms, values), orders, strict=True)]
    rows = np.concatenate([own.rows[o] for own, o in zip(outputs.values(), orders, strict=True)])
    coords = {
        "measurement": np.arange(len(rows)),
        "row": ("measurement", table.row_labels[rows]),
        "output": ("measurement", np.repeat(list(outputs), [len(order) for order in orders])),
    }
    return _labelled(np.hstack(parts), posterior, "measurement", coords)


def of_experiments(
    assembly: Assembly, posterior: xr.Dataset, tolerance: float, rng: np.random.Generator
) -> xr.DataArray:
    """Each experiment's density given the shared variables, its own being integrated out.

    At each draw, one Gauss-Newton step from the experiment's drawn values gives a Student-t
    proposal. Points are added until the sd of each log-density's error is within the tolerance.
    The largest such sd is the attribute ``error``.
    """
    joint, table = _Joint(assembly, posterior), assembly.table
    coords = {table.dim: table.labels}
    if not joint.start.shape[-1]:
        return _labelled(
            joint.likelihood(joint.start)[0], posterior, table.dim, coords
        ).assign_attrs(error=0.0)
    center, root = _laplace(joint)
    log_volume = np.linalg.slogdet(root)[1]
    # The logs of the sums of the weights, and of their squares.
    total, squares = np.full((2, *center.shape[:-1]), -np.inf)
    for pairs in range(1, _MOST // 2 + 1):
        z, log_q = _student(center.shape, rng)
        step = (root @ z[..., None])[..., 0]
        both = np.logaddexp(joint.density(center + step), joint.density(center - step))
        weight = both - np.log(2) - log_q + log_volume
        total, squares = np.logaddexp(total, weight), np.logaddexp(squares, 2 * weight)
        if pairs % (_ROUND // 2) == 0:
            with np.errstate(invalid="ignore"):
                variance = (pairs * np.exp(squares - 2 * total) - 1).clip(0) / (pairs - 1)
            error = np.sqrt(np.nan_to_num(variance, nan=np.inf).mean(axis=0))
            if error.max() <= tolerance:
                break
    estimate = total - np.log(pairs)
    return _labelled(estimate, posterior, table.dim, coords).assign_attrs(error=float(error.max()))


def _student(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Standard Student-t vectors along the last axis, and their log-densities."""
    d, z = shape[-1], rng.normal(size=shape) / np.sqrt(rng.chisquare(_NU, (*shape[:-1], 1)) / _NU)
    constant = math.lgamma((_NU + d) / 2) - math.lgamma(_NU / 2) - d / 2 * np.log(_NU * np.pi)
    return z, constant - (_NU + d) / 2 * np.log1p((z**2).sum(axis=-1) / _NU)


class _Joint:
    """Each experiment's log-densities, (draws, experiments), as functions of its own variables.

    Those are unbounded, in units of their posterior sds, and of shape (draws, experiments, d).
    """

    def __init__(self, assembly: Assembly, posterior: xr.Dataset) -> None:
        model, table = assembly.model, assembly.table
        own = [x for x in model.free_RVs if table.dim in model.named_vars_to_dims.get(x.name, ())]
        _check(model, own)
        self._values = {x: _all_known(posterior, model, x) for x in model.free_RVs}
        self._point = pt.tensor(shape=(len(table.labels), len(own)), dtype="float64")
        self.start = np.empty((draws.count_of(posterior), *self._point.type.shape))
        stand_ins: dict[Any, Any] = {}
        prior = pt.zeros(len(table.labels))
        for j, variable in enumerate(own):
            transform, inputs = model.rvs_to_transforms[variable], variable.owner.inputs
            transform = transform.plain() if isinstance(transform, Recentered) else transform
            forward = transform.forward(variable, *inputs) if transform else variable
            (u,) = draws.evaluate([forward], self._values)
            unit = np.where(u.std(axis=0) > 0, u.std(axis=0), 1.0)
            self.start[..., j], value = u / unit, self._point[:, j] * unit
            prior += np.log(unit) + (transform.log_jac_det(value, *inputs) if transform else 0.0)
            value = transform.backward(value, *inputs) if transform else value
            prior += pm.logp(variable, value, warn_rvs=False)
            stand_ins[variable] = graph_replace(value, stand_ins, strict=False)
        laws = [(x.law, x.data, x.mean) for x in assembly.outputs.values() if x.law]
        terms = pt.concatenate([law.logp(data, mean) for law, data, mean in laws])
        scores = pt.concatenate([law.residuals(data, mean)[0] for law, data, mean in laws])
        self._prior, self._terms = (
            self._function(graph_replace(graphs, stand_ins, strict=False))
            for graphs in ([prior], [terms, scores])
        )
        owners = np.concatenate([table.owners[x.rows] for x in assembly.outputs.values()])
        self._order = np.argsort(owners, kind="stable")
        self._starts = np.searchsorted(owners[self._order], range(len(table.labels)))

    def total(self, by_row: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_row[:, self._order], self._starts, axis=1)

    def prior(self, point: np.ndarray) -> np.ndarray:
        return self._prior(point)[0]

    def likelihood(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihoods, and the standardised errors (draws, rows)."""
        terms, scores = self._terms(point)
        return self.total(terms), scores

    def density(self, point: np.ndarray) -> np.ndarray:
        density = self.prior(point) + self.likelihood(point)[0]
        return np.where(np.isnan(density), -np.inf, density)

    def _function(self, graphs: list[Any]) -> Callable[[np.ndarray], list[np.ndarray]]:
        evaluate = draws.evaluator(graphs, self._values | {self._point: self.start})
        return lambda point: evaluate(self._values | {self._point: point})


@np.errstate(invalid="ignore")
def _laplace(joint: _Joint) -> tuple[np.ndarray, np.ndarray]:
    """The mean and a root of the covariance of each experiment's variables, given the shared."""
    start = joint.start
    steps = _STEP * np.eye(d := start.shape[-1])
    (level, scores), prior = joint.likelihood(start), joint.prior(start)
    moved, priors = (
        [joint.likelihood(start + h) for h in steps],
        [joint.prior(start + h) for h in steps],
    )
    gradient = (
        np.stack([x[0] + p - level - prior for x, p in zip(moved, priors, strict=True)], -1) / _STEP
    )
    curvature = np.empty((*start.shape, d))
    for i, j in combinations_with_replacement(range(d), 2):
        bend = joint.prior(start + steps[i] + steps[j]) - priors[i] - priors[j] + prior
        information = joint.total((moved[i][1] - scores) * (moved[j][1] - scores))
        curvature[..., i, j] = curvature[..., j, i] = (information - bend) / _STEP**2
    gradient += _STEP / 2 * curvature.diagonal(0, -2, -1)
    gradient, curvature = (np.where(np.isfinite(x), x, 0.0) for x in (gradient, curvature))
    precisions, axes = np.linalg.eigh(curvature)
    # Given the shared variables, a value is seldom much wider than over the whole posterior.
    root = axes / np.sqrt(precisions.clip(0.25))[..., None, :]
    move = root.mT @ gradient[..., None]
    move /= (np.linalg.norm(move, axis=-2, keepdims=True) / (3 + np.sqrt(d))).clip(1)
    return start + (root @ move)[..., 0], root


def _check(model: pm.Model, own: list[Any]) -> None:
    tied = set(draws.parents(model.potentials, model))
    for x in own:
        if x.ndim > 1 or x.dtype != "float64" or x.owner.op.ndim_supp or x in tied:
            raise ValueError(
                f"{x.name!r} cannot be integrated out: it must be one continuous value for each "
                "experiment, without a pm.Potential. Use by='measurement'."
            )


def _all_known(posterior: xr.Dataset, model: pm.Model, variable: Any) -> np.ndarray:
    values = draws.carry(posterior, model, variable)
    if np.isnan(values).any():
        raise ValueError(
            f"The posterior lacks {variable.name!r} for some of the table's labels. Pass the table "
            "that was fitted."
        )
    return values


def _labelled(values: np.ndarray, posterior: xr.Dataset, dim: str, coords: Any) -> xr.DataArray:
    lead = {name: posterior[name].to_numpy() for name in ("chain", "draw")}
    shaped = values.reshape(*map(len, lead.values()), -1)
    return xr.DataArray(shaped, lead | coords, ["chain", "draw", dim])
