"""Finite differences for many independent experiments at once.

``x`` and ``steps`` have shape (inputs, experiments), and ``limits`` has shape (inputs, 2).
A step of zero means that the derivative is done. Steps depend on the point and the simulator's
precision alone, so a gradient does not depend on what was evaluated before.
"""

from collections.abc import Callable

import numba
import numpy as np

#: The digits of a simulator that works in double precision throughout.
FULL_DIGITS = 16

#: Unevenly spaced, so that rounding errors along them cannot form a straight line.
PROBE_OFFSETS = np.array([0.0, 0.13, 0.29, 0.37, 0.56, 0.71, 0.83, 1.0])

#: A change below noise**_AUDIBLE of the output has lost too many digits to rounding.
_AUDIBLE = 0.7
#: A change this many times the relative step suggests that the step left the linear range.
_STEEP = 1e4

_compiled = numba.njit(cache=True, error_model="numpy")


@_compiled
def needs_central(digits: int) -> bool:
    """Whether forward differences would keep too few digits."""
    return digits < 9


@_compiled
def relative_step(digits: int, central: bool) -> float:
    """The step, relative to the input, that balances truncation against noise."""
    return 0.5 * 10.0 ** (-digits / 3) if central else 6 * 10.0 ** (-digits / 2)


_PLAIN_STEP = relative_step.py_func(FULL_DIGITS, False)


@_compiled
def first_steps(x: np.ndarray, relative: float) -> np.ndarray:
    """Steps in proportion to each input, pointing away from zero."""
    steps = np.empty(x.shape)
    for j in range(x.shape[0]):
        below, above = False, False
        for e in range(x.shape[1]):
            below, above = below | (x[j, e] <= 0), above | (x[j, e] >= 0)
        # For an input that takes both signs, being near zero says nothing about its scale.
        floor = 0.1 * np.abs(x[j]).max() if below and above else 0.0
        for e in range(x.shape[1]):
            scale = max(abs(x[j, e]), floor)
            step = relative * (scale if scale > 1e-290 else 1.0)
            steps[j, e] = -step if x[j, e] < 0 else step
    return steps


