"""The inputs of many runs, and the place of each run in their flat array of outputs."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .signature import Layout


class Ragged:
    """Arrays of unequal length, one for each run, stored end to end."""

    def __init__(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
        self.values, self.starts, self.lengths = values, starts, lengths
        self.shape, self.dtype = (len(lengths), None, *values.shape[1:]), values.dtype

    @classmethod
    def of(cls, arrays: Sequence[Any]) -> "Ragged":
        lengths = np.array([len(array) for array in arrays])
        return cls(np.concatenate(arrays), np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[np.ndarray]:
        for start, length in zip(self.starts, self.lengths, strict=True):
            yield self.values[start : start + length]

    def take(self, rows: np.ndarray, axis: int = 0) -> "Ragged":
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def stack(self) -> np.ndarray:
        """A new rectangular array, for rows that have one length."""
        return self.values[self.starts[:, None] + np.arange(self.lengths[0])]

    def tobytes(self) -> bytes:
        return self.values.tobytes() + self.starts.tobytes() + self.lengths.tobytes()


Column = np.ndarray | Ragged


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of ``arange(start, start + length)`` over the pairs."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def output_shapes(layout: Layout, core_shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """The shape of each output of one run. Sizes may be integers, arrays or tensors."""
    sizes: dict[str | int, Any] = {}
    for dims, shape in zip(layout.inputs, core_shapes, strict=True):
        for dim, size in zip(dims, shape, strict=True):
            if isinstance(size, int) or dim not in sizes:
                sizes[dim] = size
    return [tuple(d if isinstance(d, int) else sizes[d] for d in dims) for dims in layout.outputs]


def check_shapes(layout: Layout, core_shapes: Sequence[Sequence[Any]]) -> None:
    """Refuse arguments that disagree about a dimension. Unknown sizes are None."""
    seen: dict[str | int, tuple[str, Any]] = {}
    for name, dims, shape in zip(layout.names, layout.inputs, core_shapes, strict=True):
        for dim, size in zip(dims, shape, strict=True):
            if size is None:
                continue
            first = ("the signature", dim) if isinstance(dim, int) else (repr(name), size)
            source, expected = seen.setdefault(dim, first)
            if not np.array_equal(size, expected):
                raise ValueError(
                    f"Dimension {dim!r} has length {size} in {name!r} but {expected} in {source}. "
                    "Give them the same length, or change the signature."
                )


class Batch:
    """Runs of one simulator: for each argument, a column with one row per run.

    The outputs of a batch are one flat array, in which run ``r`` fills
    ``offsets[r]:offsets[r + 1]`` with all its outputs, each in C order.
    """

    __slots__ = ("columns", "layout", "offsets", "shapes", "size")

    def __init__(self, layout: Layout, columns: Sequence[Column]) -> None:
        self.layout, self.columns, self.size = layout, columns, len(columns[0])
        #: The shape of each output of one run; None for a ragged batch.
        self.shapes, self.offsets = _measure(layout, *[column.shape for column in columns])
        if self.shapes is None:
            check_shapes(layout, core_shapes(columns))
            sizes = sum(map(math.prod, output_shapes(layout, core_shapes(columns))))
            self.offsets = np.append(0, np.cumsum(np.broadcast_to(sizes, self.size)))

    def take(self, rows: np.ndarray) -> "Batch":
        """The batch of the given runs."""
        return Batch(self.layout, [column.take(rows, 0) for column in self.columns])

    def key(self) -> list[Any]:
        """Equal for batches of one layout that hold the same runs: each column, then the shapes."""
        return [*[c.tobytes() for c in self.columns], [(c.shape, c.dtype) for c in self.columns]]

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Where the given runs' outputs are in the flat array."""
        if self.shapes is not None and self.size:
            return (self.offsets[rows][:, None] + np.arange(self.offsets[1])).ravel()
        return spans(self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows])

    def answered(self, values: np.ndarray) -> np.ndarray:
        """The rows that have an answer in some flat outputs."""
        return np.flatnonzero(~np.isnan(np.append(values, np.nan)[self.offsets[:-1]]))

    def rectangular(self) -> Iterator[tuple[np.ndarray, "Batch"]]:
        """Split a ragged batch into batches of one shape each, and give their rows."""
        lengths = np.column_stack([c.lengths for c in self.columns if isinstance(c, Ragged)])
        order = np.lexsort(lengths.T)
        changes = np.flatnonzero((lengths[order[1:]] != lengths[order[:-1]]).any(axis=1))
        for rows in np.split(order, changes + 1):
            columns = [column.take(rows, 0) for column in self.columns]
            yield (
                rows,
                Batch(self.layout, [c.stack() if isinstance(c, Ragged) else c for c in columns]),
            )

    def gather(self, positions: Sequence[int]) -> np.ndarray:
        """The elements of some real arguments, as an array of shape (elements, runs)."""
        columns: Any = self.columns
        if len(positions) == 1 and columns[positions[0]].ndim == 1:
            return np.ascontiguousarray(columns[positions[0]][None])
        parts = [columns[i].reshape(self.size, -1).T for i in positions]
        return np.ascontiguousarray(np.concatenate(parts))

    def moved(self, positions: Sequence[int], points: np.ndarray, rows: np.ndarray) -> "Batch":
        """The runs ``rows``, with some arguments replaced by ``points`` as from ``gather``."""
        columns, start = [], 0
        for position, column in enumerate(self.columns):
            if position not in positions:
                columns.append(column.take(rows, 0))
            elif len(column.shape) == 1:
                columns.append(points[start])
                start += 1
            else:
                core: Any = column.shape[1:]
                columns.append(points[start : start + math.prod(core)].T.reshape(-1, *core))
                start += math.prod(core)
        return Batch(self.layout, columns)

    def widths(self, positions: Sequence[int]) -> tuple[int, ...]:
        """The number of elements that some real arguments have in one run."""
        columns: Any = self.columns
        return tuple([math.prod(columns[i].shape[1:]) for i in positions])

    def inputs(self, row: int) -> dict[str, Any]:
        """The arguments of one run, by name."""
        values = (next(iter(column.take(np.array([row]), 0))) for column in self.columns)
        return {
            name: value.item() if value.ndim == 0 else value
            for name, value in zip(self.layout.names, values, strict=True)
        }


def core_shapes(columns: Sequence[Column]) -> list[tuple[Any, ...]]:
    """The shape of each argument in one run; a ragged length is an array over the runs."""
    return [(c.lengths, *c.shape[2:]) if isinstance(c, Ragged) else c.shape[1:] for c in columns]


@lru_cache(maxsize=32)
def _measure(layout: Layout, *shapes: tuple[Any, ...]) -> tuple[Any, Any]:
    counts = {name: shape[0] for name, shape in zip(layout.names, shapes, strict=True)}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"The inputs differ in their number of experiments: {counts}. "
            "Give each one value per experiment, or a single value for all."
        )
    cores = [shape[1:] for shape in shapes]
    if any(None in core for core in cores):
        return None, None
    check_shapes(layout, cores)
    outputs = output_shapes(layout, cores)
    return outputs, np.arange(shapes[0][0] + 1) * sum(map(math.prod, outputs))
