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
    records = []
    for row in zip(*batch.columns, strict=True):
        # A column of text is as wide as its longest label, which this run may not have.
        arrays = [np.array(x.tolist()) if x.dtype.kind == "U" else x for x in row]
        form = _form(batch.layout, tuple([(x.dtype, x.shape) for x in arrays]))
        inputs = b"".join([np.asarray(x, x.dtype.newbyteorder("<")).tobytes() for x in arrays])
        key = hashlib.blake2b(form.encode() + inputs, digest_size=16).digest()
        records.append(Record(key, form, inputs))
    return records


def decode_inputs(form: str, blobs: list[bytes]) -> Batch:
    """The runs that some records of one form stand for."""
    description = json.loads(form)
    fields = [(f"f{i}", x["type"], tuple(x["shape"])) for i, x in enumerate(description["inputs"])]
    table = np.frombuffer(b"".join(blobs), np.dtype(fields), len(blobs))
    names = [output["name"] for output in description["outputs"]]
    layout = Layout(
        names=tuple(x["name"] for x in description["inputs"]),
        inputs=tuple(shape for *_, shape in fields),
        outputs=tuple(tuple(output["shape"]) for output in description["outputs"]),
        positional=description["positional"],
        keys=None if None in names else tuple(names),
    )
    return Batch(layout, [table[field].copy() for field, *_ in fields])


def decode_outputs(blobs: list[bytes | None], size: int) -> np.ndarray:
    """The outputs of some runs, shape (runs, size), with NaN for those that failed."""
    failed = np.full(size, np.nan, OUTPUT).tobytes()
    joined = b"".join([failed if blob is None else blob for blob in blobs])
    return np.frombuffer(joined, OUTPUT).reshape(len(blobs), size)


@lru_cache(maxsize=1024)
def _form(layout: Layout, arrays: tuple[tuple[np.dtype, tuple[int, ...]], ...]) -> str:
    shapes = output_shapes(layout, [shape for _, shape in arrays])
    keys: Any = layout.keys or [None] * len(shapes)
    inputs = [
        {"name": name, "type": dtype.newbyteorder("<").str, "shape": shape}
        for name, (dtype, shape) in zip(layout.names, arrays, strict=True)
    ]
    outputs = [{"name": key, "shape": shape} for key, shape in zip(keys, shapes, strict=True)]
    return json.dumps({"inputs": inputs, "positional": layout.positional, "outputs": outputs})
