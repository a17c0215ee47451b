"""A density as a reference density times the square of an orthogonal expansion.

Expanding the square root, and not the ratio to the reference itself, has two merits. The root of
every density is square integrable, whatever its tails; and the square is never negative.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse, special
from scipy.sparse.linalg import expm_multiply

from .designs import sobol
from .frames import Design, Frame, Proposal, log_density, log_normal
from .index_sets import distinct, total_degree
from .polynomials import Basis, hermite, legendre
from .triangular import Triangular

MAX_TERMS = 1820
MAX_DEGREE = 40
#: The reference density is zero to rounding beyond this score, where polynomials could overflow.
_FAR = 40.0
_ROWS = 512
_MARGINAL_NODES = 512


@dataclass(frozen=True, eq=False)
class Reference:
    """The density whose scores under a map are standard normal, with Hermite polynomials in them.

    The ``boxed`` variables are probits of bounded ones. They are standard normal and independent
    of the rest, and take Legendre polynomials between their bounds.
    """

    mapping: Frame | Triangular
    boxed: np.ndarray

    @classmethod
    def around(cls, frame: Frame, boxed: np.ndarray) -> "Reference":
        """The reference that follows a frame in all but the boxed variables."""
        axes = np.hstack([frame.factor * ~boxed[:, None], np.diag(boxed)])
        return cls(Frame.spanned(frame.centre * ~boxed, axes), boxed)

    @property
    def curved(self) -> bool:
        return isinstance(self.mapping, Triangular)

    def terms(self, indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The orthonormal polynomials (n, terms) at scores (n, variables)."""
        degree, z = int(indices.max()), scores.clip(-_FAR, _FAR)
        z[:, self.boxed] = special.erf(z[:, self.boxed] / np.sqrt(2))
        return Basis(indices, [(legendre if b else hermite)(degree) for b in self.boxed])(z)


@dataclass(frozen=True, eq=False)
class RootExpansion:
    """The density ``exp(log_scale) * reference * (terms @ coefficients)**2``."""

    reference: Reference
    indices: np.ndarray
    coefficients: np.ndarray
    log_scale: float

    @property
    def degree(self) -> int:
        return int(self.indices.sum(axis=1).max())

    @property
    def log_mass(self) -> float:
        """The logarithm of the integral, by Parseval's identity."""
        return self.log_scale + float(np.log(self.coefficients @ self.coefficients))

    @np.errstate(divide="ignore")
    def log_density(self, points: np.ndarray) -> np.ndarray:
        z, log_slope = self.reference.mapping.scores(points)
        return self.log_scale + log_normal(z) + log_slope + 2 * np.log(np.abs(self._root(z)))

    def _root(self, z: np.ndarray) -> np.ndarray:
        blocks = np.split(z, range(_ROWS, len(z), _ROWS))
        return np.hstack(
            [self.reference.terms(self.indices, x) @ self.coefficients for x in blocks]
        )

    def marginal(self, variables: list[int], points: np.ndarray) -> np.ndarray:
        """The normalised density of some variables, at points (n, len(variables))."""
        mapping = self.reference.mapping
        if isinstance(mapping, Frame):
            return self._exact_marginal(mapping, variables, points)
        others = len(mapping) - len(variables)
        count = min(_MARGINAL_NODES * others, 4 * _MARGINAL_NODES) or 1
        # Midpoints are best for one variable. The rest are wider than the reference, like the root.
        nodes = np.zeros((count, len(mapping)))
        unit = sobol(count, others, 0) if others > 1 else (np.arange(count)[:, None] + 0.5) / count
        spread = Proposal(Frame(np.zeros(others), np.eye(others)), 1 + 0.5 / max(others, 1))
        z, log_proposal = spread.at(unit[:, :others])
        nodes[:, ~np.isin(mapping.order, variables)] = z
        weights = special.softmax(log_normal(z) - log_proposal) / (self.coefficients**2).sum()
        rows, densities = _ROWS**2 // (4 * count), []
        for block in np.split(points, range(rows, len(points), rows)):
            z, log_pinned = mapping.pinned(nodes, variables, block)
            density, matters = np.exp(log_pinned), log_pinned > log_pinned.max(axis=1)[:, None] - 30
            density[matters] *= self._root(z[matters]) ** 2
            densities.append(density @ weights)
        return np.concatenate(densities)

    def _exact_marginal(self, whole: Frame, variables: list[int], points: np.ndarray) -> np.ndarray:
        rest = np.ones(len(whole), bool)
        factor, coefficients = whole.factor, self.coefficients / np.linalg.norm(self.coefficients)
        for axis in variables:
            rest[axis] = False
            factor, coefficients = _align(self.indices, factor, coefficients, axis, rest)
        # The variables now depend on their own scores only; orthonormality integrates the rest.
        factor = np.tril(factor[np.ix_(variables, variables)])
        signs = np.sign(np.diag(factor))
        frame = Frame(whole.centre[variables], factor * signs)
        own, term = distinct(self.indices[:, variables])
        table = sparse.csr_array((coefficients, (term, distinct(self.indices * rest)[1])))
        reference = Reference(frame, self.reference.boxed[variables])
        roots = reference.terms(own, frame.scores(points)[0] * signs) @ table
        return np.exp(log_density(frame, points)) * (roots**2).sum(axis=1)


