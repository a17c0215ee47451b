"""Evaluating a graph that was written for one point at many points in one call."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor import TensorVariable

from ..forward.interpreter import Interpreter

#: On a batch NumPy is fast enough, and a whole fit takes less time than compiling would.
NUMPY = Mode(linker="py", optimizer="fast_compile").including("canonicalize", "stabilize")


def _keep_shape(old: Variable, new: Variable) -> Variable:
    """Vectorising can forget that a dimension has length one, and then it no longer broadcasts."""
    if not isinstance(old, TensorVariable) or 1 not in old.type.shape:
        return new
    return pt.specify_shape(new, (None,) * (new.ndim - old.ndim) + old.type.shape)


class Batched:
    """A function from points (n, size) to outputs (n, ...), built when it is first called.

    At most ``rows`` points are evaluated at a time, which bounds the memory in use.
    """

    def __init__(self, point: TensorVariable, outputs: Sequence[TensorVariable], rows: int) -> None:
        self.point, self.outputs, self.rows = point, list(outputs), rows

    @cached_property
    def _function(self) -> Interpreter:
        # A bad parameter must reject its own point only, so its check goes before vectorising.
        graph = FunctionGraph(outputs=self.outputs, clone=True, copy_inputs=False)
        in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
        # Simplifying is far quicker here, where all shapes are known, than after vectorising.
        NUMPY.optimizer.rewrite(graph)
        points = pt.tensor("points", shape=(None, *self.point.type.shape), dtype="float64")
        batched = {self.point: points}
        for node in graph.toposort():
            if replacements := {x: batched[x] for x in node.inputs if x in batched}:
                outputs = vectorize_graph(node.outputs, replacements)
                batched.update(
                    zip(node.outputs, map(_keep_shape, node.outputs, outputs), strict=True)
                )
        many = [batched.get(x, x) for x in graph.outputs]
        many = [
            new if new.ndim > old.ndim else pt.broadcast_to(new, (points.shape[0], *new.shape))
            for new, old in zip(many, graph.outputs, strict=True)
        ]
        return Interpreter([points], many)

    def __call__(self, points: np.ndarray) -> list[np.ndarray]:
        blocks = np.split(points, range(self.rows, len(points), self.rows))
        return [np.concatenate(parts) for parts in zip(*map(self._function, blocks), strict=True)]
