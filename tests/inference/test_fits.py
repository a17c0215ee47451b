"""What fit_laplace, fit_spectral and fit_transport all promise."""

import dataclasses

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op
from scipy import integrate, stats

import pymc_multilevel as pmm
from support import assert_mean

METHODS = [pmm.fit_laplace, pmm.fit_spectral, pmm.fit_transport]
REFINING = METHODS[1:]
DESIGN = np.array([[1.0, 0.0], [1.0, 1.0], [1.0, 3.0]])
PRIOR = np.array([[1.0, 0.6], [0.6, 2.0]])
DATA = np.array([0.5, 1.0, 3.5])
COVARIANCE = np.linalg.inv(np.linalg.inv(PRIOR) + DESIGN.T @ DESIGN)
MEAN = COVARIANCE @ DESIGN.T @ DATA


def linear_model():
    """A dependent prior and a black box, with a posterior in closed form."""
    batches = []

    def line(k):
        batches.append(len(k))
        return k @ DESIGN.T

    forward = pmm.ForwardModel(line, "(2)->(3)", vectorized=True)
    with pm.Model(coords={"term": ["level", "slope"]}) as model:
        k = pm.MvNormal("k", np.zeros(2), PRIOR, dims="term")
        pm.Deterministic("total", k.sum())
        pm.Normal("y", pm.Deterministic("line", forward(k)), observed=pm.Data("data", DATA))
    return model, forward, batches


@pytest.fixture(scope="module", params=METHODS)
def linear(request):
    model, forward, batches = linear_model()
    fit = request.param(model=model, random_seed=1)
    return fit, forward.runs, list(batches)


def test_matches_the_closed_form(linear):
    fit = linear[0]
    evidence = stats.multivariate_normal(cov=DESIGN @ PRIOR @ DESIGN.T + np.eye(3)).logpdf(DATA)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-5)
    assert fit.mean["k"] == pytest.approx(MEAN, abs=1e-3)
    assert fit.sd["k"] == pytest.approx(np.sqrt(np.diag(COVARIANCE)), abs=1e-3)
    assert fit.sd["total"] == pytest.approx(np.sqrt(COVARIANCE.sum()), abs=1e-3)
    assert fit.covariance.to_numpy() == pytest.approx(COVARIANCE, abs=1e-3)
    assert list(fit.covariance.index) == list(fit.summary().index) == ["k[level]", "k[slope]"]
    assert "k[slope]" in repr(fit)


def test_information_gain_matches_the_closed_form(linear):
    ratio = np.linalg.solve(PRIOR, COVARIANCE)
    gain = np.trace(ratio) + MEAN @ np.linalg.solve(PRIOR, MEAN) - 2 - np.linalg.slogdet(ratio)[1]
    assert linear[0].information_gain == pytest.approx(gain / 2, abs=1e-3)


def test_expectation_of_any_quantity(linear):
    fit = linear[0]
    value, error = fit.expectation(lambda x: x["k"] > 0.5)
    assert np.all(np.abs(value - stats.norm.sf(0.5, MEAN, np.diag(COVARIANCE) ** 0.5)) < 4 * error)
    assert np.all(error < 0.01)
    with pytest.raises(ValueError, match="one row for each"):
        fit.expectation(lambda x: x["k"][0])


def test_runs_are_counted_and_go_out_in_batches(linear):
    fit, runs, batches = linear
    assert fit.runs == runs == sum(batches) < 1100
    assert len(batches) < runs / 8


def test_draws_are_what_pm_sample_returns(linear):
    idata = linear[0].sample(1000, chains=2, random_seed=1)
    posterior = idata["posterior"]
    assert posterior["k"].dims == ("chain", "draw", "term")
    assert posterior["line"].values == pytest.approx(posterior["k"].values @ DESIGN.T)
    assert idata["observed_data"]["y"].values == pytest.approx(DATA)
    slope = posterior["k"].sel(term="slope")
    assert_mean(slope, MEAN[1])
    assert_mean((slope - MEAN[1]) ** 2, COVARIANCE[1, 1])
    again = linear[0].sample(1000, chains=2, var_names=["k"], random_seed=1)["posterior"]
    assert list(again.data_vars) == ["k"]
    assert np.array_equal(again["k"], posterior["k"])
    with pytest.raises(ValueError, match="draws must be"):
        linear[0].sample(0)
    with pytest.raises(MemoryError, match="1,000,000,000,000 draws would take about"):
        linear[0].sample(10**12)
    with pytest.raises(ValueError, match="no variable 'q'"):
        linear[0].sample(1, var_names=["q"])


