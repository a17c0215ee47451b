"""Runs as bytes, with a description in JSON of what the bytes hold."""

import hashlib
import json
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .batch import Batch, output_shapes
from .signature import Layout

OUTPUT = np.dtype("<f8")


class Record(NamedTuple):
    """The inputs of one run: little-endian arrays in C order, end to end."""

    key: bytes
    form: str
    inputs: bytes


def encode(batch: Batch) -> list[Record]:
    """The record of each run. It does not depend on the other runs in the batch."""
    columns: Any = batch.columns
    if batch.shapes is not None and all(column.dtype.kind != "U" for column in columns):
        return _of_one_form(batch.layout, columns)
    records = []
    for row in zip(*columns, strict=True):
        # A column of text is as wide as its longest label, which this run may not have.
        arrays = [np.array(x.tolist()) if x.dtype.kind == "U" else x for x in row]
        records += _of_one_form(batch.layout, [np.asarray(x)[None] for x in arrays])
    return records


def decode_inputs(form: str, blobs: list[bytes]) -> Batch:
    """The runs that some records of one form stand for."""
    description = json.loads(form)
    table = np.frombuffer(b"".join(blobs), _row_type(description["inputs"]), len(blobs))
    names = [output["name"] for output in description["outputs"]]
    layout = Layout(
        names=tuple(x["name"] for x in description["inputs"]),
        inputs=tuple(tuple(x["shape"]) for x in description["inputs"]),
        outputs=tuple(tuple(output["shape"]) for output in description["outputs"]),
        positional=description["positional"],
        keys=None if None in names else tuple(names),
    )
    return Batch(layout, [table[field].copy() for field in table.dtype.names or ()])


def decode_outputs(blobs: list[bytes | None], size: int) -> np.ndarray:
    """The outputs of some runs, shape (runs, size), with NaN for those that failed."""
    failed = np.full(size, np.nan, OUTPUT).tobytes()
    joined = b"".join([failed if blob is None else blob for blob in blobs])
    return np.frombuffer(joined, OUTPUT).reshape(len(blobs), size)


def _of_one_form(layout: Layout, columns: list[np.ndarray]) -> list[Record]:
    form, row = _form(layout, tuple([(column.dtype, column.shape[1:]) for column in columns]))
    table = np.empty(len(columns[0]), row)
    for field, column in zip(row.names or (), columns, strict=True):
        table[field] = column
    data, width, records = table.tobytes(), row.itemsize, []
    prefix = hashlib.blake2b(form.encode(), digest_size=16)
    for run in range(len(table)):
        digest, inputs = prefix.copy(), data[run * width : (run + 1) * width]
        digest.update(inputs)
        records.append(Record(digest.digest(), form, inputs))
    return records


def _row_type(inputs: list[dict[str, Any]]) -> np.dtype:
    return np.dtype([(f"f{i}", x["type"], tuple(x["shape"])) for i, x in enumerate(inputs)])


@lru_cache(maxsize=1024)
def _form(
    layout: Layout, arrays: tuple[tuple[np.dtype, tuple[int, ...]], ...]
) -> tuple[str, np.dtype]:
    shapes = output_shapes(layout, [shape for _, shape in arrays])
    keys: Any = layout.keys or [None] * len(shapes)
    inputs = [
        {"name": name, "type": dtype.newbyteorder("<").str, "shape": shape}
        for name, (dtype, shape) in zip(layout.names, arrays, strict=True)
    ]
    outputs = [{"name": key, "shape": shape} for key, shape in zip(keys, shapes, strict=True)]
    form = json.dumps({"inputs": inputs, "positional": layout.positional, "outputs": outputs})
    return form, _row_type(inputs)
