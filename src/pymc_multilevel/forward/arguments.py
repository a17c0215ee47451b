"""From the arguments of a call to one row per experiment, and from flat outputs back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..numerics.memory import require_memory
from ..simulation.batch import Batch, Column, Ragged, check_shapes, output_shapes, spans
from ..simulation.signature import Layout
from .shapes import broadcast_shape, is_tensor, shape_of


def as_argument(name: str, value: Any) -> Any:
    """A tensor, a ragged array, or an array of float64, int64, booleans or text."""
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {float, int, str}:
        if any(map(is_tensor, value)):
            return _as_tensor(name, value)
        if len({len(item) for item in value if np.ndim(item)}) > 1:
            if not all(np.ndim(item) for item in value):
                raise ValueError(f"The input {name!r} mixes numbers and arrays. Give arrays only.")
            return Ragged.of([_as_array(name, item) for item in value])
    return (_as_tensor if is_tensor(value) else _as_array)(name, value)


class Tables:
    """The arguments that a tensor cannot hold, ragged or text, by position."""

    def __init__(self, columns: dict[int, Column]) -> None:
        self.columns = columns
        self._key = tuple((i, c.shape, c.tobytes()) for i, c in columns.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tables) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def batch(self, layout: Layout, inputs: Sequence[np.ndarray]) -> Batch:
        """The runs that some inputs stand for, in which those of the tables are rows to look up."""
        columns: list[Column] = list(inputs)
        for position, table in self.columns.items():
            columns[position] = table.take(inputs[position], 0)
        return Batch(layout, columns)


class Arguments:
    """The arguments of a call, with their leading dimensions broadcast against each other."""

    def __init__(self, layout: Layout, values: Sequence[Any]) -> None:
        self.layout, self.values = layout, values
        self.leads: list[tuple[Any, ...]] = []
        self.cores: list[tuple[Any, ...]] = []
        for name, dims, value in zip(layout.names, layout.inputs, values, strict=True):
            shape = shape_of(value)
            cut = len(shape) - len(dims)
            if isinstance(value, Ragged):
                if cut != 1:
                    raise ValueError(
                        f"The input {name!r} is a list of unequal arrays, one per experiment, so "
                        f"its part of the signature needs {len(shape) - 1} dimension(s), as in "
                        "'(),(s)->(s)'."
                    )
                shape = (shape[0], value.lengths, *shape[2:])
            elif cut < 0:
                raise ValueError(
                    f"The signature gives {name!r} the dimensions {dims}, but it has only "
                    f"{len(shape)}. Pass an array, or change the signature."
                )
            self.leads.append(shape[:cut])
            self.cores.append(shape[cut:])
        check_shapes(layout, [[_if_known(size) for size in core] for core in self.cores])
        try:
            self.lead = broadcast_shape(self.leads)
        except ValueError:
            leads = {
                n: tuple(map(_if_known, s)) for n, s in zip(layout.names, self.leads, strict=True)
            }
            raise ValueError(
                f"The inputs' leading dimensions, which index experiments, do not broadcast: "
                f"{leads}. If an input is a vector within one experiment, say so in `signature`."
            ) from None
        self._require_memory()

    def batch(self) -> Batch:
        """The runs that arrays stand for."""
        inputs, tables = self.rows()
        return tables.batch(self.layout, inputs)

    def rows(self) -> tuple[list[Any], Tables]:
        """Each argument with shape (experiments, *core), or its rows in the tables."""
        count, inputs, tables = math.prod(self.lead), [], {}
        for position, (value, lead, core) in enumerate(
            zip(self.values, self.leads, self.cores, strict=True)
        ):
            if isinstance(value, Ragged) or np.dtype(value.dtype).kind == "U":
                table = value if isinstance(value, Ragged) else value.reshape(-1, *core)
                tables[position], value, core = table, np.arange(len(table)).reshape(lead), ()
            if isinstance(value, np.ndarray) and isinstance(count, int):
                spread = np.broadcast_to(value, self.lead + core)
                inputs.append(np.array(spread, order="C").reshape(count, *core))
            else:
                import pytensor.tensor as pt

                inputs.append(pt.broadcast_to(value, self.lead + core).reshape((count, *core)))
        return inputs, Tables(tables)

    def split(self, flat: Any) -> list[Any]:
        """Cut the flat outputs into the simulator's outputs, with their leading dimensions."""
        shapes = output_shapes(self.layout, self.cores)
        sizes = [math.prod(shape) for shape in shapes]
        if any(isinstance(size, np.ndarray) for shape in shapes for size in shape):
            return self._split_ragged(flat, shapes, sizes)
        if len(shapes) == 1:
            return [flat.reshape(self.lead + shapes[0])]
        table, outputs, start = flat.reshape((math.prod(self.lead), sum(sizes))), [], 0
        for shape, size in zip(shapes, sizes, strict=True):
            outputs.append(table[:, start : start + size].reshape(self.lead + shape))
            start = start + size
        return outputs

    def _require_memory(self) -> None:
        def known_size(shape: tuple[Any, ...]) -> int:
            return math.prod(size for size in shape if isinstance(size, int))

        shapes, runs = [*self.cores, *output_shapes(self.layout, self.cores)], known_size(self.lead)
        require_memory(
            3 * runs * sum(map(known_size, shapes)),  # with the copies that keep them apart
            f"The inputs and outputs of {runs:,} runs",
            "Check how the inputs broadcast, or make the runs in parts.",
        )

    def _split_ragged(self, flat: Any, shapes: list[Any], sizes: list[Any]) -> list[Any]:
        if any(map(is_tensor, sizes)) or not all(
            isinstance(size, int) for shape in shapes for size in shape[1:]
        ):
            raise ValueError(
                "With ragged inputs, only the first dimension of an output may be ragged, and the "
                "others need a fixed length. Reorder them, or write their lengths in the signature."
            )
        totals = np.asarray(sum(sizes))
        outer, starts, outputs = self.lead[:-1], np.cumsum(totals) - totals, []
        table = flat.reshape((*outer, int(totals.sum())))
        for shape, size in zip(shapes, sizes, strict=True):
            lengths = np.broadcast_to(size, totals.shape)
            part = table if len(shapes) == 1 else table[..., spans(starts, lengths)]
            ragged = isinstance(size, np.ndarray)
            core = (int(shape[0].sum()), *shape[1:]) if ragged else (len(totals), *shape)
            outputs.append(part.reshape(outer + core))
            starts = starts + lengths
        return outputs


