"""The problems of without_mcmc.py, each with a reference that uses none of the methods.

Every likelihood goes through a ForwardModel, whose count of runs is the cost of each contender.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_multilevel as pmm
from pymc_multilevel.cases import heat

KNOWN_SD = [8.78, 4.05, 12.58, 3.60, 11.05, 8.70, 20.80, 1.23, 19.36, 12.07]
UNKNOWN_SD = [31.23, 27.50, 24.91, 25.99, 32.88, 36.41, 27.81, 25.19, 37.96, 34.84]


@dataclass(frozen=True)
class Answer:
    log_evidence: float
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def weighted(cls, values, log_weights):
        weights = special.softmax(log_weights)
        mean = weights @ values
        return cls(special.logsumexp(log_weights), mean, np.sqrt(weights @ (values - mean) ** 2))

    def errors(self, other):
        """The error of another answer's log-evidence, and its worst moment's, in sds."""
        moments = np.abs([other.mean - self.mean, other.sd - self.sd]) / self.sd
        return abs(other.log_evidence - self.log_evidence), moments.max()


@dataclass(frozen=True)
class Problem:
    model: pm.Model
    forward: pmm.ForwardModel
    reference: Callable[[], Answer]


def gauss_legendre(log_density, *ranges):
    nodes, weights = np.polynomial.legendre.leggauss(120)
    axes = np.meshgrid(*[a + (b - a) * (nodes + 1) / 2 for a, b in ranges])
    volumes = np.prod(np.meshgrid(*[(b - a) * weights / 2 for a, b in ranges]), axis=0)
    points = np.column_stack([axis.ravel() for axis in axes])
    return Answer.weighted(points, log_density(points) + np.log(volumes.ravel()))


def known_sd():
    forward = pmm.ForwardModel(lambda mu: mu, vectorized=True)
    with pm.Model() as model:
        pm.Normal("y", forward(pm.Normal("mu", 11.5, 1.5)), 5.0, observed=KNOWN_SD)

    def log_density(x):
        return stats.norm.logpdf(KNOWN_SD, x, 5).sum(axis=1) + stats.norm.logpdf(x[:, 0], 11.5, 1.5)

    return Problem(model, forward, lambda: gauss_legendre(log_density, (0, 22)))


def unknown_sd():
    forward = pmm.ForwardModel(lambda a, b: np.c_[a, b], "(),()->(2)", vectorized=True)
    with pm.Model() as model:
        both = forward(pm.Uniform("mu", 20, 40), pm.Uniform("sigma", 2, 10))
        pm.Normal("y", both[0], both[1], observed=UNKNOWN_SD)

    def log_density(x):
        return stats.norm.logpdf(UNKNOWN_SD, x[:, :1], x[:, 1:]).sum(axis=1) - np.log(20 * 8)

    return Problem(model, forward, lambda: gauss_legendre(log_density, (20, 40), (2, 10)))


def banana():
    forward = pmm.ForwardModel(lambda a, b: b - a**2, vectorized=True)
    with pm.Model() as model:
        pm.Normal("y", forward(pm.Normal("a"), pm.Normal("b", 0, 3)), 0.3, observed=0.0)

    def log_density(x):
        a, b = x.T
        return stats.norm.logpdf([a, b / 3, (b - a**2) / 0.3]).sum(axis=0) - np.log(3 * 0.3)

    return Problem(model, forward, lambda: gauss_legendre(log_density, (-4.5, 4.5), (-2, 16)))


def inclusions(count, points=2**17):
    model, forward = heat.build(count)
    plate, data = forward.function, model.rvs_to_values[model["temperature"]].data
    spread = np.sqrt(np.log1p(0.2**2))
    prior = {
        2: stats.uniform(20, 20),
        4: stats.norm(30, 5),
        6: stats.lognorm(spread, scale=30 * np.exp(-(spread**2) / 2)),
    }[count]

    def log_density(k):
        predicted = np.array([plate(row) for row in k])
        likelihood = stats.norm.logpdf(data, predicted, heat.NOISE).sum(axis=1)
        return likelihood + prior.logpdf(k).sum(axis=1)

    def weigh(centre, factor, size):
        """Importance sampling of log k from a Student distribution, in four Sobol designs."""
        designs = [stats.qmc.Sobol(count, rng=seed).random(size // 4) for seed in range(4)]
        scores = stats.t(10)
        z = scores.ppf(np.vstack(designs) + 2.0**-31)
        u = centre + z @ factor.T
        log_proposal = scores.logpdf(z).sum(axis=1) - np.log(np.diag(factor)).sum()
        return u, log_density(np.exp(u)) + u.sum(axis=1) - log_proposal - np.log(size)

    def sampled():
        u, log_weights = weigh(np.full(count, np.log(30)), 0.2 * np.eye(count), 4096)
        for size in (4096, points):
            weights = special.softmax(log_weights)
            factor = np.linalg.cholesky(np.cov(u.T, aweights=weights))
            u, log_weights = weigh(weights @ u, factor, size)
        whole = Answer.weighted(np.exp(u), log_weights)
        parts = map(Answer.weighted, np.split(np.exp(u), 4), np.split(log_weights + np.log(4), 4))
        errors = np.sqrt(np.mean([np.square(whole.errors(part)) for part in parts], axis=0) / 3)
        print(f"  reference: {points:,} runs, errors {errors[0]:.1e} and {errors[1]:.1e} sd")
        return whole

    if count == 2:
        return Problem(model, forward, lambda: gauss_legendre(log_density, (20, 40), (20, 40)))
    return Problem(model, forward, sampled)


PROBLEMS = {
    "known-sd": known_sd,
    "unknown-sd": unknown_sd,
    "banana": banana,
    "heat-2": lambda: inclusions(2),
    "heat-4": lambda: inclusions(4),
    "heat-6": lambda: inclusions(6),
}
