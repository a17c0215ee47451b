"""sample_emulated against closed forms and quadrature, and each way that it could go wrong."""

import math

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_multilevel as pmm
from support import SENSORS, assert_mean, deflection

GRID = np.linspace(-6, 6, 24001)


def sample(model, draws=200, **options):
    options = {"random_seed": 1, "progressbar": False} | options
    return pmm.sample_emulated(draws, model=model, **options)


def independent(function, data, sigma, centre=0.0, **options):
    """x_i ~ N(centre, 1) and y_i ~ N(function(x_i), sigma), with the posteriors on a grid."""
    forward, data = pmm.ForwardModel(function, vectorized=True, **options), np.array(data)
    with pm.Model() as model:
        pm.Normal("y", forward(pm.Normal("x", centre, shape=len(data))), sigma, observed=data)
    density = stats.norm(centre).pdf(GRID) * stats.norm(function(GRID), sigma).pdf(data[:, None])
    density = np.nan_to_num(density)
    return model, forward, density / density.sum(axis=1, keepdims=True)


def assert_posterior(idata, weights):
    x = idata["posterior"]["x"].to_numpy()
    for i, own in enumerate(weights):
        assert_mean(x[..., i], mean := own @ GRID)
        assert_mean((x[..., i] - mean) ** 2, own @ (GRID - mean) ** 2)


def test_ragged_hierarchy_matches_its_closed_form():
    times = [np.arange(1.0, 3 + i % 3) for i in range(24)]
    owners, t = np.repeat(range(24), list(map(len, times))), np.concatenate(times)
    rng = np.random.default_rng(0)
    y = 1 + rng.normal(0.5, 0.3, 24)[owners] * t + rng.normal(0, 0.2, len(t))
    # Not linear in its inputs, though the model is linear in their logarithms.
    line = pmm.ForwardModel(lambda a, b, t: math.log(a) + math.log(b) * t, "(),(),(t)->(t)")
    with pm.Model(coords={"unit": [f"u{i}" for i in range(24)]}) as model:
        b = pm.LogNormal("b", pm.Normal("mu"), 0.3, dims="unit")
        level = pm.Deterministic("level", line(pm.LogNormal("a"), b, times))
        pm.Deterministic("later", line(model["a"], b, [9.0]))
        pm.Normal("y", level, 0.2, observed=y)
    idata = sample(model, 500)
    posterior = idata["posterior"]
    assert posterior.attrs["simulator_runs"] == line.runs < 24 * 300
    assert posterior.attrs["emulation_error_bound"] <= 0.1
    assert posterior.attrs["runs_by_round"][-1] == line.runs
    assert "later" not in posterior
    assert float(az.ess(idata, var_names=["b"])["b"].min()) > 500

    design = np.column_stack([np.ones(len(t)), t, t[:, None] * np.eye(24)[owners]])
    covariance = np.linalg.inv(np.diag([1, 1, *[0.3**-2] * 24]) + design.T @ design / 0.04)
    mean = covariance @ design.T @ y / 0.04
    a, b = np.log(posterior["a"].to_numpy()), np.log(posterior["b"].to_numpy())
    for i, draws in enumerate([a, posterior["mu"]]):
        assert_mean(draws, mean[i])
        assert_mean((draws - mean[i]) ** 2, covariance[i, i])
    assert_mean(np.log(posterior["b"].sel(unit="u3")), mean[1] + mean[5])

    level = a[..., None] + b[..., owners] * t
    np.testing.assert_allclose(posterior["level"], level, atol=1e-3)
    expected = stats.norm(level, 0.2).logpdf(y)
    np.testing.assert_allclose(idata["log_likelihood"]["y"], expected, atol=0.02)
    assert_mean(((idata["posterior_predictive"]["y"] - level) ** 2).mean("y_dim_0"), 0.04)
    np.testing.assert_array_equal(idata["observed_data"]["y"], y)


