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
#: A monotone piece of a line is a row of floats: its polynomial's coefficients; its ends, and the
#: values there, the lower first; the first target it meets and the first beyond it; the node that
#: the polynomial starts from; the first node and the width of its window; its number of terms.
_PIECE = WIDTH + 10
_MARGIN = 1e-10  # simulators are often singular at the very ends of an input's range


def nodes(count: int, bounded: bool = False) -> np.ndarray:
    """Where a line is evaluated: at normal scores, or at fractions of a bounded range."""
    lower, upper = _span(bounded)
    return np.linspace(lower, upper, count)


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
    pieces, c_bar = np.empty((2 * size + 4, _PIECE)), np.empty(WIDTH)
    roots, slopes, bends = np.empty(len(y)), np.empty(len(y)), np.empty(len(y))

    for g in range(groups):
        targets, owners = ordered[bounds[g] : bounds[g + 1]], order[bounds[g] : bounds[g + 1]]
        alpha, beta = (shapes[g, 0] - 1, shapes[g, 1] - 1) if bounded else (0.0, 0.0)
        for k in range(count):
            for p in range(_monotone_pieces(lines[g, k], targets, overhang, bounded, pieces)):
                begin, end, origin, start, width, terms = _place(pieces, p)
                _solve(pieces, p, targets, roots, slopes, bends)
                for power in range(WIDTH):
                    c_bar[power] = 0.0
                for j in range(begin, end):
                    i, s, slope = owners[j], roots[j], slopes[j]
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
                        if level > peak[i] + 30:  # the sum is rescaled only when it must be
                            total[i], peak[i] = total[i] * math.exp(peak[i] - level), level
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
                        for power in range(WIDTH):
                            c_bar[power] -= shift * monomial + tilt * derivative
                            derivative, monomial = (power + 1) * monomial, monomial * s
                for power in range(terms if pulling else 0):
                    for node in range(width):
                        weight = LAGRANGE[width, origin - start + 1, power, node]
                        lines_bar[g, k, start + node] += weight * c_bar[power]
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


@numba.njit(cache=True, error_model="numpy", fastmath={"contract", "reassoc"})
def _monotone_pieces(
    line: np.ndarray, targets: np.ndarray, overhang: float, bounded: bool, pieces: np.ndarray
) -> int:
    """Cut a line at its nodes and folds; list the pieces that meet a target, and count them."""
    size, n, last = len(line), 0, -1
    while last < size - 1:
        first, last = _next_stretch(line, last + 1)
        width = min(last + 1 - first, WIDTH)
        for cell in range(first - 1, last + 1 if width > 1 else -1):
            tail = cell == -1 or cell == size - 1
            if tail and bounded:
                continue
            if first < cell < last - 1:  # most cells are plainly monotone, and many are empty
                before, v0, v1, after = line[cell - 1], line[cell], line[cell + 1], line[cell + 2]
                plain = (before < v0 < v1 < after) or (before > v0 > v1 > after)
                if plain and _rank(targets, v0) == _rank(targets, v1):
                    continue
            origin, terms = max(cell, 0), 2 if tail else width
            start = window_start(origin, width, first, last)
            for power in range(WIDTH):
                total = 0.0
                for node in range(width if power < terms else 0):
                    total += LAGRANGE[width, origin - start + 1, power, node] * line[start + node]
                pieces[n, power] = total
            c = _coefficients(pieces, n)
            if tail:
                s0, s1 = 0.0, -np.inf if cell < 0 else np.inf
                v0, v1 = line[origin], c[1] * s1
                turn, extreme = s1, v1
            else:
                s0, s1 = 1 - overhang if cell < first else 0.0, overhang if cell == last else 1.0
                (v0, rising, _), (v1, ending, _) = _at(c, s0), _at(c, s1)
                # Neighbouring cells must agree on the node between them to the last bit.
                v0, v1 = v0 if cell < first else line[cell], v1 if cell == last else line[cell + 1]
                turn, extreme, low = s1, v1, s0
                for _ in range(40 if rising * ending < 0 else 0):
                    middle = (low + turn) / 2
                    value, slope, _ = _at(c, middle)
                    low, turn = (middle, turn) if slope * rising > 0 else (low, middle)
                    extreme = value
            for a, b, va, vb in ((s0, turn, v0, extreme), (turn, s1, extreme, v1)):
                if va > vb:
                    a, b, va, vb = b, a, vb, va
                begin, end = (_rank(targets, va), _rank(targets, vb)) if va < vb else (0, 0)
                if begin < end:
                    for power in range(WIDTH):
                        pieces[n, power] = c[power]
                    place = (
                        begin + 0.0,
                        end + 0.0,
                        origin + 0.0,
                        start + 0.0,
                        width + 0.0,
                        terms + 0.0,
                    )
                    for column, entry in enumerate((a, b, va, vb, *place)):
                        pieces[n, WIDTH + column] = entry
                    n += 1
    return n


