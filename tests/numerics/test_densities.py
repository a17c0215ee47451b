"""The kernels behind PushForward, against closed forms and differences."""

import numpy as np
import pytest
from scipy import special, stats

from pymc_multilevel.numerics import elementary, kde, quantiles, roots, turning, vector_roots

NORMAL = np.empty((1, 0))


def one_line(line, y, shapes=NORMAL):
    y = np.asarray(y, float)
    return roots.log_density(line[None, None], y, shapes, np.zeros(1), np.zeros(len(y), int))


def one_sheet(function, y, side, m=2):
    t = np.meshgrid(*[roots.nodes(side)] * m, indexing="ij")
    sheet = np.stack(function(*t), axis=-1).reshape(1, 1, -1, m)
    return vector_roots.log_density(sheet, y, np.zeros(1), np.zeros(len(y), int))


def assert_pullback(module, varied, fixed, rng):
    logp = module.log_density(*varied, *fixed)
    assert np.isfinite(logp).all()
    cotangent = rng.normal(size=len(logp))
    bars = module.pullback(*varied, *fixed, logp, cotangent)
    for position, bar in enumerate(bars):
        direction = rng.normal(size=bar.shape)
        ahead, behind = (
            module.log_density(
                *[x + h * direction if i == position else x for i, x in enumerate(varied)], *fixed
            )
            for h in (1e-6, -1e-6)
        )
        expected = cotangent @ (ahead - behind) / 2e-6
        assert np.sum(bar * direction) == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("count", [4, 7, 8, 33])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_straight_line_is_exact_far_into_the_tails(count, sign):
    y = np.array([-400, -9, 1, 1.3, 11, 50.0])
    logp = one_line(1 + sign * 2 * roots.nodes(count), y)
    np.testing.assert_allclose(logp, stats.norm(1, 2).logpdf(y), rtol=1e-9)


@pytest.mark.parametrize("count", [4, 9, 32])
def test_both_roots_of_a_fold_count(count):
    y = np.array([1e-6, 0.01, 1, 9, -0.1])
    logp = one_line((roots.nodes(count) + 0.7) ** 2, y)
    np.testing.assert_allclose(logp, stats.ncx2(1, 0.49).logpdf(y), atol=1e-4)


def test_many_roots():
    y = np.linspace(-0.95, 0.95, 9)
    turns = 2 * np.pi * np.arange(-5, 6)[:, None]
    solutions = np.vstack([np.arcsin(y) + turns, np.pi - np.arcsin(y) + turns])
    exact = stats.norm(0, 3).pdf(solutions).sum(axis=0) / np.sqrt(1 - y**2)
    np.testing.assert_allclose(np.exp(one_line(np.sin(3 * roots.nodes(128)), y)), exact, rtol=1e-5)


def test_the_error_falls_at_a_high_order_in_the_nodes():
    y = np.exp(np.linspace(-2, 2, 41))
    errors = [
        np.abs(one_line(np.exp(roots.nodes(n)), y) - stats.lognorm(1).logpdf(y)).max()
        for n in (16, 32)
    ]
    assert errors[1] < errors[0] / 2**6


def test_a_bounded_input_has_hard_edges():
    y = np.array([0.99, 1.001, 2, 2.999, 3.01])
    logp = one_line(1 + 2 * roots.nodes(4, True), y, np.array([[2.5, 0.7]]))
    expected = stats.beta(2.5, 0.7, 1, 2).logpdf(y)
    np.testing.assert_allclose(logp, expected, atol=1e-8)


def test_failed_nodes_lose_their_mass():
    t = roots.nodes(201)
    y = np.array([-2, 0.5, 1.01, 1.5, 2.5])
    logp = one_line(np.where((t > 1.02) & (t < 2), np.nan, t), y)
    np.testing.assert_allclose(logp, np.where(y == 1.5, -np.inf, stats.norm.logpdf(y)))
    assert one_line(np.full(8, np.nan), y).max() == -np.inf


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("bounded", [False, True])
def test_gradient_of_roots(seed, bounded):
    rng = np.random.default_rng(seed)
    t = roots.nodes(12)
    lines = rng.normal(size=(2, 5, 1)) + t + 0.3 * t**2 * rng.random((2, 5, 1))
    lines[0, 0, 8:] = np.nan
    shapes = rng.uniform(1, 4, (2, 2 * bounded))
    fixed = np.log(rng.dirichlet(np.ones(5))), rng.integers(2, size=9)
    assert_pullback(roots, (lines, rng.uniform(0, 3, 9), shapes), fixed, rng)


def test_beyond_bounded_lines_the_gradient_leads_back():
    rng = np.random.default_rng(0)
    lines, y = rng.random((2, 5, 1)) + roots.nodes(6, True), np.array([-1, 1, 3, 4, -2.0])
    varied, fixed = (lines, y, rng.uniform(1, 4, (2, 2))), (np.zeros(5), np.arange(5) % 2)
    assert (roots.log_density(*varied, *fixed) < -50).tolist() == [True, False, True, True, True]
    assert_pullback(roots, varied, fixed, rng)


