"""Least-angle regression, and the leave-one-out errors of the fits along its path."""

from typing import NamedTuple

import numba
import numpy as np
from scipy.linalg import blas, lapack

#: A regressor is dependent if those before it leave less than this share of its square norm.
_DEPENDENT = 1e-9
#: Relative mean square errors below this are rounding.
EXACT = 1e-26


@numba.njit(cache=True, error_model="numpy")
def lars_order(gram: np.ndarray, correlations: np.ndarray, steps: int) -> np.ndarray:
    """The order in which regressors join the least-angle path (Efron et al. 2004).

    ``gram`` is ``X'X`` and ``correlations`` is ``X'y``. Dependent regressors are passed over.
    """
    size = len(gram)
    order = np.empty(min(steps, size), np.int64)
    cholesky = np.empty((len(order), size))  # projections on the orthogonalised active set
    free, unexplained = np.ones(size, np.bool_), np.diag(gram).copy()
    c, rates = correlations.copy(), np.zeros(size)
    level = np.abs(c).max()
    for k in range(len(order)):
        entering, step = -1, level
        for j in range(size):
            if free[j] and unexplained[j] > _DEPENDENT * gram[j, j]:
                for sign in (-1.0, 1.0):
                    gap, closing = max(level - sign * c[j], 0.0), 1 - sign * rates[j]
                    if gap < step * closing:
                        entering, step = j, gap / closing
        if entering < 0:
            return order[:k]
        order[k], free[entering] = entering, False
        level -= step
        pivot = np.sqrt(unexplained[entering])
        turn = (np.sign(c[entering] - step * rates[entering]) - rates[entering]) / pivot
        explained = cholesky[:k, entering].copy() @ cholesky[:k]
        for j in range(size):
            cholesky[k, j] = projection = (gram[entering, j] - explained[j]) / pivot
            unexplained[j] -= projection**2
            c[j] -= step * rates[j]
            rates[j] += turn * projection
    return order


class NestedFits(NamedTuple):
    """Least-squares fits on the first 1, 2, ... regressors."""

    #: Corrected leave-one-out residuals, of shape (fits, runs).
    residuals: np.ndarray
    #: Their mean squares; infinite where a run cannot be left out.
    errors: np.ndarray
    inverse_cholesky: np.ndarray
    projections: np.ndarray

    def coefficients(self, size: int) -> np.ndarray:
        """The coefficients of the fit on the first ``size`` regressors."""
        return self.projections[:size] @ self.inverse_cholesky[:size, :size]


def nested_fits(regressors: np.ndarray, y: np.ndarray) -> NestedFits:
    """Fit ``y`` on every leading subset of ``regressors`` (terms, runs) at the price of one.

    The fits stop at the first dependent regressor. Their leave-one-out residuals carry the
    small-sample correction of Chapelle et al. (2002), which assumes an orthonormal basis.
    """
    regressors = regressors[: len(y) - 1]
    gram = regressors @ regressors.T
    cholesky, failed = lapack.dpotrf(gram, lower=True)
    independent = cholesky.diagonal() ** 2 > _DEPENDENT * gram.diagonal()
    size = int(independent[: failed - 1 if failed else None].cumprod().sum())
    inverse, _ = lapack.dtrtri(cholesky[:size, :size], lower=True)
    orthonormal = blas.dtrmm(1.0, inverse, regressors[:size].T, side=1, lower=1, trans_a=1).T
    traces = (inverse**2).sum(axis=1).cumsum()
    residuals, errors, projections = _leave_one_out(orthonormal, y, traces)
    return NestedFits(residuals, errors, inverse, projections)


@numba.njit(cache=True, error_model="numpy")
def _leave_one_out(
    orthonormal: np.ndarray, y: np.ndarray, traces: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    size, runs = orthonormal.shape
    residuals, errors, projections = np.empty((size, runs)), np.empty(size), np.empty(size)
    remainder, slack = y.copy(), np.ones(runs)  # slack is one minus leverage
    for k in range(size):
        projections[k] = projection = orthonormal[k] @ remainder
        correction, pinned = np.sqrt(runs / (runs - k - 1) * (1 + traces[k])), False
        for i in range(runs):
            remainder[i] -= projection * orthonormal[k, i]
            slack[i] -= orthonormal[k, i] ** 2
            residuals[k, i] = correction * remainder[i] / slack[i]
            pinned |= slack[i] < 1e-10
        errors[k] = np.inf if pinned else residuals[k] @ residuals[k] / runs
    return residuals, errors, projections
