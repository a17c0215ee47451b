"""Turning normal scores towards the direction in which a simulator's outputs change most.

The scores keep their distribution. A linear normal model becomes exact, and a hard edge is met at
a slant, which keeps the average over the lines smooth.

``probes`` has shape (4, scores, groups, outputs), and holds the outputs with one score at a time
moved to each of `PROBES`. The scores in ``solve`` are turned to span the outputs' slopes if
``steepest`` is set; of the others, ``lead`` is turned to their steepest direction unless it is -1.
"""

import numba
import numpy as np

#: The inner two give a slope, and all four show a fold.
PROBES = np.array([-4.5, -1.5, 1.5, 4.5])
_STEP = 1e-30


def turn(
    scores: np.ndarray, probes: np.ndarray, solve: np.ndarray, steepest: bool, lead: int
) -> np.ndarray:
    """Scores (count, points) as (count, points, groups), turned for each group.

    Examples
    --------
    >>> probes = (PROBES[:, None] * [3.0, 4.0])[..., None, None]
    >>> turn(np.array([[1.0], [0.0]]), probes, np.array([0]), True, -1).ravel()
    array([-0.6, -0.8])
    """
    return scores.T @ _matrices(probes, solve, steepest, lead)


def pullback(
    scores: np.ndarray,
    probes: np.ndarray,
    cotangent: np.ndarray,
    solve: np.ndarray,
    steepest: bool,
    lead: int,
) -> np.ndarray:
    """The gradient of ``sum(cotangent * turn(...))`` in the probes."""
    return _pull(probes, scores @ cotangent, solve, steepest, lead)


@numba.njit(cache=True, error_model="numpy")
def _matrices(probes: np.ndarray, solve: np.ndarray, steepest: bool, lead: int) -> np.ndarray:
    _, count, groups, _ = probes.shape
    matrices = np.empty((count, count, groups))
    for g in range(groups):
        matrix = _matrix(probes, g, np.int64(-1), solve, steepest, lead)
        for i, j in np.ndindex(count, count):
            matrices[i, j, g] = matrix[i, j].real
    return matrices


@numba.njit(cache=True, error_model="numpy")
def _pull(
    probes: np.ndarray, cotangent: np.ndarray, solve: np.ndarray, steepest: bool, lead: int
) -> np.ndarray:
    """By a complex step in each probe: they are few, and it is exact."""
    _, count, groups, m = probes.shape
    gradient = np.zeros(probes.shape)
    for g in range(groups):
        for moved, (p, k, a) in enumerate(np.ndindex(4, count, m)):
            if steepest or p in (1, 2):
                matrix = _matrix(probes, g, moved, solve, steepest, lead)
                for i, j in np.ndindex(count, count):
                    gradient[p, k, g, a] += cotangent[i, j, g] * matrix[i, j].imag
                gradient[p, k, g, a] /= _step(probes, g, a)
    return gradient


@numba.njit(cache=True, error_model="numpy")
def _step(probes: np.ndarray, g: int, a: int) -> float:
    size = 1e-200
    for p, k in np.ndindex(probes.shape[:2]):
        size = abs(probes[p, k, g, a]) if abs(probes[p, k, g, a]) > size else size
    return _STEP * size


@numba.njit(cache=True, error_model="numpy")
def _matrix(
    probes: np.ndarray, g: int, moved: int, solve: np.ndarray, steepest: bool, lead: int
) -> np.ndarray:
    """One group's rotation, by Householder's QR decomposition, with one probe moved a step."""
    _, count, _, m = probes.shape
    slopes, monotone = np.zeros((m, count), np.complex128), np.zeros((m, count), np.complex128)
    for k, a in np.ndindex(count, m):
        net, total = 0j, 1e-100 + 0j
        for p in range(3):
            rise = probes[p + 1, k, g, a] - probes[p, k, g, a] + 0j
            if not np.isfinite(rise.real):
                continue
            place = (p * count + k) * m + a
            if moved in (place, place + count * m):
                rise += (-1j if moved == place else 1j) * _step(probes, g, a)
            net, total = net + rise, total + (rise if rise.real >= 0 else -rise)
            slopes[a, k] = rise if p == 1 else slopes[a, k]
        # A fold on the lines makes the integrand singular, so it is avoided.
        monotone[a, k] = slopes[a, k] * (net / total) * (net / total)
    matrix = np.eye(count, dtype=np.complex128)
    for a in range(m if steepest else 0):
        column = np.zeros(count, np.complex128)
        for i, j in np.ndindex(count, count):
            column[j] += matrix[i, j] * monotone[a, i]
        _reflect(matrix, column, solve[a], solve[:a])
    if lead >= 0:
        _reflect(matrix, slopes[0], lead, solve)
    return matrix


@numba.njit(cache=True, error_model="numpy")
def _reflect(matrix: np.ndarray, column: np.ndarray, axis: int, spared: np.ndarray) -> None:
    """Multiply by the reflection that takes an axis along a column and leaves some alone."""
    for i in spared:
        column[i] = 0
    column[axis] += 1e-50
    length = 0j
    for x in column:
        length += x * x
    if not 0 < length.real < np.inf:  # outputs that overflow show no direction
        return
    length = np.sqrt(length) * (-1 if column[axis].real < 0 else 1)
    column[axis] += length
    for row in matrix:
        overlap = 0j
        for j, x in enumerate(column):
            overlap += row[j] * x
        overlap /= length * column[axis]
        for j, x in enumerate(column):
            row[j] -= overlap * x
