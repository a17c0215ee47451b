"""Choosing the degree and the terms of an expansion by corrected leave-one-out error.

Everything here works on a table of univariate polynomials at the runs, as returned by
`polynomials.tabulate`, and on one output of unit variance.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from typing import NamedTuple

import numba
import numpy as np

from . import index_sets
from .lars import EXACT, lars_order, nested_fits
from .polynomials import factorize, multiply

#: The degrees that are tried. High ones go in pairs, as an output may be odd or even.
LADDER = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 30)
MAX_TERMS = 1000
#: The most terms that LARS chooses from at once.
MAX_POOL = MAX_TERMS + 400
MAX_OLS_TERMS = 5000
MAX_CANDIDATES = 50_000
_SCREENED_AT_MOST = 50_000_000  # candidates times runs, which sets the time of a rung
_BLOCK = 250_000  # entries of the design matrix held at once while screening
_PATIENCE = 2
_HELD_OUT = 40


class Fit(NamedTuple):
    """An expansion of one output."""

    indices: np.ndarray
    coefficients: np.ndarray
    #: Corrected leave-one-out residuals, one per run, and their mean square.
    residuals: np.ndarray
    error: float


class _Rung(NamedTuple):
    """The best fit at one degree, and what is needed to repeat its selection."""

    fit: Fit
    degree: int
    #: Whether the candidates were narrowed down with the help of the fit before.
    screened: bool
    #: Whether a longer path might have done better.
    cut_short: bool
    #: The terms that LARS chose from, the constant first.
    pool: np.ndarray


@dataclass(frozen=True)
class Selector:
    """Fits outputs on one design, with at most the given ``degree`` if there is one."""

    table: np.ndarray
    degree: int | None = None
    q: float = 1.0

    def least_squares(self, y: np.ndarray, negligible: float = EXACT) -> Fit:
        """The fit on every term up to the given degree, or else up to the best one."""
        variables, _, runs = self.table.shape
        limit = min(runs - 1, MAX_OLS_TERMS)
        best = _constant(y, variables)
        for degree in range(1, LADDER[-1] + 1) if self.degree is None else [self.degree]:
            try:
                indices = index_sets.total_degree(variables, degree, self.q, limit)
            except index_sets.TooManyTerms:
                fit = None
            else:
                fit = _fit_leading(indices, _design(self.table, indices), y, every_term=True)
            if fit is None and degree == (self.degree or 1):
                raise ValueError(
                    f"Too few runs: {runs} cannot determine every term of degree {degree} in "
                    f"{variables} inputs (least squares takes at most {MAX_OLS_TERMS} terms). "
                    "Add runs, lower the degree or q, or use method='lars'."
                )
            if fit is not None and (self.degree or fit.error < best.error):
                best = fit
            if fit is None or best.error <= negligible:
                break
        return best

    def lars(self, y: np.ndarray, negligible: float = EXACT) -> Fit:
        """Hybrid LARS (Blatman and Sudret 2011), raising the degree while that pays.

        Errors below ``negligible`` are not worth a higher degree.
        """
        rungs: list[_Rung] = []
        best, chosen, stalled = _constant(y, len(self.table)), 0, 0
        top = self.degree or LADDER[-1]
        # With three runs for each quadratic term, a linear fit has nothing to add.
        first = 2 if 3 * math.comb(len(self.table) + 2, 2) <= min(len(y), MAX_TERMS) else 1
        # The top degree is repeated while it gains, as each round leaves out some candidates.
        for degree in chain((degree for degree in LADDER if first <= degree < top), repeat(top)):
            rungs.append(rung := self._climb(self.table, y, degree, best))
            stalled = 0 if rung.fit.error < 0.9 * best.error - negligible else stalled + 1
            if rung.fit.error < best.error:
                best, chosen = rung.fit, len(rungs)
            # Small sets are cheap, and can all fail where the next one succeeds.
            hopeful = degree < 6 or (degree < 10 and not rung.screened)
            finished = degree == top and (stalled or not (rung.screened or rung.cut_short))
            if best.error <= negligible or finished or (stalled >= _PATIENCE and not hopeful):
                break
        if not chosen:
            return best
        optimism = self._optimism(y, rungs[:chosen]) if best.error > EXACT else 1.0
        best = _shrink(best, _design(self.table, best.indices), y)
        return best._replace(residuals=optimism * best.residuals, error=optimism**2 * best.error)

    def _climb(self, table: np.ndarray, y: np.ndarray, degree: int, before: Fit) -> _Rung:
        """Run LARS at one degree, on the most promising candidates if there are many."""
        known = len(before.indices)
        steps = max(60, min(3 * known, known + 250, MAX_TERMS))
        room = max(400, min(3 * len(y), 2 * steps, steps + MAX_POOL - MAX_TERMS))
        steps = min(steps, reach := 3 * len(y) // 4)  # longer paths never have the least error
        pool = self._all_candidates(degree)
        if pool is not None and len(pool) < min(len(y), MAX_TERMS):
            steps = room = len(pool)  # the output may need every term, and the runs allow it
        screened = pool is None or len(pool) > room
        if pool is None:
            pool = self._neighbourhood(degree, before)
        if len(pool) > room:
            scores = np.concatenate(list(_correlations(table, pool, before.residuals)))
            promising = np.argsort(-scores)[: room - known]
            pool, _ = index_sets.distinct(np.vstack([before.indices, pool[promising]]))
        fit = _hybrid_lars(pool, _design(table, pool), y, steps)
        cut_short = steps < min(len(pool), reach, MAX_TERMS) and len(fit.indices) > 0.8 * steps
        return _Rung(fit, degree, screened, cut_short, pool)

    def _all_candidates(self, degree: int) -> np.ndarray | None:
        """Every term up to ``degree``, unless they are too many to look through."""
        variables, _, runs = self.table.shape
        indices = _complete_set(variables, degree, self.q)
        affordable = indices is not None and len(indices) * runs <= _SCREENED_AT_MOST
        return indices if affordable or degree == 1 else None

    def _neighbourhood(self, degree: int, fit: Fit) -> np.ndarray:
        """The terms of a fit, those just above its largest, and all terms in one variable."""
        variables = len(self.table)
        largest = np.argsort(-np.abs(fit.coefficients))[: MAX_CANDIDATES // (2 * variables)]
        unit = np.eye(variables, dtype=np.int16)
        univariate = np.vstack([k * unit for k in range(1, degree + 1)])
        indices = np.vstack([fit.indices, univariate, index_sets.successors(fit.indices[largest])])
        return index_sets.distinct(indices[index_sets.contains(indices, degree, self.q)])[0]

    def _optimism(self, y: np.ndarray, rungs: list[_Rung]) -> float:
        """By what factor the leave-one-out residuals of the last rung are too small.

        They are computed for terms that were chosen with every run in view, and enough
        candidates will fit anything. So the choice is repeated with some runs held out.
        """
        fit, runs = rungs[-1].fit, len(y)
        start = max(i for i, rung in enumerate(rungs) if i == 0 or not rung.screened)
        pool, steps = rungs[start].pool, len(rungs[start].fit.indices) + 5
        design = _design(self.table, pool)
        # Shuffled, as stored runs may be sorted; seeded, so that a fit is reproducible.
        order = np.random.default_rng(0).permutation(runs)
        size = max(runs // 12, 1)
        folds = order[: size * min(-(-_HELD_OUT // size), runs // size, 12)].reshape(-1, size)
        product = optimism = 1.0
        for count, fold in enumerate(folds, start=1):
            kept = np.delete(np.arange(runs), fold)
            refit = _hybrid_lars(pool, design.take(kept, axis=1), y[kept], steps)
            for rung in rungs[start + 1 :]:
                trial = self._climb(self.table.take(kept, axis=2), y[kept], rung.degree, refit).fit
                refit = trial if trial.error < refit.error else refit
            predicted = refit.coefficients @ _design(self.table.take(fold, axis=2), refit.indices)
            # Absolute values and a geometric mean, or the worst of so few runs would decide.
            product *= np.abs(y[fold] - predicted).sum() / np.abs(fit.residuals[fold]).sum()
            optimism = product ** (1 / count)
            if count * size >= _HELD_OUT / 3 and optimism < 1.2 and fit.error < 0.01:
                break  # a good fit, confirmed
        return max(optimism, 1.0)


@lru_cache(maxsize=len(LADDER))
def _complete_set(variables: int, degree: int, q: float) -> np.ndarray | None:
    try:
        return index_sets.total_degree(variables, degree, q, MAX_CANDIDATES)
    except index_sets.TooManyTerms:
        return None


def _design(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return multiply(table, *factorize(indices))


def _constant(y: np.ndarray, variables: int) -> Fit:
    indices = np.zeros((1, variables), np.int16)
    fit = _fit_leading(indices, np.ones((1, len(y))), y)
    assert fit is not None
    return fit


def _preference(indices: np.ndarray) -> np.ndarray:
    """Weights that let simple terms win near ties: a soft hyperbolic truncation."""
    return (indices + 1.0).prod(axis=1) ** -0.25


@numba.njit(cache=True)
def _compete(design: np.ndarray, preference: np.ndarray) -> np.ndarray:
    """Centre and scale terms, so that their correlations with a residual can be compared."""
    regressors, ones = np.empty(design.shape), np.ones(design.shape[1])
    for t in range(len(design)):
        term = design[t]
        mean = term @ ones / len(term)
        # A term that is small at the runs is large elsewhere, and is not scaled up.
        scale = preference[t] / np.sqrt(max(term @ term / len(term) - mean**2, 1.0))
        for i in range(len(term)):
            regressors[t, i] = (term[i] - mean) * scale
    return regressors


def _correlations(table: np.ndarray, indices: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(_BLOCK // len(y), 1)
    for start in range(0, len(indices), rows):
        block = indices[start : start + rows]
        yield np.abs(_compete(_design(table, block), _preference(block)) @ y)


def _hybrid_lars(indices: np.ndarray, design: np.ndarray, y: np.ndarray, steps: int) -> Fit:
    """Let LARS order the terms, and take the best least-squares fit along that order."""
    regressors = _compete(design[1:], _preference(indices[1:]))
    steps = min(steps, MAX_TERMS - 1, len(y) - 2)
    order = np.append(0, 1 + lars_order(regressors @ regressors.T, regressors @ y, steps))
    fit = _fit_leading(indices[order], design[order], y)
    assert fit is not None
    return fit


def _shrink(fit: Fit, design: np.ndarray, y: np.ndarray) -> Fit:
    """Shrink the terms that hardly stand out from the residual, by adaptive ridge regression.

    Least squares overrates a term that was selected by luck. Clear terms keep their values.
    """
    if fit.error <= EXACT:
        return fit
    residuals, coefficients = y - fit.coefficients @ design, fit.coefficients
    gram, noise = design @ design.T, residuals @ residuals / (len(y) - len(design))
    for _ in range(3):
        penalties = np.append(0, 4 * noise / (coefficients[1:] ** 2 + EXACT))
        change = np.linalg.solve(gram + np.diag(penalties), penalties * fit.coefficients)
        coefficients = fit.coefficients - change
    kept = np.abs(coefficients) >= 0.01 * np.abs(fit.coefficients)
    kept[0] = True
    if kept.sum() == 1:  # a constant would hide what little was found
        return fit
    return fit._replace(indices=fit.indices[kept], coefficients=coefficients[kept])


def _fit_leading(
    indices: np.ndarray, design: np.ndarray, y: np.ndarray, every_term: bool = False
) -> Fit | None:
    fits = nested_fits(design, y)
    size = len(indices) if every_term else 1 + int(np.maximum(fits.errors, EXACT).argmin())
    if size > len(fits.errors) or not np.isfinite(fits.errors[size - 1]):
        return None
    residuals, error = fits.residuals[size - 1].copy(), float(fits.errors[size - 1])
    return Fit(indices[:size], fits.coefficients(size), residuals, error)