@numba.njit(cache=True, error_model="numpy", fastmath={"contract"})
def _solve(
    pieces: np.ndarray,
    p: int,
    targets: np.ndarray,
    roots: np.ndarray,
    slopes: np.ndarray,
    bends: np.ndarray,
) -> None:
    """The root of each target that a piece meets, and the first two derivatives there."""
    c, (begin, end, _, _, _, _) = _coefficients(pieces, p), _place(pieces, p)
    a, b = pieces[p, WIDTH], pieces[p, WIDTH + 1]
    va, vb = pieces[p, WIDTH + 2], pieces[p, WIDTH + 3]
    if np.isinf(a - b):
        for j in range(begin, end):
            roots[j], slopes[j], bends[j] = (targets[j] - c[0]) / c[1], c[1], 0.0
        return
    # The first guess is on the parabola that the inverse has through the ends and the middle.
    rate, half = (b - a) / (vb - va), _at(c, (a + b) / 2)[0]
    sag = ((b - a) / 2 - rate * (half - va)) / ((half - va) * (vb - half))
    sag = sag if abs(sag * (vb - va)) < abs(rate) else 0.0
    # One unguarded step, in a loop without branches, settles nearly every root.
    for j in range(begin, end):
        s = a + (targets[j] - va) * (rate + sag * (vb - targets[j]))
        value, slope, bend = _at(c, s)
        roots[j] = s + _halley(value - targets[j], slope, bend)
    for j in range(begin, end):
        s, below, above = roots[j], a, b
        for _ in range(60):
            if not (s - below) * (above - s) >= 0:
                s = (below + above) / 2
            value, slope, bend = _at(c, s)
            miss = value - targets[j]
            if abs(miss) <= 1e-6 * abs(slope):
                s, slope = s - miss / slope, slope - miss / slope * bend
                break
            below, above = (s, above) if miss < 0 else (below, s)
            s += _halley(miss, slope, bend) or np.nan
        inside = min(max(s, min(a, b)), max(a, b))
        roots[j], slopes[j], bends[j] = inside, slope if np.isfinite(s) else 0.0, bend


@numba.njit(cache=True, inline="always")
def _halley(miss: float, slope: float, bend: float) -> float:
    return -miss * slope / (slope * slope - miss * bend / 2)


@numba.njit(cache=True, fastmath={"contract"})
def _at(c: tuple[float, ...], s: float) -> tuple[float, float, float]:
    """A polynomial and its first two derivatives."""
    value, slope, bend = c[WIDTH - 1], 0.0, 0.0
    for power in range(WIDTH - 2, -1, -1):
        bend = bend * s + slope
        slope = slope * s + value
        value = value * s + c[power]
    return value, slope, 2 * bend


@numba.njit(cache=True, inline="always")
def _coefficients(pieces: np.ndarray, p: int) -> tuple[float, ...]:
    """As a tuple, which stays in registers."""
    c = pieces[p]
    return c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]


@numba.njit(cache=True, inline="always")
def _place(pieces: np.ndarray, p: int) -> tuple[int, ...]:
    x = pieces[p, WIDTH + 4 :]
    return int(x[0]), int(x[1]), int(x[2]), int(x[3]), int(x[4]), int(x[5])


@numba.njit(cache=True, inline="always")
def _rank(targets: np.ndarray, value: float) -> int:
    """How many targets lie below a value; `np.searchsorted` is slowed by its care for NaN."""
    low, length = 0, len(targets)
    while length > 1:
        half = length // 2
        low, length = low + half * (targets[low + half - 1] < value), length - half
    return low + (length > 0 and targets[low] < value)
