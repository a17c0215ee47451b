"""Cutting an interpolated line into monotone pieces, and finding the targets that each one meets.

A line holds a function's values at the nodes 0, 1, ..., with NaN for failed runs.
"""

import numba
import numpy as np

from .windows import LAGRANGE, WIDTH, window_start

PIECE = np.dtype(
    [
        # The polynomial, in the distance from the node `origin`, and its number of terms.
        ("coefficients", float, (WIDTH,)),
        ("origin", int),
        ("terms", int),
        # The line, and the window of its nodes that the polynomial passes through.
        ("line", int),
        ("start", int),
        ("width", int),
        # The ends at which the value is lowest and highest, and those values.
        ("below", float),
        ("above", float),
        ("low", float),
        ("high", float),
        # The first target that it meets, and the first beyond it.
        ("begin", int),
        ("end", int),
    ]
)


@numba.njit(cache=True, error_model="numpy", fastmath={"contract"})
def cut(
    lines: np.ndarray, k: int, targets: np.ndarray, bounded: bool, pieces: np.ndarray
) -> tuple[int, int]:
    """Cut lines at their nodes and folds, from line ``k`` on, while ``pieces`` has room.

    Pieces that meet none of the sorted targets are left out. Unless they are ``bounded``, lines
    continue straight beyond their ends. Returns the number of pieces and the next line.
    """
    (count, size), n = lines.shape, 0
    # A failure starts somewhere inside a cell. Many lines each take half of that cell. A single
    # line takes all of it, since whatever was observed came from the side that works.
    overhang = 1.0 if count == 1 else 0.5
    while k < count and n + most_pieces(size) <= len(pieces):
        line, last = lines[k], -1
        while last < size - 1:
            first, last = _next_stretch(line, last + 1)
            width, next_rank = min(last + 1 - first, WIDTH), 0
            for cell in range(first - 1, last + 1 if width > 1 else -1):
                rank, next_rank = next_rank, _rank(targets, line[min(cell + 1, last)])
                tail = cell == -1 or cell == size - 1
                if (tail and bounded) or (rank == next_rank and _is_plain(line, cell, first, last)):
                    continue
                origin, terms = max(cell, 0), 2 if tail else width
                start = window_start(origin, width, first, last)
                c = _polynomial(line, origin, start, width, terms)
                if tail:
                    s0, s1 = 0.0, -np.inf if cell < 0 else np.inf
                    v0, v1 = line[origin], c[1] * s1
                    turn, extreme = s1, v1
                else:
                    s0 = 1 - overhang if cell < first else 0.0
                    s1 = overhang if cell == last else 1.0
                    (v0, rising, _), (v1, ending, _) = at(c, s0), at(c, s1)
                    # Neighbouring cells must agree on the node between them to the last bit.
                    v0 = v0 if cell < first else line[cell]
                    v1 = v1 if cell == last else line[cell + 1]
                    turn, extreme = _fold(c, s0, s1) if rising * ending < 0 else (s1, v1)
                for side in range(1 if turn == s1 else 2):
                    a, b, va, vb = (turn, s1, extreme, v1) if side else (s0, turn, v0, extreme)
                    if turn == s1 and first <= cell < last:
                        begin, end = rank, next_rank
                    else:
                        begin, end = _rank(targets, va), _rank(targets, vb)
                    if va > vb:
                        a, b, va, vb, begin, end = b, a, vb, va, end, begin
                    if va < vb and begin < end:
                        piece, n = pieces[n], n + 1
                        for power in range(WIDTH):
                            piece.coefficients[power] = c[power]
                        piece.origin, piece.terms = origin, terms
                        piece.line, piece.start, piece.width = k, start, width
                        piece.below, piece.above, piece.low, piece.high = a, b, va, vb
                        piece.begin, piece.end = begin, end
        k += 1
    return n, k


@numba.njit(cache=True, inline="always")
def most_pieces(nodes: int) -> int:
    """How many pieces one line can have."""
    return 2 * nodes + 4


@numba.njit(cache=True, fastmath={"contract"})
def at(c: tuple[float, ...], s: float) -> tuple[float, float, float]:
    """A polynomial and its first two derivatives."""
    value, slope, bend = c[WIDTH - 1], 0.0, 0.0
    for power in range(WIDTH - 2, -1, -1):
        bend = bend * s + slope
        slope = slope * s + value
        value = value * s + c[power]
    return value, slope, 2 * bend


@numba.njit(cache=True, inline="always")
def _next_stretch(line: np.ndarray, first: int) -> tuple[int, int]:
    """The first and last node of the next stretch without failures."""
    while first < len(line) - 1 and not np.isfinite(line[first]):
        first += 1
    last = first
    while last < len(line) - 1 and np.isfinite(line[last + 1]):
        last += 1
    return first, last


@numba.njit(cache=True)
def _is_plain(line: np.ndarray, cell: int, first: int, last: int) -> bool:
    """Whether a cell and both its neighbours rise, or all fall."""
    if not first < cell < last - 1:
        return False
    before, v0, v1, after = line[cell - 1], line[cell], line[cell + 1], line[cell + 2]
    return bool((before < v0 < v1 < after) or (before > v0 > v1 > after))


@numba.njit(cache=True, fastmath={"contract"})
def _polynomial(
    line: np.ndarray, origin: int, start: int, width: int, terms: int
) -> tuple[float, ...]:
    """The coefficients as a tuple, which stays in registers."""
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = 0.0
    for node in range(width):
        w, v = LAGRANGE[width, origin - start + 1, :, node], line[start + node]
        c0, c1, c2, c3 = c0 + w[0] * v, c1 + w[1] * v, c2 + w[2] * v, c3 + w[3] * v
        c4, c5, c6, c7 = c4 + w[4] * v, c5 + w[5] * v, c6 + w[6] * v, c7 + w[7] * v
    if terms == 2:
        c2 = c3 = c4 = c5 = c6 = c7 = 0.0
    return c0, c1, c2, c3, c4, c5, c6, c7


@numba.njit(cache=True)
def _fold(c: tuple[float, ...], left: float, right: float) -> tuple[float, float]:
    """Where the slope changes sign, and the value there: by Newton steps inside a bracket."""
    rising, s = at(c, left)[1], (left + right) / 2
    for _ in range(40):
        value, slope, bend = at(c, s)
        if abs(slope) <= 1e-12 * abs(bend):
            break
        left, right = (s, right) if slope * rising > 0 else (left, s)
        s = s - slope / bend if bend else left
        s = s if left < s < right else (left + right) / 2
    return s, value


@numba.njit(cache=True)
def _rank(targets: np.ndarray, value: float) -> int:
    """How many targets lie below a value; `np.searchsorted` is slowed by its care for NaN."""
    low, length = 0, len(targets)
    while length > 1:
        half = length >> 1
        low, length = low + half * (targets[np.uint64(low + half - 1)] < value), length - half
    return low + (length > 0 and targets[low] < value)
