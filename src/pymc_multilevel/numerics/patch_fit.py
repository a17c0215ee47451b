"""Choosing a patch by leave-one-out error: logs or not, which monomials, kernels or not."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numba
import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

from .index_sets import total_degree
from .patches import Patch, Region, everywhere, monomials, squashed, unbend
from .sparse_terms import greedy_terms

_MOST_TERMS = 700
_MOST_KERNELS = 700


@dataclass(frozen=True)
class _Data:
    """Training runs in a region's scores. Targets are the outputs, then their logarithms."""

    region: Region
    x: np.ndarray
    scores: np.ndarray
    y: np.ndarray
    targets: np.ndarray
    signs: np.ndarray
    #: How much each point, and each output, counts.
    care: np.ndarray
    importance: np.ndarray

    def judge(self, residuals: np.ndarray) -> tuple[float, np.ndarray]:
        """The error of residuals in the targets, and which column serves each output best."""
        return _judge(
            np.ascontiguousarray(residuals), self.y, self.signs, self.care, self.importance
        )

    def patch(self, terms: np.ndarray, weights: np.ndarray, residuals: np.ndarray) -> Patch:
        error, use_log = self.judge(residuals)
        outputs, k = len(use_log), self.scores.shape[1]
        own = weights[:, np.arange(outputs) + outputs * use_log].T
        reach = 1.2 * np.linalg.norm(self.scores, axis=1).max() + 1e-9
        kernels, signs = (np.empty((k, 0)), np.zeros(k)), self.signs * use_log
        return Patch(
            self.region, reach, terms, *kernels, own, signs, error, everywhere(k), np.zeros(k)
        )


@numba.njit(cache=True, error_model="numpy")
def _judge(
    residuals: np.ndarray,
    y: np.ndarray,
    signs: np.ndarray,
    care: np.ndarray,
    importance: np.ndarray,
) -> tuple[float, np.ndarray]:
    outputs = len(signs)
    plain, logged = np.zeros(outputs), np.zeros(outputs)
    for i in range(len(y)):
        for o in range(outputs):
            plain[o] += (care[i] * residuals[i, o]) ** 2
            if signs[o]:
                logged[o] += (care[i] * y[i, o] * np.expm1(-residuals[i, outputs + o])) ** 2
    use_log = (signs != 0) & (logged < 0.7 * plain)
    error = (np.where(use_log, logged, plain) * importance**2).sum() / (care**2).sum()
    return (error if error == error else np.inf), use_log


def fit_patch(
    x: np.ndarray,
    y: np.ndarray,
    cloud: np.ndarray,
    positive: np.ndarray,
    importance: np.ndarray,
    enough: float,
    wide: bool = False,
) -> Patch:
    """Emulate runs ``x`` (points, inputs) -> ``y`` (points, outputs) over a cloud of inputs.

    ``importance`` (outputs,) weighs the errors. The search ends at an error of ``enough``.
    A ``wide`` cloud spans a population, so that a few terms of high degree may serve it best.
    """
    choices = [positive, np.zeros_like(positive)][: 1 + positive.any()]
    sets = [_select(x, y, cloud, Region.around(cloud, logged), importance) for logged in choices]
    best, data = min(((_polynomial(d, None, enough), d) for d in sets), key=lambda p: p[0].error)
    if best.error <= enough or data.region.rank == 0:
        return best
    if wide:
        best = min(best, *[_sparse(d, cloud, enough) for d in sets], key=lambda p: p.error)
        if best.error <= enough:
            return best
    data, curved = _along_curvature(data)
    for power in (0.5, 1.0)[: data.region.rank - 1]:
        best = min(best, _polynomial(data, curved**power, enough), key=lambda p: p.error)
    if best.error > enough and 3 * data.region.rank + 5 < len(data.y) <= _MOST_KERNELS:
        process = min(_processes(data, curved**0.5), key=lambda p: p.error, default=best)
        if process.error < 0.5 * best.error:  # it is slower to evaluate
            return process
    return best


