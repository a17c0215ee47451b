"""The PyTensor Op that runs a simulator."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.op import Op
from pytensor.tensor import TensorVariable

from .._compat import register_vectorization
from ..simulation.batch import Batch, Ragged, output_shapes
from ..simulation.derivatives import Differences
from ..simulation.evaluator import Evaluator
from ..simulation.routine import Routine, split_outputs
from ..simulation.signature import Layout
from .arguments import Tables
from .inlined import inline
from .shapes import broadcast_shape, shape_of


class PortableOp(Op):
    """An Op for PyTensor 2 and 3. Subclasses define ``pullback`` and ``output_shapes``."""

    def L_op(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        return self.pullback(inputs, outputs, cotangents)

    def infer_shape(self, *args: Any) -> Any:
        return self.output_shapes(*args[-2:])


class Simulate(PortableOp):
    """Runs a simulator once for each experiment.

    Each input is one argument, of shape (experiments, *core); for an argument in ``tables`` it is
    the row to look up. The first output is the batch's flat outputs. One more follows for each
    argument in ``wrt``: its Jacobian, of shape (outputs, elements of the argument).
    """

    __props__ = ("evaluator", "layout", "tables", "wrt")
    may_fail = True
    evaluator: Evaluator
    layout: Layout
    tables: Tables
    wrt: tuple[int, ...]

    def __init__(
        self, evaluator: Evaluator, layout: Layout, tables: Tables, wrt: tuple[int, ...] = ()
    ) -> None:
        self.__setstate__({"evaluator": evaluator, "layout": layout, "tables": tables, "wrt": wrt})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Here, since a spawned chain or a process that loads a model gets only the pickled Op.
        from .backends import install

        install()
        self.__dict__.update(state)

    def __str__(self) -> str:
        names = "".join(f", d/d{self.layout.names[i]}" for i in self.wrt)
        return f"Simulate{{{self.evaluator.simulator.name}{names}}}"

    def differentiating(self, wrt: Sequence[int]) -> "Simulate":
        return Simulate(self.evaluator, self.layout, self.tables, tuple(wrt))

    def make_node(self, *values: Any) -> Apply:
        inputs = [pt.as_tensor(value) for value in values]
        counts = [x.type.shape[0] for x in inputs if x.type.shape[0] is not None]
        size = self._size([x.type.shape for x in inputs]) if counts else None
        total = None if size is None else counts[0] * size
        widths = [_static_product(inputs[i].type.shape[1:]) for i in self.wrt]
        shapes = [(total,), *[(total, width) for width in widths]]
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=shape) for shape in shapes])

    def batch(self, inputs: Sequence[np.ndarray]) -> Batch:
        """The runs that the numerical values of the inputs stand for."""
        return self.tables.batch(self.layout, inputs)

    def compute(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The outputs, as copies, since PyTensor may overwrite them."""
        batch = self.batch(inputs)
        return split_outputs(*self.evaluator.evaluate(batch, self.wrt), batch.widths(self.wrt))

    def computer(self, node: Apply) -> Callable[[Sequence[np.ndarray]], tuple[np.ndarray, ...]]:
        """``compute`` for one node, whose constant inputs need preparing only once."""
        self.evaluator.forget_if_changed()
        if not (self.wrt and self.evaluator.simulator.vectorized and self.is_simple):
            return self.compute
        changing = [i for i, x in enumerate(node.inputs) if not isinstance(x, Constant)]
        return Routine(self.evaluator, self.layout, self.wrt, changing).__call__

    @property
    def is_simple(self) -> bool:
        """Whether the call suits the shortcuts: numbers by position, one output, differences."""
        return (
            self.evaluator.simulator.plain
            and isinstance(self.evaluator.method, Differences)
            and not self.tables.columns
            and len(self.layout.outputs) == 1
            and self.layout.positional == len(self.layout.names)
        )

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        for cell, output in zip(storage, self.compute(inputs), strict=True):
            cell[0] = output

    def make_thunk(
        self, node: Apply, storage_map: Any, compute_map: Any, no_recycling: Any, impl: Any = None
    ) -> Any:
        in_python = self.computer(node)
        attempt: Any = None if impl == "py" else inline(self, node)
        inputs, outputs = ([storage_map[x] for x in side] for side in (node.inputs, node.outputs))
        done = [compute_map[x] if compute_map else [False] for x in node.outputs]

        def compiled_first(values: Sequence[np.ndarray]) -> Any:
            try:
                results = attempt(*values)
            except Exception:
                return in_python(values)
            return results if self.wrt else (results,)

        compute = in_python if attempt is None else compiled_first
        slots, first = list(enumerate(zip(outputs, done, strict=True))), operator.itemgetter(0)

        def thunk() -> None:
            results = compute([*map(first, inputs)])
            for i, (output, flag) in slots:
                output[0], flag[0] = results[i], True

        vars(thunk).update(inputs=inputs, outputs=outputs, lazy=False)
        return thunk

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def sizes(self, inputs: Sequence[TensorVariable], shapes: Sequence[Any]) -> Any:
        """The number of outputs of one run: a scalar, or a vector over the runs if ragged."""
        cores = [tuple(shape[1:]) for shape in shapes]
        for position, table in self.tables.columns.items():
            cores[position] = table.shape[1:]
            if isinstance(table, Ragged):
                cores[position] = (pt.constant(table.lengths)[inputs[position]], *table.shape[2:])
        return pt.as_tensor(sum(map(math.prod, output_shapes(self.layout, cores))), dtype="int64")

    def output_shapes(self, node: Apply, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        sizes = self.sizes(node.inputs, shapes)
        total = sizes.sum() if sizes.ndim else sizes * shapes[0][0]
        return [(total,), *[(total, math.prod(shapes[i][1:])) for i in self.wrt]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i in self.layout.varied] * len(node.outputs) for i in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        varied = self.layout.varied
        gradients = [DisconnectedType()() for _ in inputs]
        if not all(isinstance(g.type, DisconnectedType) for g in cotangents[1:]):
            advice = "A simulator has first derivatives only; pmm.fit_laplace gives the curvature."
            for i in varied:
                gradients[i] = grad_not_implemented(self, i, inputs[i], advice)
            return gradients
        # All Jacobians are asked for here; a rewrite drops those that go unused.
        jacobians = self.differentiating(varied).make_node(*inputs).outputs[1:]
        shapes = [shape_of(x) for x in inputs]
        sizes = self.sizes(inputs, shapes)
        for i, jacobian in zip(varied, jacobians, strict=True):
            gradients[i] = contract(cotangents[0], jacobian, sizes, shapes[i])
        return gradients

    def _size(self, shapes: Sequence[tuple[int | None, ...]]) -> int | None:
        cores = [self.tables.columns[i].shape if i in self.tables.columns else shape
                 for i, shape in enumerate(shapes)]  # fmt: skip
        outputs = output_shapes(self.layout, [core[1:] for core in cores])
        sizes: Any = [_static_product(shape) for shape in outputs]
        return None if None in sizes else sum(sizes)


def contract(cotangent: Any, jacobian: Any, sizes: Any, shape: tuple[Any, ...]) -> Any:
    """Sum cotangent * Jacobian over the outputs of each run, for an argument of some shape."""
    count, core = shape[0], shape[1:]
    rows = (-1,) if sizes.ndim else (count, sizes)
    terms = jacobian.reshape(rows + core) * pt.expand_dims(
        cotangent.reshape(rows), tuple(range(-len(core), 0))
    )
    if sizes.ndim:
        return pt.zeros(shape)[pt.repeat(pt.arange(count), sizes)].inc(terms)
    return terms.sum(axis=1)


def _static_product(shape: Any) -> int | None:
    return None if None in shape else math.prod(shape)


@register_vectorization(Simulate)
def _run_as_one_batch(op: Simulate, node: Apply, *inputs: TensorVariable) -> list[TensorVariable]:
    shapes = [shape_of(x) for x in inputs]
    cuts = [x.ndim - old.ndim for x, old in zip(inputs, node.inputs, strict=True)]
    lead = broadcast_shape([shape[:cut] for shape, cut in zip(shapes, cuts, strict=True)])
    cores = [shape[cut:] for shape, cut in zip(shapes, cuts, strict=True)]
    flat = [
        pt.broadcast_to(x, lead + core).reshape((math.prod(lead) * core[0], *core[1:]))
        for x, core in zip(inputs, cores, strict=True)
    ]
    one = op.output_shapes(node, cores)
    outputs = op.make_node(*flat).outputs
    return [
        pt.specify_shape(output.reshape(lead + shape), (None,) * len(lead) + old.type.shape)
        for output, shape, old in zip(outputs, one, node.outputs, strict=True)
    ]
