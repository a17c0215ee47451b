"""The exceptions of the package."""

from collections.abc import Mapping
from typing import Any


class SimulationFailed(Exception):
    """Raised by a simulator that has no answer at its input.

    The point gets zero likelihood, and is counted in ``ForwardModel.failures``.
    Returning NaN has the same effect.

    Examples
    --------
    >>> def stress(load, area):
    ...     if area <= 0:
    ...         raise SimulationFailed("the section has no area")
    ...     return load / area
    """


class SimulatorError(RuntimeError):
    """A simulator raised an unexpected exception or returned something unusable.

    Attributes
    ----------
    inputs : dict
        The arguments of the run at fault, by name.
    draws : InferenceData, DataTree or None
        What ``pm.sample`` had drawn when the error stopped it. If tuning had not ended,
        the draws are in the group ``warmup_posterior``.

    Examples
    --------
    >>> import pymc_multilevel as pmm
    >>> try:
    ...     pmm.ForwardModel(lambda x: [][0])(2.0)
    ... except pmm.SimulatorError as error:
    ...     float(error.inputs["x"])
    2.0
    """

    def __init__(self, message: str, inputs: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.inputs = dict(inputs or {})
        self.draws: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # PyTensor attaches its graph to an error, and a chain's process could not send that back.
        return type(self), (str(self), self.inputs), {"draws": self.draws}


class FidelityError(RuntimeError):
    """An approximation could not reach its tolerance.

    Attributes
    ----------
    result : object or None
        The best result so far, of the type that the call would have returned.

    Examples
    --------
    >>> FidelityError("The error is 0.4. Raise max_runs.", result=0.4).result
    0.4
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
