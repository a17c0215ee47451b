"""How the errors of neighbouring measurements depend on each other.

Each kind maps errors to independent innovations and back. All work on the last axis, along which
the measurements of every experiment lie end to end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt


@dataclass(frozen=True)
class Points:
    """Where some measurements were taken."""

    #: The number of each one's experiment.
    series: np.ndarray
    along: np.ndarray | None
    #: Names a measurement by its position here, for messages.
    describe: Callable[[int], str]
    along_name: str = "along"

    def take(self, rows: np.ndarray) -> "Points":
        along = None if self.along is None else self.along[rows]
        return Points(self.series[rows], along, lambda i: self.describe(rows[i]), self.along_name)

    def coordinates(self, purpose: str) -> np.ndarray:
        """The times or positions, as numbers."""
        if self.along is None or self.along.dtype.kind not in "fiu":
            raise ValueError(
                f"{purpose} needs times or positions. Give them, as numbers, in `along`."
            )
        if len(bad := np.flatnonzero(~np.isfinite(self.along))):
            raise ValueError(
                f"{self.along_name!r} is missing in {self.describe(bad[0])}. Fill it in."
            )
        return self.along.astype(float)

    def groups(self) -> list[np.ndarray]:
        """The positions of each experiment's measurements."""
        order = np.argsort(self.series, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.series[order])) + 1)


class Independent:
    """No dependence. ``length`` is the correlation length, which only `Markov` uses."""

    def whiten(self, errors: Any, length: Any) -> tuple[Any, Any]:
        """Each error's innovation given the earlier ones, and the log of its sd."""
        return errors, 0.0

    def isolate(self, errors: Any, length: Any) -> tuple[Any, Any]:
        """The same given all other errors, if they are normal."""
        return errors, 0.0

    def color(self, innovations: Any, length: Any) -> Any:
        """The inverse of `whiten`."""
        return innovations


class Markov(Independent):
    """Correlation exp(-distance / length), under which only the previous error matters."""

    def __init__(self, name: str, points: Points) -> None:
        times = points.coordinates(f"The correlated noise of {name!r}")
        order = np.lexsort([times, points.series])
        linked = np.diff(points.series[order]) == 0
        earlier, later = order[:-1][linked], order[1:][linked]
        self.previous, self.following = np.tile(np.arange(len(times)), (2, 1))
        self.previous[later], self.following[earlier] = earlier, later
        self.has_previous = np.isin(np.arange(len(times)), later)
        self.gaps = np.where(self.has_previous, times - times[self.previous], 1.0)
        if len(repeats := np.flatnonzero(self.gaps == 0)):
            i = repeats[0]
            raise ValueError(
                f"{name!r} has two measurements at {points.along_name} = {times[i]:g} in one "
                f"experiment: {points.describe(self.previous[i])} and {points.describe(i)}. "
                "Correlated noise would make them equal. Average them, or drop one."
            )
        self.longest = int(np.bincount(points.series).max(initial=1))

    def _step(self, length: Any) -> tuple[Any, Any]:
        """The correlation with the previous error, and the variance that it leaves."""
        decay = pt.expm1(-self.gaps / length)
        correlation = self.has_previous * (1 + decay)
        return correlation, pt.switch(self.has_previous, -decay * (2 + decay), 1.0)

    def whiten(self, errors: Any, length: Any) -> tuple[Any, Any]:
        correlation, variance = self._step(length)
        innovations = errors - correlation * errors[..., self.previous]
        return innovations / pt.sqrt(variance), pt.log(variance) / 2

    def isolate(self, errors: Any, length: Any) -> tuple[Any, Any]:
        correlation, variance = self._step(length)
        pull = (errors - correlation * errors[..., self.previous]) / variance
        last = self.following == np.arange(len(self.following))
        ahead = ~last * correlation[..., self.following]
        precision = 1 / variance + ahead**2 / variance[..., self.following]
        pull = pull - ahead * pull[..., self.following]
        return pull / pt.sqrt(precision), -pt.log(precision) / 2

    def color(self, innovations: Any, length: Any) -> Any:
        correlation, variance = self._step(length)
        errors, back = innovations * pt.sqrt(variance), self.previous
        for _ in range((self.longest - 1).bit_length()):  # each pass doubles the reach
            errors = errors + correlation * errors[..., back]
            correlation, back = correlation * correlation[..., back], back[back]
        return errors