def test_shared_conditions_cost_the_same_for_more_experiments():
    runs = []
    for count in (20, 400):
        rng = np.random.default_rng(0)
        E = rng.lognormal(np.log(15e9), 0.2, count)
        beam = pmm.ForwardModel(deflection, "(),(),(s)->(s)")
        with pm.Model() as model:
            moduli = pm.LogNormal("E", pm.Normal("mu", 24, 2), 0.2, shape=count)
            data = deflection(E[:, None], 3e4, SENSORS)
            pm.Normal("v", beam(moduli, 3e4, SENSORS), 1e-6, observed=data)
        assert_mean(sample(model, 100)["posterior"]["mu"], np.log(E).mean())
        runs.append(beam.runs)
    assert runs[1] < 1.5 * runs[0] < 600


@pytest.mark.parametrize("centred", [False, True])
def test_weak_data_keep_the_neck_of_the_funnel(centred):
    study = pmm.Multilevel(
        lambda x: math.sinh(x),
        {"x": pmm.Population(pm.Normal, mu=0, sigma=pm.HalfNormal.dist(1))},
        {"y": pmm.Noise(sigma=2.0)},
    )
    data = np.array([1.0, -2.0, 0.5, 3.0, 0.0, -1.0])
    with pm.Model() as by_hand:
        x = pm.Normal("x", 0, pm.HalfNormal("x_sigma"), shape=6)
        pm.Normal("y", study.forward(x), 2.0, observed=data)
    idata = sample(by_hand if centred else study.build(pd.DataFrame({"y": data})), 500)
    sigma, z = np.arange(0.005, 4, 0.01), np.linspace(-5, 5, 401)
    likelihood = stats.norm(np.sinh(np.outer(sigma, z)), 2).pdf(data[:, None, None])
    weights = stats.norm.pdf(sigma) * (likelihood @ stats.norm.pdf(z)).prod(axis=0)
    assert_mean(idata["posterior"]["x_sigma"], np.average(sigma, weights=weights))
    for neck in (0.03, 0.15):
        assert_mean(idata["posterior"]["x_sigma"] < neck, np.average(sigma < neck, weights=weights))
    assert idata["posterior"].attrs["simulator_runs"] == study.forward.runs
    if centred:
        findings = pmm.check(idata, model=by_hand).findings
        assert [x.status for x in findings if x.topic == "divergences"] == ["caution"]


def test_noise_free_data_match_their_closed_form():
    product = pmm.ForwardModel(lambda a, b: a * b, vectorized=True)
    y = np.array([0.8, 1.1, 0.9, 1.6])
    with pm.Model() as model:
        inputs = {"a": pm.LogNormal.dist(0, 0.3), "b": pm.LogNormal.dist(pm.Normal("mu"), 0.4)}
        pmm.PushForward("y", product, inputs, observed=y)
    before, idata = product.runs, sample(model)
    mu = idata["posterior"]["mu"]
    scatter = np.log(idata["posterior_predictive"]["y"]) - mu
    assert_mean((scatter**2).mean("y_dim_0"), 0.25)
    assert_mean(mu, mean := 4 * np.log(y).sum() / 17)
    assert_mean((mu - mean) ** 2, 1 / 17)
    assert product.runs - before < 1000


def test_noise_free_data_with_two_modes_and_a_narrow_posterior():
    """The data fix |a|, so its sign has the odds that its prior gives."""
    forward = pmm.ForwardModel(lambda a, x: a**2 + x, vectorized=True)
    y = 1 + 0.02 * stats.norm.ppf(np.linspace(0.05, 0.95, 10))
    with pm.Model() as model:
        inputs = {"a": pm.Normal("a", 0.4), "x": pm.Normal.dist(0, 0.02)}
        pmm.PushForward("y", forward, inputs, observed=y)
    a = sample(model)["posterior"]["a"]
    assert_mean(a > 0, 1 / (1 + np.exp(-0.8)))
    assert_mean((a**2 - 1) ** 2, 0.02**2 / 10)


