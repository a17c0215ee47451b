"""Small local emulators, and their evaluation for many experiments at once.

A patch maps inputs, some of them logged, to scores that are white over the region it serves. Its
outputs, some of them logged, are linear in monomials of the scores and in Gaussian-process kernels.
Beyond the region the nonlinear monomials level off, so that they cannot bend back to the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np

_compiled = numba.njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


@dataclass(frozen=True)
class Region:
    """An ellipsoid around a cloud of inputs."""

    logged: np.ndarray  # (inputs,)
    centre: np.ndarray  # (inputs,)
    #: From inputs to scores, (inputs, inputs); zero rows for directions the cloud does not span.
    whiten: np.ndarray

    @classmethod
    def around(cls, cloud: np.ndarray, logged: np.ndarray) -> "Region":
        u = unbend(cloud, logged)
        centre, spread = u.mean(axis=0), u.std(axis=0)
        spread = np.where(spread > 1e-13 * np.abs(centre), spread, np.inf)
        unit = (u - centre) / spread
        variances, axes = np.linalg.eigh(unit.T @ unit / len(u))
        variances, axes = np.where(variances > 1e-13, variances, np.inf)[::-1], axes[:, ::-1]
        return cls(logged, centre, axes.T / np.sqrt(variances)[:, None] / spread)

    @property
    def rank(self) -> int:
        return int(self.whiten.any(axis=1).sum())

    def scores(self, x: np.ndarray) -> np.ndarray:
        return (unbend(x, self.logged) - self.centre) @ self.whiten.T

    def radii(self, x: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.linalg.norm(self.scores(x), axis=-1), nan=np.inf)


@dataclass(frozen=True)
class Patch:
    region: Region
    #: The length of scores beyond which the nonlinear terms level off.
    reach: float
    #: Monomial t is monomial terms[t, 0] times score terms[t, 1]; the first is the constant.
    terms: np.ndarray
    #: The kernels' centres (inputs, kernels) and inverse length scales (inputs,), in scores.
    centres: np.ndarray
    sharpness: np.ndarray
    #: (outputs, monomials + kernels)
    weights: np.ndarray
    #: For each output, 0 if it is fitted as it is, else the sign that goes with its logarithm.
    signs: np.ndarray
    #: The weighted sum over outputs of the mean squared leave-one-out error.
    error: float
    #: The lower (inclusive) and upper limits (2, inputs) of the inputs that it may serve.
    box: np.ndarray
    #: How soon each score saturates (inputs,); see `squashed`.
    squash: np.ndarray


class Quilt:
    """The emulator of a batch: row r takes the nearest of ``patches[groups[r]]`` that admits it."""

    def __init__(self, patches: Sequence[Sequence[Patch]], groups: np.ndarray) -> None:
        self.patches, self.groups = patches, groups
        flat = [patch for own in patches for patch in own]
        sizes = [
            (len(p.terms), p.centres.size, p.weights.size, len(p.signs), p.centres.shape[1])
            for p in flat
        ]
        self._first = np.cumsum([0, *map(len, patches)])
        self._arrays = (
            np.cumsum([(0,) * 5, *sizes], axis=0),
            np.array(
                [[p.region.logged, p.region.centre, p.sharpness, *p.box, p.squash] for p in flat]
            ),
            np.array([p.region.whiten for p in flat]),
            np.array([p.reach for p in flat]),
            np.concatenate([p.terms for p in flat]).astype(np.uint32),
            np.concatenate([p.centres.ravel() for p in flat]),
            np.concatenate([p.weights.ravel() for p in flat]),
            np.concatenate([p.signs for p in flat]).astype(float),
        )
        self._sizes = np.array([len(own[0].signs) for own in patches])

    @cached_property
    def _total(self) -> int:
        return int(self._sizes[self.groups].sum())

    def __call__(self, x: np.ndarray, sloped: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The flat outputs for inputs (rows, inputs), and their Jacobian (outputs, inputs).

        Unless ``sloped``, the Jacobian is left unset.
        """
        return _emulate(x, self.groups, self._total, sloped, self._first, *self._arrays)

    def predict(self, x: np.ndarray, group: int) -> np.ndarray:
        """The outputs (points, outputs) of one group's emulator."""
        groups, total = np.full(len(x), group), len(x) * self._sizes[group]
        x = np.ascontiguousarray(x)
        flat, _ = _emulate(x, groups, total, False, self._first, *self._arrays)
        return flat.reshape(len(x), -1)


def everywhere(inputs: int) -> np.ndarray:
    """The box without limits."""
    return np.outer([-np.inf, np.inf], np.ones(inputs))


def in_box(x: np.ndarray, box: np.ndarray) -> np.ndarray:
    return ((x >= box[0]) & (x < box[1])).all(axis=-1)


