"""The density of a vector output as a sum over roots, and its gradient.

This is `roots` for m outputs: on a sheet g(t) through m standard normal scores, the density is
the sum of f(t) / |det g'(t)| over the solutions of g(t) = y. ``sheets`` has shape
(groups, sheets, nodes**m, m), with the nodes in C order, and ``y`` has shape (observations, m).
"""

import itertools
import math

import numba
import numpy as np

from .roots import REACH
from .windows import LAGRANGE, window_start

_WIDTH = 6


def log_density(
    sheets: np.ndarray, y: np.ndarray, log_weights: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """The log-density of each observation."""
    return _sweep(sheets, y, log_weights, group, np.empty(0), np.empty(0), *_cells(sheets))[0]


def pullback(sheets: np.ndarray, *arguments: np.ndarray) -> tuple[np.ndarray, ...]:
    """The gradient of ``cotangent @ logp`` in the sheets and the observations.

    The arguments are those of `log_density`, then ``logp`` and ``cotangent``.
    """
    return _sweep(sheets, *arguments, *_cells(sheets))[1:]


def _cells(sheets: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each cell of the grid: its centre, a box around its image, and its orientation."""
    groups, count, size, m = sheets.shape
    side = round(size ** (1 / m))
    grid = sheets.reshape(groups, count, *[side] * m, m)
    offsets = np.array(list(itertools.product((0, 1), repeat=m)))
    corners = np.stack([grid[:, :, *(slice(o, side - 1 + o) for o in row)] for row in offsets])
    corners = corners.reshape(len(offsets), groups, count, -1, m)
    low, high = np.fmin.reduce(corners), np.fmax.reduce(corners)
    margin = (high - low) / 2  # a curved cell bulges beyond its corners
    with np.errstate(all="ignore"):
        volumes = np.linalg.det(np.tensordot(corners, offsets - 0.5, (0, 0)))
    centres = np.indices([side - 1] * m).reshape(m, -1).T + 0.5
    return np.ascontiguousarray(centres), low - margin, high + margin, volumes


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _sweep(
    sheets: np.ndarray,
    y: np.ndarray,
    log_weights: np.ndarray,
    group: np.ndarray,
    logp: np.ndarray,
    cotangent: np.ndarray,
    centres: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    volumes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Visit every root: to add up the density, or if that is given, to pull a cotangent back."""
    _, count, size, m = sheets.shape
    side, cells = round(size ** (1 / m)), len(centres)
    spacing = 2 * REACH / (side - 1)
    result, sheets_bar, y_bar = np.full(len(y), -np.inf), np.zeros(sheets.shape), np.zeros(y.shape)
    roots, signs = np.empty((cells + 1, m)), np.empty(cells + 1)
    inverse, weights = np.empty((m, m)), np.empty((_WIDTH**m, (m + 1) ** 2))
    places, basis, miss = np.empty(_WIDTH**m, np.int64), np.empty((m, 3, _WIDTH)), np.empty(m)
    for i in range(len(y)):
        g = group[i]
        for k in range(count):
            sheet, n = sheets[g, k], 0
            for cell in range(cells + 1):
                if cell == cells:  # a last try from the middle finds a root beyond the grid
                    if n:
                        break
                    roots[n] = (side - 1) / 2
                elif not _within(y[i], low[g, k, cell], high[g, k, cell]) or _near(
                    centres[cell], volumes[g, k, cell], roots, signs, n, 1.5
                ):
                    continue
                else:
                    for d in range(m):
                        roots[n, d] = centres[cell, d]
                s = roots[n]
                volume, used = _solve(sheet, side, y[i], s, basis, places, weights, inverse, miss)
                if not abs(volume) > 0 or _near(s, volume, roots, signs, n, 1e-3):
                    continue
                signs[n], n = volume, n + 1
                level = log_weights[k] - math.log(abs(volume))
                for d in range(m):
                    score = spacing * s[d] - REACH
                    level += math.log(spacing) - 0.5 * (score**2 + math.log(2 * math.pi))
                if len(logp) == 0:
                    result[i] = np.logaddexp(result[i], level)
                elif logp[i] > -np.inf:
                    share = cotangent[i] * math.exp(level - logp[i])
                    _stencil(sheet, side, s, basis, places, weights, m + 1)
                    bars = sheets_bar[g, k], y_bar[i]
                    _pull(sheet, s, spacing, share, places[:used], weights, inverse, *bars)
    return result, sheets_bar, y_bar


@numba.njit(cache=True, inline="always")
def _within(y: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    inside = True
    for d in range(len(y)):
        inside &= low[d] <= y[d] <= high[d]
    return inside


@numba.njit(cache=True)
def _near(
    s: np.ndarray, sign: float, roots: np.ndarray, signs: np.ndarray, n: int, radius: float
) -> bool:
    """Whether one of the first n roots lies close by, on the same side of any fold."""
    for j in range(n):
        close = signs[j] * sign > 0
        for d in range(len(s)):
            close &= abs(roots[j, d] - s[d]) < radius
        if close:
            return True
    return False


@numba.njit(cache=True)
def _stencil(
    sheet: np.ndarray,
    side: int,
    s: np.ndarray,
    basis: np.ndarray,
    places: np.ndarray,
    weights: np.ndarray,
    rows: int,
) -> int:
    """The nodes that interpolate at ``s``, and their weights; returns their number.

    Column ``a * (m + 1) + b`` of the weights, for ``a < rows``, gives the derivative along the
    axes ``a - 1`` and ``b - 1``, where -1 stands for none. The window narrows to avoid failed runs.
    """
    m = len(s)
    for width in range(min(side, _WIDTH), 1, -1):
        corner = 0
        for d in range(m):
            inside = min(max(s[d], 0.0), side - 1.0)
            cell = min(int(inside), side - 2)
            start = window_start(cell, width, 0, side - 1)
            corner = corner * side + start
            table, offset, beyond = LAGRANGE[width, cell - start + 1], inside - cell, s[d] - inside
            for node in range(width):
                value = slope = bend = 0.0
                for power in range(width - 1, -1, -1):
                    bend, slope = bend * offset + slope, slope * offset + value
                    value = value * offset + table[power, node]
                basis[d, 0, node], basis[d, 1, node] = value + beyond * slope, slope
                basis[d, 2, node] = 0.0 if beyond else 2 * bend
        # The tensor product grows by one axis at a time, in place and therefore from the back.
        used, columns = 1, rows * (m + 1)
        places[0], weights[0] = corner, 1.0
        for d in range(m):
            stride = side ** (m - 1 - d)
            for column in range(columns):
                order = int(column // (m + 1) == d + 1) + int(column % (m + 1) == d + 1)
                for j in range(used - 1, -1, -1):
                    weight = weights[j, column]
                    for node in range(width):
                        weights[j * width + node, column] = weight * basis[d, order, node]
            for j in range(used - 1, -1, -1):
                place = places[j]
                for node in range(width):
                    places[j * width + node] = place + node * stride
            used *= width
        clean = True
        for j in range(used):
            clean &= np.isfinite(sheet[places[j], 0])
        if clean:
            return used
    return 0


@numba.njit(cache=True, error_model="numpy")
def _solve(
    sheet: np.ndarray,
    side: int,
    y: np.ndarray,
    s: np.ndarray,
    basis: np.ndarray,
    places: np.ndarray,
    weights: np.ndarray,
    inverse: np.ndarray,
    miss: np.ndarray,
) -> tuple[float, int]:
    """Move ``s`` to a root by damped Newton steps, and leave the inverse Jacobian there.

    Returns the determinant, or 0 if there is no root, and the size of the stencil.
    """
    m = len(s)
    for _ in range(40):
        used = _stencil(sheet, side, s, basis, places, weights, 1)
        for a in range(m):
            miss[a], inverse[a] = -y[a], 0.0
            for j in range(used):
                value = sheet[places[j], a]
                miss[a] += weights[j, 0] * value
                for b in range(m):
                    inverse[a, b] += weights[j, b + 1] * value
        volume, longest, limit = _invert(inverse), 0.0, 1.0
        step = basis[:, 0, 0]  # free until the next stencil
        for b in range(m):
            step[b] = 0.0
            for a in range(m):
                step[b] -= inverse[b, a] * miss[a]
            if not np.isfinite(step[b]):
                return 0.0, 0
            longest, limit = max(longest, abs(step[b])), max(limit, abs(s[b] - side / 2))
        if longest < 1e-9 * limit:
            return volume, used
        for b in range(m):
            s[b] += step[b] * min(1.0, limit / longest)
    return 0.0, 0


@numba.njit(cache=True, error_model="numpy")
def _invert(a: np.ndarray) -> float:
    """Invert a matrix of size 2 or 3 in place, by cofactors, and return its determinant."""
    if len(a) == 2:
        volume = a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]
        a[0, 0], a[1, 1] = a[1, 1] / volume, a[0, 0] / volume
        a[0, 1], a[1, 0] = -a[0, 1] / volume, -a[1, 0] / volume
        return volume
    old = a.copy()
    for row in range(3):
        for column in range(3):
            p, q, u, v = (row + 1) % 3, (row + 2) % 3, (column + 1) % 3, (column + 2) % 3
            a[column, row] = old[p, u] * old[q, v] - old[p, v] * old[q, u]
    volume = old[0, 0] * a[0, 0] + old[0, 1] * a[1, 0] + old[0, 2] * a[2, 0]
    a /= volume
    return volume


@numba.njit(cache=True)
def _pull(
    sheet: np.ndarray,
    s: np.ndarray,
    spacing: float,
    share: float,
    places: np.ndarray,
    weights: np.ndarray,
    inverse: np.ndarray,
    sheet_bar: np.ndarray,
    y_bar: np.ndarray,
) -> None:
    """Add the gradient of one root's log f - log |det|, by the implicit function theorem."""
    m = len(s)
    shift = np.zeros(m)
    for c in range(m):
        along = -(spacing * s[c] - REACH) * spacing
        for j, place in enumerate(places):
            for a in range(m):
                for b in range(m):
                    along -= inverse[b, a] * sheet[place, a] * weights[j, (c + 1) * (m + 1) + b + 1]
        for a in range(m):
            shift[a] += share * along * inverse[c, a]
    for a in range(m):
        y_bar[a] += shift[a]
        for j, place in enumerate(places):
            sheet_bar[place, a] -= shift[a] * weights[j, 0]
            for b in range(m):
                sheet_bar[place, a] -= share * inverse[b, a] * weights[j, b + 1]