def test_the_result_is_immutable(linear):
    fit = linear[0]
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.log_evidence = 0.0
    with pytest.raises(TypeError):
        fit.mean["k"] = 0.0
    with pytest.raises(ValueError, match="read-only"):
        fit.sd["k"][0] = 0.0


def test_new_data_leave_an_earlier_fit_alone():
    model, _, _ = linear_model()
    fit = pmm.fit_transport(model, random_seed=1)
    pm.set_data({"data": DATA + 2}, model=model)
    assert_mean(fit.sample(3000, random_seed=1)["posterior"]["total"], MEAN.sum())


@pytest.mark.parametrize("method", METHODS)
def test_tiny_evidence_and_extreme_units(method):
    data = np.random.default_rng(0).normal(16.0, 1.0, 1000)
    with pm.Model():
        pm.Normal("y", pm.Normal("E", 15e9, 3e9) / 1e9, observed=data)
        pm.Normal("z", pm.Normal("h", 0.0, 1e-3), 1e-9, observed=1e-3)
        fit, again = method(random_seed=1), method(random_seed=1)
    exact = stats.multivariate_normal(np.full(1000, 15), 9 + np.eye(1000)).logpdf(data)
    assert exact < -500 * np.log(10)
    assert fit.log_evidence == pytest.approx(exact + stats.norm.logpdf(1e-3, 0, 1e-3), abs=1e-4)
    assert fit.sd["h"] == pytest.approx(1e-9, rel=1e-3, abs=0)
    assert again.summary().equals(fit.summary())


@pytest.mark.parametrize("method", METHODS)
def test_a_second_mode_is_found(method):
    def density(x):
        return stats.norm.pdf(x, 0.3) * stats.norm.pdf(2.0, x**2, 0.2)

    left, right = (integrate.quad(density, *ends)[0] for ends in ((-3, 0), (0, 3)))
    with pm.Model():
        pm.Normal("y", pm.Normal("x", 0.3) ** 2, 0.2, observed=2.0)
        fit = method(random_seed=1)
    assert fit.log_evidence == pytest.approx(np.log(left + right), abs=0.01)
    assert [np.sign(centre["x"]) for _, centre in fit.modes] == [1, -1]
    assert fit.modes[1][0] == pytest.approx(left / (left + right), abs=0.01)
    assert_mean(
        1.0 * (fit.sample(2000, random_seed=1)["posterior"]["x"] < 0), left / (left + right)
    )


@pytest.mark.parametrize("method", REFINING)
def test_bounded_and_dependent_priors_integrate_to_one(method):
    with pm.Model():
        pm.Uniform("b", 0.0, pm.Uniform("a", 1.0, 2.0))
        pm.HalfNormal("s")
        fit = method(random_seed=1)
    assert fit.log_evidence == pytest.approx(0.0, abs=0.005)
    assert [fit.mean["b"], fit.mean["s"]] == pytest.approx([0.75, np.sqrt(2 / np.pi)], abs=0.005)
    draws = fit.sample(2000, random_seed=1)["posterior"]
    assert ((draws["b"] > 0) & (draws["b"] < draws["a"]) & (draws["a"] < 2)).all()


def test_a_simplex_has_its_known_evidence():
    with pm.Model():
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(3)), observed=[1, 2, 7])
        fit = pmm.fit_spectral(random_seed=1)
    assert fit.log_evidence == pytest.approx(-np.log(66), abs=1e-3)
    assert fit.mean["p"] == pytest.approx(np.array([2, 3, 8]) / 13, abs=1e-3)
    with pytest.raises(ValueError, match=r"constraint ties p\[0\]"):
        fit.marginal("p[0]")


def test_an_lkj_prior_integrates_to_one():
    with pm.Model():
        sd = pm.LogNormal.dist(0, 0.1, shape=2)
        pm.LKJCholeskyCov("c", n=2, eta=10, sd_dist=sd, compute_corr=False)
        fit = pmm.fit_transport(tolerance=0.02, random_seed=1)
    assert fit.log_evidence == pytest.approx(0.0, abs=0.04)