def find_cut(
    x: np.ndarray, y: np.ndarray, cloud: np.ndarray, positive: np.ndarray, importance: np.ndarray
) -> tuple[int, float] | None:
    """The input and value at which two polynomials would fit far better than one, if any.

    A kink, a threshold or a plateau usually sets in at a value of one input.
    """
    data = _select(x, y, cloud, Region.around(cloud, positive), importance)
    rank, count = data.region.rank, len(data.y)
    degree = max(d for d in (1, 2, 3) if d == 1 or 4 * math.comb(rank + d, d) <= count)
    terms = _ordered_terms(rank, math.comb(rank + degree, degree))
    fewest = 2 * rank + 4
    if not rank or count < 3 * fewest:
        return None
    design = monomials(data.scores / np.abs(data.scores).max(), terms) * data.care[:, None]
    targets = data.targets * data.care[:, None]

    def residuals(rows: np.ndarray) -> np.ndarray:
        size = len(terms) if len(rows) > 1.5 * len(terms) else rank + 1
        q = linalg.qr(design[rows, :size], mode="economic", check_finite=False)[0]
        slack = np.maximum(1 - (q**2).sum(axis=1), 0.05) * data.care[rows]
        return (targets[rows] - q @ (q.T @ targets[rows])) / slack[:, None]

    def error(order: np.ndarray, at: int) -> float:
        both = np.empty(targets.shape)
        both[order[:at]], both[order[at:]] = residuals(order[:at]), residuals(order[at:])
        return data.judge(both)[0]

    orders = np.argsort(data.x, axis=0).T
    coarse = np.unique(np.linspace(fewest, count - fewest, 9).astype(int))
    _, j, at = min((error(order, at), j, at) for j, order in enumerate(orders) for at in coarse)
    stride = count // 8
    while stride := stride // 2:
        near = np.clip([at - stride, at, at + stride], fewest, count - fewest)
        at = min(near, key=lambda place: error(orders[j], place))
    below, above = data.x[orders[j][at - 1 : at + 1], j]
    better = error(orders[j], at) < 0.6 * data.judge(residuals(np.arange(count)))[0]
    return (j, (below + above) / 2) if better and below < above else None


def _select(
    x: np.ndarray, y: np.ndarray, cloud: np.ndarray, region: Region, importance: np.ndarray
) -> _Data:
    """The runs in and near the cloud, those outside it counting for less."""
    radii, edge = region.radii(x), max(np.quantile(region.radii(cloud), 0.99), 1e-9)
    fewest = np.sort(radii)[min(2 * x.shape[1] + 3, len(x) - 1)]
    keep = np.isfinite(radii) & (radii <= max(1.5 * region.radii(cloud).max(), fewest))
    y, care = y[keep], 1 / (1 + (radii[keep] / max(edge, fewest)) ** 4)
    # Where the outputs are far from the usual ones, it is enough to know that they are far.
    misfit = np.linalg.norm((y - np.median(y, axis=0)) * importance, axis=1)
    care = care / np.hypot(1, misfit / (3 * max(np.quantile(misfit, 0.7), 1.0)))
    signs = 1.0 * (y > 0).all(axis=0) - (y < 0).all(axis=0)
    targets = np.hstack([y, np.log(np.where(signs != 0, np.abs(y), 1.0))])
    return _Data(region, x[keep], region.scores(x[keep]), y, targets, signs, care, importance)


def _polynomial(data: _Data, curved: np.ndarray | None, enough: float) -> Patch:
    rank, count = data.region.rank, len(data.y)
    most = int(np.clip(0.7 * count, min(rank + 1, count), _MOST_TERMS))
    return _nested(data, _ordered_terms(rank, most, curved), enough, by_degree=curved is None)


