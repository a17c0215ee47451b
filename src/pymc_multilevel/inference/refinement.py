"""Refining an approximation around each mode until the whole is within a tolerance."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np

from ..errors import FidelityError
from ..numerics.ascent import Peak
from ..numerics.frames import Frame
from ..numerics.quadrature import Quadrature
from .fit import Fit, Piece, largest_error
from .modes import log_claims
from .target import Target

LogDensity = Callable[[np.ndarray], np.ndarray]
FitType = TypeVar("FitType", bound=Fit)

#: The fewest evaluations that are worth a round.
_SMALLEST_ROUND = 64


class Refiner(Protocol):
    """A method at work on one density."""

    def refine(self, allowance: int, shortfall: float) -> Piece:
        """Improve on the last piece, whose error was ``shortfall`` times the tolerance."""

    @property
    def reliable(self) -> bool:
        """Whether the last piece's estimate of its error can be trusted."""


def refine(
    kind: type[FitType],
    begin: Callable[[LogDensity, Frame], Refiner],
    target: Target,
    peaks: Sequence[Peak],
    tolerance: float,
    max_evaluations: int,
    advice: str,
) -> FitType:
    """Give each round to the mode that adds most to the error."""

    def claimed(mode: int, points: np.ndarray) -> np.ndarray:
        return target.log_density(points) + log_claims(peaks, points)[mode]

    def left() -> int:
        return max_evaluations - target.evaluations

    if left() < _SMALLEST_ROUND * len(peaks):
        raise FidelityError(
            f"Finding the modes took {target.evaluations:,} evaluations, which leaves too few of "
            f"max_evaluations={max_evaluations:,}. Raise it, or lower `starts`."
        )
    refiners = [begin(partial(claimed, mode), peak.frame) for mode, peak in enumerate(peaks)]
    pieces = [each.refine(left() // (len(peaks) - i), np.inf) for i, each in enumerate(refiners)]
    best: tuple[float, list[Piece], Quadrature] | None = None
    while True:
        rule = join(peaks, pieces)
        error = largest_error(target, rule, rule.moments(target.flat_values(rule.points)))
        doubtful = [mode for mode, refiner in enumerate(refiners) if not refiner.reliable]
        if error <= tolerance and not doubtful:
            return kind.of(target, pieces, rule)
        if best is None or error <= best[0]:
            best = error, list(pieces), rule
        if left() < _SMALLEST_ROUND:
            state = "is above" if best[0] > tolerance else "cannot be trusted to be within"
            raise FidelityError(
                f"After {target.evaluations:,} evaluations the error of {best[0]:.2g} {state} the "
                f"tolerance of {tolerance:g}. Raise max_evaluations or tolerance, or {advice}",
                kind.of(target, *best[1:]),
            )
        mode = doubtful[0] if doubtful else _worst(target, pieces, rule)
        pieces[mode] = refiners[mode].refine(left(), error / tolerance)


def join(peaks: Sequence[Peak], pieces: Sequence[Piece]) -> Quadrature:
    """One rule for the pieces, with the whole posterior's density at its points."""
    rules = [piece.rule for piece in pieces]
    return Quadrature.joined(
        [
            replace(rule, log_values=rule.log_values - log_claims(peaks, rule.points)[mode])
            for mode, rule in enumerate(rules)
        ]
    )


def _worst(target: Target, pieces: Sequence[Piece], whole: Quadrature) -> int:
    if len(pieces) == 1:
        return 0
    values = target.flat_values(whole.points)
    edges = np.cumsum([0, *(piece.rule.deviations.shape[0] for piece in pieces)])
    own = [replace(whole, deviations=whole.deviations[a:b]) for a, b in pairwise(edges)]
    return int(np.argmax([largest_error(target, rule, rule.moments(values)) for rule in own]))


def require_mass(log_values: np.ndarray) -> None:
    if not np.isfinite(log_values).any():
        raise FidelityError(
            f"The posterior density is zero at all {len(log_values)} points around its mode. "
            "If a constraint confines it to a thin region, build that into the priors; or use "
            "pm.sample_smc."
        )
