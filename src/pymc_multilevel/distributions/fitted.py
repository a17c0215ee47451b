"""A smooth density fitted to draws, which keeps their skew, their dependence and their modes.

Each variable is first made nearly normal by a sinh-arcsinh map (Jones and Pewsey 2009). A mixture
of normals then takes what is left, with as many components as held-out draws support.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy

_MOST_COMPONENTS = 8


@dataclass(frozen=True)
class _Mixture:
    #: Per component: the log of its weight and normaliser, its mean, and its whitening matrix.
    constants: np.ndarray
    means: np.ndarray
    whiteners: np.ndarray

    def terms(self, z: Any) -> Any:
        """Each component's log-density at one point, as an array or a tensor."""
        scores = (self.whiteners * (z - self.means)[:, None, :]).sum(axis=-1)
        return self.constants - (scores**2).sum(axis=-1) / 2

    def table(self, z: np.ndarray) -> np.ndarray:
        """The same, (components, points), for many points."""
        scores = (z - self.means[:, None]) @ self.whiteners.mT
        return self.constants[:, None] - (scores**2).sum(axis=-1) / 2


class FittedDensity:
    """The density of draws of shape (draws, variables), given in the order they were made.

    Examples
    --------
    >>> draws = np.random.default_rng(0).normal(3, 2, (4000, 1))
    >>> float(np.exp(FittedDensity(draws).at(np.array([[3.0]]))[0]).round(1))
    0.2
    """

    def __init__(self, draws: np.ndarray) -> None:
        self.warp = np.transpose([_fit_warp(column) for column in draws.T])
        z = _warp(draws, self.warp, np)[0]
        # Neighbouring draws are alike, so whole stretches are held out.
        held = np.arange(len(z)) * 8 // len(z) % 2 == 1
        scores = [_held_out(z, held, 1)]
        while len(scores) < min(_MOST_COMPONENTS, len(z) / (10 * z.shape[1])):
            scores.append(_held_out(z, held, len(scores) + 1))
            if np.argmax(scores) < len(scores) - 2:
                break
        self.mixture = _fit_mixture(z, int(np.argmax(scores > np.max(scores) - 0.005)) + 1)

    def at(self, points: np.ndarray) -> np.ndarray:
        """The log-density at points of shape (points, variables)."""
        z, slopes = _warp(points, self.warp, np)
        return _total(self.mixture.table(z)) + slopes.sum(axis=-1)

    def logp(self, point: Any) -> Any:
        """The log-density at a tensor of shape (variables,)."""
        z, slopes = _warp(point, self.warp, pt)
        terms = self.mixture.terms(z)
        top = terms.max()
        return top + pt.log(pt.exp(terms - top).sum()) + slopes.sum()


def _total(table: np.ndarray) -> np.ndarray:
    """The log of the sum of the components' densities; several times faster than SciPy's."""
    top = table.max(axis=0)
    return top + np.log(np.exp(table - top).sum(axis=0))


def _warp(x: Any, parameters: np.ndarray, xp: Any) -> tuple[Any, Any]:
    """The mapped values, and the logs of the slopes."""
    center, log_scale, skew, tail = parameters
    standard = (x - center) * np.exp(-log_scale)
    z = xp.sinh(tail * xp.arcsinh(standard) - skew)
    return z, np.log(tail) - log_scale + (xp.log1p(z**2) - xp.log1p(standard**2)) / 2


def _fit_warp(x: np.ndarray) -> np.ndarray:
    mean, sd = x.mean(), x.std()

    def loss(parameters: np.ndarray) -> float:
        z, slopes = _warp((x - mean) / sd, parameters, np)
        return float(np.mean(z**2 / 2 - slopes))

    # Tails lighter than a normal's would hold a new posterior back with false confidence.
    bounds = [(-3, 3), (-3, 1), (-1.5, 1.5), (0.3, 1)]
    center, log_scale, skew, tail = scipy.optimize.minimize(loss, [0, 0, 0, 1], bounds=bounds).x
    return np.array([mean + sd * center, np.log(sd) + log_scale, skew, tail])


def _held_out(z: np.ndarray, held: np.ndarray, components: int) -> float:
    tables = (_fit_mixture(z[~part], components).table(z[part]) for part in (held, ~held))
    return float(np.mean([_total(table).mean() for table in tables]))


def _fit_mixture(z: np.ndarray, components: int) -> _Mixture:
    """Expectation-maximisation, with one imagined draw of the overall spread in each component."""
    seeds = z[np.random.default_rng(0).choice(len(z), components, replace=False)]
    nearest = ((z - seeds[:, None]) ** 2).sum(axis=-1).argmin(axis=0)
    shares = (nearest == np.arange(components)[:, None]) + 1e-3
    overall, best = np.atleast_2d(np.cov(z.T)) + 1e-10 * np.eye(z.shape[1]), -np.inf
    for _ in range(200):
        counts = shares.sum(axis=1) + 1e-10
        means = shares @ z / counts[:, None]
        deviations = z - means[:, None]
        scatter = (shares[..., None] * deviations).mT @ deviations + overall
        whiteners = np.linalg.inv(np.linalg.cholesky(scatter / (counts + 1)[:, None, None]))
        constants = np.log(counts / counts.sum()) + np.linalg.slogdet(whiteners)[1]
        mixture = _Mixture(constants - z.shape[1] * np.log(2 * np.pi) / 2, means, whiteners)
        table = mixture.table(z)
        density = _total(table)
        if density.mean() < best + 2e-5:
            break
        shares, best = np.exp(table - density), density.mean()
    return mixture