def _sparse(data: _Data, cloud: np.ndarray, enough: float) -> Patch:
    """Few monomials of the inputs themselves, each squashed as far as that helps."""
    u = unbend(cloud, data.region.logged)
    spread = np.where(u.std(axis=0) > 1e-13 * np.abs(u).max(axis=0), u.std(axis=0), np.inf)
    region = replace(data.region, whiten=np.diag(1 / spread))
    scores, most = region.scores(data.x), int(np.clip(len(data.y) // 3, len(spread) + 1, 150))
    # The outputs' leading combinations are enough to choose by.
    left, sizes, _ = np.linalg.svd((data.y - data.y.mean(0)) * data.importance, full_matrices=False)

    def attempt(squash: np.ndarray) -> Patch:
        own = replace(data, region=region, scores=squashed(scores, squash))
        terms = greedy_terms(own.scores, own.care, (left * sizes)[:, :6], most)
        return replace(_nested(own, terms, enough, by_degree=False), squash=squash)

    best = min((attempt(np.full(len(spread), a)) for a in (0.0, 0.9)), key=lambda p: p.error)
    for flip in np.eye(len(spread))[: 8 * (len(spread) <= 8)]:
        if best.error > enough:
            best = min(best, attempt(np.abs(best.squash - 0.9 * flip)), key=lambda p: p.error)
    return best


def _nested(data: _Data, terms: np.ndarray, enough: float, by_degree: bool) -> Patch:
    """The best of nested sets of monomials, which one QR decomposition serves."""
    rank, terms = data.region.rank, terms[: len(data.y)]
    design = monomials(data.scores, terms) * data.care[:, None]
    norms = np.linalg.norm(design, axis=0) + 1e-300
    q, r = linalg.qr(design / norms, mode="economic", check_finite=False)
    usable = int(np.cumprod(np.abs(np.diag(r)) > 1e-8).sum())
    targets = data.targets * data.care[:, None]
    projections, leverage = q.T @ targets, np.cumsum(q**2, axis=1)
    linear = min(rank + 1, usable)
    sizes = np.unique(np.geomspace(linear, usable, 12).round().astype(int))
    if by_degree:
        sizes = np.unique([min(math.comb(rank + d, d), usable) for d in range(1, 15)])
    best = (np.inf, linear, data.targets)
    for size in sizes:
        slack = np.maximum(1 - leverage[:, size - 1], 1e-12) * data.care
        residuals = (targets - q[:, :size] @ projections[:size]) / slack[:, None]
        if (error := data.judge(residuals)[0]) < 0.9 * best[0]:
            best = (error, size, residuals)
        if error <= enough:
            break
    _, size, residuals = best
    weights = linalg.solve_triangular(r[:size, :size], projections[:size]) / norms[:size, None]
    return data.patch(terms[:size], weights, residuals)


def _along_curvature(data: _Data) -> tuple[_Data, np.ndarray]:
    """Turn the scores to the axes along which the outputs curve, and say how much each does.

    The data pin down most directions, so the curvature that matters lies in a few others.
    """
    rank, k = data.region.rank, data.scores.shape[1]
    terms = _ordered_terms(rank, math.comb(rank + 2, 2))
    design = monomials(data.scores, terms) * data.care[:, None]
    fitted = np.linalg.lstsq(design, data.targets * data.care[:, None], rcond=1e-8)[0]
    _, use_log = data.judge(data.targets - design @ fitted / data.care[:, None])
    sizes = data.importance * np.where(use_log, np.abs(data.y).mean(axis=0), 1.0)
    fitted = fitted[:, np.arange(len(sizes)) + len(sizes) * use_log] * sizes
    hessians, square = np.zeros((rank, rank, len(sizes))), terms[rank + 1 :]
    hessians[terms[square[:, 0], 1], square[:, 1]] = fitted[rank + 1 :]
    flat = (hessians + hessians.transpose(1, 0, 2)).reshape(rank, -1)
    bends, axes = np.linalg.eigh(flat @ flat.T)
    turn = linalg.block_diag(axes.T, np.eye(k - rank))
    region = replace(data.region, whiten=turn @ data.region.whiten)
    curved = np.sqrt(np.clip(bends / (bends.max() or 1.0), 1e-4, 1))
    return replace(data, region=region, scores=data.scores @ turn.T), curved


def _processes(data: _Data, curved: np.ndarray) -> Iterator[Patch]:
    """Gaussian processes with a linear trend, over length scales and noise levels."""
    rank, k = data.region.rank, data.scores.shape[1]
    terms = _ordered_terms(rank, rank + 1)
    trend = monomials(data.scores, terms)
    free = linalg.qr(trend)[0][:, rank + 1 :]  # the contrasts that the trend does not touch
    for length in (1.0, 3.0, 9.0):
        sharpness = np.append(curved, np.zeros(k - rank)) / length
        kernel = (1 + cdist(*[data.scores * sharpness] * 2, "sqeuclidean")) ** -0.5
        variances, axes = np.linalg.eigh(free.T @ kernel @ free)
        axes = free @ axes
        projections = axes.T @ data.targets
        fits = []
        for noise in (1e-11, 1e-8, 1e-5, 1e-2):
            inverse = 1 / (np.maximum(variances, 0) + noise)
            weights = axes @ (projections * inverse[:, None])
            fits.append((weights, weights / (axes**2 @ inverse)[:, None]))
        weights, residuals = min(fits, key=lambda fit: data.judge(fit[1])[0])
        linear = np.linalg.lstsq(trend, data.targets - kernel @ weights)[0]
        patch = data.patch(terms, np.vstack([linear, weights]), residuals)
        yield replace(patch, centres=np.ascontiguousarray(data.scores.T), sharpness=sharpness)


def _ordered_terms(rank: int, count: int, curved: np.ndarray | None = None) -> np.ndarray:
    """Monomials in the form of `Patch.terms`, those expected to matter most first."""
    degree = max(d for d in range(2, 15) if d == 2 or math.comb(rank + d, d) <= 10 * count)
    powers, parents, last = _monomial_tree(rank, degree)
    degrees = powers.sum(axis=1)
    costs = degrees if curved is None else degrees - powers @ np.log(curved) / 1.5
    order = np.argsort(np.where(degrees <= 1, degrees - 2, costs), kind="stable")
    return np.column_stack([np.argsort(order)[parents[order]], last[order]])[:count]


@cache
def _monomial_tree(rank: int, degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All monomials up to a degree, each with the one it extends and the score it adds."""
    if rank == 0:
        return np.zeros((1, 0), int), np.zeros(1, int), np.zeros(1, int)
    powers = np.asarray(total_degree(rank, degree), dtype=int)
    powers = powers[np.argsort(powers.sum(axis=1), kind="stable")]
    last = (powers > 0).argmax(axis=1)
    index = {tuple(power): t for t, power in enumerate(powers.tolist())}
    lowered = np.maximum(powers - np.eye(rank, dtype=int)[last], 0)
    return powers, np.array([index[tuple(power)] for power in lowered.tolist()]), last
