import math
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pymc_multilevel as pmm

ANGLES = [stats.uniform(-np.pi, 2 * np.pi)] * 3
SYMMETRIC = stats.uniform(-1, 2)


def ishigami(a, b, c):
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def draw(marginals, runs, seed=0):
    rng = np.random.default_rng(seed)
    return np.column_stack([m.rvs(runs, random_state=rng) for m in marginals])


def error(chaos, x, y):
    return ((chaos(x) - y) ** 2).mean(axis=0).sum() / y.var(axis=0).sum()


def curves(x):
    t = np.linspace(0, 3, 40)
    return np.exp(0.3 * x[:, :1]) * np.sin(t * (2 + 0.5 * x[:, 1:2])) + x[:, 2:] * t


def test_ishigami_has_its_analytic_indices():
    x = draw(ANGLES, 250)
    chaos = pmm.fit_chaos(x, ishigami(*x.T), ANGLES)
    v1, v2, v13 = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.08 * np.pi**8 / 225
    variance, indices = v1 + v2 + v13, chaos.sobol()
    assert (chaos.mean, chaos.variance) == pytest.approx((3.5, variance), rel=1e-6)
    np.testing.assert_allclose(indices["first"] * variance, [v1, v2, 0], atol=1e-5)
    np.testing.assert_allclose(indices["total"] * variance, [v1 + v13, v2, v13], atol=1e-5)
    pairs = [[0, 0, v13], [0, 0, 0], [v13, 0, 0]]
    np.testing.assert_allclose(indices["second"] * variance, pairs, atol=1e-5)


def test_twenty_additive_inputs_have_their_analytic_indices():
    marginals, rates = [stats.uniform()] * 20, np.linspace(0.1, 2, 20)
    x = draw(marginals, 400)
    indices = pmm.fit_chaos(x, np.exp(rates * x).sum(axis=1), marginals).sobol()
    variances = np.expm1(2 * rates) / (2 * rates) - (np.expm1(rates) / rates) ** 2
    for kind in ("first", "total"):
        np.testing.assert_allclose(indices[kind], variances / variances.sum(), atol=1e-5)


def test_thirty_inputs_stay_within_bounded_memory():
    marginals = [SYMMETRIC] * 30
    x, new = draw(marginals, 400), draw(marginals, 200, seed=1)

    def function(x):
        return x.sum(axis=1) + x[:, 0] ** 7 + x[:, 3] * x[:, 17] * x[:, 29]

    pmm.fit_chaos(x[:, :1], x[:, 0], marginals[:1])  # compiling is not the subject
    tracemalloc.start()
    chaos = pmm.fit_chaos(x, function(x), marginals, degree=10)  # of 847,660,528 terms
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6
    assert error(chaos, new, function(new)) < 1e-20


@pytest.mark.parametrize(("inputs", "degree", "runs"), [(100, 1, 130), (20, 2, 260)])
def test_an_output_that_needs_every_term_gets_them(inputs, degree, runs):
    marginals = [stats.norm()] * inputs
    x, new = draw(marginals, runs), draw(marginals, 50, seed=1)
    chaos = pmm.fit_chaos(x, x.sum(axis=1) ** degree, marginals, degree=degree)
    assert error(chaos, new, new.sum(axis=1) ** degree) < 1e-20


