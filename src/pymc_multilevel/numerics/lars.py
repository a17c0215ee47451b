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
        c -= step * rates
        pivot = np.sqrt(unexplained[entering])
        row = (gram[entering] - cholesky[:k, entering].copy() @ cholesky[:k]) / pivot
        cholesky[k] = row
        unexplained -= row**2
        rates += (np.sign(c[entering]) - rates[entering]) / pivot * row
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
    runs = len(y)
    regressors = regressors[: runs - 1]
    gram = regressors @ regressors.T
    cholesky, failed = lapack.dpotrf(gram, lower=True)
    valid = failed - 1 if failed else len(gram)
    independent = np.diag(cholesky)[:valid] ** 2 > _DEPENDENT * np.diag(gram)[:valid]
    size = int(np.cumprod(independent).sum())
    inverse, _ = lapack.dtrtri(cholesky[:size, :size], lower=True)
    orthonormal = blas.dtrmm(1.0, inverse, regressors[:size].T, side=1, lower=1, trans_a=1).T
    traces = np.cumsum(np.einsum("ij,ij->i", inverse, inverse))
    correction = np.sqrt(runs / (runs - np.arange(1, size + 1)) * (1 + traces))
    residuals, errors, projections = _leave_one_out(orthonormal, y, correction)
    return NestedFits(residuals, errors, inverse, projections)


@numba.njit(cache=True, error_model="numpy")
def _leave_one_out(
    orthonormal: np.ndarray, y: np.ndarray, correction: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    size = len(orthonormal)
    residuals, errors, projections = np.empty(orthonormal.shape), np.empty(size), np.empty(size)
    remainder, slack = y.copy(), np.ones(len(y))  # slack is one minus leverage
    for k in range(size):
        projections[k] = projection = orthonormal[k] @ remainder
        for i in range(len(y)):
            remainder[i] -= projection * orthonormal[k, i]
            slack[i] -= orthonormal[k, i] ** 2
            residuals[k, i] = correction[k] * remainder[i] / slack[i]
        errors[k] = residuals[k] @ residuals[k] / len(y) if slack.min() > 1e-10 else np.inf
    return residuals, errors, projections
