"""A simulator with its inputs sorted into those integrated out and those conditioned on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import TensorVariable

from ..forward.arguments import as_argument
from ..forward.interpreter import evaluate
from ..forward.shapes import shape_of
from ..simulation.batch import Ragged
from ..simulation.signature import parse
from .families import Family


@dataclass(frozen=True)
class Source:
    """One distribution that is integrated out."""

    names: tuple[str, ...]
    family: Family
    #: The positions of its parameters in `Propagation.values`.
    params: range
    #: Its number of scores, and whether they form one vector input.
    width: int
    vector: bool


@dataclass(frozen=True, eq=False)
class Propagation:
    """Everything that defines the distribution of the outputs."""

    forward: Any
    sources: tuple[Source, ...]
    #: The position in ``values`` of each input that is conditioned on, and of the noise's sd.
    given: Mapping[str, int]
    noise: int | None
    #: Arrays and tensors of shape (experiments or 1, *core).
    values: tuple[Any, ...]
    #: The shape of one experiment's output: () or (m,).
    support: tuple[int, ...] = ()

    @property
    def m(self) -> int:
        return self.support[0] if self.support else 1

    @property
    def labels(self) -> list[str]:
        """The name of each score of the simulator's inputs."""
        return [
            label
            for s in self.sources
            for label in ([f"{s.names[0]}[{i}]" for i in range(s.width)] if s.vector else s.names)
        ]

    @property
    def all_labels(self) -> list[str]:
        """`labels`, and those of the noise's scores."""
        return self.labels + ["the noise"] * (0 if self.noise is None else self.m)

    @property
    def tensors(self) -> list[TensorVariable]:
        return [x for x in self.values if isinstance(x, Variable)]

    @property
    def varying(self) -> list[Any]:
        """The values that differ between experiments."""
        return [x for x in self.values if not _is_shared(x)]

    @property
    def experiments(self) -> Any:
        """The number of experiments that the values tell apart: an integer or a tensor."""
        return shape_of(self.varying[0])[0] if self.varying else 1

    def with_tensors(self, tensors: Iterable[Any]) -> "Propagation":
        """Put other tensors, or arrays, in the place of `tensors`."""
        new = iter(tensors)
        values = (next(new) if isinstance(x, Variable) else x for x in self.values)
        return replace(self, values=tuple(values))

    def take(self, rows: np.ndarray) -> "Propagation":
        return replace(self, values=tuple(x if _is_shared(x) else x[rows] for x in self.values))

    def grouped(self) -> tuple["Propagation", Any]:
        """Merge experiments that are known to be alike; also return the group of each."""
        if not self.varying:
            return self, np.zeros((), dtype="int64")
        if any(isinstance(x, Variable) for x in self.varying):
            return self, pt.arange(self.experiments, dtype="int64")
        columns = [column for x in self.varying for column in x.reshape(len(x), -1).T]
        codes = np.column_stack([np.unique(column, return_inverse=True)[1] for column in columns])
        _, first, group = np.unique(codes, axis=0, return_index=True, return_inverse=True)
        return self.take(first), group.ravel().astype("int64")

    def locate(self, score: int) -> tuple[Source, list[Any]]:
        """The source that a score belongs to, and its parameters."""
        source = [s for s in self.sources for _ in range(s.width)][score]
        return source, [self.values[i] for i in source.params]

    def outputs(self, scores: Sequence[Any], **fixed: Any) -> TensorVariable:
        """The outputs (..., experiments or 1, m) at scores that broadcast to (..., experiments).

        Scores beyond those of the inputs add the noise. ``fixed`` sets inputs directly.
        """
        arguments, start = {name: self.values[i] for name, i in self.given.items()}, 0
        for source in self.sources:
            own, params = scores[start : start + source.width], self.locate(start)[1]
            if source.vector and not source.family.op.ndim_supp:
                parts = [
                    source.family.from_scores([z], [_column(x, i) for x in params])[0]
                    for i, z in enumerate(own)
                ]
            else:
                parts = source.family.from_scores(own, params)
            parts = [_stack(parts)] if source.vector else parts
            arguments.update(zip(source.names, parts, strict=True))
            start += source.width
        result = self.forward(**arguments | fixed)
        if isinstance(result, dict | tuple):
            result = _stack(list(result.values() if isinstance(result, dict) else result))
        result = result if self.support else result[..., None]
        if self.noise is not None and len(scores) > start:
            result = result + self.noise_sd * _stack(scores[start:])
        return result

    @property
    def noise_sd(self) -> TensorVariable:
        """The noise's sd, of shape (experiments or 1, m or 1)."""
        assert self.noise is not None
        sd = pt.as_tensor(self.values[self.noise]).astype("float64")
        sd = pt.switch(sd >= 0, sd, np.nan)
        return sd if self.support else sd[:, None]


