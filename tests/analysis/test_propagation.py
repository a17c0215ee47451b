"""Two-level propagation against closed forms, draw by draw."""

import logging

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats
from scipy.special import ndtr, ndtri

import pymc_multilevel as pmm
import risk_problems as problems
from risk_problems import given, margin_cdf

COUNT = 200


def assert_matches(result, exact, predictive=None, units=None):
    """Within 3 tolerances of the exact figures of the same draws, and within the stated errors."""
    ends = np.quantile(exact, [0.5, 0.05, 0.95], method="nearest")
    expected = np.array([exact.mean() if predictive is None else predictive, *ends])
    misses = np.abs(result.summary()["value"] - expected)
    assert (misses < 0.15 * (expected if units is None else units)).all(), result
    assert (misses <= 4 * result.error + 1e-3 * (expected if units is None else units)).all()


def fixed(function, inputs, **options):
    """A propagation with next to no ignorance."""
    idata, model = given(unused=np.zeros(16))
    forward = pmm.ForwardModel(function, vectorized=True)
    return pmm.propagate(forward, idata, model, inputs, random_seed=1, **options)


@pytest.fixture(scope="module")
def margin():
    problem = problems.resistance(COUNT)
    mu, sigma = (problem.idata["posterior"][name].to_numpy()[0] for name in ("mu", "sigma"))
    return problem.propagate(random_seed=1), mu, sigma


@pytest.mark.parametrize(
    "make", [problems.resistance, problems.constant, problems.four_regions, problems.correlated]
)
def test_one_in_a_million_for_all_draws_from_a_few_runs(make):
    problem = make(COUNT)
    result = problem.propagate(random_seed=1).failure_probability()
    assert_matches(result, problem.exact)
    resolved = problem.exact > 1e-12
    assert np.log(result.draws.values[0][resolved] / problem.exact[resolved]).std() < 0.25
    assert result.runs < 2500


def test_a_mode_of_failure_that_gives_no_warning_is_found():
    problem = problems.hidden(40)
    result = problem.propagate(random_seed=1, emulate=False).failure_probability()
    assert_matches(result, problem.exact)


def test_a_function_that_no_emulator_follows_is_run_instead(caplog):
    problem = problems.pass_or_fail(COUNT)
    with caplog.at_level(logging.WARNING):
        assert_matches(problem.propagate(random_seed=1).failure_probability(), problem.exact)
    assert "No emulator follows" in caplog.text
    with pytest.raises(pmm.FidelityError, match="Raise `max_runs`") as error:
        (limited := problem.propagate(random_seed=1, max_runs=1500)).failure_probability()
    assert limited.runs <= 1500
    assert isinstance(error.value.result, pmm.Statistic)


def test_the_box_matches_quadrature(margin):
    result, mu, sigma = margin
    box = result.box(level=0.8)
    curves = margin_cdf(box["value"].values[:, None], mu, sigma)
    for name, level in {"lower": 0.1, "median": 0.5, "upper": 0.9}.items():
        misses = np.abs(box[name] - np.quantile(curves, level, axis=1))
        assert (misses < 4 * box["error"] + 1e-3).all()
    assert box["error"].max() < 0.012
    np.testing.assert_allclose(box["predictive"], curves.mean(axis=1), atol=0.01)
    np.testing.assert_allclose(
        result.box(15, level=1)["upper"], margin_cdf(15, mu, sigma).max(), atol=0.03
    )


@pytest.mark.parametrize("probability", [0.05, 1e-6, 0.5, 0.999])
def test_quantiles_match_quadrature(margin, probability):
    result, mu, sigma = margin

    def solve(p, rows):
        return optimize.brentq(lambda v: margin_cdf(v, mu[rows], sigma[rows]).mean() - p, -20, 60)

    exact = np.array([solve(probability, [i]) for i in range(COUNT)])
    step = 0.01 * min(probability, 1 - probability)
    unit = 100 * (solve(probability + step, slice(None)) - solve(probability, slice(None)))
    assert_matches(result.quantile(probability), exact, solve(probability, slice(None)), unit)


def test_both_tails_and_probabilities_near_one(margin):
    result, mu, sigma = margin
    assert_matches(result.failure_probability(above=32), 1 - margin_cdf(32, mu, sigma))
    likely = result.failure_probability(below=24)
    np.testing.assert_allclose(likely.draws[0], margin_cdf(24, mu, sigma), atol=0.06)
    assert likely.upper <= 1


