"""``Simulate`` under PyTensor's numba and JAX backends."""

import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from pytensor.graph.basic import Apply, Constant
from pytensor.link.numba.dispatch import numba_funcify

from . import graph, samplers  # noqa: F401  (graph registers the rewrites)
from .inlined import inline
from .linking import by_address
from .op import Simulate

Compute = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, ...]]

# Constants stay on the Python side, since handing over an array takes about a microsecond.
_KERNEL = """
def kernel({inputs}):
    with numba.objmode(outputs=returned):
        outputs = callback.call({changed})
    return outputs
"""


class _Callback:
    """Python code for a kernel to call. numba pickles it, and must get this very object back."""

    def __init__(self, compute: Compute, node: Apply) -> None:
        self.compute, self.token = compute, next(_tokens)
        self.inputs: list[Any] = [getattr(x, "data", None) for x in node.inputs]
        self.changing = [i for i, x in enumerate(node.inputs) if not isinstance(x, Constant)]
        _alive[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self.token,)

    def call(self, *changed: np.ndarray) -> Any:
        inputs = self.inputs.copy()
        for i, position in enumerate(self.changing):
            inputs[position] = changed[i]
        outputs = samplers.watched(self.compute, inputs)
        return outputs if len(outputs) > 1 else outputs[0]


_alive: weakref.WeakValueDictionary[int, _Callback] = weakref.WeakValueDictionary()
_tokens = itertools.count()


def _revive(token: int) -> _Callback:
    return _alive[token]


def python_kernel(compute: Compute, node: Apply) -> Any:
    """A numba kernel for a node whose outputs Python code computes, as C-ordered float64."""
    if "nutpie" in sys.modules:  # as it is if this kernel is for it
        samplers.wrap_nutpie()
    types = [numba.types.Array(numba.float64, output.ndim, "C") for output in node.outputs]
    returned = numba.types.Tuple(types) if len(types) > 1 else types[0]
    callback = _Callback(compute, node)
    scope: dict[str, Any] = {"numba": numba, "returned": returned, "callback": callback}
    inputs, changed = (", ".join(f"a{i}" for i in s) for s in (range(node.nin), callback.changing))
    exec(_KERNEL.format(inputs=inputs, changed=changed), scope)
    return numba.njit(scope["kernel"])


# Registered without a cache key: any key would let two simulators share a kernel on disk.
@numba_funcify.register(Simulate)
def _kernel(op: Simulate, node: Apply, **_: Any) -> Any:
    in_python = python_kernel(op.computer(node), node)
    if (inlined := inline(op, node, frozen=True)) is None:
        return in_python
    # A function of its own, since `except` does not see what an intrinsic raises.
    call = by_address(inlined)
    attempt = numba.njit(lambda *inputs: call(inputs))

    def kernel(*inputs: Any) -> Any:
        try:
            return attempt(*inputs)
        except Exception:
            pass
        return in_python(*inputs)

    return numba.njit(kernel)


def install() -> None:
    """Prepare the samplers for simulators. Importing this module has prepared PyTensor."""
    samplers.wrap_pymc()
    if "jax" in sys.modules:  # it takes seconds to import, and without this it refuses less clearly
        from pytensor.link.jax.dispatch import jax_funcify

        @jax_funcify.register(Simulate)
        def _(op: Simulate, **_: Any) -> None:
            raise NotImplementedError(
                f"JAX cannot run the Python simulator {op.evaluator.simulator.name}. "
                "Use nuts_sampler='nutpie' or 'pymc', or pmm.sample_emulated."
            )
