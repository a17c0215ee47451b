"""The Jacobian of a batch: by finite differences, or from the user's function.

A method is called with the simulator, a batch of admissible runs, the positions of the arguments
to differentiate, and the outputs if they are known. It returns the flat outputs and their
Jacobian, of shape (outputs, elements of those arguments).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from ..numerics import differences
from ..numerics.memory import require_memory
from .batch import Batch
from .calls import Unusable, read_outputs
from .ledger import DIGITS
from .program import Program
from .signature import Layout
from .simulator import UNBOUNDED, Simulator

_ATTEMPTS = 4
#: What is assumed of a program whose inputs are rounded too coarsely to measure it.
_COARSE_DIGITS = 4


class Method(Protocol):
    def __call__(
        self, simulator: Simulator, batch: Batch, wrt: tuple[int, ...], value: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class Differences:
    """Finite differences. What is left as None follows from the simulator's measured precision."""

    central: bool | None = None
    digits: int | None = None
    #: A factor on the steps.
    stretch: float = 1.0

    def is_plain(self, simulator: Simulator) -> bool:
        """Whether these are known to be forward differences at full precision."""
        digits = self.digits or simulator.ledger.cells[DIGITS]
        return not self.central and digits == differences.FULL_DIGITS

    def __call__(
        self, simulator: Simulator, batch: Batch, wrt: tuple[int, ...], value: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        x = batch.gather(wrt)
        require_memory(
            3 * (len(x) + 1) * (x.size + batch.offsets.item(-1)),
            f"Differences in {len(x):,} inputs of {batch.size:,} experiment(s)",
            "Give the simulator fewer unknowns, such as the coefficients of a field.",
        )
        limits = limits_of(simulator, batch.layout, wrt, batch.widths(wrt))
        digits = (
            self.digits
            or simulator.ledger.cells.item(DIGITS)
            or measure_digits(simulator, batch, wrt)
        )
        central, relative = _scheme(digits, self.central)
        steps = differences.first_steps(x, relative * self.stretch)
        jacobian = np.zeros((batch.offsets.item(-1), len(x)))
        rounded = _rounding(simulator, batch, wrt)
        if rounded:
            shortest, seen = differences.resolution(x, rounded), rounded(x)
            steps = np.sign(steps) * np.maximum(np.abs(steps), shortest)
        for _ in range(_ATTEMPTS):
            points, rows = differences.stencil(x, steps, limits, central, value is None)
            values = simulator.run_admissible(batch.moved(wrt, points, rows))
            if value is None:
                value = values[: len(jacobian)]
            # Slopes are taken over the distances that the simulator saw.
            at, to, tried = (seen, rounded(points), steps.copy()) if rounded else (x, points, steps)
            if not differences.quotients(
                at, steps, to, values, batch.offsets, value, jacobian, digits, central
            ):
                break
            if rounded:
                steps = np.sign(steps) * np.maximum(np.abs(steps), shortest)
                steps[steps == tried] = 0
        assert value is not None
        return value, jacobian


@dataclass(frozen=True)
class Supplied:
    """The user's Jacobian function, which is called like the simulator."""

    function: Callable[..., Any]

    def __call__(
        self, simulator: Simulator, batch: Batch, wrt: tuple[int, ...], value: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        widths = batch.widths(wrt)

        def read(
            result: Any, layout: Layout, shapes: Sequence[tuple[int, ...]], lead: tuple[int, ...]
        ) -> np.ndarray:
            by_name = _by_name(result, batch, lead + shapes[0])
            blocks = []
            for position, width in zip(wrt, widths, strict=True):
                name, core = layout.names[position], batch.columns[position].shape[1:]
                if by_name.get(name) is None:
                    raise Unusable(
                        f"gave no derivative for {name!r}. Return a dict from the names of the "
                        "inputs to their derivatives."
                    )
                whole: Any = [shape + core for shape in shapes]
                blocks.append(read_outputs(by_name[name], layout, whole, lead).reshape(-1, width))
            return np.hstack(blocks)

        if value is None:
            value = simulator.run_admissible(batch)
        require_memory(
            3 * len(value) * sum(widths),
            f"The Jacobian of {len(value):,} outputs in {sum(widths):,} inputs",
            "Give the simulator fewer unknowns or outputs.",
        )
        rows = batch.answered(value)  # it is not asked where the simulator has no answer
        jacobian = np.zeros((len(value), sum(widths)))
        if len(rows):
            flat = simulator.call(self.function, batch.take(rows), read, sum(widths))
            jacobian[batch.places(rows)] = flat.reshape(-1, sum(widths))
        return value, jacobian


@dataclass(frozen=True)
class Served:
    """The derivatives that a UM-Bridge server has."""

    def __call__(
        self, simulator: Simulator, batch: Batch, wrt: tuple[int, ...], value: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        derivatives: Any = partial(simulator.function.derivatives, wrt)  # type: ignore[attr-defined]
        derivatives.__name__ = simulator.name
        return Supplied(derivatives)(simulator, batch, wrt, value)


def limits_of(
    simulator: Simulator, layout: Layout, wrt: tuple[int, ...], widths: tuple[int, ...]
) -> np.ndarray:
    """The bounds of each element of the arguments ``wrt``, shape (elements, 2)."""
    return _repeat(tuple([simulator.bounds.get(layout.names[i], UNBOUNDED) for i in wrt]), widths)


def measure_digits(simulator: Simulator, batch: Batch, wrt: tuple[int, ...]) -> int:
    """Measure how many digits of the output are smooth in the input, and keep the figure."""
    for row in np.unique([0, batch.size // 2, batch.size - 1]):
        one, length, digits = batch.take(np.array([row])), 1e-5, None
        for _ in range(_ATTEMPTS):
            values = _along_a_line(simulator, one, wrt, length)
            if np.isnan(values).any():
                break
            found = differences.measure_digits(values)
            digits = max(found, digits or 0) if found else digits
            bends = np.ptp(values, axis=0).max(initial=0) > 1e-3 * np.abs(values).max(initial=0)
            if digits is None and length < 1e-2:
                length *= 50  # the outputs did not move
            elif found and found < differences.FULL_DIGITS and bends and length <= 1e-5:
                length /= 1e3  # what looked like noise may be curvature
            else:
                break
        if digits:
            # At zero a root or a kink looks like noise on any line, so it proves nothing.
            if digits == differences.FULL_DIGITS or one.gather(wrt).all():
                simulator.ledger.cells[DIGITS] = digits
            return digits
        if _rounding(simulator, batch, wrt) and not np.isnan(values).any():
            simulator.ledger.cells[DIGITS] = _COARSE_DIGITS
            return _COARSE_DIGITS
    return differences.FULL_DIGITS  # nothing to go by here, so the next point is tried too


def _rounding(simulator: Simulator, batch: Batch, wrt: tuple[int, ...]) -> Any:
    """For a program with number formats, what they make of points of shape (elements, runs)."""
    if not (isinstance(simulator.function, Program) and (formats := simulator.function.formats)):
        return None
    names = np.repeat([batch.layout.names[i] for i in wrt], batch.widths(wrt))
    return lambda x: np.array([formats.rounded(n, row) for n, row in zip(names, x, strict=True)])


def _along_a_line(
    simulator: Simulator, one: Batch, wrt: tuple[int, ...], length: float
) -> np.ndarray:
    """One experiment's outputs as all its inputs move by up to some relative length."""
    x, limits = one.gather(wrt), limits_of(simulator, one.layout, wrt, one.widths(wrt))
    # Unequal shares, so that inputs which enter as a ratio do not cancel.
    shares = 0.3 + np.arange(1, len(x) + 1)[:, None] * 0.618034 % 0.7
    steps = shares * differences.first_steps(x, length)
    ends = np.diag(differences.stencil(x, steps, limits, False, False)[0])[:, None]
    line = x + (ends - x) * differences.PROBE_OFFSETS
    rows = np.zeros(line.shape[1], dtype=int)
    return simulator.run_admissible(one.moved(wrt, line, rows)).reshape(len(rows), -1)


@lru_cache
def _scheme(digits: int, central: bool | None) -> tuple[bool, float]:
    central = differences.needs_central(digits) if central is None else central
    return central, differences.relative_step(digits, central)


@lru_cache
def _repeat(intervals: tuple[tuple[float, float], ...], widths: tuple[int, ...]) -> np.ndarray:
    return np.repeat(intervals, widths, axis=0)


def _by_name(result: Any, batch: Batch, shape: tuple[int, ...]) -> Mapping[str, Any]:
    """Name the derivatives in a dict, a tuple or a matrix; the last two follow the arguments."""
    names = batch.layout.names
    if isinstance(result, Mapping):
        return result
    if isinstance(result, tuple):
        return dict(zip(names, result, strict=False))
    matrix, cores = np.asarray(result), [column.shape[1:] for column in batch.columns]
    if matrix.shape[:-1] != shape:
        return {names[0]: matrix}
    blocks, start = {}, 0
    for name, core in zip(names, cores, strict=True):
        sizes: Any = core
        if None in sizes or start + math.prod(sizes) > matrix.shape[-1]:
            break
        blocks[name] = matrix[..., start : start + math.prod(sizes)].reshape(shape + sizes)
        start += math.prod(sizes)
    return blocks
