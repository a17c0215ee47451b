"""The likelihood of a template's noise-free outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from ..distributions.push_forward import PushForward
from .calling import is_vector
from .table import Table


def observe(names: Sequence[str], forward: Any, inputs: Mapping[Any, Any], table: Table) -> None:
    """Add one `PushForward` of all the outputs ``names`` to the current model.

    It has one row per experiment, and is named after its outputs, joined by underscores.
    """
    count, length = len(table.labels), int(table.lengths[0])
    if np.ptp(table.lengths) or (length > 1 and not table.along):
        raise ValueError(
            f"Noise-free data need the same number of rows for each {table.dim}, and only one "
            f"without `along`, but they have {sorted(set(table.lengths.tolist()))}. Drop the "
            "extra rows, or give the output a Noise."
        )
    joint = "_".join(names)
    data = np.hstack([table.measurements(name).reshape(count, length) for name in names])
    columns = np.flatnonzero(~np.isnan(data).all(axis=0))
    if len(gaps := np.argwhere(np.isnan(data[:, columns]))):
        experiment, column = gaps[0]
        raise ValueError(
            f"{table.dim} {table.labels[experiment]} lacks a value of "
            f"{names[columns[column] // length]!r} that others have. Noise-free outputs are used "
            f"jointly, so drop that {table.dim}, or that measurement from all."
        )
    vector = len(columns) > 1
    if vector:
        labels = [f"{name}[{i}]" if length > 1 else name for name in names for i in range(length)]
        pm.modelcontext(None).add_coord(f"{joint}_output", [labels[i] for i in columns])
    PushForward(
        joint,
        _Columns(forward, tuple(names), columns, vector),
        inputs,
        observed=data[:, columns if vector else columns[0]],
        dims=(table.dim, f"{joint}_output")[: 1 + vector],
    )


@dataclass(frozen=True, eq=False)
class _Columns:
    """Some elements of a simulator's outputs, which are laid end to end."""

    forward: Any
    outputs: tuple[str, ...]
    columns: np.ndarray
    vector: bool
    takes_tensors = True

    @property
    def names(self) -> tuple[str, ...]:
        return self.forward.names

    @property
    def signature(self) -> str | None:
        return getattr(self.forward, "signature", None)

    def __call__(self, /, **inputs: Any) -> TensorVariable:
        result = self.forward(**inputs)
        named = result if isinstance(result, dict) else {self.outputs[0]: result}
        parts = [
            named[name] if is_vector(self.forward, name) else named[name][..., None]
            for name in self.outputs
            if name in named
        ]
        flat = pt.concatenate(parts, axis=-1)
        return (
            pt.stack([flat[..., i] for i in self.columns], -1)
            if self.vector
            else flat[..., self.columns[0]]
        )
