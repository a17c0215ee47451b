"""The masonry models against their densities written out, and against quadrature."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from linear import density
from pymc_multilevel.cases import masonry
from pymc_multilevel.templates.draws import evaluate

TABLE = masonry.load()


def test_known_components_give_the_moments_recomputed_from_the_printed_table():
    model = masonry.known_components().build(TABLE[TABLE["batch"] <= 2])
    k, alpha = (
        x.ravel() for x in np.meshgrid(np.linspace(0.17, 0.23, 601), 1 - np.arange(0.5, 240) / 2000)
    )
    wall = model["wall"]
    terms = pm.logp(wall, model.rvs_to_values[wall], warn_rvs=False).sum()
    (logp,) = evaluate([terms], {model["k"]: k, model["alpha"]: alpha})
    weights = np.exp(logp - logp.max())
    assert (k[logp.argmax()], alpha[logp.argmax()]) == pytest.approx((0.193, 1), abs=5e-4)
    for x, mean, sd, digit in [(k, 0.1955, 0.0036, 1e-4), (alpha, 0.988, 0.011, 1e-3)]:
        moments = np.average(x, weights=weights), np.sqrt(np.cov(x, aweights=weights, ddof=0))
        assert moments == pytest.approx((mean, sd), abs=digit / 2)


def test_unknown_components_follow_equation_7_8():
    rng = np.random.default_rng(0)
    mu, sigma = rng.uniform(2.5, 3.5, (2, 5)), rng.uniform(0.1, 0.3, (2, 5))
    point = {
        "brick_mu": mu[0],
        "mortar_mu": mu[1],
        "brick_sigma": sigma[0],
        "mortar_sigma": sigma[1],
    }
    laws = {
        "brick": (mu[0], sigma[0]),
        "mortar": (mu[1], sigma[1]),
        "wall": (np.log(0.2) + 0.9 * mu[0] + 0.1 * mu[1], np.hypot(0.9 * sigma[0], 0.1 * sigma[1])),
    }
    expected, batch = np.log(2) + 10 * np.log(2 / 4), TABLE["batch"] - 1
    for name, (location, scale) in laws.items():
        expected += np.nansum(
            stats.lognorm(scale[batch], 0, np.exp(location[batch])).logpdf(TABLE[name])
        )
    model = masonry.unknown_components().build(TABLE)
    assert density(model, k=0.2, alpha=0.9, **point) == pytest.approx(expected)
