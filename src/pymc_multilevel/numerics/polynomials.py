"""Orthonormal polynomials, in one variable by recurrence and in several by products.

A recurrence is an array ``(a, b)`` of shape ``(2, degree + 1)`` that defines ``p[0] = 1`` and
``b[k + 1] p[k + 1] = (z - a[k]) p[k] - b[k] p[k - 1]`` (Gautschi 2004, section 1.3).
"""

from collections.abc import Sequence
from functools import cached_property

import numba
import numpy as np
from numpy.typing import ArrayLike

from .index_sets import total_degree


def hermite(degree: int) -> np.ndarray:
    """The recurrence for the standard normal distribution."""
    k = np.arange(degree + 1.0)
    return np.array([0 * k, np.sqrt(k)])


def legendre(degree: int) -> np.ndarray:
    """The recurrence for the uniform distribution on [-1, 1]."""
    return jacobi(degree, 0.0, 0.0)


def laguerre(degree: int, alpha: float = 0.0) -> np.ndarray:
    """The recurrence for the density proportional to ``z**alpha * exp(-z)``."""
    k = np.arange(degree + 1.0)
    return np.array([2 * k + alpha + 1, np.sqrt(k * (k + alpha))])


def jacobi(degree: int, alpha: float, beta: float) -> np.ndarray:
    """The recurrence for the density proportional to ``(1 - z)**alpha * (1 + z)**beta``."""
    k = np.arange(1.0, degree + 1)
    s = 2 * k + alpha + beta
    a = np.r_[(beta - alpha) / (alpha + beta + 2), (beta**2 - alpha**2) / (s * (s + 2))]
    # At k = 1 this ratio is 1, even where it reads 0 / 0.
    ratio = np.divide(k + alpha + beta, s - 1, out=np.ones(degree), where=k > 1)
    b = np.sqrt(4 * k * (k + alpha) * (k + beta) * ratio / (s**2 * (s + 1)))
    return np.array([a, np.r_[0.0, b]])


