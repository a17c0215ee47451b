"""What has become of some runs of a batch."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..errors import SimulationFailed


class ProgramFailed(SimulationFailed):
    """An external program gave no answer. The text ends with its stderr."""


class CutShort(ProgramFailed):
    """A program was ended from outside, which says nothing about its answer."""


class Failure(NamedTuple):
    """Why a run has no answer."""

    reason: str = "The output was not finite."
    #: Whether the same inputs would fail again.
    lasting: bool = True
    #: Whether it was an external program that failed.
    external: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        lasting, external = not isinstance(error, CutShort), isinstance(error, ProgramFailed)
        return cls(str(error) or type(error).__name__, lasting, external)


@dataclass
class Outcome:
    """Finished runs: their rows in the batch, their flat outputs and their durations."""

    rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    seconds: np.ndarray = field(default_factory=lambda: np.empty(0))
    #: By row.
    failures: dict[int, Failure] = field(default_factory=dict)
    #: Whether the store has them.
    saved: bool = False
    #: What stopped the run after these.
    error: BaseException | None = None
    #: For a trial run, the shapes that its outputs turned out to have.
    shapes: tuple[tuple[int, ...], ...] | None = None

    @classmethod
    def join(cls, parts: Sequence["Outcome"]) -> "Outcome":
        return cls(
            np.concatenate([part.rows for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.seconds for part in parts]),
            {row: failure for part in parts for row, failure in part.failures.items()},
            all(part.saved for part in parts),
            parts[-1].error,
            parts[-1].shapes,
        )

    def within(self, rows: np.ndarray) -> "Outcome":
        """The same runs, numbered as in the batch from which ``rows`` were taken."""
        failures = {int(rows[row]): failure for row, failure in self.failures.items()}
        return dataclasses.replace(self, rows=rows[self.rows], failures=failures)