def sort_inputs(forward: Any, inputs: Mapping[Any, Any], noise: Any = None) -> Propagation:
    """Read the arguments of `PushForward`, and refuse what has no density."""
    model = pm.Model.get_context(error_if_none=False)
    declared = set(model.root.basic_RVs) if model else set()
    signature = getattr(forward, "signature", None)
    cores = dict(zip(forward.names, parse(signature)[0], strict=False)) if signature else {}
    sources, given, values = [], {}, []

    def add(name: str, value: Any, core: int) -> int:
        _refuse_expressions(name, value, declared)
        values.append(_by_experiment(name, value, core))
        return len(values) - 1

    keys = [key if isinstance(key, tuple) else (key,) for key in inputs]
    flat = [name for names in keys for name in names]
    if repeated := {name for name in flat if flat.count(name) > 1}:
        raise ValueError(f"`inputs` gives {sorted(repeated)} more than once. Keep one entry each.")
    for names, value in zip(keys, inputs.values(), strict=True):
        label, dims = ", ".join(names), cores.get(names[0], ())
        if _is_random(value) and value not in declared:
            family, params, ndims, width = _read_dist(names, value, dims)
            where = [add(label, x, ndim) for x, ndim in zip(params, ndims, strict=True)]
            span = range(where[0], where[-1] + 1)
            sources.append(Source(names, family, span, width, bool(dims)))
        elif len(names) == 1:
            given[label] = add(label, value, len(dims))
        else:
            given |= {n: add(n, pt.as_tensor(value)[..., i], 0) for i, n in enumerate(names)}
    if not sources:
        raise ValueError(
            "No input is a bare `.dist()`, so the output is constant and has no density. Give the "
            "inputs that vary between experiments as, for instance, pm.Normal.dist(mean, sd)."
        )
    propagation = Propagation(forward, tuple(sources), given, None, tuple(values))
    support = _support(propagation)
    position = None if noise is None else add("noise", _as_sd(noise, support), len(support))
    _check_lengths(values)
    return replace(propagation, noise=position, values=tuple(values), support=support)


def _read_dist(
    names: tuple[str, ...], dist: TensorVariable, dims: tuple[Any, ...]
) -> tuple[Family, list[Any], list[int], int]:
    """A distribution's family, its parameters with their core dimensions, and its width."""
    label, joint = ", ".join(names), dist.owner.op.ndim_supp > 0
    if not dist.dtype.startswith("float"):
        raise ValueError(
            f"The input {label} is discrete, and only continuous inputs can be integrated out. "
            "Make it a model variable, or a known condition."
        )
    try:
        family, params, ndims = Family.of(dist)
        width = 1
        if joint or dims:
            width = dist.type.shape[-1] if dist.ndim else dims[0]
            width = width or int(dist.shape.eval(mode="FAST_COMPILE")[-1])
        family.from_scores([np.zeros((1, 1))] * (width if joint else 1), params)
    except NotImplementedError:
        raise ValueError(
            f"The distribution of {label} has no quantile function here. Use MvNormal, or a scalar "
            "distribution that pm.icdf knows, or a Normal that the simulator transforms."
        ) from None
    if len(dims) > 1 or not isinstance(width, int) or len(names) != (1 if dims else width):
        raise ValueError(
            f"The distribution of {label} has {width} component(s), which do not match the "
            "simulator's inputs. Give an MvNormal a tuple with one name per component, and a "
            "vector input a signature such as '(3),()->()'."
        )
    return family, params, ndims if joint or not dims else [1] * len(params), width


