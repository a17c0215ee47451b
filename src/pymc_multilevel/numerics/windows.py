"""Local polynomial interpolation on equally spaced nodes."""

import numba
import numpy as np
from numpy.polynomial import polynomial

#: The most nodes that one polynomial passes through. More would oscillate on equal spacing.
WIDTH = 8


def _lagrange_table() -> np.ndarray:
    table = np.zeros((WIDTH + 1, WIDTH + 1, WIDTH, WIDTH))
    for width in range(2, WIDTH + 1):
        for cell in range(-1, width):
            nodes = np.arange(width, dtype=float) - cell
            for node in range(width):
                others = np.delete(nodes, node)
                basis = polynomial.polyfromroots(others) / np.prod(nodes[node] - others)
                table[width, cell + 1, :width, node] = basis
    return table


#: ``LAGRANGE[width, cell + 1] @ values`` are the coefficients of the polynomial through a window
#: of ``width`` nodes, in the distance from its node ``cell``, which runs from -1 to ``width - 1``.
LAGRANGE = _lagrange_table()


@numba.njit(cache=True, inline="always")
def window_start(cell: int, width: int, first: int, last: int) -> int:
    """The first node of the window centred on a cell, kept within the nodes first to last."""
    return min(max(cell - (width - 1) // 2, first), last + 1 - width)


@numba.njit(cache=True, nogil=True, fastmath={"contract", "reassoc"})
def interpolate(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate values at the nodes 0, 1, ... at positions between the first and the last."""
    last = len(values) - 1
    coefficients = np.zeros((last, WIDTH))
    for cell in range(last):
        start = window_start(cell, WIDTH, 0, last)
        for power in range(WIDTH):
            for node in range(WIDTH):
                weight = LAGRANGE[WIDTH, cell - start + 1, power, node]
                coefficients[cell, power] += weight * values[start + node]
    result = np.empty(len(positions))
    for i, position in enumerate(positions):
        cell = min(max(int(position), 0), last - 1)
        total = 0.0
        for power in range(WIDTH - 1, -1, -1):
            total = total * (position - cell) + coefficients[cell, power]
        result[i] = total
    return result
