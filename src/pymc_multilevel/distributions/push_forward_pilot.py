"""The first runs of a `PushForward`: where the data put the parameters, and what has no density."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import ParameterValueError
from pytensor.compile.mode import Mode
from pytensor.graph.traversal import ancestors
from scipy.optimize import differential_evolution

from ..errors import SimulatorError
from ..forward.interpreter import Interpreter, evaluate
from ..numerics.designs import normal_sobol
from ..numerics.quantiles import LIMIT
from .push_forward_inputs import Propagation

_POPULATION = 16
#: A rule is tried at this many parameter values, and at no more than ``_ROWS`` conditions.
_ANCHORS, _ROWS = 3, 12


class Pilot:
    """Runs the simulator at values of the unknowns, which are vectors on PyMC's unbounded scale."""

    def __init__(self, name: str, propagation: Propagation, model: pm.Model | None) -> None:
        self.name, self.propagation = name, propagation
        model = model.root if model else pm.Model(model=None)
        graph = set(ancestors(propagation.tensors))
        variables = [rv for rv in model.free_RVs if rv in graph]
        points = _prior_points(model, variables)
        self.shapes = [x.shape for x in points[0]]
        self.population = np.array([np.concatenate([[], *map(np.ravel, p)]) for p in points])
        outputs = model.replace_rvs_by_values(propagation.tensors)
        if variables:
            # model.logp would ask for every variable's density, the one being tuned among them.
            known = {rv: value for rv, value in model.rvs_to_values.items() if rv in graph}
            transforms = {rv: model.rvs_to_transforms[rv] for rv in known}
            terms = transformed_conditional_logp(
                variables, rvs_to_values=known, rvs_to_transforms=transforms
            )
            outputs.append(sum(term.sum() for term in terms))
        values = [model.rvs_to_values[rv] for rv in variables]
        self._function = Interpreter(values, outputs)
        self.population = self.population[[self.bind(x) is not None for x in self.population]]
        if not len(self.population):
            raise ValueError(
                f"The priors behind {name!r} have invalid parameters; see model.debug()."
            )
        self.experiments = int(self.at(self.population[0]).experiments)

    def bind(self, vector: np.ndarray) -> tuple[Propagation, float] | None:
        """The inputs as arrays and the log-prior at a vector, or None if it is not allowed."""
        parts = np.split(vector, np.cumsum([int(np.prod(shape)) for shape in self.shapes]))
        point = [x.reshape(shape) for x, shape in zip(parts, self.shapes, strict=False)]
        try:
            results = self._function(*point)
        except (ParameterValueError, np.linalg.LinAlgError):
            return None
        prior = float(results[-1]) if self.shapes else 0.0
        return (self.propagation.with_tensors(results), prior) if np.isfinite(prior) else None

    def at(self, vector: np.ndarray) -> Propagation:
        bound = self.bind(vector)
        assert bound is not None
        return bound[0]

    def anchors(self, data: np.ndarray | None) -> np.ndarray:
        """A few vectors, the best first, at which outputs have about the data's mean and sd."""
        if not self.shapes:
            return self.population[:1]
        if data is None:
            return self.population[:_ANCHORS]
        rows = _spread(self.experiments, 8)
        y = data[:, None] if self.experiments == 1 else data[rows][None]
        scores = normal_sobol(8 if len(self.propagation.all_labels) < 3 else 16, self._scores, 0)
        seen: dict[bytes, tuple[float, float, np.ndarray]] = {}

        def cost(vectors: np.ndarray) -> np.ndarray:
            outputs, priors = self._run(vectors, rows, scores[:, None])
            worked = np.isfinite(outputs)
            mean = np.where(worked, outputs, 0).sum(axis=0) / worked.sum(axis=0)
            variance = np.where(worked, (outputs - mean) ** 2, 0).sum(axis=0) / worked.sum(axis=0)
            # Twice the divergence of a normal distribution from that of the data, and a constant.
            misfit = (y.var(axis=0) + (y.mean(axis=0) - mean) ** 2) / variance + np.log(variance)
            misfit = misfit - 2 * np.log(worked.mean(axis=0))
            costs = np.nan_to_num(len(y) * misfit.sum(axis=(1, 2)) / 2 - priors, nan=np.inf)
            gaps = (misfit - 1 - np.log(y.var(axis=0))).mean(axis=(1, 2))
            seen.update(
                {
                    v.tobytes(): (c, g, v.copy())
                    for v, c, g in zip(vectors, costs, gaps, strict=True)
                }
            )
            return costs

        def best() -> list[tuple[float, float, np.ndarray]]:
            return sorted(seen.values(), key=lambda entry: entry[0])[:_ANCHORS]

        def done(costs: np.ndarray) -> bool:
            return all(gap < 0.7 for _, gap, _ in best()) or np.median(costs) - costs.min() < 2

        _evolve(cost, self.population, _limits(self.population), done, 30)
        usable = [vector for cost, _, vector in best() if cost < 1e300]
        return np.array(usable) if usable else self.population[:_ANCHORS]

    def rows(self, anchors: np.ndarray) -> Propagation:
        """The anchors and a spread of the conditions, as the experiments of one propagation."""
        bound = [self.at(vector).grouped()[0] for vector in anchors]
        count = min(one.experiments for one in bound)
        picks = _spread(count, _ROWS)
        pairs = range(max(len(picks), len(bound)))
        return _join([bound[i % len(bound)].take(picks[[i % len(picks)]]) for i in pairs])

    def refuse_unreachable(self, data: np.ndarray, anchor: np.ndarray) -> None:
        """Raise if an observation lies beyond every output that a search can find."""
        groups, group = self.at(anchor).grouped()
        outputs = simulate(groups, 2 * normal_sobol(16, self._scores, 0)[:, None])
        group = np.broadcast_to(group, len(data))
        low, high = np.fmin.reduce(outputs)[group], np.fmax.reduce(outputs)[group]
        worked = np.isfinite(outputs).sum(axis=0)[group]
        if len(fixed := np.argwhere((low == high) & (worked > 3))):
            raise ValueError(
                f"{self.name!r} has no density: in experiment {fixed[0, 0]} the output is "
                "constant, whatever the random inputs are. Drop that experiment, or add `noise=`."
            )
        for sign, excess in ((1, data - high), (-1, low - data)):
            for j, column in enumerate((excess / (high - low)).T):
                for i in np.argsort(-column)[: 1 if groups.experiments == 1 else 3]:
                    reached = self._furthest(i, j, sign, data[i, j]) if column[i] >= 0 else None
                    if reached is not None:
                        index = f"{i}, {j}" if self.propagation.support else i
                        raise ValueError(
                            f"No parameter value can produce the observation {self.name}[{index}] "
                            f"= {data[i, j]:g}: the {'largest' if sign > 0 else 'smallest'} output "
                            f"found is {reached:g}. Check the value and its units, widen the "
                            "priors, or allow for measurement error with `noise=`."
                        )

    @property
    def _scores(self) -> int:
        return len(self.propagation.all_labels)

    def _furthest(self, i: int, j: int, sign: int, target: float) -> float | None:
        """None if output j of experiment i can pass the target, or else its furthest value."""
        cut, row = self.population.shape[1], np.array([i if self.experiments > 1 else 0])
        scores = 2 * normal_sobol(2 * _POPULATION, self._scores, 0)

        def cost(vectors: np.ndarray) -> np.ndarray:
            outputs = self._run(vectors[:, :cut], row, vectors[None, :, cut:])[0]
            return np.nan_to_num(-sign * outputs[0, :, 0, j], nan=np.inf)

        def search(population: np.ndarray) -> float:
            start = np.hstack([np.resize(population, (len(scores), cut)), scores])
            limits = [*_limits(population), *[(-LIMIT, LIMIT)] * self._scores]
            return _evolve(cost, start, limits, lambda costs: costs.min() < -sign * target, 50)

        least, centre = search(self.population), self.population.mean(axis=0)
        if least >= -sign * target and cut:
            # A prior can be off by orders of magnitude, where a simulator may well overflow.
            with suppress(SimulatorError):
                least = min(least, search(centre + 1e3 * (self.population - centre)))
        return None if least < -sign * target else -sign * least

    def _run(
        self, vectors: np.ndarray, rows: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Outputs (points, vectors, rows, m) at scores (points, vectors or 1, d); log-priors."""
        bound = [self.bind(vector) for vector in vectors]
        valid = np.array([entry is not None for entry in bound])
        outputs = np.full((len(scores), len(vectors), len(rows), self.propagation.m), np.nan)
        if valid.any():
            joined = _join(
                [entry[0].take(rows[[r]]) for entry in bound if entry for r in range(len(rows))]
            )
            own = np.broadcast_to(scores, (len(scores), len(vectors), self._scores))[:, valid]
            flat = simulate(joined, own.repeat(len(rows), axis=1))
            outputs[:, valid] = flat.reshape(len(scores), -1, *outputs.shape[2:])
        return outputs, np.array([entry[1] if entry else -np.inf for entry in bound])


def simulate(propagation: Propagation, scores: np.ndarray) -> np.ndarray:
    """The outputs (points, experiments, m) at scores (points, experiments or 1, d)."""
    outputs = evaluate(propagation.outputs(list(np.moveaxis(scores, 2, 0))))
    return np.broadcast_to(outputs, (len(scores), propagation.experiments, propagation.m))


def usable_rows(name: str, rows: Propagation, outputs: np.ndarray) -> np.ndarray:
    """The rows in which the outputs (points, rows, m) have a density; raises if none has."""
    reasons = [_defect(rows.take(np.array([i])), outputs[:, i]) for i in range(outputs.shape[1])]
    if all(reasons) or (rows.noise is None and sum(map(bool, reasons)) > _ANCHORS):
        raise ValueError(f"{name!r} has no density: {next(filter(None, reasons))}")
    return np.flatnonzero([not reason for reason in reasons])


def _defect(row: Propagation, outputs: np.ndarray) -> str | None:
    noise = "Allow for measurement error with `noise=`"
    outputs = outputs[np.isfinite(outputs).all(axis=1)]
    if len(outputs) < 4:
        return (
            "the simulator failed, or a distribution's parameters were invalid, at nearly every "
            "input tried. Check the priors, and the simulator's bounds."
        )
    for j, column in enumerate(outputs.T):
        which = f"output {j}" if row.support else "the output"
        values, counts = np.unique(column, return_counts=True)
        if np.ptp(values) <= 1e-14 * np.abs(values).max():
            return f"{which} is constant, whatever the random inputs are. {noise}."
        if len(values) < 0.75 * len(column) or counts.max() > max(0.05 * len(column), 2):
            return (
                f"{which} is discrete, at least in part: it was {values[counts.argmax()]:g} in "
                f"{counts.max()} of {len(column)} runs. {noise}, or use a discrete likelihood."
            )
    if row.noise is None and row.m > 1 and (rank := _rank(row, outputs.std(axis=0))) < row.m:
        return (
            f"its {row.m} outputs have deficient rank: the random inputs move them in only {rank} "
            f"direction(s). {noise}, or keep {rank} of the outputs."
        )
    return None


def _rank(row: Propagation, scale: np.ndarray) -> int:
    """The largest rank of the Jacobian at three points."""
    d = len(row.labels)
    scores = normal_sobol(3, d, 0)[:, None] + 1e-3 * np.vstack([np.eye(d), -np.eye(d)])
    outputs = simulate(row, scores.reshape(-1, 1, d)).reshape(3, 2, d, -1) / scale
    jacobians = [j for j in outputs[:, 0] - outputs[:, 1] if np.isfinite(j).all()]
    ranks = [int(np.linalg.matrix_rank(j, rtol=1e-5)) for j in jacobians]
    return max(ranks, default=min(d, row.m))


def _prior_points(model: pm.Model, variables: Sequence[Any]) -> list[list[np.ndarray]]:
    """Draws of the variables' values. Improper priors are replaced by a wide normal."""
    if not variables:
        return [[]]
    values = []
    for rv in variables:
        transform = model.rvs_to_transforms[rv]
        values.append(transform.forward(rv, *rv.owner.inputs) if transform else rv)
    try:
        draw = pm.compile([], values, mode=Mode("py", None), random_seed=0)
        return [draw() for _ in range(_POPULATION)]
    except NotImplementedError:
        start, rng = model.initial_point(0), np.random.default_rng(0)
        centre = [start[model.rvs_to_values[rv].name] for rv in variables]
        return [[x + rng.normal(0, 3, x.shape) for x in centre] for _ in range(_POPULATION)]


def _limits(population: np.ndarray) -> list[tuple[float, float]]:
    low, high = population.min(axis=0), population.max(axis=0)
    return list(zip(low - 10 * (high - low), high + 10 * (high - low), strict=True))


def _evolve(
    cost: Callable[[np.ndarray], np.ndarray],
    start: np.ndarray,
    limits: Sequence[tuple[float, float]],
    done: Callable[[np.ndarray], bool],
    generations: int,
) -> float:
    """The least cost that differential evolution finds; each generation is one batch of runs."""
    start = np.resize(start, (max(len(start), 5), start.shape[1]))
    first = [cost(start)]
    if done(first[0]):
        return float(first[0].min())
    result = differential_evolution(
        lambda x: first.pop() if first else cost(x.T),
        limits,
        init=start,
        maxiter=generations,
        tol=0,
        recombination=0.9,
        callback=lambda intermediate_result: done(intermediate_result.population_energies),
        polish=False,
        vectorized=True,
        updating="deferred",
        rng=0,
    )
    return float(result.fun)


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _join(singles: Sequence[Propagation]) -> Propagation:
    """Propagations of one experiment each, as the experiments of one."""
    columns = zip(*(single.values for single in singles), strict=True)
    return replace(singles[0], values=tuple(np.concatenate(column) for column in columns))
