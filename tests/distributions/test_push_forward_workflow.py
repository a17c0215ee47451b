"""PushForward in PyMC's workflow, and the input that it refuses."""

import shutil

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

import pymc_multilevel as pmm
from pymc_multilevel.forward.interpreter import Interpreter, evaluate
from support import QUIET, assert_mean

N = pm.Normal.dist
FAST = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
Y = np.exp(np.random.default_rng(0).normal(0.5, 1, 12))


def add(a, b):
    return a + b


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"specimen": list("abcdefghijkl")}) as model:
        inputs = {"x": N(pm.Normal("mu"), 1)}
        pmm.PushForward("y", lambda x: np.exp(x), inputs, observed=Y, dims="specimen")
    return model


@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_posterior_of_a_conjugate_model(model, sampler):
    options = {"nuts_sampler": sampler, "random_seed": 1, **QUIET}
    idata = pm.sample(500, tune=200, chains=2, cores=1, model=model, **options)
    mu, centre = idata["posterior"]["mu"], np.log(Y).sum() / 13
    assert_mean(mu, centre)
    assert_mean((mu - centre) ** 2, 1 / 13)

    idata = idata.isel(draw=slice(None, None, 5))
    pm.compute_log_likelihood(idata, model=model, progressbar=False, **FAST)
    pointwise = idata["log_likelihood"]["y"]
    assert pointwise.dims == ("chain", "draw", "specimen")
    scale = np.exp(idata["posterior"]["mu"].to_numpy())[..., None]
    np.testing.assert_allclose(pointwise, stats.lognorm(1, scale=scale).logpdf(Y))
    assert az.loo(idata, pointwise=True).pareto_k.shape == (12,)


def test_each_experiment_and_key_gets_its_own_draw():
    shared, load = N(0, 1), np.array([1.0, 10.0, 10.0])
    with pm.Model(coords={"i": range(3)}):
        inputs = {"a": shared, "b": shared, "load": load}
        y = pmm.PushForward("y", lambda a, b, load: load * (a - b), inputs, noise=1.0, dims="i")
    many = pm.distributions.shape_utils.change_dist_size(y, (4000,), expand=True)
    scores = pm.draw(many, random_seed=1, mode="FAST_COMPILE") / np.sqrt(2 * load**2 + 1)
    np.testing.assert_allclose(np.cov(scores.T), np.eye(3), atol=4 * np.sqrt(2 / 4000))


def test_prior_predictive_draws_of_two_outputs():
    with pm.Model():
        inputs = {"a": N(pm.Normal("mu"), 1), "b": pm.Uniform.dist(2, 3)}
        pmm.PushForward(
            "y", lambda a, b: (a, a + b), inputs, observed=[[0, 2.5], [1, 3.2], [0, 2.1]]
        )
        y = pm.sample_prior_predictive(100, random_seed=1, **FAST)["prior_predictive"]["y"]
    assert y.shape == (1, 100, 3, 2)
    assert stats.kstest(np.diff(y).ravel(), stats.uniform(2, 1).cdf).pvalue > 1e-4


def test_a_bare_distribution_runs_nothing_until_it_is_used():
    forward, y = pmm.ForwardModel(add), np.linspace(-3, 3, 6).reshape(2, 3)
    dist = pmm.PushForward.dist(forward, {"a": N(0, 3), "b": N(1, 4)})
    assert forward.runs == 0
    assert pm.draw(dist, random_seed=1, mode="FAST_COMPILE").shape == ()
    np.testing.assert_allclose(evaluate(pm.logp(dist, y)), stats.norm(1, 5).logpdf(y))


def test_new_data_and_conditions_through_set_data():
    with pm.Model() as model:
        b, y = pm.Data("b", [0.0, 1.0]), pm.Data("data", [0.2, 0.5])
        pmm.PushForward("y", add, {"a": N(pm.Flat("mu"), 1), "b": b}, observed=y)
        logp = model.compile_logp(mode="FAST_COMPILE")
        pm.set_data({"b": [3.0, 1.0, 2.0], "data": [1.0, 1.0, 1.0]})
    assert logp({"mu": 0.5}) == pytest.approx(stats.norm.logpdf([2.5, 0.5, 1.5]).sum())


