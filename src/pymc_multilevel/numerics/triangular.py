"""Triangular polynomial maps that are monotone whatever their coefficients.

Score k of a point x is ``shift(x[:k])`` plus the integral of ``0.1 + 0.9 exp(rate(x[:k], t))`` over
t from 0 to x[k], with polynomials ``shift`` and ``rate`` (after Marzouk et al. 2016). The map
leads from points to scores, so its density at a point that was evaluated once is explicit in the
coefficients, and fitting needs no further evaluation.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numba
import numpy as np

from .frames import Frame, log_normal
from .index_sets import total_degree
from .polynomials import Basis

#: Beyond this many standard deviations the rate is constant, so the map is onto.
_EDGE = 6.0
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_NODES, _WEIGHTS = (_NODES + 1) / 2, _WEIGHTS / 2
STEEPEST = 30.0
#: The least slope. Without it a tail that no point has seen could stretch out without limit.
FLATTEST = 0.1


class _Component:
    """The terms of one score. Those with a power of its own variable belong to the rate."""

    def __init__(self, axis: int, degree: int) -> None:
        self.indices = total_degree(axis + 1, degree)
        self.power = self.indices[:, -1].astype(int)
        self.parents = Basis(self.indices * (np.arange(axis + 1) < axis))
        self.own = Basis.hermite(1, degree - 1)
        grid = np.linspace(-1, 1, degree)
        #: The coefficients (polynomials, powers) of the polynomials in the own variable.
        self.monomials = np.linalg.solve(
            np.vander(grid, increasing=True), self.own(grid[:, None])
        ).T

    def terms(self, x: np.ndarray) -> np.ndarray:
        """Each term's factor (n, terms) in the earlier variables."""
        terms = self.parents(x)
        if (far := np.abs(x[:, :-1]).max(axis=1, initial=0) > _EDGE).any():
            level = self.parents(x[far].clip(-_EDGE, _EDGE))
            terms[far] = np.where(self.power > 0, level, terms[far])
        return terms

    def collect(self, terms: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """The shift, then the rate's coefficients in the own variable: (n, 1 + degree)."""
        return terms @ (coefficients[:, None] * (self.power[:, None] == range(len(self.own) + 1)))

    def score(self, collected: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's score at t, and its log-slope."""
        integrals, slopes = _integrals(collected[:, 1:] @ self.monomials, t.copy())
        return collected[:, 0] + integrals, np.log(slopes)

    def solve(self, collected: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Where each row has its score."""
        return _newton(collected[:, 0] - scores, collected[:, 1:] @ self.monomials)

    def path(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Polynomials (n, nodes, degree) and weights for the integrals; the last node is t."""
        inside = t.clip(-_EDGE, _EDGE)
        nodes = np.outer(inside, np.r_[_NODES, 1.0])
        return self.own(nodes[..., None]), np.c_[np.outer(inside, _WEIGHTS), t - inside]


@cache
def _components(variables: int, degree: int) -> tuple[_Component, ...]:
    return tuple(_Component(axis, degree) for axis in range(variables))


def count_coefficients(variables: int, degree: int) -> int:
    return math.comb(variables + degree + 1, variables) - 1


@dataclass(frozen=True, eq=False)
class Triangular:
    """A map from points to scores: reorder the variables, whiten them, then bend.

    Examples
    --------
    >>> identity = Triangular.linear(Frame.of(np.zeros(2), np.eye(2)), np.arange(2)).raised()
    >>> bent = replace(identity, coefficients=np.full(9, 0.1))
    >>> bent.points(bent.scores(np.array([[1.0, -9.0]]))[0]).round(8)
    array([[ 1., -9.]])
    """

    order: np.ndarray
    frame: Frame
    degree: int
    coefficients: np.ndarray

    @classmethod
    def linear(cls, frame: Frame, order: np.ndarray) -> "Triangular":
        ordered = Frame.spanned(frame.centre[order], frame.factor[order])
        return cls(order, ordered, 1, np.zeros(count_coefficients(len(frame), 1)))

    def __len__(self) -> int:
        return len(self.order)

    def parts(self) -> list[tuple[_Component, np.ndarray]]:
        components = _components(len(self), self.degree)
        edges = np.cumsum([len(component.power) for component in components])
        return list(zip(components, np.split(self.coefficients, edges[:-1]), strict=True))

    def raised(self) -> "Triangular":
        """The same map, with the terms of one more degree."""
        pairs = zip(self.parts(), _components(len(self), self.degree + 1), strict=True)
        padded = [np.pad(old, (0, len(new.power) - len(old))) for (_, old), new in pairs]
        return replace(self, degree=self.degree + 1, coefficients=np.concatenate(padded))

    def scores(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, log_volume = self.frame.scores(points[:, self.order])
        z, log_slope = np.empty(x.shape), np.full(len(x), log_volume)
        for k, (component, coefficients) in enumerate(self.parts()):
            collected = component.collect(component.terms(x[:, : k + 1]), coefficients)
            z[:, k], rate = component.score(collected, x[:, k])
            log_slope += rate
        return z, log_slope

    def points(self, scores: np.ndarray) -> np.ndarray:
        x = np.zeros(scores.shape)
        for k, (component, coefficients) in enumerate(self.parts()):
            collected = component.collect(component.terms(x[:, : k + 1]), coefficients)
            x[:, k] = component.solve(collected, scores[:, k])
        return self.frame.points(x)[:, np.argsort(self.order)]

    def pinned(
        self, scores: np.ndarray, variables: list[int], values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Change the scores (n, size) of some variables so that these take each row of ``values``.

        Returns the scores (rows, n, size), and the log-density (rows, n) of the values, each given
        the variables before it.
        """
        pins = dict(zip(np.argsort(self.order)[variables].tolist(), values.T, strict=True))
        x, z, log_density = np.zeros(scores.shape), np.tile(scores, (len(values), 1)), np.zeros(1)
        for k, (component, coefficients) in enumerate(self.parts()[: max(pins) + 1]):
            if k == min(pins):  # up to here, all rows of values share the work
                x = np.tile(x, (len(values), 1))
            collected = component.collect(component.terms(x[:, : k + 1]), coefficients)
            if k in pins:
                row = self.frame.factor[k]
                x[:, k] = (pins[k].repeat(len(scores)) - self.frame.centre[k] - x @ row) / row[k]
                z[:, k], rate = component.score(collected, x[:, k])
                log_density = log_density + log_normal(z[:, [k]]) + rate - np.log(row[k])
            else:
                x[:, k] = component.solve(collected, z[: len(x), k])
        return z.reshape(len(values), *scores.shape), log_density.reshape(len(values), -1)


@numba.njit(cache=True)
def _integrals(rates: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The integral of each row's slope up to t, and the slope there. Rates are in monomials."""
    integrals, slopes = np.empty(len(t)), np.empty(len(t))
    for i in range(len(t)):
        inside = min(max(t[i], -_EDGE), _EDGE)
        slopes[i] = _slope(rates, i, inside)
        integrals[i] = _integral(rates, i, inside) + (t[i] - inside) * slopes[i]
    return integrals, slopes


@numba.njit(cache=True, error_model="numpy")
def _newton(shifts: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Where `_integrals` cancel the shifts, by Newton steps in a bracket."""
    roots = np.empty(len(shifts))
    for i, shift in enumerate(shifts):
        edge = -_EDGE if shift > 0 else _EDGE
        t, value, slope, near, far = 0.0, shift, _slope(rates, i, 0.0), 0.0, 2 * edge
        for turn in range(100):
            step = -value / slope
            if not abs(step) > 1e-12 or (t == edge and step * edge > 0):  # beyond it, a line
                break
            trial = min(max(t + step, -_EDGE), _EDGE)
            # Far from the root, steps can jump from end to end of the bracket.
            gains = (trial - near) * (far - trial) > 0 and (
                turn < 8 or turn % 2 or abs(far) > _EDGE
            )
            t = trial if gains else (near + far) / 2
            value, slope = shift + _integral(rates, i, t), _slope(rates, i, t)
            near, far = (t, far) if value * edge < 0 else (near, t)
        roots[i] = t + step
    return roots


@numba.njit(cache=True)
def _integral(rates: np.ndarray, i: int, t: float) -> float:
    if rates.shape[1] == 1:
        return t * _slope(rates, i, t)
    total = 0.0
    for q in range(len(_NODES)):
        total += _WEIGHTS[q] * _slope(rates, i, t * _NODES[q])
    return t * total


@numba.njit(cache=True)
def _slope(rates: np.ndarray, i: int, t: float) -> float:
    rate = 0.0
    for power in range(rates.shape[1] - 1, -1, -1):
        rate = rate * t + rates[i, power]
    return FLATTEST + (1 - FLATTEST) * math.exp(min(max(rate, -STEEPEST), STEEPEST))
