"""Triangular polynomial maps that are monotone whatever their coefficients.

Score k of a point x is ``shift(x[:k])`` plus the integral of ``0.1 + 0.9 exp(rate(x[:k], t))`` over
t from 0 to x[k], with polynomials ``shift`` and ``rate`` (after Marzouk et al. 2016). The map
leads from points to scores, so its density at a point that was evaluated once is explicit in the
coefficients, and fitting needs no further evaluation.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import linalg, special
from scipy.optimize.elementwise import find_root

from .frames import Frame, log_normal
from .index_sets import total_degree
from .polynomials import Basis

#: Beyond this many standard deviations the rate is constant, so the map is onto.
_EDGE = 6.0
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_NODES, _WEIGHTS = (_NODES + 1) / 2, _WEIGHTS / 2
_STEEPEST = 30.0
#: The least slope. Without it a tail that no point has seen could stretch out without limit.
_FLATTEST = 0.1
_RIDGE = 1e-7
#: The penalty on a map that moves its mass away from all the points.
_LEAK = 0.03


class _Component:
    """The terms of one score. Those with a power of its own variable belong to the rate."""

    def __init__(self, axis: int, degree: int) -> None:
        self.indices = total_degree(axis + 1, degree)
        self.power = self.indices[:, -1].astype(int)
        self.parents = Basis(self.indices * (np.arange(axis + 1) < axis))
        self.own = Basis.hermite(1, degree - 1)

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

    def path(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Polynomials (n, nodes, degree) and weights for the integrals; the last node is t."""
        inside = t.clip(-_EDGE, _EDGE)
        nodes = np.outer(inside, np.r_[_NODES, 1.0])
        return self.own(nodes[..., None]), np.c_[np.outer(inside, _WEIGHTS), t - inside]


