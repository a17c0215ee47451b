"""Evaluating a graph that was written for one point at many points in one call."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.compile.mode import Mode
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor import TensorVariable

#: On a batch NumPy is fast enough, and a whole fit takes less time than compiling would.
NUMPY = Mode(linker="py", optimizer="fast_compile").including("canonicalize", "stabilize")


class Batched:
    """A function from points (n, size) to outputs (n, ...), built when it is first called.

    At most ``rows`` points are evaluated at a time, which bounds the memory in use.
    """

    def __init__(self, point: TensorVariable, outputs: Sequence[TensorVariable], rows: int) -> None:
        self.point, self.outputs, self.rows = point, list(outputs), rows

    @cached_property
    def _function(self) -> Callable[[np.ndarray], list[np.ndarray]]:
        # A bad parameter must reject its own point only, so its check goes before vectorising.
        checks = in2out(local_check_parameter_to_ninf_switch)
        outputs = rewrite_graph(clone_replace(self.outputs), include=(), custom_rewrite=checks)
        points = pt.tensor("points", shape=(None, *self.point.type.shape), dtype="float64")
        many = vectorize_graph(outputs, {self.point: points})
        many = [
            new if new.ndim > old.ndim else pt.broadcast_to(new, (points.shape[0], *new.shape))
            for new, old in zip(many, outputs, strict=True)
        ]
        return pytensor.function([points], many, mode=NUMPY, on_unused_input="ignore")

    @np.errstate(all="ignore")
    def __call__(self, points: np.ndarray) -> list[np.ndarray]:
        blocks = np.split(points, range(self.rows, len(points), self.rows))
        return [np.concatenate(parts) for parts in zip(*map(self._function, blocks), strict=True)]
