"""Starting points at which the simulators have an answer."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pymc as pm

from ..errors import SimulatorError
from .graph import simulator_calls

Point = dict[str, np.ndarray]

_ATTEMPTS = 60


def avoiding_failures(propose: Callable[[Any], Point], model: pm.Model) -> Callable[[Any], Point]:
    """Wrap one of PyMC's functions from a seed to a starting point.

    PyMC retries with fresh jitter, but among many experiments one then nearly always fails.
    Here the jitter shrinks, and if that is not enough each variable moves as a whole.
    """
    calls = simulator_calls(model.basic_RVs + model.potentials)
    if not calls:
        return propose

    @cache
    def compiled() -> Callable[[Point], list[np.ndarray]]:
        outputs = model.replace_rvs_by_values([call.outputs[0] for call in calls])
        return model.compile_fn(
            outputs, inputs=model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
        )

    @np.errstate(all="ignore")
    def failing(point: Point) -> list[str]:
        outputs = zip(calls, compiled()(point), strict=True)
        return [call.op.evaluator.simulator.name for call, y in outputs if np.isnan(y).any()]

    def start(seed: Any) -> Point:
        first = propose(seed)
        if not (names := failing(first)):
            return first
        centre, rng = model.initial_point(seed), np.random.default_rng(seed)
        # An untransformed variable is in the user's units.
        scales = {name: 1.0 if name.endswith("__") else np.maximum(np.abs(value) / 3, 1.0)
                  for name, value in centre.items()}  # fmt: skip
        for attempt in range(1, _ATTEMPTS):
            reach, point = max(attempt - 4, 0) ** 0.5 / 2, dict(first)
            for name, value in first.items():
                if value.dtype.kind == "f":
                    jitter = 0.5**attempt * (value - centre[name])
                    point[name] = np.asarray(
                        centre[name] + jitter + reach * rng.normal() * scales[name]
                    )
            if not failing(point):
                return point
        raise SimulatorError(
            f"{names[0]} failed, or was outside its bounds, at each of {_ATTEMPTS} starting "
            "points. Check that it has an answer for values that the priors allow, or pass "
            "`initvals` at which it does."
        )

    return start
