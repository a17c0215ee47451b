"""Fitting a triangular map to an importance sample, with exact gradients."""

from dataclasses import replace

import numpy as np
from scipy import linalg, special

from .frames import log_normal
from .triangular import FLATTEST, STEEPEST, Triangular

_RIDGE = 1e-7
#: The penalty on a map that moves its mass away from all the points.
_LEAK = 0.03


def _integrate(
    collected: np.ndarray, polynomials: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A score, its log-slope, and the part of the slope at each node that the rate controls."""
    rates = np.einsum("nqp,np->nq", polynomials, collected[:, 1:])
    free = (1 - FLATTEST) * np.exp(rates.clip(-STEEPEST, STEEPEST))
    slopes = FLATTEST + free
    return collected[:, 0] + (weights * slopes).sum(axis=1), np.log(slopes[:, -1]), free


class Likeness:
    """The log-density of a map at fixed points, as a function of its coefficients."""

    def __init__(self, mapping: Triangular, points: np.ndarray) -> None:
        self.mapping = mapping
        x, self.log_volume = mapping.frame.scores(points[:, mapping.order])
        self.tables = [
            (component.terms(x[:, : k + 1]), *component.path(x[:, k]))
            for k, (component, _) in enumerate(mapping.parts())
        ]

    def __call__(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-densities (n,) and their exact derivatives (n, coefficients)."""
        values, derivatives = self.log_volume, []
        parts = replace(self.mapping, coefficients=coefficients).parts()
        for (component, own), (terms, polynomials, weights) in zip(parts, self.tables, strict=True):
            z, rate, free = _integrate(component.collect(terms, own), polynomials, weights)
            values = values + log_normal(z[:, None]) + rate
            effects = -z[:, None] * weights * free
            effects[:, -1] += free[:, -1] * np.exp(-rate)
            by_rate = np.einsum("nq,nqp->np", effects, polynomials)
            derivatives.append(terms * np.c_[-z, by_rate][:, component.power])
        return np.asarray(values), np.hstack(derivatives)


def regressed(mapping: Triangular, points: np.ndarray, weights: np.ndarray) -> Triangular:
    """A start for `fit_map`, which from a straight map may not find its way round a bend.

    Each variable is normal about its polynomial regression on those before it.
    """
    x, roots, parts = mapping.frame.scores(points[:, mapping.order])[0], np.sqrt(weights), []
    for k, (component, _) in enumerate(mapping.parts()):
        shift, own = component.power == 0, np.zeros(len(component.power))
        terms = component.terms(x[:, : k + 1])[:, shift]
        mean = np.linalg.lstsq(roots[:, None] * terms, roots * x[:, k])[0]
        sd = np.sqrt(weights @ (x[:, k] - terms @ mean) ** 2).clip(1e-3, 0.5 / FLATTEST)
        own[shift] = -mean / sd
        own[np.argmax(component.power == 1)] = np.log((1 / sd - FLATTEST) / (1 - FLATTEST))
        parts.append(own)
    return replace(mapping, coefficients=np.concatenate(parts))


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
        penalty = ridge * ((coefficients - start.coefficients) ** 2).sum() + _LEAK * log_seen**2
        return penalty / 2 - weights @ log_masses, masses, derivatives, log_seen

    perfect = -weights @ np.log(weights.clip(min=1e-300))
    coefficients, damping = start.coefficients, 1e-3
    loss, masses, derivatives, log_seen = assess(coefficients)
    for _ in range(15):
        mean = masses @ derivatives
        gradient = (1 + _LEAK * log_seen) * mean - weights @ derivatives
        gradient += ridge * (coefficients - start.coefficients)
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
