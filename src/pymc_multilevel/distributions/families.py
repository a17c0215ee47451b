"""Random inputs as differentiable functions of standard normal scores.

Parameters have shape (experiments or 1, *core), and scores (..., experiments or 1). Parameters
that a distribution does not allow give NaN, which a simulator is never run at.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.truncated import TruncatedRV
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

from ..numerics.quantiles import LIMIT
from .push_forward_ops import Quantile


@dataclass(frozen=True)
class Family:
    """A kind of distribution, without its parameters."""

    #: The Op of the random variable or, if it is truncated, of the one before truncation.
    op: Any
    truncated: bool = False

    @classmethod
    def of(cls, dist: TensorVariable) -> tuple["Family", list[Any], list[int]]:
        """The family of a ``.dist()``, its parameters, and their numbers of core dimensions."""
        op, inputs = dist.owner.op, dist.owner.inputs
        if isinstance(op, TruncatedRV):
            return cls(op.base_rv_op, True), inputs[2:], [0] * len(inputs[2:])
        if getattr(op, "signature", None) is None:
            raise NotImplementedError
        params = list(op.dist_params(dist.owner))
        if op.name == "truncated_normal":
            return cls(pt.random.normal, True), params, [0] * 4
        return cls(op), params, list(op.ndims_params)

    @property
    def bounded(self) -> bool:
        """Whether it is a Beta distribution on some interval."""
        return not self.truncated and self.op.name in ("beta", "uniform")

    def from_scores(self, scores: Sequence[Any], params: Sequence[Any]) -> list[TensorVariable]:
        """One value for each score. Raises NotImplementedError if there is no quantile function."""
        params = [pt.as_tensor(x).astype("float64") for x in params]
        scores = [pt.as_tensor(z) for z in scores]
        if self.op.name == "multivariate_normal":
            return _correlated(scores, *params)
        if self.op.ndim_supp:
            raise NotImplementedError
        quantile = _truncated if self.truncated else _quantile
        return [quantile(self.op, z, *params) for z in scores]

    def from_fractions(self, t: np.ndarray, params: Sequence[Any]) -> tuple[Any, Any]:
        """For a bounded family: the values at fractions of its range, and its Beta shapes."""
        a, b = pt.broadcast_arrays(*[pt.as_tensor(x).astype("float64") for x in params])
        if self.op.name == "beta":
            return pt.as_tensor(t).copy(), pt.stack([a, b], axis=1)
        return a + _positive(b - a) * t, pt.ones((1, 2))


def _positive(x: TensorVariable) -> TensorVariable:
    return pt.switch(x > 0, x, np.nan)


def _probability(z: TensorVariable) -> TensorVariable:
    return pt.erfc(-z / np.sqrt(2)) / 2


def normal_score(probability: TensorVariable) -> TensorVariable:
    return -np.sqrt(2) * pt.erfcinv(2 * probability)


def _special(family: str, z: TensorVariable, *shapes: TensorVariable) -> TensorVariable:
    shapes = tuple(pt.atleast_1d(x) for x in shapes)
    sets = 1 if z.broadcastable[-1] else z.shape[-1]
    flat = z.reshape((-1, sets))
    x = Quantile(family)(pt.zeros_like(flat + sum(shapes)), flat, *shapes)
    return x.reshape(pt.zeros_like(z + sum(shapes)).shape, ndim=z.ndim) + pt.zeros_like(z)


_QUANTILES: dict[str, Callable[..., TensorVariable]] = {
    "normal": lambda z, mu, sigma: mu + _positive(sigma) * z,
    "lognormal": lambda z, mu, sigma: pt.exp(mu + _positive(sigma) * z),
    "uniform": lambda z, lower, upper: lower + _positive(upper - lower) * _probability(z),
    "beta": lambda z, alpha, beta: _special("beta", z, alpha, beta),
    "gamma": lambda z, alpha, scale: _positive(scale) * _special("gamma", z, alpha),
    "invgamma": lambda z, alpha, scale: _positive(scale) / _special("gamma", -z, alpha),
    "t": lambda z, nu, mu, sigma: mu + _positive(sigma) * _special("student", z, nu),
}


def _variable(op: Any, params: Sequence[TensorVariable]) -> TensorVariable:
    if isinstance(op, RandomVariable):
        return op.make_node(pytensor.shared(np.random.default_rng()), None, *params).outputs[1]
    return op.rv_op(*params)


def _quantile(op: Any, z: TensorVariable, *params: TensorVariable) -> TensorVariable:
    if op.name in _QUANTILES:
        return _QUANTILES[op.name](z, *params)
    probability = _probability(pt.clip(z, -LIMIT, LIMIT))
    return pm.icdf(_variable(op, params), probability, warn_rvs=False)


def _truncated(op: Any, z: TensorVariable, *params: TensorVariable) -> TensorVariable:
    *base, lower, upper = params
    if op.name == "normal":
        mu, sigma = base
        # Probabilities near 1 lose their digits, so a range above the mean is mirrored.
        scale = pt.switch(lower > mu, -1.0, 1.0) * _positive(sigma)
        bounds = (pt.clip(x, mu - 37 * sigma, mu + 37 * sigma) for x in (lower, upper))
        low, high = (_probability((x - mu) / scale) for x in bounds)
        return mu + scale * normal_score(
            low + (high - low) * _probability(pt.clip(z, -LIMIT, LIMIT))
        )
    # An infinite bound has no gradient, so it is moved in to where no mass is left.
    ends = [_quantile(op, pt.as_tensor([score]), *base) for score in (-LIMIT, LIMIT)]
    low, high = (
        pt.exp(pm.logcdf(_variable(op, base), pt.clip(x, *ends), warn_rvs=False))
        for x in (lower, upper)
    )
    probability = low + _positive(high - low) * _probability(z)
    return _quantile(op, normal_score(pt.clip(probability, 1e-15, 1 - 1e-15)), *base)


def _correlated(scores: Sequence[Any], mean: Any, cov: Any) -> list[TensorVariable]:
    """Cholesky's recurrence, written out: for a few inputs it is far cheaper than LAPACK."""
    rows: list[list[TensorVariable]] = []
    for i in range(len(scores)):
        row: list[TensorVariable] = []
        for j, above in enumerate(rows):
            row.append((cov[..., i, j] - sum(map(pt.mul, row, above))) / above[j])
        rows.append([*row, pt.sqrt(_positive(cov[..., i, i] - sum(x**2 for x in row)))])
    return [mean[..., i] + sum(map(pt.mul, row, scores)) for i, row in enumerate(rows)]
