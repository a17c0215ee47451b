"""A rough fit that decides which of a population's values are sampled centred.

No fixed choice serves. Centred values form a funnel with the population's sd where the data barely
tell them apart, and standardised ones form a thin ridge where the data pin them down. The fit is
Gauss-Newton on a linearised mixed model (Lindstrom and Bates 1990). It affects only the speed of
sampling, and in doubt it centres.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from scipy import linalg

from ..distributions.centering import Member, Plan, Recentered, locate
from ..distributions.priors import Scaled
from ..numerics.mixed_model import Estimate, MixedModel
from . import draws
from .draws import Values

if TYPE_CHECKING:
    from .assembly import Assembly

_DRAWS, _ITERATIONS, _TERMS, _STEP = 100, 8, 40, 1e-3


@dataclass(frozen=True)
class _Effect:
    """An unknown scalar input, on a scale where it is unbounded."""

    #: Prior draws (draws, experiments) of the location and the scale of its distribution.
    location: np.ndarray
    scale: np.ndarray
    to_input: Callable[[Any], Any]
    #: The longest step that the fit may take in it.
    reach: float = 1.0


def choose_centering(assembly: "Assembly") -> dict[str, Plan]:
    """A plan for each population that has an unknown parameter, if the fit succeeds."""
    model, levels = assembly.model, assembly.unknowns.levels
    undecided = [
        name
        for name, level in levels.items()
        if level.population.centered is None and draws.parents(level.marginal.owner.inputs, model)
        if isinstance(model.rvs_to_transforms[model[name]], Recentered)
    ]
    if not undecided or (prior := _prior(assembly)) is None:
        return {}
    effects = {
        name: effect
        for name, value in assembly.inputs.items()
        if not assembly.core_dims(name)
        and draws.parents([value], model)
        and value.dtype == "float64"
        if (effect := _effect(assembly, name, prior)) is not None
    }
    own = [j for j, name in enumerate(effects) if name in undecided and effects[name].scale.any()]
    if not effects or (estimate := _fit(assembly, effects, prior, own)) is None:
        return {}
    plans = {}
    for name in undecided:
        if name in effects and (j := list(effects).index(name)) in own:
            plans[name] = _plan(estimate, j, effects[name])
        else:
            plans[name] = _plan_for_batches(assembly, name, effects, estimate, prior)
    return plans


def _prior(assembly: "Assembly") -> Values | None:
    model, earlier = assembly.model, assembly.earlier

    def known(variable: Any) -> np.ndarray:
        if earlier is None:
            return np.full((_DRAWS, *draws.size_of(variable)), np.nan)
        values = draws.carry(earlier, model, variable, unseen=assembly.table.dim)
        return values[np.linspace(0, len(values) - 1, _DRAWS).astype(int)]

    try:
        return draws.complete(model, model.free_RVs, known, np.random.default_rng(0), False)
    except (NotImplementedError, ValueError):  # an improper prior gives no scale to go by
        return None


def _effect(assembly: "Assembly", name: str, prior: Values) -> _Effect | None:
    model, level = assembly.model, assembly.unknowns.levels.get(name)
    size = _DRAWS, len(assembly.table.labels)
    transform = model.rvs_to_transforms[model[name]] if level else None
    if level and transform and level.units is assembly.table.experiments:
        base, inputs = transform.base, level.marginal.owner.inputs
        if shape := locate(Member(level.marginal), base):
            location, scale = (_spread(x, size) for x in draws.evaluate(shape, prior))
            usable = np.isfinite(location + scale).all(axis=1)
            reach = max(1.0, _width(location[usable])) if isinstance(base, Scaled) else 1.0
            return _Effect(
                location[usable], scale[usable], lambda u: base.backward(u, *inputs), reach
            )
    x = _spread(draws.evaluate([assembly.inputs[name]], prior)[0], size)
    if not (np.isfinite(x).all() and (width := _width(x)) > 0):
        return None
    # A bounded input stays within its bounds, and a positive one may fall far below its draws.
    if (x > 0).all():
        least = x.min() if x.min() > np.median(x) / 10 else 0.0
        return _Effect(np.log(x), 0 * x, lambda u: pt.clip(pt.exp(u), least, x.max()))
    return _Effect(x / width, 0 * x, lambda u: pt.clip(u * width, x.min(), x.max()))


def _spread(x: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.broadcast_to(x.reshape(len(x), -1), size).astype(float)


def _width(x: np.ndarray) -> float:
    return float(np.mean(np.ptp(np.quantile(x, [0.16, 0.84], axis=0), axis=0)) / 2)


def _design(location: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A basis (experiments, terms) for what the hyperparameters can explain, and the sd left."""
    deviations = location - location.mean(axis=0)
    _, sizes, directions = np.linalg.svd(deviations / np.sqrt(len(location)), full_matrices=False)
    basis = (sizes[:, None] * directions)[sizes > 1e-6 * sizes[0]].T
    return basis[:, :_TERMS], np.linalg.norm(basis[:, _TERMS:], axis=1)