@_compiled
def stencil(
    x: np.ndarray, steps: np.ndarray, limits: np.ndarray, central: bool, base: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The points to run, shape (inputs, runs), and the experiment of each.

    The points ``x`` come first if ``base``; then one for each step, or two if ``central``.
    """
    inputs, experiments = x.shape
    start = experiments if base else 0
    size = start + np.count_nonzero(steps) * (2 if central else 1)
    points, rows = np.empty((inputs, size)), np.empty(size, np.int64)
    for e in range(start):
        rows[e] = e
    run = start
    for j in range(inputs):
        for e in range(experiments):
            if steps[j, e] != 0:
                rows[run] = e
                run += 1
                if central:
                    rows[run] = e
                    run += 1
    for j in range(inputs):
        for run in range(size):
            points[j, run] = x[j, rows[run]]
    run = start
    for j in range(inputs):
        lower, upper = limits[j, 0], limits[j, 1]
        for e in range(experiments):
            at, step = x[j, e], steps[j, e]
            if step == 0:
                continue
            if central and abs(step) < min(abs(at), at - lower, upper - at):
                points[j, run], points[j, run + 1] = at + step, at - step
                run += 2
                continue
            # One-sided: zero may be an edge that the user has not declared.
            reach = 2 * step if central else step
            if not lower <= at + reach <= upper:
                room = upper - at if upper - at > at - lower else lower - at
                reach = np.sign(room) * min(abs(reach), abs(room) / 2)
            if central:
                points[j, run] = at + reach / 2
                run += 1
            points[j, run] = at + reach
            run += 1
    return points, rows


@_compiled
def quotients(
    x: np.ndarray,
    steps: np.ndarray,
    points: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
    base: np.ndarray,
    jacobian: np.ndarray,
    digits: int,
    central: bool,
) -> int:
    """Fill ``jacobian`` (outputs, inputs) from the ``values`` at a stencil's ``points``.

    ``base`` holds the outputs at ``x``. ``steps`` is overwritten with better steps for the
    differences that failed, drowned in rounding or reached too far; their number is returned.
    """
    sides = 2 if central else 1
    run, place = points.shape[1], len(values)  # backwards, so that base runs need no skipping
    noise, relative = 10.0**-digits, relative_step(digits, central)
    audible = noise**_AUDIBLE
    unfinished = 0
    for j in range(x.shape[0] - 1, -1, -1):
        for e in range(x.shape[1] - 1, -1, -1):
            if steps[j, e] == 0:
                continue
            start, size = offsets[e], offsets[e + 1] - offsets[e]
            run, place = run - sides, place - sides * size
            at, asked, steps[j, e] = x[j, e], steps[j, e], 0.0
            if size == 0 or np.isnan(base[start]):
                continue
            near, far = place, place + (sides - 1) * size
            a, b = points[j, run] - at, points[j, run + sides - 1] - at
            if np.isnan(values[near]) or a == 0:
                near, a = far, b
            if np.isnan(values[far]):
                far, b = near, a
            if np.isnan(values[near]) or a == 0:
                if (asked < 0) == (at < 0) and a * asked > 0:
                    steps[j, e] = -asked
                    unfinished += 1
                continue
            # The slope at x of the parabola through the three points, or of the line through two.
            weight_a = 1 / a if a == b else b / (a * (b - a))
            weight_b = 0.0 if a == b else -a / (b * (b - a))
            level, change, bend, heard = 0.0, 0.0, 0.0, False
            for i in range(size):
                rise = values[near + i] - base[start + i]
                slope = weight_a * rise
                if central:
                    other = values[far + i] - base[start + i]
                    slope += weight_b * other
                    bend = max(bend, abs(rise - other * a / b))
                jacobian[start + i, j] = slope
                level, change = max(level, abs(base[start + i])), max(change, abs(rise))
                heard |= abs(rise) > audible * abs(base[start + i])
            step = better = abs(a)
            if not heard:
                # Either the input is near zero for its scale, or it has little effect. Trying a
                # scale of one tells them apart; only at zero itself is there nothing to go by.
                growth = relative * level / change if change > 0 else (1e4 if at == 0 else np.inf)
                better = step * growth
                if at != 0:
                    better = max(step, min(better, relative * max(abs(at), 1.0)))
            elif central and bend > max(0.1 * change, 30 * noise * level):
                better = step * 0.02 * max(change / bend, 1.0)
            elif change > _STEEP * relative * level > 0:
                better = min(step, max(step * 100 * relative * level / change, 1e-11 * abs(at)))
            if not step / 3 < better < 3 * step:
                steps[j, e] = np.sign(asked) * better
                unfinished += 1
    return unfinished


@_compiled
def plain_stencil(x: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """``stencil``'s points for a first try at full precision; none if one is out of limits."""
    inputs, experiments = x.shape
    steps, inside = first_steps(x, _PLAIN_STEP), True
    points = np.empty((inputs, (inputs + 1) * experiments))
    for j in range(inputs):
        at, step, lower, upper = x[j], steps[j], limits[j, 0], limits[j, 1]
        for block in range(inputs + 1):
            part, moves = points[j, block * experiments :], 1.0 * (block == j + 1)
            for e in range(experiments):
                part[e] = at[e] + moves * step[e]
                inside &= (part[e] >= lower) & (part[e] <= upper) & (abs(part[e]) < np.inf)
    return points if inside else points[:0]


@_compiled
def plain_quotients(points: np.ndarray, values: np.ndarray, jacobian: np.ndarray) -> bool:
    """``quotients`` for ``plain_stencil``; False if a run failed or a step may need another try."""
    inputs = len(points)
    experiments = points.shape[1] // (inputs + 1)
    size, settled = np.uintp(len(jacobian) // experiments), True
    slopes, audible = jacobian.ravel(), 10.0 ** (-FULL_DIGITS * _AUDIBLE)
    for j in range(inputs):
        at, to = points[j], points[j, (j + 1) * experiments :]
        moved = values[(j + 1) * len(jacobian) :]
        for e in range(experiments):
            weight, level, change, total = 1 / (to[e] - at[e]), 0.0, 0.0, 0.0
            for i in range(np.uintp(e) * size, np.uintp(e + 1) * size):
                rise = moved[i] - values[i]
                slopes[i * np.uintp(inputs) + np.uintp(j)] = weight * rise
                level, change = max(level, abs(values[i])), max(change, abs(rise))
                total += rise
            heard = (change > audible * level) | (abs(at[e]) >= 1)
            settled &= heard & (change <= _STEEP * _PLAIN_STEP * level) & (abs(total) < np.inf)
    return settled


def resolution(x: np.ndarray, rounded: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """For inputs that are ``rounded`` on their way in, steps just long enough to be noticed.

    ``rounded`` takes and returns an array of the shape of ``x``.
    """
    seen, steps = rounded(x), np.abs(first_steps(x, 1e-15))
    low, high = np.zeros(x.shape), np.full(x.shape, 1024.0)
    for _ in range(10):  # bisection for the number of doublings
        middle = (low + high) / 2
        with np.errstate(over="ignore"):
            moves = rounded(seen + np.copysign(steps * 2**middle, x)) != seen
        low, high = np.where(moves, low, middle), np.where(moves, middle, high)
    # From a rounded value half a unit is enough; from any other it takes a whole one.
    return steps * 2 ** (high + 1)


def measure_digits(values: np.ndarray) -> int | None:
    """The trustworthy digits in outputs along a short line, shape (len(PROBE_OFFSETS), outputs).

    What a cubic does not explain is noise (Moré and Wild 2011). Returns None if the line was
    too short for the outputs to change.
    """
    moving = (np.diff(values, axis=0) != 0).sum(axis=0) >= len(values) - 2
    if not moving.any():
        return None
    scaled = values[:, moving] / np.abs(values[:, moving]).max(axis=0)
    scaled -= scaled[0]
    basis = np.linalg.qr(np.vander(PROBE_OFFSETS, 4))[0]
    noise = np.quantile(np.abs(scaled - basis @ (basis.T @ scaled)).max(axis=0), 0.75)
    return FULL_DIGITS if noise < 1e-13 else max(int(-np.log10(noise)), 2)
