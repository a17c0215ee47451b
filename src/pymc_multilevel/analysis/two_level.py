"""Splitting a graph into what is unknown, what varies, and the function of both."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorVariable

from ..distributions.families import Family
from ..forward.op import Simulate
from ..inference.batched import NUMPY
from ..numerics.quantiles import LIMIT
from ..templates.draws import Values, evaluate, evaluator

#: The most random numbers in one specimen, and the most elements of a variable named one by one.
MOST_SCORES, _NAMED = 200, 8


class TwoLevels:
    """A scalar graph as a function of some numbers, and those as functions of draws and scores.

    Parameters
    ----------
    output : tensor
    known : dict
        The posterior draws (draws, *shape) of the model's variables. Every other random variable
        in the graph is variability.
    count : int
        The number of draws.
    marginals : dict
        For a variable in a copula: its own distribution, and the mean and sd of its score.
    """

    def __init__(
        self, output: TensorVariable, known: Values, count: int, marginals: Mapping[Any, Any]
    ) -> None:
        self.known, self.count = known, count
        nodes = list(toposort([output], blockers=list(known)))
        random = [x for node in nodes if _is_random(node) for x in [node.default_output()]]
        graphs = {x: _parameters(x, marginals) for x in _needed([output], random, known, marginals)}
        # What depends on the draws alone is worked out once for each draw.
        parameters = [x for own in graphs.values() for x in own[1]]
        fixed = [*_frontier([output], known, runs=False), *_frontier(parameters, known, runs=True)]
        self._fixed = list(dict.fromkeys(fixed))
        if _has_runs(ancestors(parameters, blockers=[*self._fixed, *random]), self._fixed):
            raise ValueError(
                "A distribution's parameter comes from a simulator whose inputs vary. Write it as "
                "an expression, such as simulator(x) + pm.Normal.dist(0, sigma)."
            )
        self._at_draws = self._evaluate_fixed(known)
        like = {x: a[:1] for x, a in self._at_draws.items()}
        self._sources = []
        for variable, (family, parameters, cores) in graphs.items():
            source = _Source(variable, family, parameters, cores, like, start=self.width)
            self._sources.append(source)
            like[variable] = np.zeros((1, *source.shape))
        if self.width > MOST_SCORES:
            raise ValueError(
                f"The inputs hold {self.width} random numbers, and the limit is {MOST_SCORES}. "
                "Describe a random field by its leading modes."
            )
        found = set(ancestors([output], blockers=list(like)))
        self._used = {x: a for x, a in like.items() if x in found}
        self._output = evaluator([output], self._used)
        #: Whether the function costs runs, unlike a surrogate or an input itself.
        self.simulates = _has_runs(found, self._fixed)

    @property
    def width(self) -> int:
        """The number of independent normal scores behind the variability."""
        return sum(math.prod(source.shape) for source in self._sources)

    def inputs(self, draws: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The numbers (n, any) that the function takes, at draws (n,) and scores (n, width)."""
        values, scores = (
            {x: a[draws] for x, a in self._at_draws.items()},
            scores.clip(-LIMIT, LIMIT),
        )
        for source in self._sources:
            values[source.variable] = source(values, scores)
        columns = [values[x].reshape(len(draws), -1) for x in self._used]
        return np.hstack([np.empty((len(draws), 0)), *columns])

    def function(self, inputs: np.ndarray) -> np.ndarray:
        """The output (n,), NaN where a run fails."""
        if not self._used:
            return self._output({})[0].repeat(len(inputs)).astype(float)
        parts = np.split(inputs, np.cumsum([a.size for a in self._used.values()])[:-1], axis=1)
        return self._output(dict(zip(self._used, parts, strict=True)))[0].astype(float)

    def check(self) -> None:
        """Refuse distributions that have no values at some of the draws."""
        values, scores = dict(self._at_draws), np.zeros((self.count, self.width))
        for source in self._sources:
            own = values[source.variable] = source(values, scores)
            if bad := int((~np.isfinite(own)).reshape(self.count, -1).any(axis=1).sum()):
                raise ValueError(
                    f"The distribution {source.name} has impossible parameters at {bad} of the "
                    f"{self.count} draws, such as a negative sd. Check them."
                )

    def parameters(self) -> dict[str, np.ndarray]:
        """The draws (draws, elements) of the parameters that reach the output, by name."""
        groups = {}
        for variable, draws in self.known.items():
            flat = draws.reshape(self.count, -1)
            if not variable.ndim or flat.shape[1] == 1:
                groups[variable.name] = flat
            elif len(active := self._active(variable)) > _NAMED:
                groups[variable.name] = flat[:, active]
            else:
                places = np.transpose(np.unravel_index(active, draws.shape[1:])).tolist()
                groups |= {
                    f"{variable.name}{place}": flat[:, [i]]
                    for place, i in zip(places, active, strict=True)
                }
        return groups

    def _active(self, variable: TensorVariable) -> np.ndarray:
        """The elements that change anything when they move to their largest draws."""
        flat = self.known[variable].reshape(self.count, -1)
        if (size := flat.shape[1]) > 2000:
            return np.arange(size)
        values = {x: a[:1].repeat(size + 1, axis=0) for x, a in self.known.items()}
        moved = np.where(np.eye(size + 1, size, dtype=bool), flat.max(axis=0), flat.min(axis=0))
        values[variable] = moved.reshape(values[variable].shape)
        results = np.hstack(
            [a.reshape(size + 1, -1) for a in self._evaluate_fixed(values).values()]
        )
        return np.flatnonzero((results[:-1] != results[-1]).any(axis=1))

    def _evaluate_fixed(self, known: Values) -> Values:
        results = evaluate(self._fixed, known) if self._fixed else []
        return dict(zip(self._fixed, results, strict=True))