def _range(x: np.ndarray) -> np.ndarray:
    """The factors on its median that the prior of a scale allows."""
    x = x.reshape(len(x), -1).mean(axis=1)
    if not x.any():
        return np.ones(2)
    low, high = x.min() / np.median(x), x.max() / np.median(x)
    return np.array([low if low > 0.2 else low / 100, high])


def _linear_model(assembly: "Assembly", effects: dict[str, _Effect], prior: Values) -> MixedModel:
    bases, rests = zip(*[_design(effect.location) for effect in effects.values()], strict=True)
    design = linalg.block_diag(*bases).reshape(len(bases), len(bases[0]), -1).swapaxes(0, 1)
    tau = np.hypot([np.median(effect.scale, axis=0) for effect in effects.values()], rests).T
    outputs, model = assembly.outputs, assembly.model
    # What the fit cannot vary would pass for noise, and make the data look weaker than they are.
    held = draws.parents([x for name, x in assembly.inputs.items() if name not in effects], model)
    ranges = []
    for name, output in outputs.items():
        assert output.law is not None
        parameters, noise = output.law.parameters, assembly.template.observed[name]
        ends = [
            _range(x)
            for x in draws.evaluate([parameters.get(k, 0.0) for k in ("sigma", "relative")], prior)
        ]
        low, high = np.min(ends), np.max(ends)
        ranges.append([low, max(low, 0.1) if held or getattr(noise, "discrepancy", None) else high])
    return MixedModel(
        design,
        tau,
        np.transpose([_range(effect.scale) for effect in effects.values()]),
        np.transpose(ranges),
        np.concatenate([assembly.table.owners[output.rows] for output in outputs.values()]),
        np.repeat(range(len(outputs)), [len(output.rows) for output in outputs.values()]),
    )


