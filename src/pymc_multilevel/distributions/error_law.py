"""The distribution of some measurements about a simulator's output."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.tensor import TensorVariable

from .dependence import Independent


@dataclass(frozen=True)
class ErrorLaw:
    """A `Noise` whose parameters are arrays or tensors, for a flat vector of measurements."""

    parameters: dict[str, Any]
    log: bool
    dependence: Independent

    def sd(self, mean: Any) -> Any:
        if "relative" in self.parameters:
            return self.parameters.get("sigma", 0.0) + self.parameters["relative"] * pt.abs(mean)
        return pt.as_tensor(self.parameters.get("sigma", 1.0))

    def residuals(self, value: Any, mean: Any, given_all: bool = False) -> tuple[Any, Any]:
        """Standardised errors given the earlier measurements, or all others, and their log-sds."""
        sd = self.sd(mean)
        errors = (pt.log(value) - pt.log(mean) if self.log else value - mean) / sd
        standardize = self.dependence.isolate if given_all else self.dependence.whiten
        scores, log_sd = standardize(errors, self.parameters.get("correlation_length"))
        return scores, log_sd + pt.log(sd) + (pt.log(value) if self.log else 0.0)

    def logp(self, value: Any, mean: Any, given_all: bool = False) -> TensorVariable:
        """One term per measurement, without parameter checks. They sum to the joint density."""
        scores, log_sd = self.residuals(value, mean, given_all)
        if (nu := self.parameters.get("nu")) is None:
            return -(scores**2 + np.log(2 * np.pi)) / 2 - log_sd
        constant = pt.gammaln((nu + 1) / 2) - pt.gammaln(nu / 2) - pt.log(nu * np.pi) / 2
        return constant - (nu + 1) / 2 * pt.log1p(scores**2 / nu) - log_sd

    def innovations(self, size: Any) -> TensorVariable:
        nu = self.parameters.get("nu")
        return pm.Normal.dist(size=size) if nu is None else pm.StudentT.dist(nu, size=size)

    def perturb(self, mean: Any, innovations: Any) -> TensorVariable:
        """The measurements that some innovations give."""
        length = self.parameters.get("correlation_length")
        errors = self.sd(mean) * self.dependence.color(innovations, length)
        return mean * pt.exp(errors) if self.log else mean + errors

    def register(self, name: str, mean: Any, shape: tuple[int, ...], **options: Any) -> Any:
        """Add the variable to the model, with the flat measurements arranged in ``shape``."""
        nu: Any = self.parameters.get("nu")
        if type(self.dependence) is not Independent or (self.log and nu is not None):
            return self._register_custom(name, mean, shape, **options)
        mean, sd, nu = (
            x.reshape(shape) if np.ndim(x) and len(shape) != 1 else x
            for x in (mean, self.sd(mean), nu)
        )
        if nu is not None:
            return pm.StudentT(name, nu=nu, mu=mean, sigma=sd, **options)
        if self.log:
            return pm.LogNormal(name, pt.log(mean), sd, **options)
        return pm.Normal(name, mean, sd, **options)

    def _register_custom(self, name: str, mean: Any, shape: tuple[int, ...], **options: Any) -> Any:
        keys, log, dependence, count = list(self.parameters), self.log, self.dependence, len(shape)

        def flat(x: Any) -> Any:
            lead = tuple(x.shape)[: x.ndim - count]
            return x if count == 1 else x.reshape((*lead, int(np.prod(shape))))

        def law(values: Any) -> ErrorLaw:
            parts = [x.squeeze() if all(x.broadcastable) else flat(x) for x in values]
            return ErrorLaw(dict(zip(keys, parts, strict=True)), log, dependence)

        def draw(mean: Any, *values: Any) -> TensorVariable:
            own, size = law(values[:-1]), shape if rv_size_is_none(values[-1]) else values[-1]
            full = flat(pt.broadcast_to(mean, size))
            draws = own.perturb(full, own.innovations(full.shape))
            return pt.specify_shape(draws.reshape(size), (None,) * (full.ndim - 1) + shape)

        def logp(value: Any, mean: Any, *values: Any) -> TensorVariable:
            own = law(values)
            positive = [own.sd(flat(mean)) > 0] + [x >= 0 for x in values]
            terms = own.logp(flat(value), flat(mean))
            terms = terms if count == 1 else terms.reshape(value.shape)
            return check_parameters(terms, *positive, msg="the noise's parameters are positive")

        parts = [pt.as_tensor(x) for x in (mean, *self.parameters.values())]
        return pm.CustomDist(
            name,
            *[x.reshape(shape) if x.ndim and count != 1 else x for x in parts],
            dist=draw,
            logp=logp,
            support_point=lambda rv, size, mean, *_: pt.full_like(rv, mean),
            class_name="Noise",
            **options,
        )