def _as_array(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind == "O":  # as pandas holds text, and numbers among text
        array = np.array(array.tolist())
    if array.dtype.kind not in "fiubU":
        raise TypeError(
            f"The input {name!r} must be real numbers or text, but is {value!r}. "
            "Bind other objects to the function first, with functools.partial."
        )
    wide = {"f": np.float64, "i": np.int64, "u": np.int64}
    return array.astype(wide.get(array.dtype.kind, array.dtype), copy=False)


def _as_tensor(name: str, value: Any) -> Any:
    """One tensor for a tensor or a list that holds some; an array for a constant."""
    import pytensor.tensor as pt

    if isinstance(value, pt.TensorConstant):
        return _as_array(name, value.data)
    if isinstance(value, list | tuple):
        value = [pt.as_tensor(as_argument(name, item)) for item in value]
        if len({x.type.shape for x in value if None not in x.type.shape}) > 1:
            raise ValueError(
                f"The input {name!r} is a list of tensors of unequal shape. Only known data may "
                "be ragged; pass the unknowns as an input of their own."
            )
        value = pt.stack(value)
    tensor = pt.as_tensor(value)
    return tensor.astype("float64") if tensor.dtype.startswith("float") else tensor


def _if_known(size: Any) -> Any:
    return None if is_tensor(size) else size