def _residuals(
    assembly: "Assembly", effects: dict[str, _Effect], prior: Values
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from inputs (points, experiments, d) to standardised errors (points, rows)."""
    u = pt.tensor(shape=(len(assembly.table.labels), len(effects)), dtype="float64")
    varied = {name: effect.to_input(u[:, j]) for j, (name, effect) in enumerate(effects.items())}
    means = assembly.simulate(assembly.inputs | varied)
    scores = [
        output.law.residuals(output.data, means[name][output.rows])[0]
        for name, output in assembly.outputs.items()
        if output.law
    ]
    typical = {x: pt.as_tensor(np.median(a, axis=0).astype(x.dtype)) for x, a in prior.items()}
    graph = clone_replace(pt.concatenate(scores), typical, rebuild_strict=False)
    evaluate = draws.evaluator([graph], {u: np.empty((1, *u.type.shape))})
    return lambda points: evaluate({u: points})[0]


def _fit(
    assembly: "Assembly", effects: dict[str, _Effect], prior: Values, own: list[int]
) -> Estimate | None:
    linear, residuals = (
        _linear_model(assembly, effects, prior),
        _residuals(assembly, effects, prior),
    )
    center = np.transpose([effect.location.mean(axis=0) for effect in effects.values()])
    reach, owners = np.array([effect.reach for effect in effects.values()]), linear.owners
    u, errors = center, residuals(center[None])[0]
    for iteration in range(_ITERATIONS):
        jacobian = (residuals(u + _STEP * np.eye(len(effects))[:, None]) - errors).T / _STEP
        valid = np.isfinite(jacobian).all(axis=1)
        if valid.mean() < 0.5:
            return None
        jacobian, errors = np.where(valid[:, None], jacobian, 0), np.where(valid, errors, 0)
        try:
            estimate = linear.fit(errors - (jacobian * (u - center)[owners]).sum(axis=1), jacobian)
        except np.linalg.LinAlgError:
            return None
        step = center + estimate.inputs - u
        excess = np.abs(step / reach).max(axis=1, keepdims=True).clip(1)
        precision = estimate.precision.copy()
        precision[owners[~valid]] = 1e12
        estimate = estimate._replace(precision=precision, inputs=center + estimate.inputs)
        pinned = np.median((estimate.tau**2 * precision)[:, own], axis=0) > 100
        if iteration and own and pinned.all() and np.median(excess) == 1:
            return estimate
        step = step / excess
        expected = (errors + (jacobian * step[owners]).sum(axis=1)) / estimate.noise
        found = residuals((u + step)[None])[0]
        surprise = np.nan_to_num(np.abs(found / estimate.noise - expected), nan=np.inf)
        if np.quantile(surprise.clip(max=1e9), 0.8) < 0.3 and np.median(excess) == 1:
            return estimate
        # An experiment stays where it was if its step leads the simulator to fail.
        failed = np.bincount(owners, ~np.isfinite(found), len(u)) > 0
        u = np.where(failed[:, None], u, u + step)
        errors = np.where(failed[owners], np.where(valid, errors, np.nan), found)
    return None


def _plan(estimate: Estimate, j: int, effect: _Effect) -> Plan:
    precision, resolved = estimate.precision[:, j], estimate.resolved[:, j]
    strength = estimate.tau[:, j] ** 2 * precision
    # The neck of the funnel is out of reach if the data, or the prior, rule out a small sd.
    evident = (resolved / (1 - resolved)).sum() > 25
    excluded = effect.scale.min(axis=0) ** 2 * precision > 2
    centered = (strength > 25) | (evident & (strength > 2)) | excluded
    return Plan(True) if centered.mean() > 0.9 else Plan(centered, precision)


def _plan_for_batches(
    assembly: "Assembly", name: str, effects: dict[str, _Effect], estimate: Estimate, prior: Values
) -> Plan:
    """The plan of a population that sets the location of an input, or else the scale of things."""
    level, variable = assembly.unknowns.levels[name], assembly.model[name]
    counts = np.bincount(level.index, minlength=len(level.units))
    target = next((x for x in effects if name in (x, f"{x}_mu", f"{x}_mean")), None)
    if target is None or level.users is not assembly.table.experiments:
        return Plan(False, 2.0 * counts)
    plain = assembly.model.rvs_to_transforms[variable].plain()
    (own,) = draws.evaluate([plain.forward(variable, *variable.owner.inputs)], prior)
    j, slope = list(effects).index(target), _width(effects[target].location) / _width(own)
    each = estimate.precision[:, j] / (1 + estimate.tau[:, j] ** 2 * estimate.precision[:, j])
    precision = np.bincount(level.index, each, len(counts))
    means = np.bincount(level.index, estimate.inputs[:, j], len(counts)) / counts.clip(1)
    if means.var() * np.median(precision) > 25:
        return Plan(True)
    return Plan(False, precision * slope**2)