def test_correlated_noise_matches_its_closed_form():
    t, rng = np.linspace(0.1, 2, 8), np.random.default_rng(0)
    covariance = 0.1**2 * np.exp(-np.abs(t - t[:, None]) / 0.7)
    y = np.outer([0.4, 0.9, -0.2], t) + rng.multivariate_normal(0 * t, covariance, 3)
    study = pmm.Multilevel(
        lambda b, t: math.log(b) * t,
        {"b": pmm.Population(pm.LogNormal, mu=0, sigma=1), "t": "t"},
        {"y": pmm.Noise(sigma=0.1, correlation_length=0.7)},
        experiment="unit",
        along="t",
    )
    table = pd.DataFrame({"unit": np.repeat(range(3), 8), "t": np.tile(t, 3), "y": y.ravel()})
    slopes = np.log(sample(study.build(table))["posterior"]["b"].to_numpy())
    variance = 1 / (1 + t @ np.linalg.solve(covariance, t))
    for i, mean in enumerate(variance * y @ np.linalg.solve(covariance, t)):
        assert_mean(slopes[..., i], mean)
        assert_mean((slopes[..., i] - mean) ** 2, variance)


def test_two_modes_come_back_with_their_weights_and_a_seed_repeats():
    model, _, weights = independent(np.square, [1.0], 0.1, centre=0.25)
    idata = sample(model)
    assert idata["posterior"].attrs["modes"] == 2
    assert_mean(idata["posterior"]["x"][..., 0] < 0, weights[0] @ (GRID < 0))
    np.testing.assert_array_equal(sample(model)["posterior"]["x"], idata["posterior"]["x"])


def test_each_experiment_may_have_two_modes():
    model, _, weights = independent(np.square, [1.0, 2.0, 0.5, 1.5], 0.05, centre=0.25)
    assert_posterior(sample(model), weights)


def test_a_negligible_mode_is_dropped_even_if_most_starts_find_it(caplog):
    def wells(x):
        return (
            2
            - np.exp(-(x**2))
            - 2 * np.exp(-8 * (x - 1.5) ** 2)
            + (x > 0.6) * 0.05 * (x - 0.6) ** 2
        )

    caplog.set_level("INFO", "pymc_multilevel")
    model, _, weights = independent(wells, [-0.1], 0.1)
    idata = sample(model)
    assert_posterior(idata, weights)
    assert idata["posterior"].attrs["modes_dropped"] >= 1
    assert "negligible" in caplog.text


def test_a_kink_is_followed():
    model, _, weights = independent(lambda x: np.maximum(x - 0.3, 0) ** 0.7, [0.0, 0.1, 0.2], 0.1)
    assert_posterior(sample(model), weights)


@pytest.mark.parametrize(("count", "correction"), [(1, "importance"), (8, "metropolis")])
def test_what_no_emulator_can_follow_is_corrected(count, correction):
    def rough(x):
        return x + 0.15 * np.sign(np.sin(1e5 * x))

    model, _, weights = independent(rough, np.linspace(0, 1, count), 0.3)
    idata = sample(model, 150)
    assert idata["posterior"].attrs["correction"] == correction
    assert_posterior(idata, weights)
    x = idata["posterior"]["x"].to_numpy()
    expected = stats.norm(rough(x), 0.3).logpdf(np.linspace(0, 1, count))
    np.testing.assert_allclose(idata["log_likelihood"]["y"], expected)


@pytest.mark.parametrize("data", [[0.7], [0.5, 0.6, 0.4, 0.5, 3.0]])
def test_a_failing_region_truncates_the_posterior(data):
    model, forward, weights = independent(lambda x: np.where(x > 0.4, x, np.nan), data, 0.2)
    idata = sample(model, 150)
    assert idata["posterior"]["x"].min() > 0.4
    assert_posterior(idata, weights)
    assert idata["posterior"].attrs["simulator_failures"] == forward.failures > 0