def test_the_reducible_variance_and_its_sources():
    rng = np.random.default_rng(1)
    means, other = rng.normal(size=(1000, 30)), rng.normal(size=1000)
    idata, model = given(means=means, other=other, idle=rng.normal(size=1000))
    inputs = {"x": pm.Normal.dist(2 * model["means"][3], 3)}
    shares = pmm.propagate(
        lambda x, other: x + other, idata, model, inputs, random_seed=1
    ).variance()
    ignorance = np.var(2 * means[:, 3] + other)
    assert shares.reducible == pytest.approx(ignorance / (ignorance + 9), abs=0.01)
    assert abs(shares.reducible - 5 / 14) < 4 * shares.error < 0.1
    assert list(shares.sources.index) == ["means[3]", "other", "unexplained"]
    np.testing.assert_allclose(shares.sources / shares.reducible, [0.8, 0.2, 0], atol=0.04)


def test_an_unknown_scatter_shows_in_the_tail_but_not_in_the_variance():
    idata, model = given(sd=np.random.default_rng(1).lognormal(0, 0.2, COUNT))
    result = pmm.propagate(
        lambda x: x, idata, model, {"x": pm.Normal.dist(0, model["sd"])}, random_seed=1
    )
    assert result.variance().reducible < 1e-3
    assert result.quantile(0.01).sources["sd"] > 0.9


def test_stated_errors_cover_the_limit_of_many_draws():
    """Fresh posteriors and seeds: the misses are of the size of the errors."""
    scores = []
    exact = [ndtr(-4 / np.hypot(1, 0.2)), *ndtr(-4 + 0.2 * ndtri([0.5, 0.05, 0.95]))]
    for seed in range(12):
        idata, model = given(mean=np.random.default_rng(seed).normal(0, 0.2, 100))
        inputs = {"x": pm.Normal.dist(model["mean"]), "y": pm.Normal.dist()}
        forward = pmm.ForwardModel(lambda x, y: 4 - x + 0 * y, vectorized=True)
        result = pmm.propagate(forward, idata, model, inputs, random_seed=seed)
        table = result.failure_probability().summary()
        scores.append((table["value"] - exact) / table["error"])
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.6


@pytest.mark.parametrize(
    ("dist", "reference"),
    [
        (lambda: pm.Gumbel.dist(10, 2), stats.gumbel_r(10, 2)),
        (lambda: pm.Weibull.dist(8, 3), stats.weibull_min(8, scale=3)),
        (lambda: pm.Gamma.dist(3, 2), stats.gamma(3, scale=0.5)),
        (lambda: pm.TruncatedNormal.dist(0, 1, lower=1), stats.truncnorm(1, np.inf)),
        (lambda: pm.Normal.dist(pm.Normal.dist(1, 3), 4), stats.norm(1, 5)),
        (lambda: pm.Normal.dist(size=(2, 2)).sum() / 2, stats.norm()),
    ],
)
def test_families_nesting_and_expressions(dist, reference):
    result = fixed(lambda x: x, {"x": dist()}).failure_probability(above=reference.isf(1e-6))
    assert result.predictive == pytest.approx(1e-6, rel=0.1)


def test_a_simulator_in_a_parameter_runs_once_for_each_draw():
    draws, double = np.linspace(1, 2, 30), pmm.ForwardModel(lambda k: 2 * k)
    idata, model = given(k=draws)
    result = pmm.propagate(
        lambda x: x, idata, model, {"x": pm.Normal.dist(double(model["k"]))}, random_seed=1
    )
    np.testing.assert_allclose(result.quantile().draws[0], 2 * draws + ndtri(0.05), atol=0.1)
    assert double.runs == 30
    with pytest.raises(ValueError, match="as an expression"):
        pmm.propagate(lambda x: x, idata, model, {"x": pm.Normal.dist(double(pm.Normal.dist()))})


def test_one_distribution_under_two_names_is_drawn_twice():
    dist = pm.Normal.dist()
    assert fixed(lambda a, b: a - b, {"a": dist, "b": dist}).variance().total == pytest.approx(
        2, rel=0.02
    )


def test_a_small_corner_is_found_by_going_downhill():
    result = fixed(lambda x: (1.2 - x).max(axis=1), {"x": pm.Normal.dist(size=6)}, emulate=False)
    assert result.failure_probability().predictive == pytest.approx(ndtr(-1.2) ** 6, rel=0.15)


def test_a_small_corner_beside_a_broad_region_is_found():
    def margin(a, x):
        return np.minimum(5.5 - a, (1.2 - x).max(axis=1))

    result = fixed(margin, {"a": pm.Normal.dist(), "x": pm.Normal.dist(size=6)}, emulate=False)
    exact = ndtr(-1.2) ** 6 + ndtr(-5.5)
    assert result.failure_probability().predictive == pytest.approx(exact, rel=0.15)