@pytest.mark.parametrize(
    ("solve", "steepest", "lead"), [([1], True, 2), ([0], False, 3), ([2, 0], True, -1)]
)
def test_turning_is_a_rotation_with_the_stated_gradient(solve, steepest, lead):
    rng, settings = np.random.default_rng(0), (np.array(solve), steepest, lead)
    probes, cotangent = rng.normal(size=(4, 4, 3, len(solve))), rng.normal(size=(4, 4, 3))
    probes[0, 1, 0] = np.nan
    matrix = turning.turn(np.eye(4), probes, *settings)[..., 0]
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(4), atol=1e-14)
    scores, step = rng.normal(size=(4, 4)), 1e-6 * rng.normal(size=probes.shape)
    ahead, behind = (turning.turn(scores, probes + h, *settings) for h in (step, -step))
    gradient = turning.pullback(scores, probes, cotangent, *settings)
    assert np.sum(gradient * step) == pytest.approx(np.sum(cotangent * (ahead - behind)) / 2, 1e-6)


def test_the_vectorised_logarithm_and_exponential():
    for x in [*np.geomspace(1e-300, 1e300, 41), *np.linspace(0.5, 2, 41)]:
        assert elementary.log(x) == pytest.approx(np.log(x), rel=1e-15, abs=1e-16)
        assert elementary.exp(-x) == pytest.approx(np.exp(-x), abs=1e-13)


@pytest.mark.parametrize("m", [2, 3])
def test_a_flat_sheet_is_exact(m):
    rng = np.random.default_rng(m)
    a, y = rng.normal(size=(m, m)), rng.normal(size=(20, m)) * np.geomspace(0.1, 30, 20)[:, None]
    logp = one_sheet(lambda *t: np.tensordot(a, t, 1), y, 4, m)
    np.testing.assert_allclose(logp, stats.multivariate_normal(cov=a @ a.T).logpdf(y), rtol=1e-6)


def test_a_folded_sheet_has_two_roots():
    x = np.random.default_rng(0).normal(size=(2, 200))
    y = np.column_stack([x[0] ** 2, x[0] ** 2 + x[1]])
    logp = one_sheet(lambda a, b: (a**2, a**2 + b), y, 8)
    expected = stats.chi2(1).logpdf(y[:, 0]) + stats.norm.logpdf(x[1])
    np.testing.assert_allclose(logp, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_gradient_of_vector_roots(seed):
    rng = np.random.default_rng(seed)
    a, b = np.meshgrid(*[roots.nodes(9)] * 2, indexing="ij")
    sheet = np.stack([a + np.sin(b / 2), np.exp(b / 4) * 4 + a * b / 10], axis=-1).reshape(-1, 2)
    sheets = sheet + rng.normal(size=(2, 3, 1, 2))
    sheets[0, 0, 0] = np.nan
    fixed = np.log(rng.dirichlet(np.ones(3))), rng.integers(2, size=6)
    assert_pullback(vector_roots, (sheets, rng.normal((0, 4), size=(6, 2))), fixed, rng)


@pytest.mark.parametrize("m", [1, 3])
def test_kde_equals_the_direct_sum_even_in_the_tails(m):
    rng = np.random.default_rng(m)
    points, log_weights = 5 * rng.normal(size=(2, m, 203)), np.log(rng.dirichlet(np.ones(203)))
    y, group = rng.normal(size=(8, m)) * np.geomspace(1, 1e3, 8)[:, None], np.arange(8) % 2
    terms = stats.norm.logpdf(y[:, :, None] - points[group]).sum(axis=1) + log_weights
    points[:, 0, :50] = np.nan
    logp = kde.log_density(points, y, log_weights, group)
    np.testing.assert_allclose(logp, special.logsumexp(terms[:, 50:], axis=1), rtol=1e-11)
    assert_pullback(kde, (points, y), (log_weights, group), rng)
    assert kde.log_density(points * np.nan, y, log_weights, group).max() == -np.inf


@pytest.mark.parametrize("count", [9, 999])
@pytest.mark.parametrize(
    ("family", "exact", "shapes"),
    [
        ("beta", stats.beta, (4.0, 1.3)),
        ("beta", stats.beta, (0.5, 0.8)),
        ("gamma", stats.gamma, (0.6,)),
        ("gamma", stats.gamma, (300.0,)),
        ("student", stats.t, (3.0,)),
    ],
)
def test_quantiles(family, exact, shapes, count):
    z, arguments = np.linspace(-5, 5, count)[:, None], [np.array([s]) for s in shapes]
    x = quantiles.quantile(family, z, *arguments)
    np.testing.assert_allclose(x, exact(*shapes).ppf(special.ndtr(z)), rtol=1e-5, atol=1e-7)
    ahead, behind = (exact(shapes[0] + h, *shapes[1:]).cdf(x) for h in (1e-4, -1e-4))
    implicit = -(ahead - behind) / 2e-4 / exact(*shapes).pdf(x)
    slope = quantiles.quantile_slope(family, 1, x, z, *arguments)
    np.testing.assert_allclose(slope, implicit, rtol=1e-3, atol=1e-5)
