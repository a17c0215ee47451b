"""Finding simulators in graphs, and the rewrites that spare their runs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.basic import GraphRewriter, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.rewriting.basic import register_specialize

from .op import Simulate


def simulator_calls(variables: Iterable[Variable]) -> list[Apply]:
    """The ``Simulate`` nodes that some variables depend on, outside any inner graph."""
    nodes = (variable.owner for variable in ancestors(list(variables)))
    return list(dict.fromkeys(n for n in nodes if n is not None and isinstance(n.op, Simulate)))


@register_specialize("fast_compile")
@node_rewriter([Simulate])
def merge_simulations(fgraph: Any, node: Apply) -> dict[Variable, Variable] | None:
    """Get a value and the Jacobians in use, and no others, from one batch."""
    plain = node.op.differentiating(())
    twins = {
        client
        for client, _ in fgraph.clients[node.inputs[0]]
        if isinstance(client.op, Simulate)
        and client.op.differentiating(()) == plain
        and client.inputs == node.inputs
    }
    used = {
        output: position
        for twin in twins
        for position, output in zip((None, *twin.op.wrt), twin.outputs, strict=True)
        if fgraph.clients[output]
    }
    wrt = tuple(sorted({position for position in used.values() if position is not None}))
    if len(twins) == 1 and wrt == node.op.wrt:
        return None
    outputs = plain.differentiating(wrt).make_node(*node.inputs).outputs
    merged = dict(zip((None, *wrt), outputs, strict=True))
    return {output: merged[position] for output, position in used.items()}


class RejectFailedRuns(GraphRewriter):
    """Make a log-density -inf, not NaN, where a simulator fails; SMC cannot weigh NaN.

    PyMC wraps each log-density in a parameter check, which is how they are found.
    """

    def apply(self, fgraph: Any) -> None:
        if not any(_may_fail(node) for node in fgraph.apply_nodes):
            return
        simulated: set[Variable] = set()
        for node in fgraph.toposort():
            if isinstance(node.op, CheckParameterValue) and node.inputs[0] in simulated:
                logp = node.inputs[0]
                rejected = pt.switch(pt.isnan(logp), np.array(-np.inf, logp.dtype), logp)
                fgraph.change_node_input(node, 0, rejected, reason=self, import_missing=True)
                simulated.update(node.outputs)
            elif _may_fail(node) or simulated.intersection(node.inputs):
                simulated.update(node.outputs)


def _may_fail(node: Apply) -> bool:
    return getattr(node.op, "may_fail", False)


optdb.register("reject_failed_runs", RejectFailedRuns(), "fast_run", "fast_compile", position=0.05)