def test_a_prior_on_the_noise_becomes_a_variable():
    with pm.Model() as model:
        noise = pmm.Noise(sigma=pm.HalfNormal.dist(1))
        pmm.PushForward("y", add, {"a": N(0, 1), "b": 1.0}, noise=noise, observed=[0.5, 2.0])
    logp = model.compile_logp(model.y, mode="FAST_COMPILE")({"y_sigma_log__": 0.0})
    assert logp == pytest.approx(stats.norm(1, 2**0.5).logpdf([0.5, 2.0]).sum())


def test_wide_priors_in_si_units():
    y = 3e4 / np.random.default_rng(0).lognormal(np.log(15e9), 0.2, 30)
    with pm.Model() as model:
        mean, sd = pm.Uniform("mean", 0, 100e9), pm.Uniform("sd", 0, 30e9)
        inputs = {"E": pm.Gamma.dist(mu=mean, sigma=sd), "F": 3e4}
        pmm.PushForward("y", lambda E, F: F / E, inputs, observed=y)
    point = {"mean_interval__": np.log(15 / 85), "sd_interval__": np.log(3 / 27)}
    logp = model.compile_logp(model.y, mode="FAST_COMPILE")(point)
    assert logp == pytest.approx(stats.invgamma(25, scale=5e-5).logpdf(y).sum(), abs=0.01)


def test_data_far_in_the_prior_s_tail_are_not_impossible():
    with pm.Model():
        inputs = {"a": N(pm.Normal("mu"), 1), "b": 0.0}
        y = pmm.PushForward("y", add, inputs, observed=[150.0, 151.0])
    assert "roots" in pmm.PushForward.describe(y)


BOTH = {"a": N(0, 1), "b": N(0, 1)}