def stieltjes(degree: int, nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The recurrence for any distribution, given as a quadrature rule."""
    a, b = recurrence = np.zeros((2, degree + 1))
    previous, current = np.zeros_like(nodes), np.sqrt(weights / weights.sum())
    for k in range(degree + 1):
        a[k] = current @ (nodes * current)
        if k < degree:
            following = (nodes - a[k]) * current - b[k] * previous
            b[k + 1] = np.linalg.norm(following)
            previous, current = current, following / b[k + 1]
    return recurrence


class Basis:
    """Products of orthonormal polynomials in independent variables.

    Parameters
    ----------
    indices : array of int, shape (terms, variables)
        The degree of each term in each variable; see `index_sets.total_degree`.
    recurrences : sequence of arrays, optional
        One per variable, all of one degree. By default all variables are standard normal.

    Examples
    --------
    >>> basis = Basis.hermite(variables=2, degree=1)
    >>> basis([[2.0, 3.0]])
    array([[1., 2., 3.]])
    >>> basis.jacobian([[2.0, 3.0]]).shape
    (1, 3, 2)
    """

    def __init__(
        self, indices: ArrayLike, recurrences: Sequence[np.ndarray] | np.ndarray | None = None
    ) -> None:
        self.indices = np.asarray(indices)
        top = int(self.indices.max(initial=0))
        if recurrences is None:
            recurrences = [hermite(top)] * self.indices.shape[1]
        self.recurrences = np.array(np.asarray(recurrences)[:, :, : top + 1], float, order="C")
        if self.recurrences.shape != (self.indices.shape[1], 2, top + 1):
            raise ValueError(f"Each variable needs a recurrence that reaches degree {top}.")

    @classmethod
    def hermite(cls, variables: int, degree: int, q: float = 1.0) -> "Basis":
        """All Hermite products up to a total degree, the constant first."""
        return cls(total_degree(variables, degree, q))

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def factors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The terms in the sparse form that the kernels take; see `factorize`."""
        return factorize(self.indices)

    def __call__(self, z: ArrayLike) -> np.ndarray:
        """The design matrix ``(..., terms)`` at points ``(..., variables)``."""
        batch, points = self._columns(z)
        terms = multiply(tabulate(points, self.recurrences), *self.factors)
        return terms.T.reshape(*batch, len(self))

    def jacobian(self, z: ArrayLike) -> np.ndarray:
        """The derivatives ``(..., terms, variables)`` at points ``(..., variables)``."""
        batch, points = self._columns(z)
        table = tabulate(points, self.recurrences)
        slopes = tabulate_slopes(points, self.recurrences, table)
        derivatives = _differentiate(table, slopes, *self.factors)
        return np.moveaxis(derivatives, -1, 0).reshape(*batch, *self.indices.shape)

    def _columns(self, z: ArrayLike) -> tuple[tuple[int, ...], np.ndarray]:
        z = np.asarray(z, float)
        variables = len(self.recurrences)
        if z.shape[-1:] != (variables,):
            raise ValueError(f"Expected points of shape (..., {variables}), not {z.shape}.")
        return z.shape[:-1], np.array(z.reshape(-1, variables).T, order="C")


def factorize(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The non-constant factors: where each term's start, their variables and their degrees."""
    term, variable = np.nonzero(indices)
    starts = np.searchsorted(term, np.arange(len(indices) + 1))
    return starts, variable.copy(), indices[term, variable].astype(np.int64)


# The kernels keep points on the last axis, so that their inner loops are vectorised.


@numba.njit(cache=True)
def tabulate(z: np.ndarray, recurrences: np.ndarray) -> np.ndarray:
    """Values ``(variables, degree + 1, points)`` at ``z`` of shape ``(variables, points)``."""
    table = np.ones((len(z), recurrences.shape[2], z.shape[1]))
    for j in range(len(z)):
        for k in range(recurrences.shape[2] - 1):
            a, b, scale = recurrences[j, 0, k], recurrences[j, 1, k], 1 / recurrences[j, 1, k + 1]
            x, older, old, new = z[j], table[j, max(k - 1, 0)], table[j, k], table[j, k + 1]
            for i in range(len(x)):
                new[i] = ((x[i] - a) * old[i] - b * older[i]) * scale
    return table


@numba.njit(cache=True)
def tabulate_slopes(z: np.ndarray, recurrences: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The derivatives of what `tabulate` returned."""
    slopes = np.zeros(table.shape)
    for j in range(len(z)):
        for k in range(recurrences.shape[2] - 1):
            a, b, scale = recurrences[j, 0, k], recurrences[j, 1, k], 1 / recurrences[j, 1, k + 1]
            x, older, old, new = z[j], slopes[j, max(k - 1, 0)], slopes[j, k], slopes[j, k + 1]
            for i in range(len(x)):
                new[i] = ((x[i] - a) * old[i] + table[j, k, i] - b * older[i]) * scale
    return slopes


@numba.njit(cache=True)
def multiply(
    table: np.ndarray, starts: np.ndarray, variable: np.ndarray, degree: np.ndarray
) -> np.ndarray:
    """Values ``(terms, points)`` from a table and `Basis.factors`."""
    terms = np.ones((len(starts) - 1, table.shape[2]))
    for t in range(len(terms)):
        for f in range(starts[t], starts[t + 1]):
            j, k = variable[f], degree[f]
            for i in range(table.shape[2]):
                terms[t, i] *= table[j, k, i]
    return terms


@numba.njit(cache=True)
def _differentiate(
    table: np.ndarray,
    slopes: np.ndarray,
    starts: np.ndarray,
    variable: np.ndarray,
    degree: np.ndarray,
) -> np.ndarray:
    derivatives = np.zeros((len(starts) - 1, len(table), table.shape[2]))
    for t in range(len(derivatives)):
        for f in range(starts[t], starts[t + 1]):
            row = derivatives[t, variable[f]]
            for i in range(len(row)):
                row[i] = slopes[variable[f], degree[f], i]
            for g in range(starts[t], starts[t + 1]):
                if g != f:
                    for i in range(len(row)):
                        row[i] *= table[variable[g], degree[g], i]
    return derivatives
