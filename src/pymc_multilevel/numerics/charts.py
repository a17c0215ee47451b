"""Coordinates in which a hierarchical posterior is close to a standard normal.

A frame removes correlations. What remains is the funnel: a block is narrow where its population's
spread is small. So each block's scores also shrink and grow with the shared scores, which centres
or non-centres every unknown by just as much as its data call for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numba
import numpy as np

from .arrow import Frame, multiply
from .nuts import Reading

Density = Callable[[np.ndarray], tuple[float, np.ndarray]]


class State(NamedTuple):
    point: np.ndarray
    logp: float


@dataclass(frozen=True)
class Chart:
    frame: Frame
    #: The slope of each local score's log-scale in each shared score, (blocks, width, shared).
    taper: np.ndarray

    @classmethod
    def flat(cls, frame: Frame) -> "Chart":
        return cls(frame, np.zeros(frame.edge.shape))

    @classmethod
    def measure(cls, density: Density, frame: Frame) -> "Chart":
        """Compare the blocks' stiffness a standard deviation to each side in each shared score."""
        shared, local = frame.partition.shared, frame.partition.local

        def stiffness(axis: int, side: int, column: np.ndarray) -> np.ndarray:
            forces = []
            for sign in (-1, 1):
                scores = np.zeros(len(frame.centre))
                scores[axis], scores[column] = side, sign
                forces.append(frame.pull(density(frame.centre + frame.push(scores))[1])[column])
            return forces[0] - forces[1]

        taper = np.zeros(frame.edge.shape)
        for i, column in enumerate(local.T):
            for j, axis in enumerate(shared):
                taper[:, i, j] = (
                    np.log(stiffness(axis, -1, column) / stiffness(axis, 1, column)) / 4
                )
        return cls(frame, np.clip(np.nan_to_num(taper, posinf=0, neginf=0), -0.7, 0.7))

    def trimmed(self, density: Density, points: np.ndarray) -> "Chart":
        """Keep as much of each score's taper as makes some draws look most normal.

        The variance of a score times that of its force is least, and one, for a normal.
        """
        frame, partition = self.frame, self.frame.partition
        scores = np.array([frame.scores(point) for point in points])
        forces = np.array([frame.pull(density(point)[1]) for point in points])[:, partition.local]
        exponents = np.einsum("nbg,pg->pnb", self.taper, scores[:, partition.shared])
        parts, own = np.array([0.0, 0.5, 1.0]), scores[:, partition.local]
        products = [
            (own / scale).var(axis=0) * (forces * scale).var(axis=0)
            for scale in (np.exp(part * exponents) for part in parts)
        ]
        return Chart(frame, self.taper * parts[np.argmin(products, axis=0)][..., None])

    def stretched(self, factors: np.ndarray) -> "Chart":
        """The chart with each coordinate's unit multiplied by a factor."""
        return Chart(
            self.frame.stretched(factors), self.taper * factors[self.frame.partition.shared]
        )

    def locate(self, point: np.ndarray) -> np.ndarray:
        position, partition = self.frame.scores(point), self.frame.partition
        position[partition.local] *= np.exp(-self.taper @ position[partition.shared])
        return position

    def around(self, point: np.ndarray) -> tuple["Chart", np.ndarray]:
        """This chart or a shifted one, and the point's position in it."""
        if self.taper.any():
            return self, self.locate(point)
        # A flat chart needs no inverse, which one that holds blocks fixed does not have.
        return Chart(replace(self.frame, centre=point), self.taper), np.zeros(len(point))

    def reader(self, density: Density) -> Callable[[np.ndarray], Reading]:
        """The density in these coordinates; it also gives the `State` at each position."""
        frame = self.frame
        arrays = (
            frame.partition.shared,
            frame.partition.local,
            frame.corner,
            frame.edge,
            frame.blocks,
        )
        centre, taper = frame.centre, self.taper

        def read(position: np.ndarray) -> Reading:
            scales = np.empty(taper.shape[:2])
            point = np.empty(len(position))
            log_volume = _place(position, centre, taper, scales, point, *arrays)
            logp, gradient = density(point)
            force = _force(gradient, position, taper, scales, *arrays)
            return logp + log_volume, force, State(point, logp)

        return read


@numba.njit(cache=True, fastmath={"reassoc", "contract"})
def _place(
    position: np.ndarray,
    centre: np.ndarray,
    taper: np.ndarray,
    scales: np.ndarray,
    point: np.ndarray,
    shared: np.ndarray,
    local: np.ndarray,
    corner: np.ndarray,
    edge: np.ndarray,
    blocks: np.ndarray,
) -> float:
    scores, ends, log_volume = position.copy(), position[shared], 0.0
    for n in range(local.shape[0]):
        for i in range(local.shape[1]):
            exponent = 0.0
            for j in range(len(shared)):
                exponent += taper[n, i, j] * ends[j]
            scales[n, i] = np.exp(exponent)
            scores[local[n, i]] *= scales[n, i]
            log_volume += exponent
    np.add(centre, multiply(scores, shared, local, corner, edge, blocks, False), point)
    return log_volume


@numba.njit(cache=True, fastmath={"reassoc", "contract"})
def _force(
    gradient: np.ndarray,
    position: np.ndarray,
    taper: np.ndarray,
    scales: np.ndarray,
    shared: np.ndarray,
    local: np.ndarray,
    corner: np.ndarray,
    edge: np.ndarray,
    blocks: np.ndarray,
) -> np.ndarray:
    force, sums = (
        multiply(gradient, shared, local, corner, edge, blocks, True),
        np.zeros(len(shared)),
    )
    for n in range(local.shape[0]):
        for i in range(local.shape[1]):
            force[local[n, i]] *= scales[n, i]
            lever = force[local[n, i]] * position[local[n, i]] + 1
            for j in range(len(shared)):
                sums[j] += taper[n, i, j] * lever
    force[shared] += sums
    return force
