"""Sampling a population's values without a funnel, however much the data say about each.

Let u be a value on the unbounded scale, with population location a and scale b, and let its own
data measure it with precision p. A centred value is sampled as u itself. Any other is sampled as
``z = (u - a) * sqrt(1 / b**2 + p)``, whose conditional sd is near 1 for every b.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from .families import Family
from .priors import Scaled

_GUMBEL_SD = np.pi / np.sqrt(6)

#: Roughly the location and scale of a family on its unbounded scale, by the name of its Op.
_SHAPES: dict[str, Callable[..., tuple[Any, Any]]] = {
    "normal": lambda mu, sigma: (mu, sigma),
    "lognormal": lambda mu, sigma: (mu, sigma),
    "logit_normal": lambda mu, sigma: (mu, sigma),
    "t": lambda nu, mu, sigma: (mu, sigma),
    "laplace": lambda mu, b: (mu, np.sqrt(2) * b),
    "logistic": lambda mu, s: (mu, 1.8 * s),
    "cauchy": lambda alpha, beta: (alpha, beta),
    "gumbel": lambda mu, beta: (mu + np.euler_gamma * beta, _GUMBEL_SD * beta),
    "weibull": lambda alpha, beta: (pt.log(beta) - np.euler_gamma / alpha, _GUMBEL_SD / alpha),
    "gamma": lambda alpha, scale: (pt.log(alpha * scale), alpha**-0.5),
    "invgamma": lambda alpha, scale: (pt.log(scale / alpha), alpha**-0.5),
    "beta": lambda alpha, beta: (pt.log(alpha / beta), pt.sqrt(1 / alpha + 1 / beta)),
}


class Plan(NamedTuple):
    """For each value, or for all: whether it is centred, and the precision of its own data."""

    centered: Any
    precision: Any = 0.0
    #: Errors met in making the plan, until they are raised.
    errors: Any = ()


class Member(NamedTuple):
    """A population's distribution, and the mean and sd of a value's normal score within it."""

    dist: TensorVariable
    shift: Any = 0.0
    spread: Any = 1.0


def locate(member: Member, base: Transform) -> tuple[Any, Any] | None:
    """Location and scale on the scale of ``base``; None for a family that has no formula."""
    try:
        family, parameters, _ = Family.of(member.dist)
    except NotImplementedError:
        return None
    if family.truncated and family.op.name in ("normal", "lognormal"):
        low, high = (
            base.forward(x, *member.dist.owner.inputs)
            for x in family.from_scores([-1.0, 1.0], parameters)
        )
        location, scale = (low + high) / 2, (high - low) / 2
    elif family.truncated or family.op.name not in _SHAPES:
        return None
    else:
        location, scale = _SHAPES[family.op.name](*parameters)
        if isinstance(base, Scaled):
            location, scale = base.forward(location), scale / base.scale
    return location + scale * member.shift, scale * member.spread


class Recentered(Transform):
    """The transform ``base``, followed by the standardisation that a plan asks for.

    The plan is asked for only when a density is built, since making it may run the simulator.
    """

    ndim_supp = 0

    def __init__(
        self, base: Transform, member: Callable[[Sequence[Any]], Member], plan: Callable[[], Plan]
    ) -> None:
        self.base, self.member, self.plan, self.name = base, member, plan, base.name

    def forward(self, value: Any, *inputs: Any) -> Any:
        own, offset, unit = self._parts(inputs)
        return (self.base.forward(value, *own) - offset) / unit

    def backward(self, value: Any, *inputs: Any) -> Any:
        own, offset, unit = self._parts(inputs)
        return self.base.backward(offset + unit * value, *own)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        own, offset, unit = self._parts(inputs)
        # PyMC calls `backward` in a graph rewrite, which would swallow an exception.
        if errors := self.plan().errors:
            raise errors.pop()
        return self.base.log_jac_det(offset + unit * value, *own) + pt.log(unit)

    def plain(self) -> "Recentered":
        """The same with every value centred."""
        return Recentered(self.base, self.member, lambda: Plan(True))

    def _parts(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Any, Any]:
        member = self.member(inputs)
        own, shape = member.dist.owner.inputs, locate(member, self.base)
        if shape is None or np.all((plan := self.plan()).centered):
            return own, 0.0, 1.0
        location, scale = shape
        unit = scale / pt.sqrt(1 + scale**2 * plan.precision)
        if not np.any(plan.centered):
            return own, location, unit
        return own, ~plan.centered * location, pt.switch(plan.centered, 1.0, unit)
