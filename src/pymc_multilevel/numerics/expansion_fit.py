"""Fitting an expansion to several outputs, one principal component after another."""

from collections.abc import Callable

import numpy as np

from .expansion import Expansion
from .index_sets import distinct
from .lars import EXACT
from .pca import principal_components
from .sparse_fit import Fit

#: So few outputs are fitted one by one: mixing them would cost sparsity and save no time.
_FEW_OUTPUTS = 4
#: Components are added until the truncation is this share of the error of their fits.
_TRUNCATION_SHARE = 0.1
#: A component's degree is raised no further once its error is this share of the total.
_NEGLIGIBLE_SHARE = 0.02
#: After so many components in a row that cannot be predicted, the rest are taken for noise.
_HOPELESS = 3

FitOne = Callable[[np.ndarray, float], Fit]


def varies(values: np.ndarray) -> np.ndarray:
    """Which columns differ between rows by more than rounding."""
    return np.ptp(values, axis=0) > 16 * np.spacing(np.abs(values).max(axis=0))


def fit_expansion(
    y: np.ndarray,
    fit_one: FitOne,
    warps: np.ndarray,
    recurrences: np.ndarray,
    explained: float | None,
    standardize: bool,
) -> tuple[Expansion, float, np.ndarray]:
    """Fit ``y`` (runs, outputs), with ``fit_one(scores, negligible_error)`` for each component.

    Returns the expansion and its leave-one-out error, truncation included, relative to the
    variance: in all, and for each output.
    """
    live, offset = varies(y), y.mean(axis=0)
    centred = np.where(live, y - offset, 0.0)
    sd = np.where(live, centred.std(axis=0), 1.0)
    if explained is None and live.sum() <= _FEW_OUTPUTS:
        scores, loadings = np.ascontiguousarray((centred / sd).T[live]), np.diag(sd)[live]
        fits = [fit_one(row, EXACT) for row in scores]
    else:
        unit = sd if standardize else 1.0
        scores, loadings = principal_components(centred / unit)
        fits = _fit_components(scores, (loadings**2).sum(axis=1), fit_one, explained)
        scores, loadings = scores[: len(fits)], loadings[: len(fits)] * unit * live

    left_out = scores - np.array([fit.residuals for fit in fits])
    squared_errors = ((centred - left_out.T @ loadings) ** 2).mean(axis=0)
    indices, rows = distinct(np.vstack([fit.indices for fit in fits]))
    coefficients = np.zeros((len(indices), len(fits)))
    columns = np.repeat(np.arange(len(fits)), [len(fit.indices) for fit in fits])
    coefficients[rows, columns] = np.concatenate([fit.coefficients for fit in fits])
    recurrences = recurrences[:, :, : indices.max() + 1]
    expansion = Expansion(warps, recurrences, indices, coefficients, loadings, offset)
    return expansion, float(squared_errors.sum() / (sd[live] ** 2).sum()), squared_errors / sd**2


def _fit_components(
    scores: np.ndarray, variances: np.ndarray, fit_one: FitOne, explained: float | None
) -> list[Fit]:
    shares = variances / variances.sum()
    remaining = np.append(np.cumsum(shares[::-1])[-2::-1], 0.0)
    fits: list[Fit] = []
    error, hopeless = EXACT, 0
    for row, share, truncation in zip(scores, shares, remaining, strict=True):
        floor = error if explained is None else max(error, (1 - explained) * _TRUNCATION_SHARE)
        fits.append(fit_one(row, max(_NEGLIGIBLE_SHARE * floor / share, EXACT)))
        error += share * fits[-1].error
        hopeless = hopeless + 1 if fits[-1].error > 0.8 else 0
        if explained is None and hopeless == _HOPELESS:
            return fits[: max(len(fits) - hopeless, 1)]
        allowed = _TRUNCATION_SHARE * error if explained is None else 1 - explained
        if truncation <= max(allowed, EXACT):
            break
    return fits
