"""The density of a scalar output as a sum over roots, and its gradient.

Along a line g(t) through the inputs, the output has the density sum f(t) / |g'(t)| over the
solutions of g(t) = y. ``lines`` has shape (groups, lines, nodes) and holds g at `nodes`, with NaN
for failed runs. Observation ``i`` averages the lines of ``group[i]``.

``shapes`` sets the density f. With shape (groups, 0) it is standard normal, and g continues
straight beyond its ends. With shape (groups, 2) it is Beta(alpha, beta).
"""

import math

import numba
import numpy as np

from .windows import LAGRANGE, WIDTH, window_start

#: The normal scores that a line spans, on either side of zero.
REACH = 5.0
_MARGIN = 1e-10  # simulators are often singular at the very ends of an input's range


def nodes(count: int, bounded: bool = False) -> np.ndarray:
    """Where a line is evaluated: at normal scores, or at fractions of a bounded range."""
    return np.linspace(*_span(bounded), count)


def log_density(
    lines: np.ndarray, y: np.ndarray, shapes: np.ndarray, log_weights: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """The log-density of each observation, without the normalising constant of a Beta.

    Examples
    --------
    >>> square = nodes(8)[None, None] ** 2
    >>> logp = log_density(square, np.ones(1), np.empty((1, 0)), np.zeros(1), np.array([0]))
    >>> np.exp(logp).round(4)  # chi-squared with one degree of freedom
    array([0.242])
    """
    return _sweep(lines, y, shapes, log_weights, group, np.empty(0), np.empty(0))[0]


def pullback(*arguments: np.ndarray) -> tuple[np.ndarray, ...]:
    """The gradient of ``cotangent @ logp`` in the lines, the observations and the shapes.

    The arguments are those of `log_density`, then ``logp`` and ``cotangent``.
    """
    return _sweep(*arguments)[1:]


@numba.njit(cache=True)
def _span(bounded: bool) -> tuple[float, float]:
    return (_MARGIN, 1 - _MARGIN) if bounded else (-REACH, REACH)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _sweep(
    lines: np.ndarray,
    y: np.ndarray,
    shapes: np.ndarray,
    log_weights: np.ndarray,
    group: np.ndarray,
    logp: np.ndarray,
    cotangent: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Visit every root: to add up the density, or if that is given, to pull a cotangent back."""
    groups, count, size = lines.shape
    bounded, pulling = shapes.shape[1] > 0, len(logp) > 0
    lower, upper = _span(bounded)
    spacing = (upper - lower) / (size - 1)
    # A failure starts somewhere inside a cell. Many lines each take half of that cell. A single
    # line takes all of it, since whatever was observed came from the side that works.
    overhang = 1.0 if count == 1 else 0.5

    order, bounds = _sort(y, group, groups)
    ordered = y[order]
    peak, total = np.full(len(y), -1e300), np.zeros(len(y))
    lines_bar, y_bar, shapes_bar = np.zeros(lines.shape), np.zeros(len(y)), np.zeros(shapes.shape)
    c, c_bar = np.zeros(WIDTH), np.zeros(WIDTH)
    room = 2 * len(y)
    found, roots, slopes = np.empty(room, np.int64), np.empty(room), np.empty(room)
    bends = np.empty(room)

    for g in range(groups):
        targets, owners = ordered[bounds[g] : bounds[g + 1]], order[bounds[g] : bounds[g + 1]]
        alpha, beta = (shapes[g, 0] - 1, shapes[g, 1] - 1) if bounded else (0.0, 0.0)
        for k in range(count):
            line, last = lines[g, k], -1
            while last < size - 1:
                first, last = _next_stretch(line, last + 1)
                width = min(last + 1 - first, WIDTH)
                if width < 2:
                    continue
                for cell in range(first - 1, last + 1):
                    tail = cell == -1 or cell == size - 1
                    if tail and bounded:
                        continue
                    origin = max(cell, 0)
                    start = window_start(origin, width, first, last)
                    table, terms = LAGRANGE[width, origin - start + 1], 2 if tail else width
                    for power in range(terms):
                        c[power] = 0.0
                        for node in range(width):
                            c[power] += table[power, node] * line[start + node]
                    if tail:
                        n = _tail_roots(c, cell == -1, targets, found, roots, slopes, bends)
                    else:
                        s0 = 1 - overhang if cell < first else 0.0
                        s1 = overhang if cell == last else 1.0
                        # Neighbouring cells must agree on the node between them to the last bit.
                        v0 = _at(c, terms, s0)[0] if cell < first else line[cell]
                        v1 = _at(c, terms, s1)[0] if cell == last else line[cell + 1]
                        n = _cell_roots(
                            c, terms, s0, s1, v0, v1, targets, found, roots, slopes, bends
                        )
                    for j in range(n):
                        i, s, slope = owners[found[j]], roots[j], slopes[j]
                        if not abs(slope) > 0:
                            continue
                        t = lower + spacing * (origin + s)
                        if bounded:
                            left, right = math.log(t), math.log(1 - t)
                            level = log_weights[k] + alpha * left + beta * right
                        else:
                            left = right = 0.0
                            level = log_weights[k] - 0.5 * (t * t + math.log(2 * math.pi))
                        stretch = spacing / abs(slope)
                        if not pulling:
                            if level > peak[i]:
                                total[i] = total[i] * math.exp(peak[i] - level) + stretch
                                peak[i] = level
                            else:
                                total[i] += math.exp(level - peak[i]) * stretch
                        elif logp[i] > -np.inf:
                            share = cotangent[i] * math.exp(level - logp[i]) * stretch
                            score = alpha / t - beta / (1 - t) if bounded else -t
                            shift = share * (score * spacing - bends[j] / slope) / slope
                            y_bar[i] += shift
                            if bounded:
                                shapes_bar[g, 0] += share * left
                                shapes_bar[g, 1] += share * right
                            monomial, derivative, tilt = 1.0, 0.0, share / slope
                            for power in range(terms):
                                c_bar[power] -= shift * monomial + tilt * derivative
                                derivative = (power + 1) * monomial
                                monomial *= s
                    if pulling and n:
                        for power in range(terms):
                            for node in range(width):
                                lines_bar[g, k, start + node] += table[power, node] * c_bar[power]
                            c_bar[power] = 0.0
    return peak + np.log(total), lines_bar, y_bar, shapes_bar


@numba.njit(cache=True)
def _sort(y: np.ndarray, group: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """The finite observations in order of group and value, and where each group starts."""
    bounds = np.zeros(groups + 2, np.int64)
    for i in range(len(y)):
        bounds[group[i] + 2] += np.isfinite(y[i])
    for g in range(groups):
        bounds[g + 2] += bounds[g + 1]
    order = np.empty(bounds[-1], np.int64)
    for i in np.argsort(y):
        if np.isfinite(y[i]):
            order[bounds[group[i] + 1]] = i
            bounds[group[i] + 1] += 1
    return order, bounds


@numba.njit(cache=True, inline="always")
def _next_stretch(line: np.ndarray, first: int) -> tuple[int, int]:
    """The first and last node of the next stretch without failures."""
    while first < len(line) - 1 and not np.isfinite(line[first]):
        first += 1
    last = first
    while last < len(line) - 1 and np.isfinite(line[last + 1]):
        last += 1
    return first, last


@numba.njit(cache=True, inline="always", fastmath={"contract"})
def _at(c: np.ndarray, terms: int, s: float) -> tuple[float, float, float]:
    """A polynomial and its first two derivatives."""
    value, slope, bend = c[terms - 1], 0.0, 0.0
    for power in range(terms - 2, -1, -1):
        bend = bend * s + slope
        slope = slope * s + value
        value = value * s + c[power]
    return value, slope, 2 * bend


@numba.njit(cache=True, error_model="numpy")
def _tail_roots(
    c: np.ndarray,
    left: bool,
    targets: np.ndarray,
    found: np.ndarray,
    roots: np.ndarray,
    slopes: np.ndarray,
    bends: np.ndarray,
) -> int:
    """The roots on the straight continuation of a line; returns how many there are."""
    cut = np.searchsorted(targets, c[0])
    start, stop = (0, cut) if (c[1] > 0) == left else (cut, len(targets))
    for j in range(stop - start):
        found[j], slopes[j], bends[j] = start + j, c[1], 0.0
        roots[j] = (targets[start + j] - c[0]) / c[1]
    return stop - start


@numba.njit(cache=True, error_model="numpy", fastmath={"contract"})
def _cell_roots(
    c: np.ndarray,
    terms: int,
    s0: float,
    s1: float,
    v0: float,
    v1: float,
    targets: np.ndarray,
    found: np.ndarray,
    roots: np.ndarray,
    slopes: np.ndarray,
    bends: np.ndarray,
) -> int:
    """The roots within one cell, which is split at a fold; returns how many there are."""
    turn, extreme, rising = s1, v1, _at(c, terms, s0)[1]
    if rising * _at(c, terms, s1)[1] < 0:
        low = s0
        for _ in range(40):
            middle = (low + turn) / 2
            low, turn = (middle, turn) if _at(c, terms, middle)[1] * rising > 0 else (low, middle)
        extreme = _at(c, terms, turn)[0]
    n = 0
    for a, b, va, vb in ((s0, turn, v0, extreme), (turn, s1, extreme, v1)):
        if va == vb:
            continue
        if va > vb:
            a, b, va, vb = b, a, vb, va
        # The first guess is on the parabola that the inverse has through the ends and the middle.
        rate, half = (b - a) / (vb - va), _at(c, terms, (a + b) / 2)[0]
        sag = ((b - a) / 2 - rate * (half - va)) / ((half - va) * (vb - half))
        sag = sag if abs(sag * (vb - va)) < abs(rate) else 0.0
        index = np.searchsorted(targets, va)
        while index < len(targets) and targets[index] < vb:
            target, below, above = targets[index], a, b
            s = a + (target - va) * (rate + sag * (vb - target))
            for _ in range(60):  # Halley's method, within a shrinking bracket
                value, slope, bend = _at(c, terms, s)
                miss = value - target
                step = -miss * slope / (slope * slope - miss * bend / 2)
                if abs(step) < 1e-5 and abs(miss) <= 1e-5 * abs(slope):
                    s, slope = s + step, slope + step * bend
                    break
                below, above = (s, above) if miss < 0 else (below, s)
                inside = (s + step - below) * (above - s - step) > 0
                s = s + step if inside else (below + above) / 2
            found[n], roots[n], slopes[n], bends[n] = index, s, slope, bend
            n, index = n + 1, index + 1
    return n