def _is_random(value: Any) -> bool:
    op = value.owner.op if isinstance(value, TensorVariable) and value.owner else None
    return isinstance(op, MeasurableOp)


def _refuse_expressions(name: str, value: Any, declared: set[Variable]) -> None:
    items = value if isinstance(value, list | tuple) else [value]
    graph = ancestors([x for x in items if isinstance(x, Variable)], blockers=declared)
    if any(_is_random(x) and x not in declared for x in graph):
        raise ValueError(
            f"{name} is an expression of a `.dist()`, or has one as a parameter, and only a bare "
            "`.dist()` can be integrated out. Move the expression into the simulator, or, if "
            "the quantity is the same in all experiments, make it a named model variable."
        )


def _by_experiment(name: str, value: Any, core: int) -> Any:
    """An array or tensor of shape (experiments or 1, *core); an array wherever it is known."""
    value = as_argument(name, value)
    if isinstance(value, Ragged):
        raise ValueError(f"{name} is ragged. Give one PushForward to each length of output.")
    if isinstance(value, Variable) and all(isinstance(x, Constant) for x in graph_inputs([value])):
        value = evaluate(value)
    while value.ndim > core + 1 and _is_shared(value):
        value = value[0]
    if value.ndim > core + 1:
        raise ValueError(
            f"{name} has {value.ndim} dimensions, but experiments lie along one. Flatten them; "
            "if the input is a vector within one experiment, say so in the signature."
        )
    value = value[(None,) * (core + 1 - value.ndim)]
    alike = isinstance(value, np.ndarray) and (value == value[:1]).all()
    return value[:1] if alike else value


def _as_sd(noise: Any, support: tuple[int, ...]) -> Any:
    sd: Any = as_argument("noise", noise)
    if isinstance(sd, np.ndarray) and not (np.isfinite(sd) & (sd >= 0)).all():
        raise ValueError(f"`noise` is a standard deviation, but is {noise}. Give one from 0 up.")
    if support and sd.ndim and shape_of(sd)[-1] not in (1, *support) and isinstance(sd, np.ndarray):
        raise ValueError(
            f"`noise` has shape {sd.shape}, but there are {support[0]} outputs. Give one sd, one "
            "per output, or an array of shape (experiments, 1)."
        )
    return sd


def _support(propagation: Propagation) -> tuple[int, ...]:
    """The shape of one experiment's output. No run is needed if the signature tells it."""
    scores = [np.zeros(1)] * len(propagation.labels)
    _check_lengths(propagation.values)
    result = replace(propagation, support=(0,)).outputs(scores)
    if result.ndim > 2:
        raise ValueError("The simulator's output has several dimensions. Return one flat vector.")
    if result.ndim < 2:
        return ()
    return (result.type.shape[-1] or int(result.shape.eval(mode="FAST_COMPILE")[-1]),)


def _check_lengths(values: Sequence[Any]) -> None:
    lengths = {n for x in values if isinstance(n := shape_of(x)[0], int)} - {1}
    if len(lengths) > 1:
        raise ValueError(
            f"The inputs have values for {sorted(lengths)} experiments. Give each input one "
            "value, or one per experiment."
        )


def _is_shared(value: Any) -> bool:
    return bool((value.type.shape if isinstance(value, Variable) else value.shape)[0] == 1)


def _column(value: Any, i: int) -> Any:
    return value[:, 0 if _is_shared(value.T) else i]


def _stack(parts: Sequence[Any]) -> TensorVariable:
    return pt.stack(pt.broadcast_arrays(*map(pt.as_tensor, parts)), axis=-1)