def test_an_op_without_a_gradient():
    class Double(Op):
        itypes = otypes = (pt.dscalar,)

        def perform(self, node, inputs, storage):
            storage[0][0] = np.asarray(2 * inputs[0])

    with pm.Model():
        pm.Normal("y", Double()(pm.Normal("x")), observed=1.0)
        fit = pmm.fit_laplace(random_seed=1)
    assert fit.log_evidence == pytest.approx(stats.norm.logpdf(1, 0, 5**0.5), abs=1e-6)


def test_a_surrogate_in_the_model():
    x = np.random.default_rng(0).normal(size=(30, 2))
    chaos = pmm.fit_chaos(x, x @ [1.0, 2.0], [stats.norm()] * 2)
    with pm.Model():
        pm.Normal("y", chaos(pm.Normal("x", shape=2)), observed=1.0)
        fit = pmm.fit_laplace(random_seed=1)
    assert fit.log_evidence == pytest.approx(stats.norm.logpdf(1, 0, 6**0.5), abs=1e-6)


def pushed_forward(**options):
    data = np.random.default_rng(0).normal(1.0, 1.2, 10)
    forward = pmm.ForwardModel(lambda a, b: a + b, vectorized=True)
    inputs = {"a": pm.Normal.dist(pm.Normal("m"), 1.0), "b": pm.Normal.dist(0.0, 0.5)}
    pmm.PushForward("y", forward, inputs=inputs, observed=data, **options)
    return stats.multivariate_normal(cov=1.25 * np.eye(10) + 1).logpdf(data)


def test_a_push_forward_likelihood():
    with pm.Model():
        exact = pushed_forward()
        assert pmm.fit_laplace(random_seed=1).log_evidence == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pm.Poisson("n", 3.0), "n is discrete.*pm.sample"),
        (lambda: pm.Flat("x"), "x has an improper prior.*pm.sample"),
        (lambda: pm.HalfFlat("x"), "x has an improper prior.*pm.sample"),
        (lambda: pm.VonMises("x", 0.0, 1.0), "x is an angle.*pm.sample"),
        (lambda: pm.Normal("x", shape=2000), "2,000 unknowns.*pm.sample.*fit_bridge"),
        (lambda: pm.Normal("y", observed=1.0), "no unknowns"),
    ],
)
def test_unsuitable_models_are_refused(method, build, message):
    with pm.Model():
        build()
        with pytest.raises(ValueError, match=message):
            method()


def test_a_random_likelihood_is_refused():
    with pm.Model():
        pushed_forward(method="kde", points=256, fresh=True)
        with pytest.raises(ValueError, match=r"random.*sample_smc"):
            pmm.fit_spectral()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("option", [{"tolerance": 0}, {"tolerance": np.nan}, {"starts": 0.5}])
def test_bad_options_are_refused(method, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        method(**option)


def test_a_model_with_no_density_anywhere():
    with pm.Model():
        pm.Exponential("y", pm.LogNormal("rate"), observed=-1.0)
        with pytest.raises(pmm.FidelityError, match=r"no value.*model.debug"):
            pmm.fit_laplace(random_seed=1)


def test_a_bug_in_the_simulator_stops_the_fit():
    with pm.Model():
        pm.Normal("y", pmm.ForwardModel(lambda x: [][0], "()->()")(pm.Normal("x")), observed=1.0)
        with pytest.raises(pmm.SimulatorError):
            pmm.fit_spectral(random_seed=1)


@pytest.mark.parametrize("method", REFINING)
def test_an_unmet_tolerance_raises_with_the_best_result(method):
    with pm.Model():
        pm.StudentT("x", 3.0)
        with pytest.raises(pmm.FidelityError, match="max_evaluations") as caught:
            method(max_evaluations=1000, random_seed=1)
        with pytest.raises(pmm.FidelityError, match="search for the mode"):
            method(max_evaluations=10, random_seed=1)
    best = caught.value.result
    assert best.evaluations <= 1000
    assert best.log_evidence == pytest.approx(0.0, abs=0.05)
    assert best.sd["x"] > 1
