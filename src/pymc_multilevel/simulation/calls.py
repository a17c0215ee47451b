"""Calling the user's function on a batch, and vetting what it returns."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import SimulationFailed, SimulatorError
from .batch import Batch
from .signature import Layout

# OverflowError is how `math` spells the infinity that NumPy would return.
NO_ANSWER = (SimulationFailed, OverflowError)

#: Turns what a function returned into an array, given the layout, the shapes of one run's
#: outputs, and the leading shape: (runs,) for a vectorised call, else ().
Reader = Callable[[Any, Layout, Sequence[tuple[int, ...]], tuple[int, ...]], np.ndarray]


class Unusable(Exception):
    """What a function returned does not fit its signature."""


class Flat(np.ndarray):
    """An output in C order, from a source that knows no shapes. It takes the signature's."""


def read_outputs(
    result: Any, layout: Layout, shapes: Sequence[tuple[int, ...]], lead: tuple[int, ...]
) -> np.ndarray:
    """Check a simulator's return value, and copy it into an array of shape ``(*lead, -1)``."""
    if len(shapes) == 1 and type(result) is not dict:
        return _as_array(result, lead + shapes[0])
    if isinstance(result, Mapping):
        if layout.keys is None or not all(key in result for key in layout.keys):
            raise Unusable(
                f"returned a dict with the keys {list(result)}, but the outputs are named "
                f"{list(layout.keys or ())}. Name them with `outputs=`, or in a template's "
                "`observed`."
            )
        result = [result[key] for key in layout.keys]
    elif _is_nan(result):
        result = [result] * len(shapes)
    elif not isinstance(result, tuple | list) or len(result) != len(shapes):
        raise Unusable(
            f"should return {len(shapes)} outputs, in a tuple or a dict, but returned {result!r}."
        )
    parts = [_as_array(part, lead + shape) for part, shape in zip(result, shapes, strict=True)]
    return np.concatenate([part.reshape(*lead, -1) for part in parts], axis=-1)


def evaluate(
    function: Callable[..., Any],
    batch: Batch,
    vectorized: bool,
    read: Reader = read_outputs,
    width: int = 1,
    errors: list[Exception] | None = None,
) -> np.ndarray:
    """Run a function on a batch, in this thread.

    Returns a new flat array with ``width`` numbers for each output value of the batch.
    A run with no answer holds NaN, and if it said so by an exception, ``errors`` gets that.
    """
    errors = [] if errors is None else errors
    if batch.shapes is None:
        values = np.empty((batch.offsets[-1], width))
        for rows, part in batch.rectangular():
            flat = evaluate(function, part, vectorized, read, width, errors)
            values[batch.places(rows)] = flat.reshape(-1, width)
        return values.ravel()
    return (_together if vectorized else _one_by_one)(function, batch, read, width, errors)


def first_outputs(
    function: Callable[..., Any],
    one: Batch,
    vectorized: bool,
    errors: list[Exception] | None = None,
) -> list[np.ndarray]:
    """The outputs of one run in whatever shapes they come; none if it has no answer."""
    outputs: list[np.ndarray] = []

    def keep(result: Any, layout: Layout, *_: Any) -> np.ndarray:
        if isinstance(result, Mapping):
            result = [result.get(key) for key in layout.keys or ()]
        elif len(layout.outputs) == 1 or not isinstance(result, tuple | list):
            result = [result]
        with suppress(TypeError, ValueError):
            arrays = [np.array(part, float) for part in result]
            outputs.extend(array.reshape(array.shape[vectorized:]) for array in arrays)
        return np.zeros(one.offsets[-1])

    evaluate(function, one, vectorized, keep, errors=errors)
    return outputs


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def describe(inputs: Mapping[str, Any]) -> str:
    """Inputs as text for a message, with long arrays abridged."""
    with np.printoptions(threshold=12, floatmode="unique"):
        return ", ".join(f"{name}={value!r}" for name, value in inputs.items())