def _align(
    indices: np.ndarray, factor: np.ndarray, coefficients: np.ndarray, axis: int, rest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate the scores so that one variable does not depend on those in ``rest``.

    A rotation keeps each total degree to itself. On coefficients, its generator is that of the
    plane with the ladder operators of the Hermite polynomials in place of the coordinates.
    """
    across, unit = factor[axis] * rest, np.eye(len(factor))[axis]
    if (size := np.linalg.norm(across)) <= 1e-14 * abs(factor[axis, axis]):
        return factor, coefficients
    angle, across = math.atan2(size, factor[axis, axis]), across / size
    raising = _lowering(indices, axis).T
    moves = sum(across[j] * raising @ _lowering(indices, int(j)) for j in np.flatnonzero(across))
    plane = np.outer(across, unit) - np.outer(unit, across)
    generator = sparse.csr_array(moves) - sparse.csr_array(moves).T
    return factor @ linalg.expm(angle * plane), expm_multiply(angle * generator, coefficients)


def _lowering(indices: np.ndarray, variable: int) -> sparse.csr_array:
    """The derivative in one variable, as a matrix that acts on coefficients."""
    place = {tuple(index): row for row, index in enumerate(indices.tolist())}
    (terms,) = np.nonzero(indices[:, variable])
    lower = indices[terms] - (np.arange(indices.shape[1]) == variable)
    targets = [place[tuple(index)] for index in lower.tolist()]
    entries = np.sqrt(indices[terms, variable].astype(float))
    return sparse.csr_array((entries, (targets, terms)), shape=(len(indices),) * 2)


def highest_degree(variables: int, points: int) -> int:
    """The highest total degree that so many points support."""
    limit = min(points / 1.5, MAX_TERMS)
    return max(p for p in range(MAX_DEGREE + 1) if math.comb(variables + p, p) <= max(limit, 1))


class RootFit(NamedTuple):
    """An expansion, and two views of its error."""

    expansion: RootExpansion
    #: At each point of the design, the relative mass that a fit without that point lacks.
    residuals: np.ndarray
    #: A typical error of the root. It shows where the design is too thin to pin the fit down.
    doubt: RootExpansion
    #: The expected squared error of the normalised root.
    loss: float


def fit_root(design: Design, reference: Reference, rng: np.random.Generator) -> RootFit:
    """Fit by weighted least squares, and drop the degrees that the design does not support."""
    size = len(reference.mapping)
    indices = total_degree(size, highest_degree(size, len(design)))
    matrix = reference.terms(indices, reference.mapping.scores(design.points)[0])
    log_masses = log_density(reference.mapping, design.points) - design.log_crowding
    matrix *= np.exp(log_masses / 2)[:, None]
    roots, gram = np.sqrt(design.weights), matrix.T @ matrix
    penalty, terms = _penalties(matrix, gram, roots, indices.sum(axis=1))
    matrix = matrix[:, :terms]
    factor = np.linalg.cholesky(gram[:terms, :terms] + np.diag(penalty[:terms]))
    coefficients = linalg.cho_solve((factor, True), roots @ matrix)
    coefficients[0] += 1e-100  # a reference that misses the design must still give a density
    whitened = linalg.solve_triangular(factor, matrix.T, lower=True, check_finite=False)
    leverage = np.einsum("ij,ij->j", whitened, whitened).clip(max=1 - 1e-9)
    misfit = roots - matrix @ coefficients
    errors = misfit / (1 - leverage)
    noise = np.sqrt(misfit @ errors / len(roots)) * rng.standard_normal(terms)
    change = linalg.solve_triangular(factor, noise, lower=True, trans="T")
    expansion = RootExpansion(reference, indices[:terms], coefficients, design.log_mass)
    residuals = errors * (2 * roots - errors) / (coefficients @ coefficients)
    loss = float(errors @ errors + change @ change)
    return RootFit(expansion, residuals, replace(expansion, coefficients=change), loss)


def _penalties(
    matrix: np.ndarray, gram: np.ndarray, roots: np.ndarray, degrees: np.ndarray
) -> tuple[np.ndarray, int]:
    """A ridge for each degree by MacKay's (1992) updates, and the number of terms worth keeping.

    The ridge also keeps the expansion from putting mass where the design has no point.
    """
    projected, counts = roots @ matrix, np.bincount(degrees)
    ridge = 1e-4 * (1.0 + np.arange(len(counts))) ** 2
    floor = 1e-13 * np.trace(gram) + 1e-300
    for _ in range(4):
        factor = np.linalg.cholesky(gram + np.diag(ridge[degrees]))
        inverse, _ = linalg.lapack.dtrtri(factor, lower=True)
        coefficients = inverse.T @ (inverse @ projected)
        used = (counts - ridge * np.bincount(degrees, (inverse**2).sum(axis=0))).clip(min=1e-3)
        noise = ((roots - matrix @ coefficients) ** 2).sum() / max(len(roots) - used.sum(), 1)
        energy = np.bincount(degrees, coefficients**2)
        ridge = (noise * used / (energy + 1e-300)).clip(floor, 1e6)
    top = np.flatnonzero((used > 0.1 * counts) & (energy > 1e-20)).max(initial=0)
    return ridge[degrees], int(counts[: top + 1].sum())
