"""The peaks of a log-density and their curvature, from batches of values and gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .frames import Frame

#: Values (n,) and gradients (n, variables) at points (n, variables). A value may be -inf.
Slopes = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

#: The step for the curvature, in standard deviations: long enough for a noisy simulator.
_STEP = 0.05
_NEWTON_ROUNDS, _NEWTON_STEPS = 10, 30


@dataclass(frozen=True)
class Peak:
    """A local maximum, with the normal distribution that has its curvature."""

    frame: Frame
    height: float
    #: False at an edge, on a ridge, or where the density rises without end.
    regular: bool

    @property
    def log_mass(self) -> float:
        return self.height + self.frame.log_volume + len(self.frame) / 2 * np.log(2 * np.pi)


class _Climber:
    """One BFGS ascent, which proposes a step and is then told what lies there."""

    def __init__(self, point: np.ndarray, height: float, slope: np.ndarray) -> None:
        self.point, self.height, self.slope = point, height, slope
        self.inverse, self.reach, self.fresh = np.eye(len(point)), 1.0, True

    def step(self) -> np.ndarray:
        direction = self.inverse @ self.slope
        return direction * min(1.0, self.reach / (np.linalg.norm(direction) or 1.0))

    def arrived(self, tolerance: float) -> bool:
        stuck = self.reach < 1e-12 * (1 + np.linalg.norm(self.point))
        return stuck or not self.slope @ self.inverse @ self.slope > tolerance

    def learn(self, step: np.ndarray, height: float, slope: np.ndarray) -> None:
        promised, length = self.slope @ step, float(np.linalg.norm(step))
        gained = height - self.height
        if not gained > 1e-4 * promised:
            self.reach = length * np.clip(0.5 * promised / (promised - gained), 0.1, 0.5)
            return
        change = self.slope - slope
        if (bend := step @ change) > 1e-10 * length * np.linalg.norm(change):
            if self.fresh:
                self.inverse *= bend / (change @ change)
            moved = self.inverse @ change
            cross = np.outer(step, moved - 0.5 * (1 + change @ moved / bend) * step) / bend
            self.inverse, self.fresh = self.inverse - cross - cross.T, False
        else:
            self.inverse = 4 * self.inverse
        self.point, self.height, self.slope = self.point + step, height, slope
        self.reach = max(self.reach, 3 * length)


@np.errstate(all="ignore")
def climb(
    slopes: Slopes, starts: np.ndarray, frame: Frame, tolerance: float, limit: int
) -> list[Peak]:
    """Climb from all starts in step, so that each round is one batch. ``frame`` sets the scale."""

    def scaled(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, gradients = slopes(frame.points(scores))
        return heights, gradients @ frame.factor

    scores, _ = frame.scores(starts)
    climbers = [_Climber(*state) for state in zip(scores, *scaled(scores), strict=True)]
    for _ in range(limit):
        if not (active := [climber for climber in climbers if not climber.arrived(tolerance)]):
            break
        steps = np.array([climber.step() for climber in active])
        found = scaled(steps + [climber.point for climber in active])
        for climber, *outcome in zip(active, steps, *found, strict=True):
            climber.learn(*outcome)
    peaks = []
    for climber in climbers:
        variances, axes = np.linalg.eigh(np.nan_to_num(climber.inverse))
        axes = frame.factor @ axes * np.sqrt(variances.clip(1e-24, 1e2))
        peaks.append(Peak(Frame.spanned(frame.points(climber.point), axes), climber.height, False))
    return peaks


def polish(slopes: Slopes, peak: Peak, widest: np.ndarray) -> Peak:
    """Alternate between measuring the curvature and climbing with it, until neither changes.

    No standard deviation grows far beyond ``widest``, of shape (variables,).
    """
    frame, height = peak.frame, peak.height
    for _ in range(_NEWTON_ROUNDS):
        slope, curvature, smooth = _curvature(slopes, frame)
        bends, axes = np.linalg.eigh(curvature)
        axes = frame.factor @ axes
        floor = ((axes / widest[:, None]) ** 2).max(axis=0)
        settled = bool(np.all((bends > 0.25) & (bends < 4)))
        if not smooth:  # beside an edge, the slope sets the scale too
            floor = np.maximum(floor, np.linalg.solve(axes, frame.factor @ slope) ** 2 / 4)
        frame = Frame.spanned(frame.centre, axes / np.sqrt(np.maximum(np.abs(bends), floor)))
        (higher,) = climb(slopes, frame.centre[None], frame, 1e-8, _NEWTON_STEPS)
        moved = frame.squared_distance(higher.frame.centre) > 1e-4
        frame, height = Frame(higher.frame.centre, frame.factor), higher.height
        if not moved and (settled or not smooth):
            return Peak(frame, height, smooth)
    return Peak(frame, height, False)


def _curvature(slopes: Slopes, frame: Frame) -> tuple[np.ndarray, np.ndarray, bool]:
    """The gradient and minus the Hessian in scores, and whether all neighbours had a value."""
    steps = _STEP * np.eye(len(frame))
    heights, gradients = slopes(frame.points(np.vstack([0 * steps[0], steps, -steps])))
    gradients, found = gradients @ frame.factor, np.isfinite(heights[1:])
    ahead, behind = np.split(np.where(found[:, None], gradients[1:], gradients[0]), 2)
    spans = _STEP * np.maximum(found.reshape(2, -1).sum(axis=0), 1)
    curvature = (behind - ahead) / spans[:, None]
    return gradients[0], (curvature + curvature.T) / 2, bool(found.all())
