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
from scipy import special

from .elementary import exp, log
from .line_pieces import PIECE, at, cut, most_pieces
from .windows import LAGRANGE, WIDTH

#: The normal scores that a line spans, on either side of zero.
REACH = 5.0
_MARGIN = 1e-10  # simulators are often singular at the very ends of an input's range
_NOTHING = -1e300  # the level of a root that does not count

#: Roots are worked on in blocks, in loops that the compiler vectorises. A block is one flat array
#: of rows at constant offsets, which proves to it that they do not overlap. After the rows of the
#: coefficients come: the target, the root and its bracket, the derivatives there, the logarithms
#: of a Beta's two factors and of the root's whole term, and the term's share of the density.
_BLOCK = 136
_TARGET, _ROOT, _BELOW, _ABOVE, _SLOPE, _BEND, _LEFT, _RIGHT, _LEVEL, _SHARE, _ORIGIN, _END = range(
    WIDTH * _BLOCK, (WIDTH + 12) * _BLOCK, _BLOCK
)
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})


def nodes(count: int, bounded: bool = False) -> np.ndarray:
    """Where a line is evaluated: at normal scores, or at fractions of a bounded range."""
    lower, upper = _span(bounded)
    return np.linspace(lower, upper, count)


def log_density(
    lines: np.ndarray, y: np.ndarray, shapes: np.ndarray, log_weights: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """The log-density of each observation.

    Examples
    --------
    >>> square = nodes(8)[None, None] ** 2
    >>> logp = log_density(square, np.ones(1), np.empty((1, 0)), np.zeros(1), np.array([0]))
    >>> np.exp(logp).round(4)  # chi-squared with one degree of freedom
    array([0.242])
    """
    logp = _sweep(lines, y, shapes, log_weights, group, np.empty(0), np.empty(0))[0]
    if not shapes.size:
        return logp
    if lines.shape[1] > 1 and len(missed := np.flatnonzero(logp == -np.inf)):
        logp[missed] = _beyond(lines, y[missed], group[missed])[0]
    return logp - _log_beta(shapes)[group]


def pullback(
    lines: np.ndarray,
    y: np.ndarray,
    shapes: np.ndarray,
    log_weights: np.ndarray,
    group: np.ndarray,
    logp: np.ndarray,
    cotangent: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradient of ``cotangent @ logp`` in the lines, the observations and the shapes."""
    logp = logp + _log_beta(shapes)[group] if shapes.size else logp
    possible = logp > -np.inf
    logp, cotangent = np.where(possible, logp, 0.0), np.where(possible, cotangent, 0.0)
    found, lines_bar, y_bar, shapes_bar = _sweep(
        lines, y, shapes, log_weights, group, logp, cotangent
    )
    if shapes.size:
        rates = special.psi(shapes.sum(axis=1, keepdims=True)) - special.psi(shapes)
        pull = np.bincount(group, cotangent, len(shapes))[:, None]
        shapes_bar += pull * np.where(pull != 0, rates, 0.0)
        if len(missed := np.flatnonzero(possible & (found == -np.inf))):
            _, places, slopes = _beyond(lines, y[missed], group[missed])
            np.add.at(lines_bar.reshape(-1), places, slopes * cotangent[missed])
            y_bar[missed] = -slopes.sum(axis=0) * cotangent[missed]
    return lines_bar, y_bar, shapes_bar


def _log_beta(shapes: np.ndarray) -> np.ndarray:
    return special.betaln(*np.where(shapes > 0, shapes, np.nan).T)


@np.errstate(all="ignore")
def _beyond(lines: np.ndarray, y: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, ...]:
    """A negligible log-density for observations that lines of finite length do not reach.

    Further lines might reach them. Unlike zero, it lets a chain start there and find its way in.
    Also returns the flat places (2, observations) of the lowest and highest node, and its slopes.
    """
    flat = lines.reshape(len(lines), -1)
    extremes = [np.where(np.isnan(flat), np.inf, sign * flat).argmin(axis=1) for sign in (1, -1)]
    places = np.array(extremes)[:, group] + group * flat.shape[1]
    low, high = flat.take(places)
    width = high - low
    gap = np.maximum(y - high, low - y) / width
    logp = np.where((gap > 0) & (width > 0), -50 - 100 * gap - np.log(width), -np.inf)
    widening = (100 * gap - 1) / width
    slopes = [-widening - 100 * (y < low) / width, widening + 100 * (y > high) / width]
    return logp, places, np.array(slopes)


@numba.njit(cache=True)
def _span(bounded: bool) -> tuple[float, float]:
    return (_MARGIN, 1 - _MARGIN) if bounded else (-REACH, REACH)


@_kernel
def _sweep(
    lines: np.ndarray,
    y: np.ndarray,
    shapes: np.ndarray,
    log_weights: np.ndarray,
    group: np.ndarray,
    logp: np.ndarray,
    cotangent: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Visit every root: to add up the density, and if that is given, to pull a cotangent back."""
    groups, count, size = lines.shape
    bounded, pulling = shapes.shape[1] > 0, len(logp) > 0
    lower, upper = _span(bounded)
    spacing = (upper - lower) / (size - 1)
    order, bounds = _sort(y, group, groups)
    ordered, peak, total = np.empty(len(order)), np.empty(len(y)), np.zeros(len(y))
    for j, i in enumerate(order):
        ordered[j] = y[i]
    for i in range(len(y)):
        peak[i] = logp[i] if pulling else _NOTHING
    lines_bar, y_bar, shapes_bar = np.zeros(lines.shape), np.zeros(len(y)), np.zeros(shapes.shape)
    pieces, block = np.empty(_BLOCK + most_pieces(size), PIECE), np.empty(_END)
    source, owner = np.empty(_BLOCK, np.uint64), np.empty(_BLOCK, np.uint64)

    for g in range(groups):
        targets, owners = ordered[bounds[g] : bounds[g + 1]], order[bounds[g] : bounds[g + 1]]
        alpha, beta = (shapes[g, 0] - 1, shapes[g, 1] - 1) if bounded else (0.0, 0.0)
        k = p = filled = 0 * g  # not a literal, for which numba would compile the callees again
        while k < count or p < filled:
            if p == filled:
                (filled, k), p = cut(lines[g], k, targets, bounded, pieces), 0
            n, p = _load(pieces, p, filled, targets, owners, log_weights, block, source, owner)
            _solve(block, n)
            _weigh(block, n, lower, spacing, alpha, beta, bounded)
            for r in range(0 if pulling else n):
                i, level = owner[r], block[_LEVEL + r]
                if level > peak[i]:
                    total[i], peak[i] = total[i] * exp(peak[i] - level), level
            for r in range(n):
                block[_SHARE + r] = block[_LEVEL + r] - peak[owner[r]]
            for r in range(n):
                block[_SHARE + r] = exp(block[_SHARE + r]) if block[_LEVEL + r] > _NOTHING else 0.0
            for r in range(n):
                total[owner[r]] += block[_SHARE + r]
            if not pulling:
                continue
            for r in range(n):
                block[_SHARE + r] *= cotangent[owner[r]]
            left, right = _differentiate(block, n, lower, spacing, alpha, beta, bounded)
            if bounded:
                shapes_bar[g, 0] += left
                shapes_bar[g, 1] += right
            _scatter(block, n, pieces, source, owner, lines_bar[g], y_bar)
    for i in range(len(y)):
        peak[i] += np.log(total[i])
    return peak, lines_bar, y_bar, shapes_bar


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


@_kernel
def _load(
    pieces: np.ndarray,
    p: int,
    filled: int,
    targets: np.ndarray,
    owners: np.ndarray,
    log_weights: np.ndarray,
    block: np.ndarray,
    source: np.ndarray,
    owner: np.ndarray,
) -> tuple[int, int]:
    """Move targets from the pieces into a block, each with a first guess at its root.

    Returns their number, and the first piece that has targets left.
    """
    n = 0
    while p < filled and n < _BLOCK:
        piece = pieces[p]
        c, below, above = _coefficients(piece.coefficients, 0, 1), piece.below, piece.above
        if np.isinf(above - below):
            base, low, rate = 0.0, c[0], 1 / c[1]
        else:
            base, low, rate = below, piece.low, (above - below) / (piece.high - piece.low)
        origin, log_weight, begin = piece.origin, log_weights[piece.line], piece.begin
        stop = min(piece.end, begin + _BLOCK - n)
        for j in range(begin, stop):
            r, target = (n + j - begin) & 0xFFFF, targets[np.uint64(j)]  # r is plainly not negative
            for power in range(WIDTH):
                block[power * _BLOCK + r] = c[power]
            block[_TARGET + r], block[_ROOT + r] = target, base + (target - low) * rate
            block[_BELOW + r], block[_ABOVE + r] = below, above
            block[_ORIGIN + r], block[_LEVEL + r] = origin, log_weight
            source[r], owner[r] = p, owners[np.uint64(j)]
        n, piece.begin = n + stop - begin, stop
        p += stop == piece.end
    return n, p


@_kernel
def _solve(block: np.ndarray, n: int) -> None:
    """The roots, and the first two derivatives there. The slope is 0 where there is no root."""
    # Two unguarded steps, in loops without branches, settle nearly every root.
    for _ in range(2):
        for r in range(n):
            value, slope, bend = at(_coefficients(block, r, _BLOCK), block[_ROOT + r])
            block[_ROOT + r] += _halley(value - block[_TARGET + r], slope, bend)
    for r in range(n):
        s = block[_ROOT + r]
        value, slope, bend = at(_coefficients(block, r, _BLOCK), s)
        step = (block[_TARGET + r] - value) / slope
        s += step
        settled = (abs(step) <= 1e-6) & ((s - block[_BELOW + r]) * (block[_ABOVE + r] - s) > 0)
        block[_ROOT + r], block[_BEND + r] = s, bend
        block[_SLOPE + r] = slope + step * bend if settled else 0.0
    for r in range(n):
        if block[_SLOPE + r] == 0:
            ends, c = (block[_BELOW + r], block[_ABOVE + r]), _coefficients(block, r, _BLOCK)
            found = _bracketed(c, block[_TARGET + r], block[_ROOT + r], ends[0], ends[1])
            block[_ROOT + r], block[_SLOPE + r], block[_BEND + r] = found


@_kernel
def _bracketed(
    c: tuple[float, ...], target: float, s: float, below: float, above: float
) -> tuple[float, float, float]:
    if np.isinf(above - below):
        return (target - c[0]) / c[1], c[1], 0.0
    first, last = min(below, above), max(below, above)
    for _ in range(60):
        if not (s - below) * (above - s) >= 0:
            s = (below + above) / 2
        value, slope, bend = at(c, s)
        miss = value - target
        if abs(miss) <= 1e-6 * abs(slope):
            s, slope = s - miss / slope, slope - miss / slope * bend
            break
        below, above = (s, above) if miss < 0 else (below, s)
        s += _halley(miss, slope, bend) or np.nan
    return (min(max(s, first), last), slope, bend) if np.isfinite(s) else (first, 0.0, 0.0)


@_kernel
def _weigh(
    block: np.ndarray,
    n: int,
    lower: float,
    spacing: float,
    alpha: float,
    beta: float,
    bounded: bool,
) -> None:
    """Add the logarithm of f(t) / |g'(t)| to each root's level."""
    for r in range(n if bounded else 0):
        t = lower + spacing * (block[_ORIGIN + r] + block[_ROOT + r])
        block[_LEFT + r], block[_RIGHT + r] = log(t), log(1 - t)
    for r in range(n):
        t, slope = lower + spacing * (block[_ORIGIN + r] + block[_ROOT + r]), abs(block[_SLOPE + r])
        normal = -0.5 * (t * t + math.log(2 * math.pi))
        density = alpha * block[_LEFT + r] + beta * block[_RIGHT + r] if bounded else normal
        level = block[_LEVEL + r] + density - log(slope * (1 / spacing))
        block[_LEVEL + r] = level if (slope > 0) & (level > _NOTHING) else _NOTHING


@_kernel
def _differentiate(
    block: np.ndarray,
    n: int,
    lower: float,
    spacing: float,
    alpha: float,
    beta: float,
    bounded: bool,
) -> tuple[float, float]:
    """Put the gradients of the shares in the target and in the slope into the rows of those.

    Returns their sums' gradient in the shapes.
    """
    for r in range(n):
        t = lower + spacing * (block[_ORIGIN + r] + block[_ROOT + r])
        score = (alpha * (1 - t) - beta * t) / (t * (1 - t)) if bounded else -t
        share, inverse = block[_SHARE + r], 1 / block[_SLOPE + r]
        shift = share * inverse * (score * spacing - block[_BEND + r] * inverse)
        block[_TARGET + r], block[_SLOPE + r] = (shift, -share * inverse) if share else (0.0, 0.0)
    left = right = 0.0
    for r in range(n if bounded else 0):
        left += block[_SHARE + r] * block[_LEFT + r]
        right += block[_SHARE + r] * block[_RIGHT + r]
    return left, right


@_kernel
def _scatter(
    block: np.ndarray,
    n: int,
    pieces: np.ndarray,
    source: np.ndarray,
    owner: np.ndarray,
    lines_bar: np.ndarray,
    y_bar: np.ndarray,
) -> None:
    """Pass the gradients on to the coefficients, in their rows, and from there to the nodes."""
    for r in range(n):
        s, monomial, derivative = block[_ROOT + r], 1.0, 0.0
        for power in range(WIDTH):
            block[power * _BLOCK + r] = (
                block[_SLOPE + r] * derivative - block[_TARGET + r] * monomial
            )
            derivative, monomial = (power + 1) * monomial, monomial * s
    c = zero = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    for r in range(n):
        y_bar[owner[r]] += block[_TARGET + r]
        d = _coefficients(block, r, _BLOCK)
        c = (c[0] + d[0], c[1] + d[1], c[2] + d[2], c[3] + d[3],
             c[4] + d[4], c[5] + d[5], c[6] + d[6], c[7] + d[7])  # fmt: skip
        if r == n - 1 or source[r + 1] != source[r]:
            piece = pieces[source[r]]
            for node in range(piece.width):
                w = LAGRANGE[piece.width, piece.origin - piece.start + 1, :, node]
                curved = w[2] * c[2] + w[3] * c[3] + w[4] * c[4] + w[5] * c[5] + w[6] * c[6]
                curved = curved + w[7] * c[7] if piece.terms > 2 else 0.0
                lines_bar[piece.line, piece.start + node] += w[0] * c[0] + w[1] * c[1] + curved
            c = zero


@numba.njit(cache=True, inline="always")
def _halley(miss: float, slope: float, bend: float) -> float:
    return -miss * slope / (slope * slope - miss * bend / 2)


@numba.njit(cache=True, inline="always")
def _coefficients(x: np.ndarray, i: int, step: int) -> tuple[float, ...]:
    """Every so many elements, as a tuple."""
    return (x[i], x[i + step], x[i + 2 * step], x[i + 3 * step],
            x[i + 4 * step], x[i + 5 * step], x[i + 6 * step], x[i + 7 * step])  # fmt: skip