def test_no_fit_collapses_on_a_small_design():
    new = draw(ANGLES, 1000, seed=200)
    for seed in range(200):
        x = draw(ANGLES, 50, seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The surrogate is a poor fit")
            chaos = pmm.fit_chaos(x, ishigami(*x.T), ANGLES)
        assert error(chaos, new, ishigami(*new.T)) < 0.5  # a constant has 1


def test_units_change_nothing():
    x, new = draw([SYMMETRIC] * 3, 80), draw([SYMMETRIC] * 3, 20, seed=1)
    scale, shift, units = np.array([1e9, 1e-7, 3]), np.array([5e9, 0, 273]), np.logspace(-9, 9, 40)
    marginals = [stats.uniform(b - a, 2 * a) for a, b in zip(scale, shift, strict=True)]
    plain = pmm.fit_chaos(x, curves(x) + 1, [SYMMETRIC] * 3, degree=4)
    scaled = pmm.fit_chaos(x * scale + shift, (curves(x) + 1) * units, marginals, degree=4)
    np.testing.assert_allclose(scaled(new * scale + shift) / units, plain(new), atol=1e-8)
    np.testing.assert_allclose(scaled.sobol()["total"], plain.sobol()["total"], atol=1e-8)
    np.testing.assert_allclose(scaled.loo_errors, plain.loo_errors, rtol=1e-4, atol=1e-20)


@pytest.mark.parametrize(
    ("marginal", "function"),
    [
        (stats.norm(3, 2), np.square),
        (stats.expon(scale=2), np.square),
        (stats.gamma(2.5, 1, 3), np.square),
        (stats.beta(a=2, b=0.7, loc=1, scale=4), np.square),
        (stats.lognorm(0.8, scale=3), np.log),
        (stats.loguniform(0.1, 50), np.log),
        (stats.weibull_min(1.7), np.square),
        (stats.gumbel_r(1, 2), np.square),
        (stats.triang(0.3), np.square),
        (stats.truncnorm(-1, 2), np.square),
        (stats.cauchy(scale=0.5), np.arcsinh),
    ],
    ids=lambda value: getattr(getattr(value, "dist", None), "name", ""),
)
def test_moments_and_slopes_under_any_marginal(marginal, function):
    x = draw([marginal], 40)[:, 0]
    chaos = pmm.fit_chaos(x, function(x), marginal)
    with np.errstate(over="ignore"):
        mean = marginal.expect(function)
        variance = marginal.expect(lambda u: (function(u) - mean) ** 2)
    assert chaos.mean == pytest.approx(mean, rel=1e-5, abs=1e-7)
    assert chaos.variance == pytest.approx(variance, rel=1e-5)
    np.testing.assert_allclose(chaos.jacobian(x)[:, 0], function(x + 1e-30j).imag * 1e30, 1e-6)


def test_scipys_random_variables_are_marginals():
    marginals = [stats.Normal(mu=1.0, sigma=2.0), stats.Uniform(a=0.0, b=6.0)]
    chaos = pmm.fit_chaos(lambda a, b: a * b, marginals, max_runs=20, random_seed=0)
    assert (chaos.mean, chaos.variance) == pytest.approx((3, 5 * 12 - 9))


def test_least_squares_keeps_every_term_or_chooses_its_degree():
    marginals = [SYMMETRIC] * 3
    x = draw(marginals, 60)
    y = np.exp(x @ [0.5, 0.2, 0.1])
    quadratic = pmm.fit_chaos(x, y, marginals, method="ols", degree=2)
    monomials = [x[:, i] * x[:, j] for i in range(3) for j in range(i + 1)]
    design = np.column_stack([np.ones(60), x, *monomials])
    np.testing.assert_allclose(quadratic(x), design @ np.linalg.lstsq(design, y)[0])
    assert pmm.fit_chaos(x, y, marginals, method="ols", degree=2, q=0.5).terms == 7
    assert pmm.fit_chaos(x, y, marginals, method="ols").degree == 4  # 5 would have 56 terms
    with pytest.raises(ValueError, match=r"Too few runs.*degree 6"):
        pmm.fit_chaos(x, y, marginals, method="ols", degree=6)


@pytest.mark.parametrize("options", [{}, {"explained": 0.97}, {"standardize": False}])
def test_the_error_of_a_vector_output_includes_the_truncation(options):
    x, new = draw([SYMMETRIC] * 3, 150), draw([SYMMETRIC] * 3, 2000, seed=1)
    chaos = pmm.fit_chaos(x, curves(x), [SYMMETRIC] * 3, degree=4, **options)
    assert chaos.components < 12
    assert 1 / 3 < chaos.loo_error / error(chaos, new, curves(new)) < 3
    assert (chaos.loo_error > 1e-3) == ("explained" in options)


def test_indices_per_output_and_aggregated():
    x, t = draw([stats.norm()] * 2, 30), np.arange(6.0)
    y = np.column_stack([x[:, :1] + t * x[:, 1:], np.full(30, 0.1)])
    chaos = pmm.fit_chaos(pd.DataFrame(x, columns=["a", "b"]), y, [stats.norm()] * 2)
    np.testing.assert_allclose(chaos.variance, [*(1 + t**2), 0])
    np.testing.assert_allclose(chaos.sobol()["first"].sel(input="a"), [*1 / (1 + t**2), np.nan])
    np.testing.assert_allclose(chaos.sobol(aggregate=True)["total"], [6 / 61, 55 / 61])


@pytest.mark.parametrize("outputs", [(), (30,)])
def test_noise_is_reported_as_a_poor_fit(outputs):
    marginals = [SYMMETRIC] * 8
    for seed in range(5):
        x, y = (
            draw(marginals, 60, seed),
            np.random.default_rng(99 + seed).normal(size=(60, *outputs)),
        )
        with pytest.warns(UserWarning, match="poor fit"):
            chaos = pmm.fit_chaos(x, y, marginals)
        assert chaos.poor
        assert chaos.loo_error > 0.5
    with pytest.raises((UserWarning, ValueError), match="Sobol indices"):
        chaos.sobol()


def test_failed_and_repeated_runs_are_set_aside():
    x = draw(ANGLES, 80)
    y = ishigami(*x.T)
    clean = pmm.fit_chaos(x, y, ANGLES)
    with pytest.warns(UserWarning, match="2 of 82 runs hold NaN"):
        holed = pmm.fit_chaos(np.vstack([x, x[:2] / 2]), np.append(y, [np.nan, np.inf]), ANGLES)
    assert (holed.failed_runs, holed.training_runs, holed.loo_error) == (2, 80, clean.loo_error)
    with pytest.warns(UserWarning, match="80 runs are duplicates"):
        doubled = pmm.fit_chaos(np.vstack([x, x]), np.append(y, y), ANGLES)
    np.testing.assert_allclose(doubled(x / 2), clean(x / 2))


def test_dependent_runs_are_pointed_out():
    x = draw(ANGLES, 60)[:, [0, 1, 1]]
    with pytest.warns(UserWarning, match="'x2' and 'x3' are correlated"):
        pmm.fit_chaos(x, x.sum(axis=1), ANGLES)


X = draw(ANGLES, 30)


@pytest.mark.parametrize(
    ("x", "y", "marginals", "message"),
    [
        (X[:4], X[:4, 0], ANGLES, "Too few runs: 4"),
        (X[:0], X[:0, 0], ANGLES, "Too few runs: 0"),
        (X[[0, 1] * 15], X[:, 0], ANGLES, "28 are duplicates"),
        (X, np.full(30, np.nan), ANGLES, "30 hold NaN"),
        (X, np.full(30, 0.1), ANGLES, "output is constant"),
        (X * [1, 0, 1], X[:, 0], ANGLES, "'x2' is constant"),
        (X * [1, 1, 2], X[:, 0], ANGLES, "outside the support.*'x3'"),
        (X * 1000, X[:, 0], [stats.norm()] * 3, "far outside its marginal"),
        (X, X[:9, 0], ANGLES, "y has shape"),
        (X.T, X[:, 0], ANGLES, "x has shape"),
        (X, X[:, 0], [*ANGLES[:2], stats.poisson(2)], "'x3'.*continuous"),
        (X, X[:, 0], [*ANGLES[:2], stats.norm], "'x3'.*with its parameters"),
        (X, X[:, 0], [*ANGLES[:2], stats.norm(0, -1)], "'x3'.*invalid"),
        (pd.DataFrame({"Load": X[:, 0]}), X[:, 0], {"load": ANGLES[0]}, "Did you mean 'Load'"),
    ],
)
def test_bad_runs_are_refused_with_the_cause(x, y, marginals, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pmm.fit_chaos(x, y, marginals)


@pytest.mark.parametrize("design", ["sobol", "lhs"])
def test_a_design_grows_until_the_tolerance_is_met(design):
    simulator = pmm.ForwardModel(ishigami)
    options = {"max_runs": 1000, "tolerance": 1e-6, "design": design, "random_seed": 1}
    chaos, new = pmm.fit_chaos(simulator, ANGLES, **options), draw(ANGLES, 1000)
    assert simulator.runs == chaos.training_runs <= 256
    assert chaos.names == ("a", "b", "c")
    assert error(chaos, new, ishigami(*new.T)) < 1e-5
    assert pmm.fit_chaos(ishigami, marginals=ANGLES, **options).loo_error == chaos.loo_error


def test_a_spent_budget_raises_with_the_surrogate_so_far():
    simulator = pmm.ForwardModel(lambda a: abs(a))
    with pytest.raises(pmm.FidelityError, match="after 50 runs") as raised:
        pmm.fit_chaos(simulator, [SYMMETRIC], max_runs=50, tolerance=1e-9, random_seed=0)
    assert simulator.runs == raised.value.result.training_runs == 50


def test_simulators_with_failures_vectors_and_fixed_arguments():
    with pytest.warns(UserWarning, match="8 of 32 runs hold NaN"):
        pmm.fit_chaos(lambda a: a if a < 0.5 else math.nan, SYMMETRIC, max_runs=32)
    line = pmm.ForwardModel(lambda t, p: p[0] + p[1] * t, signature="(t),(2)->(t)")
    chaos = pmm.fit_chaos(line, [SYMMETRIC] * 2, max_runs=16, fixed={"t": [0.0, 1.0, 2.0]})
    np.testing.assert_allclose(chaos([0.5, 0.25]), [0.5, 0.75, 1.0])
    with pytest.raises(ValueError, match="needs a signature"):
        pmm.fit_chaos(lambda p: p.sum(), [SYMMETRIC] * 2, max_runs=16)
    with pytest.raises(ValueError, match="budget"):
        pmm.fit_chaos(ishigami, ANGLES)
