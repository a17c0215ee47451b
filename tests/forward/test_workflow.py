"""A ForwardModel under PyMC's samplers and the rest of its workflow."""

import inspect
import itertools
import math
import subprocess
import sys
import time

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_multilevel as pmm
from pymc_multilevel._compat import PYMC_6
from support import QUIET, assert_mean, find_map

DATA = np.array([1.0, -0.5, 2.0])
MEAN, SD = 0.4 * DATA, 0.2**0.5  # of the posterior, for y ~ N(2 x, 1) and x ~ N(0, 1)

SAMPLERS = {
    "nutpie": {"nuts_sampler": "nutpie", "cores": 2},
    "sequential": {"nuts_sampler": "pymc", "cores": 1},
    "fork": {"nuts_sampler": "pymc", "cores": 2, "mp_ctx": "fork"},
    "spawn": {"nuts_sampler": "pymc", "cores": 2, "mp_ctx": "spawn"},
}


def build(function, data=DATA, **options):
    forward = pmm.ForwardModel(function, **options)
    with pm.Model() as model:
        pm.Normal("y", forward(pm.Normal("x", shape=len(data))), observed=data)
    return model, forward


def sample(model, sampler, draws=300):
    options = SAMPLERS[sampler] | QUIET
    return pm.sample(draws, tune=200, chains=2, model=model, random_seed=1, **options)


@pytest.mark.parametrize("sampler", ["nutpie", "fork", "spawn"])
def test_scratch_state_gives_the_right_posterior_and_runs_are_counted(sampler):
    scratch = np.empty(3)

    def double(x):
        scratch[: len(x[:3])] = x[:3]
        time.sleep(0)  # lets another thread in
        return np.where(np.array_equal(scratch[: len(x[:3])], x[:3]), 2 * x, 0)

    model, forward = build(double, vectorized=True)
    x = sample(model, sampler)["posterior"]["x"].to_numpy()
    for i in range(3):
        assert_mean(x[..., i], MEAN[i])
        assert_mean((x[..., i] - MEAN[i]) ** 2, SD**2)
    assert forward.runs > 2 * 500 * 6


@pytest.mark.parametrize("sampler", ["nutpie", "sequential", "fork"])
def test_a_bug_stops_sampling_and_keeps_the_draws(sampler):
    calls = itertools.count()

    def flaky(x):
        if next(calls) == 2500:
            raise KeyError("the user's bug")
        return 2 * x

    model, _ = build(flaky, vectorized=True)
    with pytest.raises(pmm.SimulatorError, match=r"(?s)user's bug.*x=array.*in flaky") as caught:
        sample(model, sampler, draws=20_000)
    assert next(calls) < 2600
    x = caught.value.draws["posterior"]["x"].to_numpy()
    assert 20 < np.isfinite(x[..., 0]).sum() < 2500
    assert abs(np.nanmean(x[..., 2]) - MEAN[2]) < SD


@pytest.mark.parametrize("sampler", ["nutpie", "sequential"])
@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: [x, x], r"returned shape \(2,\)"), (lambda x: math.nan, "starting points")],
)
def test_a_simulator_that_never_works_is_named(sampler, function, message):
    with pytest.raises(pmm.SimulatorError, match=message):
        sample(build(function)[0], sampler)


@pytest.mark.parametrize("sampler", ["nutpie", "sequential"])
def test_failures_truncate_the_posterior_and_the_start_moves(sampler):
    # The default start fails, and so does nearly every jittered one.
    data = np.r_[0.5, np.full(29, 8.0)]
    model, forward = build(lambda x: np.where(x > 0.2, 2 * x, np.nan), data, vectorized=True)
    x = sample(model, sampler, draws=1000)["posterior"]["x"].to_numpy()
    assert x.min() > 0.2
    assert_mean(x[..., 0], stats.truncnorm(0, np.inf, 0.2, SD).mean())
    assert forward.failures > 0


def test_the_private_names_that_are_wrapped_are_there():
    from nutpie.sample import _BackgroundSampler
    from pymc.sampling.mcmc import _mp_sample, _sample_many

    for function in (_mp_sample, _sample_many):
        assert "traces" in inspect.signature(function).parameters
    assert all(hasattr(_BackgroundSampler, name) for name in ("wait", "inspect", "abort", "cancel"))


def test_a_model_loaded_in_another_process_still_stops_for_a_bug():
    job = (
        "import pickle, sys, warnings, pymc as pm\n"
        "model = pickle.load(sys.stdin.buffer)\n"
        "warnings.filterwarnings('error', 'Numba will use object mode')\n"
        "pm.sample(model=model, nuts_sampler='nutpie', chains=1, progressbar=False)"
    )
    model = cloudpickle.dumps(build(lambda x: {}["the user's bug"], vectorized=True)[0])
    reply = subprocess.run([sys.executable, "-c", job], input=model, capture_output=True)
    assert b"SimulatorError: <lambda> raised KeyError" in reply.stderr


def test_map_and_variational_fit():
    model, _ = build(lambda x: 2 * x if x != 0 else math.nan)
    np.testing.assert_allclose(find_map(model)["x"], MEAN, atol=1e-4)
    fit = pm.fit(
        3000,
        model=model,
        random_seed=1,
        progressbar=False,
        obj_optimizer=pm.adam(learning_rate=0.01),
    )
    np.testing.assert_allclose(fit.mean.eval(), MEAN, atol=SD / 2)


def test_smc_with_failures():
    model, _ = build(lambda x: 2 * x if x > 0.4 else math.nan, DATA[:1])
    idata = pm.sample_smc(500, chains=2, cores=1, model=model, random_seed=1, **QUIET)
    assert_mean(idata["posterior"]["x"][..., 0], stats.truncnorm(0, np.inf, 0.4, SD).mean())


def test_predictive_draws_likelihood_and_new_data():
    forward = pmm.ForwardModel(lambda x, load: x * load)
    loads = np.linspace(1, 2, 20)
    with pm.Model() as model:
        load = pm.Data("load", loads)
        data = pm.Data("data", loads + np.sin(np.arange(20)))
        pm.Normal("y", forward(pm.Normal("x"), load), observed=data, shape=load.shape)
        assert pm.sample_prior_predictive(5, random_seed=1)["prior_predictive"]["y"].size == 100
        assert forward.runs == 100
        idata = sample(model, "sequential")
        pm.compute_log_likelihood(idata, progressbar=False)
        x = idata["posterior"]["x"].to_numpy()[..., None]
        expected = stats.norm(x * loads).logpdf(data.get_value())
        np.testing.assert_allclose(idata["log_likelihood"]["y"], expected)
        loo = az.loo(idata)
        assert 0.2 < (loo.p if PYMC_6 else loo.p_loo) < 1
        pm.set_data({"load": [100.0, 200.0], "data": [0.0, 0.0]})
        new = pm.sample_posterior_predictive(
            idata, var_names=["y"], random_seed=1, progressbar=False
        )
    residuals = new["posterior_predictive"]["y"].to_numpy() - x * [100, 200]
    assert_mean(residuals[..., 1] ** 2, 1)


def test_jax_refuses_before_any_run():
    pytest.importorskip("jax")
    model, forward = build(lambda x: 2 * x)
    with pytest.raises(NotImplementedError, match="nutpie"):
        model.compile_logp(mode="JAX")
    assert forward.runs == 0