def unbend(x: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """Inputs with the chosen columns logged."""
    return np.log(x, out=np.array(x, dtype=float), where=logged)


def squashed(scores: np.ndarray, squash: np.ndarray) -> np.ndarray:
    """Scores with their tails drawn in, so that polynomials can follow outputs that level off."""
    return scores / np.sqrt(1 + (squash * scores) ** 2)


@_compiled
def monomials(scores: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """The design matrix (points, monomials), for scores within reach."""
    design = np.ones((len(terms), len(scores)))
    for t in range(1, len(terms)):
        design[t] = design[terms[t, 0]] * scores[:, terms[t, 1]]
    return design.T


@_compiled
def farthest_points(candidates: np.ndarray, taken: np.ndarray, count: int) -> np.ndarray:
    """The indices of ``count`` candidates, each as far as can be from all points before it."""
    gaps, chosen = np.full(len(candidates), np.inf), np.empty(count, np.int64)
    for n in range(-len(taken), count):
        if n >= 0:
            chosen[n] = gaps.argmax()
        point = taken[n] if n < 0 else candidates[chosen[n]]
        for i in range(len(candidates)):
            gap = 0.0
            for j in range(len(point)):
                gap += (candidates[i, j] - point[j]) ** 2
            if gap < gaps[i]:
                gaps[i] = gap
    return chosen


@_compiled
def _emulate(
    x: np.ndarray,
    groups: np.ndarray,
    total: int,
    sloped: bool,
    first: np.ndarray,
    starts: np.ndarray,
    axes: np.ndarray,
    whiten: np.ndarray,
    reach: np.ndarray,
    terms: np.ndarray,
    centres: np.ndarray,
    weights: np.ndarray,
    signs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    k = x.shape[1]
    value, jacobian = np.empty(total), np.empty((total, k))
    widest = (starts[1:, 0] - starts[:-1, 0] + starts[1:, 4] - starts[:-1, 4]).max()
    features, logs = np.empty((k + 1, widest)), np.empty(k)
    z, trial, slope = np.empty(k), np.empty(k), np.empty(k + 1)
    out, skipped = 0, 0 if sloped else k
    for row in range(len(x)):
        patch, nearest, last = -1, np.inf, first[groups[row] + 1] - 1
        for candidate in range(first[groups[row]], last + 1):
            outside = False
            for j in range(k):
                outside |= (x[row, j] < axes[candidate, 3, j]) | (
                    x[row, j] >= axes[candidate, 4, j]
                )
            if outside and (patch >= 0 or candidate < last):
                continue
            for j in range(k):
                logs[j] = np.log(x[row, j]) if axes[candidate, 0, j] else x[row, j]
            distance = 0.0
            for i in range(k):
                score = 0.0
                for j in range(k):
                    score += whiten[candidate, i, j] * (logs[j] - axes[candidate, 1, j])
                trial[i], distance = score, distance + score**2
            if patch < 0 or distance < nearest:
                patch, nearest, z, trial = candidate, distance, trial, z
        low, high = starts[patch], starts[patch + 1]
        count, kernels = high[0] - low[0], high[4] - low[4]
        for i in range(k):
            if axes[patch, 5, i]:
                shrink = 1 / np.sqrt(1 + (axes[patch, 5, i] * z[i]) ** 2)
                nearest += z[i] ** 2 * (shrink**2 - 1)
                z[i], trial[i] = z[i] * shrink, shrink**3
            else:
                trial[i] = 1.0
        _monomials(z, np.sqrt(nearest), reach[patch], terms[low[0] : high[0]], features, skipped)
        if kernels:
            own_centres = centres[low[1] : high[1]].reshape(k, -1)
            _kernels(z, own_centres, axes[patch, 2], features, count, skipped)
        width = count + kernels
        for output in range(high[3] - low[3]):
            own = weights[low[2] + output * width :]
            for j in range(skipped, k + 1):
                feature, dot = features[j], 0.0
                for t in range(width):
                    dot += own[t] * feature[t]
                slope[j] = dot
            sign = signs[low[3] + output]
            value[out] = sign * np.exp(slope[k]) if sign else slope[k]
            for j in range(skipped, k):
                dot = 0.0
                for i in range(k):
                    dot += slope[i] * trial[i] * whiten[patch, i, j]
                dot *= value[out] if sign else 1.0
                jacobian[out, j] = dot / x[row, j] if axes[patch, 0, j] else dot
            out += 1
    return value, jacobian


@numba.njit(cache=True, error_model="numpy", inline="always")
def _monomials(
    z: np.ndarray,
    radius: float,
    reach: float,
    terms: np.ndarray,
    features: np.ndarray,
    skipped: int,
) -> None:
    """Fill the last row of ``features`` with the monomials, and the others with their slopes."""
    k, shrink, bend = len(z), 1.0, 0.0
    if radius > reach:
        level = np.tanh(2 * (radius / reach - 1))
        shrink = reach * (1 + level / 2) / radius
        bend = (1 - level**2 - shrink) / radius**2
    features[:, 0], features[k, 0] = 0.0, 1.0
    for t in range(1, len(terms)):
        parent, i = terms[t, 0], terms[t, 1]
        features[k, t] = features[k, parent] * (shrink * z[i])
        if not skipped:
            for j in range(k):
                features[j, t] = features[j, parent] * (shrink * z[i])
            features[i, t] += features[k, parent]
    if radius > reach:
        for t in range(1, len(terms)):
            if terms[t, 0] == 0:
                features[k, t] = z[terms[t, 1]]
                continue
            outward = 0.0
            for j in range(skipped, k):
                outward += features[j, t] * z[j]
            for j in range(skipped, k):
                features[j, t] = shrink * features[j, t] + bend * outward * z[j]


@_compiled
def _kernels(
    z: np.ndarray,
    centres: np.ndarray,
    sharpness: np.ndarray,
    features: np.ndarray,
    start: int,
    skipped: int,
) -> None:
    """Inverse multiquadrics and their slopes, written after the monomials."""
    k, count = centres.shape
    kernel = features[k, start : start + count]
    kernel[:] = 1.0
    for j in range(k):
        for c in range(count):
            kernel[c] += ((z[j] - centres[j, c]) * sharpness[j]) ** 2
    for c in range(count):
        kernel[c] = 1 / np.sqrt(kernel[c])
    for j in range(skipped, k):
        slope, factor = features[j, start:], sharpness[j] ** 2
        for c in range(count):
            slope[c] = (centres[j, c] - z[j]) * factor * kernel[c] * kernel[c] * kernel[c]
