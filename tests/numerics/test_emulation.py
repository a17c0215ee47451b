"""The array code behind emulated sampling: patches, sparse terms and mixtures."""

import numpy as np
import pytest
from scipy import special, stats

from pymc_multilevel.numerics.mixture import Mixture
from pymc_multilevel.numerics.patch_fit import fit_patch
from pymc_multilevel.numerics.patches import Quilt, monomials
from pymc_multilevel.numerics.sparse_terms import greedy_terms


def test_greedy_terms_find_a_sparse_polynomial_of_high_degree():
    x = np.random.default_rng(0).uniform(-1, 1, (200, 6))
    y = x[:, :1] ** 8 + x[:, 1:2] * x[:, 2:3] ** 2
    design = monomials(x, greedy_terms(x, np.ones(200), y, 60))
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, y)[0], y, atol=1e-9)


@pytest.mark.parametrize("wide", [False, True])
def test_a_patch_predicts_and_its_slopes_are_those_of_its_values(wide):
    def function(x):
        return np.column_stack([np.tanh(x[:, 0]) + 0.1 * x[:, 1], x[:, 2] / (1 + x[:, 0] ** 2 / 4)])

    x, new = np.split(np.random.default_rng(0).normal(size=(320, 3)), [300])
    patch = fit_patch(x, function(x), x, np.zeros(3, bool), np.ones(2), 1e-12, wide)
    assert patch.squash.any() == wide
    quilt = Quilt([[patch]], np.zeros(20, int))
    assert np.median(np.abs(quilt.predict(new, 0) - function(new))) < (1e-4 if wide else 1e-2)
    for at in (new, 8 * new):  # and far beyond the runs, where the terms level off
        values, slopes = quilt(at)
        np.testing.assert_allclose(quilt(at, sloped=False)[0], values, atol=1e-9)
        steps = [(quilt(at + h)[0] - quilt(at - h)[0]) / 2e-4 for h in 1e-4 * np.eye(3)]
        np.testing.assert_allclose(slopes, np.transpose(steps), atol=1e-4, rtol=1e-3)


def test_a_mixture_draws_from_its_own_density():
    rng = np.random.default_rng(0)
    points = rng.normal(0, 3, (6000, 2))
    modes = [stats.multivariate_normal(centre, 0.2) for centre in ([-3, 0], [3, 1])]

    def log_target(x):
        return np.logaddexp(modes[0].logpdf(x) + np.log(0.2), modes[1].logpdf(x) + np.log(0.8))

    weights = special.softmax(log_target(points) - stats.norm(0, 3).logpdf(points).sum(axis=1))
    mixture = Mixture.fit(points, weights, rng)
    draws = mixture.draw(20_000, rng)
    weights = special.softmax(log_target(draws) - mixture.log_density(draws))
    assert 1 / (weights @ weights) > 10_000
    assert weights @ (draws[:, 0] < 0) == pytest.approx(0.2, abs=4 * 0.004)
    assert weights @ (np.abs(draws[:, 0]) - 3) ** 2 == pytest.approx(0.2, abs=4 * 0.003)
