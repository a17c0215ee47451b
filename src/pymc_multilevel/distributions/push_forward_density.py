"""The log-density of a simulator's output under a `Rule`, as a graph.

The simulator is called outside every Op of this module's own, so that it can be found, counted
and replaced by an emulator. Arrays have the shape (points, nodes, groups, outputs).
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from ..numerics import kde, roots, vector_roots
from ..numerics.density_rules import Rule
from ..numerics.turning import PROBES
from .push_forward_inputs import Propagation
from .push_forward_ops import FreshScores, LogDensity, Turn, WithoutGradient


def log_density(propagation: Propagation, rule: Rule, value: Any) -> TensorVariable:
    """The log-density of outputs of shape (..., experiments, *support)."""
    groups, group = propagation.grouped()
    y = pt.as_tensor(value).astype("float64")
    y = y if propagation.support else y[..., None]
    group = pt.zeros_like(y[..., 0], dtype="int64") + group
    y = (y + pt.zeros_like(group)[..., None]).reshape((-1, propagation.m))

    estimate = _kde if rule.method == "kde" else _roots
    scaled = _scaled(y, rule)
    logp = estimate(groups, rule, scaled, group.ravel())
    if rule.log:
        logp = logp - scaled.sum(axis=1)
    logp = pt.switch(pt.isnan(logp), -np.inf, logp)
    logp = WithoutGradient()(logp) if rule.fresh else logp
    return pt.specify_shape(logp.reshape(group.shape, ndim=group.ndim), group.type.shape)


def _scaled(y: TensorVariable, rule: Rule) -> TensorVariable:
    """Outputs on the rule's scale. A NaN among them must not leak into the others' gradient."""
    return pt.switch(y > 0, pt.log(pt.switch(y > 0, y, 1.0)), np.nan) if rule.log else y


def _roots(groups: Propagation, rule: Rule, y: TensorVariable, group: Any) -> TensorVariable:
    m, count = groups.m, len(groups.all_labels)
    rest, log_weights = rule.design(count - m)
    grid = np.meshgrid(*[roots.nodes(rule.nodes, rule.bounded)] * m, indexing="ij")
    # Each score varies along one axis only, so that quantiles are not worked out twice.
    others = sorted(set(range(count)) - set(rule.solve), key=lambda i: (i != rule.lead, i))
    scores: list[Any] = [None] * count
    for i, t in zip(rule.solve, grid, strict=True):
        scores[i] = t.reshape(1, -1, 1)
    for i, z in zip(others, rest.T, strict=True):
        scores[i] = z.reshape(-1, 1, 1)

    fixed, typical, shapes = {}, {}, pt.zeros((1, 0))
    if rule.bounded:  # its quantiles, which are costly, are then never needed
        source, params = groups.locate(rule.solve[0])
        fixed[source.names[0]], shapes = source.family.from_fractions(scores[rule.solve[0]], params)
        mean = shapes[:, 0] / shapes.sum(axis=1)
        typical[source.names[0]], _ = source.family.from_fractions(mean, params)
    if rule.steepest or rule.lead is not None:
        # With a lead alone, the solved scores stay as they are and the others along one axis.
        moved = range(count) if rule.steepest else others
        straight = np.broadcast_arrays(*[z if i in moved else 0.0 for i, z in enumerate(scores)])
        flat, shape = (
            np.reshape(straight, (count, -1)),
            (*straight[0].shape[:2], groups.experiments),
        )
        turned = Turn(rule.solve, rule.steepest, rule.lead)(
            pt.zeros((*flat.shape, groups.experiments)), flat, _probes(groups, rule, typical)
        )
        scores = [turned[i].reshape(shape) if i in moved else z for i, z in enumerate(scores)]
    size = (len(log_weights), grid[0].size, groups.experiments, m)
    sheets = pt.broadcast_to(_scaled(groups.outputs(scores, **fixed), rule), size)
    sheets = sheets.transpose(2, 0, 1, 3)
    if m > 1:
        density = LogDensity(vector_roots.log_density, vector_roots.pullback)
        return density(sheets, y, log_weights, group)
    shapes = pt.broadcast_to(shapes, (groups.experiments, 2 * rule.bounded))
    density = LogDensity(roots.log_density, roots.pullback)
    return density(sheets[..., 0], y[:, 0], shapes, log_weights, group)


def _probes(groups: Propagation, rule: Rule, fixed: dict[str, Any]) -> TensorVariable:
    """The outputs (4, scores, groups, m) with one score at a time moved to each probe."""
    count, size = len(groups.labels), (groups.experiments, groups.m)
    steps = np.eye(count)[:, None, :, None] * PROBES[:, None, None]
    outputs = _scaled(groups.outputs(list(steps), **fixed), rule)
    outputs = pt.broadcast_to(outputs, (4, count, *size))
    if groups.noise is None:
        return outputs
    noise = groups.noise_sd * (PROBES[:, None, None, None] * np.eye(groups.m)[:, None])
    return pt.concatenate([outputs, pt.broadcast_to(noise, (4, groups.m, *size))], axis=1)


def _kde(groups: Propagation, rule: Rule, y: TensorVariable, group: Any) -> TensorVariable:
    scores, log_weights = rule.design(len(groups.labels))
    scores = np.ascontiguousarray(scores.T[:, :, None])
    if rule.fresh:
        scores = FreshScores(rule.seed)(scores)
        log_weights = np.full(rule.points, -np.log(rule.points))
    outputs = _scaled(groups.outputs([scores[i] for i in range(len(groups.labels))]), rule)
    outputs = pt.broadcast_to(outputs, (rule.points, groups.experiments, groups.m))
    outputs = outputs.transpose(1, 2, 0)
    failed = pt.isnan(outputs).any(axis=1, keepdims=True)
    outputs = pt.switch(failed, 0.0, outputs)

    kernel = _kernel_covariance(groups, rule, outputs, pt.switch(failed, 0.0, np.exp(log_weights)))
    if groups.m == 1:
        whitener = 1 / pt.sqrt(kernel)
        points, y = whitener * outputs, whitener[group, 0] * y
    else:
        whitener = _inverse_root(kernel, groups.m)
        points = (whitener[..., None] * outputs[:, None]).sum(axis=2)
        y = (whitener[group] * y[:, None]).sum(axis=2)
    points = pt.switch(failed, np.nan, points)
    logp = LogDensity(kde.log_density, kde.pullback)(points, y, log_weights, group)
    return logp + pt.log((whitener * np.eye(groups.m)).sum(axis=2)).sum(axis=1)[group]


def _kernel_covariance(groups: Propagation, rule: Rule, outputs: Any, weights: Any) -> Any:
    """The covariance (groups, m, m) of the kernel, which includes the noise."""
    m = groups.m
    noise = 0.0 if groups.noise is None else groups.noise_sd**2
    if rule.bandwidth is not None:
        variances = pt.zeros((groups.experiments, m)) + np.square(rule.bandwidth) + noise
        return variances[:, None] * np.eye(m)
    weights = weights / weights.sum(axis=2, keepdims=True)
    centred = outputs - (weights * outputs).sum(axis=2, keepdims=True)
    cov = ((weights * centred)[:, None] * centred[:, :, None]).sum(axis=3)
    cov = cov * rule.narrowing**2 * (4 / (m + 2) / rule.points) ** (2 / (m + 4))
    if groups.noise is None:
        return cov
    # Noise that is wider than the bandwidth is the exact kernel, so the bandwidth fades out.
    ratio = (noise / ((cov * np.eye(m)).sum(axis=2) + 1e-30 * noise)).min(axis=1)
    return cov / (1 + ratio**4)[:, None, None] + (noise * np.ones(m))[:, None] * np.eye(m)


def _inverse_root(cov: TensorVariable, m: int) -> TensorVariable:
    """Lower triangular W with W cov W' = I, by Gram-Schmidt; NaN if there is none."""
    rows, remaining = [], pt.zeros_like(cov) + np.eye(m)
    for j in range(m):
        row = remaining[:, j]
        row = row / pt.sqrt((row * cov[:, j]).sum(axis=1, keepdims=True))
        overlap = (cov * row[:, None]).sum(axis=2, keepdims=True)
        remaining = remaining - overlap * row[:, None]
        rows.append(row)
    return pt.stack(rows, axis=1)