# Samplers try extreme points, and a result that is not finite is counted as a failure.
@np.errstate(all="ignore")
def _together(
    function: Callable[..., Any], batch: Batch, read: Reader, width: int, errors: list[Exception]
) -> np.ndarray:
    columns: Any = batch.columns
    try:
        result = _call(function, batch.layout, [column.copy() for column in columns])
        return read(result, batch.layout, batch.shapes, (batch.size,)).ravel()
    except NO_ANSWER as error:
        if batch.size == 1:
            errors.append(error.with_traceback(None))
            return np.full(batch.offsets[-1] * width, np.nan)
    except Exception as error:
        inputs = dict(zip(batch.layout.names, columns, strict=True))
        raise _blame(function, error, inputs) from error
    # The exception does not say which runs have no answer, and the others must not be lost.
    halves = np.array_split(np.arange(batch.size), 2)
    parts = [_together(function, batch.take(rows), read, width, errors) for rows in halves]
    return np.concatenate(parts)


@np.errstate(all="ignore")
def _one_by_one(
    function: Callable[..., Any], batch: Batch, read: Reader, width: int, errors: list[Exception]
) -> np.ndarray:
    layout, shapes = batch.layout, batch.shapes
    values = np.empty((batch.size, width * sum(map(math.prod, shapes))))
    for row, args in enumerate(_rows(batch)):
        try:
            values[row] = read(_call(function, layout, args), layout, shapes, ()).ravel()
        except NO_ANSWER as error:
            values[row] = np.nan
            errors.append(error.with_traceback(None))  # its frames may hold much memory
        except Exception as error:
            raise _blame(function, error, batch.inputs(row)) from error
    return values.ravel()


def _rows(batch: Batch) -> Iterator[tuple[Any, ...]]:
    # Real scalars stay NumPy's, so that 0 / 0 is NaN, as it is for arrays.
    columns: Any = batch.columns
    own = [c.tolist() if c.ndim == 1 and c.dtype.kind != "f" else c.copy() for c in columns]
    return zip(*own, strict=True)


def _call(function: Callable[..., Any], layout: Layout, args: Sequence[Any]) -> Any:
    count = layout.positional
    if count == len(args):
        return function(*args)
    return function(*args[:count], **dict(zip(layout.names[count:], args[count:], strict=True)))


def _as_array(result: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.array(result)  # a copy, as the function may reuse its buffer
    except ValueError as error:
        raise Unusable(f"should return shape {shape}, but its rows differ in length.") from error
    if array.dtype.kind not in "fiub":
        raise Unusable(f"should return real numbers of shape {shape}, but returned {result!r}.")
    if isinstance(result, np.ma.MaskedArray):
        array = np.where(result.mask, np.nan, array)
    if array.shape == shape:
        return array.astype(np.float64, copy=False)
    if type(result) is Flat and array.size == math.prod(shape):
        return array.reshape(shape)
    if _is_nan(result):
        raise SimulationFailed("The output was not finite.")
    raise Unusable(
        f"should return shape {shape}, but returned shape {array.shape}. "
        "Change what it returns, or its signature."
    )


def _is_nan(result: Any) -> bool:
    return isinstance(result, float | np.floating) and not math.isfinite(result)


def _blame(
    function: Callable[..., Any], error: Exception, inputs: Mapping[str, Any]
) -> SimulatorError:
    """The error to stop with. Its text holds the traceback, which pickling would drop."""
    where = f"Inputs: {describe(inputs)}"
    if isinstance(error, Unusable):
        return SimulatorError(f"{name_of(function)} {error}\n{where}", inputs)
    if isinstance(error, SimulatorError):
        return SimulatorError(f"{name_of(function)}: {error}\n{where}", inputs)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    return SimulatorError(
        f"{name_of(function)} raised {type(error).__name__}: {error}\n{where}\n"
        f"{''.join(traceback.format_list(frames))}"
        "If it has no answer at these inputs, return NaN, raise pmm.SimulationFailed "
        "or set `bounds`.",
        inputs,
    )