def test_bounds_truncate_without_a_correction():
    model, _, weights = independent(np.cbrt, [0.5], 0.5, centre=1.0, bounds={"x": (0.3, None)})
    weights = weights * (GRID > 0.3)
    idata = sample(model)
    assert_posterior(idata, weights / weights.sum())
    assert idata["posterior"].attrs["correction"] == "none"


def test_rounded_outputs_and_one_simulator_after_another():
    first = pmm.ForwardModel(lambda x: float(f"{math.exp(x):.4g}"))
    second = pmm.ForwardModel(lambda z, x: math.log(z) + x)
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Normal("y", second(first(x), x), observed=[1.0, -2.0])
    weights = stats.norm([[0.4], [-0.8]], 0.2**0.5).pdf(GRID)
    idata = sample(model)
    assert_posterior(idata, weights / weights.sum(axis=1, keepdims=True))
    assert idata["posterior"].attrs["simulator_runs"] == first.runs + second.runs


@pytest.mark.parametrize("seed", [1, None])
def test_a_larger_budget_reuses_the_runs(seed):
    inputs = []
    model, forward, _ = independent(lambda x: inputs.extend(x) or np.tanh(x), [0.3, 0.5], 0.1)
    inputs.clear()
    with pytest.raises(pmm.FidelityError, match="larger max_runs") as caught:
        sample(model, 50, max_runs=200, random_seed=seed)
    assert 100 < forward.runs <= 200
    assert caught.value.result["posterior"]["x"].shape == (4, 50, 2)
    earlier = set(inputs)
    inputs.clear()
    idata = sample(model, 50, random_seed=seed)
    assert idata["posterior"].attrs["simulator_runs"] == len(inputs)
    assert sum(x in earlier for x in inputs) <= 3  # the spot check


@pytest.mark.parametrize("stored", [False, True])
def test_a_random_simulator_is_named(stored, tmp_path):
    rng = np.random.default_rng(0)

    def noisy(x):
        return x + rng.normal(0, 1e-3, len(x))

    with pytest.raises(pmm.SimulatorError, match="noisy is not deterministic"):
        sample(independent(noisy, [0.0], 1.0, store=tmp_path / "runs" if stored else None)[0])


def test_draws_that_cannot_fit_in_memory_are_refused():
    model, forward, _ = independent(np.tanh, [0.3], 0.1)
    with pytest.raises(MemoryError, match="fewer draws"):
        sample(model, 10**12)
    assert forward.runs == 0


def test_a_misplaced_model_or_template_is_named():
    with pytest.raises(ValueError, match="given as `model=`"):
        pmm.sample_emulated(pm.Model())
    with pytest.raises(TypeError, match="is a Multilevel"):
        sample(pmm.Multilevel(lambda x: x, {"x": pm.Normal.dist()}, {"y": pmm.Noise(sigma=1)}))


def test_a_simulator_that_always_fails_is_named():
    with pytest.raises(pmm.SimulatorError, match="No start was found"):
        sample(independent(lambda x: np.where(x > 5.9, x, np.nan), [0.0], 1.0)[0])


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda f: f(pm.Poisson("n", 3)), "n is discrete"),
        (lambda f: f(pm.Normal("x").astype(int)), "whole number"),
        (lambda f: pm.Normal("x"), "nothing to emulate"),
        (lambda f: f.with_signature("(k)->()")(pm.Normal("x", shape=50)), "at most 40"),
        (lambda f: f(pm.Normal("x", shape=1001)).sum(), "at most 1,000"),
        (
            lambda f: pytensor.scan(
                f, outputs_info=pm.Normal("x"), n_steps=2, return_updates=False
            )[-1],
            "inside",
        ),
    ],
)
def test_unsuitable_models_are_refused_before_any_run(mean, message):
    forward = pmm.ForwardModel(lambda x: np.sum(x))
    with pm.Model() as model:
        pm.Normal("y", pt.as_tensor(mean(forward)), observed=0.0)
    with pytest.raises(ValueError, match=message):
        sample(model)
    assert forward.runs == 0
