import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_multilevel as pmm
from support import assert_mean
from without_mcmc_problems import banana


@pytest.mark.parametrize("bent", [0, 1])
def test_a_banana_in_either_order(bent):
    with pm.Model():
        x = pm.Normal("x", shape=2)
        bend = -2 * (x[bent] - x[1 - bent] ** 2) ** 2 + np.log(2)
        pm.Potential("bend", bend + x[bent] ** 2 / 2)
        fit = pmm.fit_transport(random_seed=1)
    assert fit.log_evidence == pytest.approx(0.0, abs=0.02)
    assert [fit.mean["x"][bent], fit.sd["x"][bent]] == pytest.approx([1, 1.5], abs=0.03 * 1.5)
    assert fit.degree >= 2
    assert fit.variance_diagnostic < 0.01
    assert fit.pareto_k < 0.7
    assert fit.evaluations < 3000


@pytest.mark.parametrize(("method", "seed"), [(pmm.fit_transport, 8), (pmm.fit_spectral, 3)])
def test_the_tips_of_a_thin_banana_count_in_the_error(method, seed):
    """With these seeds the first map to fit the bulk leaves the arms."""
    problem = banana()
    fit, exact = method(problem.model, random_seed=seed), problem.reference()
    assert abs(fit.sd["b"] - exact.sd[1]) < 0.003 * exact.sd[1]


def test_weights_correct_what_the_map_cannot_follow():
    with pm.Model():
        pm.Potential("cut", pt.switch(pm.Normal("x") > 0.5, 0.0, -np.inf))
        fit = pmm.fit_transport(random_seed=1)
    exact = stats.truncnorm(0.5, np.inf)
    assert fit.log_evidence == pytest.approx(0.0, abs=0.015)
    assert fit.constraint_probability == pytest.approx(stats.norm.sf(0.5), rel=0.005)
    assert [fit.mean["x"], fit.sd["x"]] == pytest.approx([exact.mean(), exact.std()], abs=0.008)
    draws = fit.sample(4000, random_seed=1)["posterior"]["x"]
    assert draws.min() > 0.5
    assert_mean(draws, exact.mean())


def test_failed_runs_have_zero_likelihood_and_few_draws_cost_no_run():
    forward = pmm.ForwardModel(lambda x: np.where(x < 1.5, x, np.nan), vectorized=True)
    with pm.Model():
        pm.Normal("y", forward(pm.Normal("x")), observed=2.0)
        fit = pmm.fit_transport(random_seed=1)
    exact = stats.norm.logpdf(2, 0, 2**0.5) + stats.norm.logcdf(0.5**0.5)
    assert fit.log_evidence == pytest.approx(exact, abs=0.015)
    assert fit.sample(50, random_seed=1)["posterior"].attrs["simulator_runs"] == fit.runs
    many = fit.sample(20_000, random_seed=1)["posterior"]
    assert many.attrs["simulator_runs"] == forward.runs > fit.runs
    assert len(np.unique(many["x"])) > 15_000