@pytest.mark.parametrize(
    ("function", "inputs", "options", "message"),
    [
        (lambda a, b: round(a + b), BOTH, {}, "is discrete"),
        (lambda a, b: max(a + b, 0), BOTH, {}, "is discrete, at least in part: it was 0 in"),
        (lambda a, b: 1.0, BOTH, {}, "is constant"),
        (add, {"a": 1.0, "b": 2.0}, {}, "is constant"),
        (lambda a, b: np.nan, BOTH, {}, "simulator failed"),
        (lambda a: [a, 2 * a], {"a": N(0, 1)}, {"observed": [[1, 2]]}, "deficient rank"),
        (lambda a, b: [a + b, np.exp(a + b)], BOTH, {"observed": [[0, 1]]}, "deficient rank"),
        (lambda a, b: a * a + b * b, BOTH, {"observed": [1, -0.5, 2]}, r"y\[1\] = -0.5"),
        (lambda a, b: np.tanh(a + b), BOTH, {"observed": [0, 0.1, 1.5]}, r"y\[2\] = 1.5"),
        (add, BOTH | {"a": 2 * N(0, 1)}, {}, "a is an expression of a `.dist"),
        (add, BOTH | {"a": N(N(0, 1), 1)}, {}, "a is an expression of a `.dist"),
        (add, BOTH | {"a": pm.Poisson.dist(3)}, {}, "input a is discrete"),
        (add, BOTH | {"a": pm.Rice.dist(1, 1)}, {}, "no quantile function"),
        (add, {("a", "b"): N(0, 1)}, {}, "1 component"),
        (add, {("a", "b"): pm.MvNormal.dist(np.zeros(3), np.eye(3))}, {}, "3 component"),
        (add, BOTH | {"b": [1.0, 2.0, 3.0]}, {}, "2 observations.*3 experiments"),
        (add, BOTH | {"b": np.eye(2)}, {}, "experiments lie along one"),
        (add, BOTH, {"observed": [1, np.nan]}, r"y\[1\] is missing"),
        (add, BOTH, {"observed": []}, "no observations"),
        (add, BOTH, {"method": "KDE"}, "Give one of"),
        (add, BOTH, {"solve_for": "c"}, "not integrated out"),
        (add, BOTH, {"solve_for": ("a", "b")}, "one per output"),
        (add, BOTH, {"method": "roots", "bandwidth": 1}, "one method"),
        (add, BOTH, {"bandwidth": -1}, "positive number"),
        (add, BOTH, {"points": 10**9}, "whole number"),
        (
            add,
            BOTH | {"b": np.arange(99.0)},
            {"observed": np.arange(99.0), "points": 2**20, "bandwidth": 1},
            "the limit is",
        ),
        (
            lambda a, b: a * b,
            BOTH | {"b": [1.0, 0.0]},
            {},
            "in experiment 1 the output is constant",
        ),
        (add, BOTH, {"noise": -1}, "standard deviation"),
        (add, BOTH, {"noise": pmm.Noise(relative=0.1)}, "just `sigma`"),
    ],
)
def test_refusals_name_their_cause(function, inputs, options, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pmm.PushForward("y", function, inputs, **{"observed": [0.5, 1.0]} | options)


def test_an_observation_is_impossible_only_if_no_parameter_value_gives_it():
    with pm.Model():
        inputs = {"a": pm.Uniform.dist(0, pm.Uniform("top", 1, 2)), "b": [0.0, 0.0, 5.0]}
        pmm.PushForward("fine", add, inputs, observed=[0.2, 1.99, 6.9])
        with pytest.raises(ValueError, match=r"y\[1\] = 2.1: the largest output found is 2\."):
            pmm.PushForward("y", add, inputs, observed=[0.2, 2.1, 6.9])


def test_a_surrogate_stands_in_for_the_simulator():
    x = np.random.default_rng(0).normal(size=(40, 2))
    chaos = pmm.fit_chaos(x, 3 * x[:, 0] + 4 * x[:, 1], {"a": stats.norm(), "b": stats.norm()})
    logp = evaluate(pm.logp(pmm.PushForward.dist(chaos, BOTH), 2.0))
    assert logp == pytest.approx(stats.norm(0, 5).logpdf(2))


@pytest.mark.skipif(not shutil.which("awk"), reason="needs awk")
def test_an_external_program_that_prints_six_digits():
    program = pmm.Program(
        ["awk", '{printf "%.6g", $1 / $2}', "deck.txt"],
        templates={"deck.txt": "{{load}} {{stiffness}}"},
        read=lambda folder: float((folder / "stdout.txt").read_text()),
    )
    with pm.Model() as model:
        stiffness = pm.LogNormal.dist(pm.Normal("mu"), 0.8)
        inputs = {"load": pm.LogNormal.dist(0, 0.6), "stiffness": stiffness}
        pmm.PushForward("y", program, inputs, observed=Y)
    logp, (mu,) = model.datalogp, model.value_vars
    value, slope = Interpreter([mu], [logp, pytensor.grad(logp, mu)])(-0.2)
    assert value == pytest.approx(stats.lognorm(1, scale=np.exp(0.2)).logpdf(Y).sum(), abs=1e-3)
    assert slope == pytest.approx((0.2 - np.log(Y)).sum(), abs=0.05)


def test_smc_weighs_two_modes():
    with pm.Model():
        inputs = {"a": N(0, 0.1), "b": pm.Normal("b", 0.3, 1)}
        pmm.PushForward("y", lambda a, b: a + b**2, inputs, observed=[1.0])
        idata = pm.sample_smc(400, chains=2, cores=1, random_seed=1, **QUIET, **FAST)
    b = np.linspace(-3, 3, 6000)
    density = stats.norm.pdf(b, 0.3) * stats.norm.pdf(1, b**2, 0.1)
    assert_mean(idata["posterior"]["b"] > 0, density[b > 0].sum() / density.sum())


def test_a_model_can_be_observed_later_and_pickled():
    with pm.Model() as model:
        pmm.PushForward("y", lambda a: 2 * a, {"a": N(pm.Normal("mu"), 1)}, shape=2)
    assert np.abs(model.initial_point()["y"]).max() < 1
    observed = pm.observe(model, {"y": [1.0, 3.0]})
    expected = stats.norm(1, 2).logpdf([1, 3]).sum() + stats.norm.logpdf(0.5)
    for copy in (observed, cloudpickle.loads(cloudpickle.dumps(observed))):
        assert copy.compile_logp(mode="FAST_COMPILE")({"mu": 0.5}) == pytest.approx(expected)
