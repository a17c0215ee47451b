"""A Gaussian copula, written as one distribution per input given the inputs before it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.tensor import TensorVariable

from .centering import Member
from .families import Family, normal_score

Maker = Callable[..., TensorVariable]


def correlation_root(names: Sequence[str], eta: float) -> list[list[Any]]:
    """Add an LKJ prior to the model; return the rows of the correlation's Cholesky factor.

    Its unknowns are independent partial correlations (Lewandowski, Kurowicka and Joe 2009).
    """
    rows: list[list[Any]] = []
    for i, second in enumerate(names):
        row, left = [], 1.0
        for j, first in enumerate(names[:i]):
            name = f"{first}_{second}{'_partial' * (j > 0)}_correlation"
            partial = _symmetric_beta(name, eta + (len(names) - 2 - j) / 2)
            row.append(partial * left)
            left = left * pt.sqrt(1 - partial**2)
            if j:
                total = sum(a * b for a, b in zip(row, rows[j], strict=True))
                pm.Deterministic(f"{first}_{second}_correlation", total)
        rows.append([*row, left])
    return rows


def _symmetric_beta(name: str, shape: float) -> TensorVariable:
    if shape == 1:
        return pm.Uniform(name, -1, 1)
    return pm.CustomDist(
        name,
        dist=lambda size: 2 * pm.Beta.dist(shape, shape, size=size) - 1,
        default_transform=pm.distributions.transforms.Interval(-1, 1),
        class_name="Correlation",
    )


def score(dist: TensorVariable, value: Any) -> TensorVariable:
    """The standard normal quantile that matches a value's quantile."""
    if _is_gaussian(dist):
        mu, sigma = dist.owner.op.dist_params(dist.owner)
        return ((value if dist.owner.op.name == "normal" else pt.log(value)) - mu) / sigma
    probability = pt.clip(pt.exp(pm.logcdf(dist, value, warn_rvs=False)), 1e-300, 1 - 1e-16)
    return normal_score(probability)


def conditional(
    make: Maker, parameters: Sequence[Any], shift: Any, spread: Any, size: int
) -> tuple[TensorVariable, Callable[[Sequence[Any]], Member] | None]:
    """The distribution ``make(*parameters)`` when its score has the given mean and sd.

    Unless that is of the same family, a function follows that recovers the `Member` from the
    inputs of its node.
    """
    marginal = make(*parameters, size=size)
    if _is_gaussian(marginal):
        mu, sigma = marginal.owner.op.dist_params(marginal.owner)
        family = pm.Normal if marginal.owner.op.name == "normal" else pm.LogNormal
        return family.dist(mu + sigma * shift, sigma * spread, size=size), None
    dist = pm.CustomDist.dist(
        shift,
        spread,
        *parameters,
        dist=partial(_draw, make),
        logp=partial(_logp, make),
        support_point=lambda rv, size, _, __, *own: pt.full_like(rv, _quantile(make, own, 0.0)),
        size=size,
        class_name="Copula",
    )
    count = len(parameters)
    return dist, lambda inputs: Member(make(*inputs[3 : 3 + count], size=size), *inputs[1:3])


def _is_gaussian(dist: TensorVariable) -> bool:
    return dist.owner.op.name in ("normal", "lognormal")


def _quantile(make: Maker, parameters: Sequence[Any], scores: Any) -> TensorVariable:
    family, own, _ = Family.of(make(*parameters, size=None))
    return family.from_scores([pt.atleast_1d(scores)], own)[0]


def _draw(make: Maker, shift: Any, spread: Any, *rest: Any) -> TensorVariable:
    scores = pm.Normal.dist(shift, spread, size=rest[-1])
    return pt.specify_shape(_quantile(make, rest[:-1], scores), scores.type.shape)


def _logp(make: Maker, value: Any, shift: Any, spread: Any, *parameters: Any) -> TensorVariable:
    marginal = make(*parameters, size=None)
    z = score(marginal, value)
    copula = (z**2 - ((z - shift) / spread) ** 2) / 2 - pt.log(spread)
    density = pm.logp(marginal, value, warn_rvs=False) + copula
    return check_parameters(density, spread > 0, msg="abs(correlation) < 1")
