"""Shapes of arrays and tensors alike. Importing PyTensor takes seconds, so arrays do without."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    """Whether a value is one of PyTensor's variables."""
    graph = sys.modules.get("pytensor.graph.basic")
    return graph is not None and isinstance(value, graph.Variable)


def shape_of(x: Any) -> tuple[Any, ...]:
    """The shape of an array or tensor, with an integer wherever the size is known."""
    if not is_tensor(x):
        return tuple(x.shape)
    return tuple(x.shape[i] if size is None else size for i, size in enumerate(x.type.shape))


def broadcast_shape(shapes: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Broadcast shapes from ``shape_of``. Sizes that are not known yet are taken to agree."""
    known = np.broadcast_shapes(*[[n if isinstance(n, int) else 1 for n in s] for s in shapes])
    result: list[Any] = list(known)
    for shape in shapes:
        for axis, size in enumerate(shape, start=len(known) - len(shape)):
            if not isinstance(size, int) and known[axis] == 1:
                result[axis] = size
    return tuple(result)