class _Source:
    """A random variable as a function of earlier values and of its own scores."""

    def __init__(
        self,
        variable: TensorVariable,
        family: Family,
        parameters: Sequence[Any],
        cores: Sequence[int],
        like: Values,
        start: int,
    ) -> None:
        self.variable, self.name, self._cores = variable, _name(variable), cores
        self._parameters = evaluator(parameters, like)
        self.shape = variable.type.shape
        if None in self.shape:
            self.shape = tuple(variable.shape.eval(mode="FAST_COMPILE").tolist())
        self._columns = slice(start, start + math.prod(self.shape))
        self._joint = self.shape[-1] if family.op.ndim_supp else 1
        scores = pt.tensor(shape=(self._joint, None), dtype="float64")
        shift, spread, *own = given = [pt.tensor(shape=(None,) * (n + 1)) for n in cores]
        try:
            values = family.from_scores(
                [shift + spread * scores[i] for i in range(self._joint)], own
            )
        except (NotImplementedError, AttributeError):  # the latter from mixtures
            raise _no_quantiles(variable) from None
        self._quantiles = pytensor.function(
            [scores, *given], pt.stack(values, axis=-1), mode=NUMPY, on_unused_input="ignore"
        )

    @np.errstate(all="ignore")
    def __call__(self, values: Values, scores: np.ndarray) -> np.ndarray:
        count = len(scores)
        lead = (count, *self.shape[: len(self.shape) - self.variable.owner.op.ndim_supp])
        given = []
        for x, n in zip(self._parameters(values), self._cores, strict=True):
            core = x.shape[x.ndim - n :]
            x = np.expand_dims(x, tuple(range(1, 1 + len(lead) + n - x.ndim)))
            given.append(np.broadcast_to(x, lead + core).reshape(-1, *core).astype(float))
        own = scores[:, self._columns].reshape(-1, self._joint).T
        return self._quantiles(own, *given).reshape(count, *self.shape)


def _has_runs(variables: Iterable[Any], done: Sequence[Any]) -> bool:
    return any(x.owner and isinstance(x.owner.op, Simulate) and x not in done for x in variables)


def _is_random(node: Any) -> bool:
    return isinstance(node.op, MeasurableOp)


def _parameters(variable: Any, marginals: Mapping[Any, Any]) -> tuple[Family, list[Any], list[int]]:
    """The family; then the mean and sd of the score and the parameters, with their core ranks."""
    marginal, shift, spread = marginals.get(variable, (variable, 0.0, 1.0))
    try:
        family, parameters, cores = Family.of(marginal)
    except NotImplementedError:
        raise _no_quantiles(variable) from None
    return family, [pt.as_tensor(x) for x in (shift, spread, *parameters)], [0, 0, *cores]


def _needed(
    graphs: Sequence[Any], random: Sequence[Any], known: Values, marginals: Mapping[Any, Any]
) -> list[TensorVariable]:
    """The random variables behind some graphs, each after those that it depends on."""
    found, order = set(ancestors(graphs, blockers=[*known, *random])), []
    for variable in (x for x in random if x in found):
        order += [*_needed(_parameters(variable, marginals)[1], random, known, marginals), variable]
    return list(dict.fromkeys(order))


def _frontier(graphs: Sequence[Any], known: Iterable[Any], runs: bool) -> list[TensorVariable]:
    """The last tensors that depend on the draws alone; with ``runs``, through simulators too."""
    fixed, varying, edge = set(known), set(), list(graphs)
    for node in toposort(graphs, blockers=list(fixed)):
        if _is_random(node):
            varying.update(node.outputs)
        elif (isinstance(node.op, Simulate) and not runs) or varying.intersection(node.inputs):
            varying.update(node.outputs)
            edge += node.inputs
        elif fixed.intersection(node.inputs):
            # Shapes and indices stay in the graph, as they cannot be batched.
            if all(getattr(x, "dtype", "").startswith("float") for x in node.outputs):
                fixed.update(node.outputs)
            else:
                varying.update(node.outputs)
                edge += node.inputs
    return [x for x in dict.fromkeys(edge) if x in fixed]


def _name(variable: Any) -> str:
    return repr(variable.name or getattr(variable.owner.op, "name", None) or str(variable.owner.op))


def _no_quantiles(variable: Any) -> ValueError:
    return ValueError(
        f"The distribution of {_name(variable)} has no quantile function in PyMC. Use a family "
        "that pm.icdf knows, or MvNormal, or transform a Normal inside the function."
    )