def _integrate(
    collected: np.ndarray, polynomials: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A score, its log-slope, and the part of the slope at each node that the rate controls."""
    rates = np.einsum("nqp,np->nq", polynomials, collected[:, 1:])
    free = (1 - _FLATTEST) * np.exp(rates.clip(-_STEEPEST, _STEEPEST))
    slopes = _FLATTEST + free
    return collected[:, 0] + (weights * slopes).sum(axis=1), np.log(slopes[:, -1]), free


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

    def _parts(self) -> list[tuple[_Component, np.ndarray]]:
        components = _components(len(self), self.degree)
        edges = np.cumsum([len(component.power) for component in components])
        return list(zip(components, np.split(self.coefficients, edges[:-1]), strict=True))

    def raised(self) -> "Triangular":
        """The same map, with the terms of one more degree."""
        pairs = zip(self._parts(), _components(len(self), self.degree + 1), strict=True)
        padded = [np.pad(old, (0, len(new.power) - len(old))) for (_, old), new in pairs]
        return replace(self, degree=self.degree + 1, coefficients=np.concatenate(padded))

    def scores(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, log_volume = self.frame.scores(points[:, self.order])
        z, log_slope = np.empty(x.shape), np.full(len(x), log_volume)
        for k, (component, coefficients) in enumerate(self._parts()):
            collected = component.collect(component.terms(x[:, : k + 1]), coefficients)
            z[:, k], rate, _ = _integrate(collected, *component.path(x[:, k]))
            log_slope += rate
        return z, log_slope

    def points(self, scores: np.ndarray) -> np.ndarray:
        x = np.zeros(scores.shape)
        for k, (component, coefficients) in enumerate(self._parts()):
            collected = component.collect(component.terms(x[:, : k + 1]), coefficients)
            x[:, k] = _solve(component, collected, scores[:, k])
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
        for k, (component, coefficients) in enumerate(self._parts()[: max(pins) + 1]):
            if k == min(pins):  # up to here, all rows of values share the work
                x = np.tile(x, (len(values), 1))
            collected = component.collect(component.terms(x[:, : k + 1]), coefficients)
            if k in pins:
                row = self.frame.factor[k]
                x[:, k] = (pins[k].repeat(len(scores)) - self.frame.centre[k] - x @ row) / row[k]
                z[:, k], rate, _ = _integrate(collected, *component.path(x[:, k]))
                log_density = log_density + log_normal(z[:, [k]]) + rate - np.log(row[k])
            else:
                x[:, k] = _solve(component, collected, z[: len(x), k])
        return z.reshape(len(values), *scores.shape), log_density.reshape(len(values), -1)


def _solve(component: _Component, collected: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Where each row has its score: between the edges by a search, beyond them on a line."""
    collected[:, 0] -= scores

    def score(t: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return _integrate(collected[rows.astype(int)], *component.path(t))[0]

    edge = np.where(collected[:, 0] > 0, -_EDGE, _EDGE)
    value, rate, _ = _integrate(collected, *component.path(edge))
    roots = edge - value * np.exp(-rate)
    if len(rows := np.flatnonzero(value * edge > 0)):
        bracket = np.minimum(edge[rows], 0), np.maximum(edge[rows], 0)
        roots[rows] = find_root(score, bracket, args=(rows,), tolerances={"xatol": 1e-11}).x
    return roots


class Likeness:
    """The log-density of a map at fixed points, as a function of its coefficients."""

    def __init__(self, mapping: Triangular, points: np.ndarray) -> None:
        self.mapping = mapping
        x, self.log_volume = mapping.frame.scores(points[:, mapping.order])
        self.tables = [
            (component.terms(x[:, : k + 1]), *component.path(x[:, k]))
            for k, component in enumerate(_components(len(mapping), mapping.degree))
        ]

    def __call__(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-densities (n,) and their exact derivatives (n, coefficients)."""
        values, derivatives = self.log_volume, []
        parts = replace(self.mapping, coefficients=coefficients)._parts()
        for (component, own), (terms, polynomials, weights) in zip(parts, self.tables, strict=True):
            z, rate, free = _integrate(component.collect(terms, own), polynomials, weights)
            values = values + log_normal(z[:, None]) + rate
            effects = -z[:, None] * weights * free
            effects[:, -1] += free[:, -1] * np.exp(-rate)
            by_rate = np.einsum("nq,nqp->np", effects, polynomials)
            derivatives.append(terms * np.c_[-z, by_rate][:, component.power])
        return np.asarray(values), np.hstack(derivatives)


@np.errstate(over="ignore", invalid="ignore")
def fit_map(
    start: Triangular, points: np.ndarray, weights: np.ndarray, log_crowding: np.ndarray
) -> Triangular:
    """Fit a map to an importance sample, by Levenberg-Marquardt steps.

    The loss is the Kullback-Leibler divergence from the sample to the map, with both normalised
    over the sample's points. So it has no sampling noise at a perfect fit, and the map gains
    nothing by cutting off a tail that the points have missed.
    """
    likeness = Likeness(start, points)
    ridge = _RIDGE + 0.1 * (weights @ weights) ** 2 * len(start.coefficients)

    def assess(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray, float]:
        values, derivatives = likeness(coefficients)
        log_seen = special.logsumexp(values - log_crowding)
        log_masses = values - log_crowding - log_seen
        masses = np.exp(log_masses)
        penalty = ridge * coefficients @ coefficients + _LEAK * log_seen**2
        return penalty / 2 - weights @ log_masses, masses, derivatives, log_seen

    perfect = -weights @ np.log(weights.clip(min=1e-300))
    coefficients, damping = start.coefficients, 1e-3
    loss, masses, derivatives, log_seen = assess(coefficients)
    for _ in range(15):
        mean = masses @ derivatives
        gradient = (1 + _LEAK * log_seen) * mean - weights @ derivatives + ridge * coefficients
        derivatives = (derivatives - mean) * np.sqrt((masses + weights) / 2)[:, None]
        fisher = derivatives.T @ derivatives + _LEAK * np.outer(mean, mean)
        while True:
            try:
                factor = linalg.cho_factor(fisher + (ridge + damping) * np.eye(len(fisher)))
                trial = coefficients - linalg.cho_solve(factor, gradient)
                if (outcome := assess(trial))[0] < loss:
                    break
            except ValueError:  # not positive definite, or not finite
                pass
            if (damping := 10 * damping) > 1e6:
                return replace(start, coefficients=coefficients)
        gain, coefficients, damping = loss - outcome[0], trial, damping / 10
        loss, masses, derivatives, log_seen = outcome
        if gain < 0.03 * (loss - perfect) and damping < 0.1:
            break
    return replace(start, coefficients=coefficients)