def test_an_unreachable_limit_is_not_passed_off_as_resolved():
    with pytest.warns(UserWarning, match="No run reached the limit"):
        result = fixed(lambda x: x, {"x": pm.Uniform.dist(1, 2)}).failure_probability()
    assert (result.upper, result.error["upper"]) == (0, 1e-12)
    assert "below 1e-12" in repr(result)


def test_without_variability_each_draw_is_one_run():
    draws = np.random.default_rng(1).normal(size=COUNT)
    idata, model = given(k=draws)
    result = pmm.propagate(lambda k: k + 1, idata, model)
    assert result.failure_probability().predictive == np.mean(draws <= -1)
    assert result.quantile(0.1).predictive == pytest.approx(np.quantile(draws + 1, 0.1), abs=0.05)
    assert result.variance().reducible == pytest.approx(1)
    assert result.runs == COUNT


class TestFailedRuns:
    @staticmethod
    def margin(edge, **options):
        inputs = {"a": pm.Normal.dist(), "b": pm.Normal.dist()}
        return fixed(lambda a, b: np.where(b > edge, np.nan, 4.5 - a), inputs, **options)

    def test_a_rare_region_that_outweighs_failure_is_an_error(self):
        with pytest.raises(pmm.FidelityError, match=r"failed=-np\.inf"):
            self.margin(4).failure_probability()

    def test_it_can_count_either_way(self):
        collapse, safe = (self.margin(4, failed=x).failure_probability() for x in (-np.inf, np.inf))
        assert collapse.predictive == pytest.approx(ndtr(-4) + ndtr(-4.5), rel=0.12)
        assert safe.predictive == pytest.approx(ndtr(-4.5), rel=0.12)

    def test_a_negligible_region_does_no_harm(self):
        result = self.margin(6)
        assert result.failure_probability().predictive == pytest.approx(ndtr(-4.5), rel=0.12)
        assert result.failures > 0
        assert result.runs < 3000

    def test_the_box_and_quantiles_do_not_drop_them(self):
        for figure in ("box", "quantile", "variance"):
            with pytest.raises(pmm.FidelityError, match="runs failed"):
                getattr(self.margin(2), figure)()
        box = self.margin(1, failed=-np.inf).box([-10])
        assert box["median"].item() == pytest.approx(ndtr(-1), abs=0.02)


def test_runs_are_those_of_the_simulator_and_a_seed_repeats():
    problem = problems.resistance(20)
    forward = pmm.ForwardModel(problem.function)
    first, second = (
        pmm.propagate(forward, problem.idata, problem.model, problem.inputs, random_seed=3)
        for _ in range(2)
    )
    assert forward.runs == 0
    assert repr(first.quantile()) == repr(second.quantile())
    assert forward.runs == first.runs + second.runs


def test_bad_input_is_named():
    idata, model = given(mu=np.zeros(9), E=np.ones((9, 4)))
    other, normal = given(nu=np.zeros(9))[1], pm.Normal.dist()
    for function, inputs, message in [
        (lambda mv: mv, {}, "'mv' has no value"),
        (lambda E: E, {}, "For a new specimen"),
        (lambda x: x, {"x": pm.Normal.dist(other["nu"])}, "another model"),
        (lambda x: x, {"x": pm.Normal.dist(0, model["mu"] - 1)}, "impossible parameters at 9"),
        (lambda x: x, {"x": pm.VonMises.dist(0, 1)}, "no quantile function"),
        (lambda x: x, {"x": pm.NormalMixture.dist([0.5, 0.5], [0, 1], 1)}, "no quantile function"),
        (lambda x: x, {"x": pm.Normal.dist(size=500)}, "limit is 200"),
        (lambda x: x, {"x": stats.norm()}, "pm.Normal.dist"),
        (lambda x: x, {"x": normal, "y": 1}, "no input 'y'"),
        (pmm.ForwardModel(lambda x: [x, x], "()->(2)"), {"x": normal}, "must be one number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pmm.propagate(function, idata, model, inputs)
    result = pmm.propagate(lambda x: x, idata, model, {"x": normal})
    with pytest.raises(ValueError, match=r"such as 0\.05"):
        result.quantile(5)
    with pytest.raises(ValueError, match=r"such as 0\.9"):
        result.failure_probability(level=95)
    with pytest.raises(ValueError, match="not both"):
        result.failure_probability(below=0, above=1)
    assert result.runs == 0
