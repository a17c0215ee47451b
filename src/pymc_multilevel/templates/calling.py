"""Calling a simulator for all the experiments of a table, with one result for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ..forward.model import ForwardModel
from ..simulation.signature import parse, suggest
from .table import Table

#: The dimensions that each input has within one experiment.
Cores = Mapping[str, Sequence[str]]


def shaped(forward: Any, cores: Cores, names: Sequence[str], table: Table) -> Any:
    """The simulator with output names, and with a signature unless it has its own."""
    if not isinstance(forward, ForwardModel):
        return forward
    outputs = forward.outputs or tuple(names)
    if forward.signature is not None:
        return forward.with_signature(forward.signature, outputs)
    dims = dict.fromkeys(forward.names, "") | {name: ",".join(x) for name, x in cores.items()}
    length = "along" if "along" in dims.values() else str(table.slots.max() + 1)
    sides = dims.values(), [length if table.along else ""] * len(outputs)
    signature = "->".join(",".join(f"({part})" for part in side) for side in sides)
    return forward.with_signature(signature, outputs)


def is_vector(forward: Any, name: str) -> bool:
    """Whether one run of a `shaped` simulator gives several values of an output."""
    if not isinstance(forward, ForwardModel):
        return bool(forward.output_shape)
    cores = dict(zip(forward.outputs or (), parse(str(forward.signature))[1], strict=True))
    return bool(cores[name])


def at_rows(
    forward: Any, inputs: Mapping[str, Any], cores: Cores, names: Sequence[str], table: Table
) -> dict[str, Any]:
    """The outputs of a `shaped` simulator, each with one element for each row of the table."""
    along = [name for name in inputs if cores[name] == ["along"]]
    if pointwise := _is_pointwise(forward, list(inputs), along):
        inputs = {name: _per_row(value, name in along, table) for name, value in inputs.items()}
    outputs = forward(**inputs)
    if not isinstance(outputs, dict):
        outputs = dict.fromkeys(names, outputs)
    if missing := [name for name in names if name not in outputs]:
        raise ValueError(
            f"The simulator has no output {missing[0]!r}. "
            + suggest(missing[0], outputs, "outputs")
        )
    outputs = {name: pt.as_tensor(outputs[name]) for name in names}
    if pointwise:
        return outputs
    return {
        name: _of_vectors(name, output, table, bool(along))
        if is_vector(forward, name)
        else _of_scalars(name, output, table)
        for name, output in outputs.items()
    }


def _is_pointwise(forward: Any, given: Sequence[str], along: Sequence[str]) -> bool:
    """Whether the simulator takes one time or position in a run, as a surrogate does."""
    if not isinstance(forward, ForwardModel):
        return bool(along) and not forward.output_shape
    inputs, outputs = parse(str(forward.signature))
    dims = dict(zip(dict.fromkeys([*forward.names, *given]), inputs, strict=False))
    scalar = [name for name in along if not dims.get(name)]
    if scalar and any([*inputs, *outputs]):
        raise ValueError(
            f"The input {scalar[0]!r} is a vector for each experiment, but a scalar in the "
            f"signature {forward.signature!r}. Correct the signature, or leave it out."
        )
    return bool(scalar)


def _per_row(value: Any, is_along: bool, table: Table) -> Any:
    if is_along:
        return np.concatenate(value) if isinstance(value, list) else value.ravel()
    return value[table.owners] if value.ndim else value


def _of_scalars(name: str, output: Any, table: Table) -> Any:
    if output.type.shape not in ((), (len(table.labels),)):
        raise _misfit(name, output, table)
    if table.along and name in table.outputs:
        table.refuse_copies(name)
    return pt.broadcast_to(output, (len(table.labels),))[table.owners]


def _of_vectors(name: str, output: Any, table: Table, takes_along: bool) -> Any:
    count, rows, shape = len(table.labels), len(table.owners), output.type.shape
    ragged, width = np.ptp(table.lengths) > 0, table.slots.max() + 1
    if ragged and takes_along and shape == (rows,):
        return output
    if not table.along or shape not in ((width,), (count, width)):
        raise _misfit(name, output, table)
    if output.ndim == 1:
        return output if count == 1 else output[table.slots]
    return output[table.owners, table.slots] if ragged else output.reshape((rows,))


def _misfit(name: str, output: Any, table: Table) -> ValueError:
    return ValueError(
        f"The output {name!r} has shape {output.type.shape}, but the table has "
        f"{len(table.owners)} rows in {len(table.labels)} experiments. The simulator must give one "
        "value for each row, or for each experiment."
    )
