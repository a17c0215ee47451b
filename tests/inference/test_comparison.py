"""Bridge sampling, and the comparison of models."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, signal, stats

import pymc_multilevel as pmm
from pymc_multilevel._compat import from_groups
from support import QUIET, assert_mean

COUNTS = np.random.default_rng(0).poisson(3.0, 80)


def as_draws(**variables):
    dims = ("chain", "draw", "element")
    dataset = xr.Dataset({name: (dims[: x.ndim], x) for name, x in variables.items()})
    return from_groups({"posterior": dataset})


@pytest.fixture(scope="module")
def rates():
    """80 skewed unknowns, with autocorrelated draws from their exact posterior."""
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2.0, 1.0, shape=80), observed=COUNTS)
    noise = np.random.default_rng(1).normal(size=(4, 1050, 80))
    scores = signal.lfilter([0.8], [1, -0.6], noise, axis=1)[:, 50:]
    return model, stats.gamma.ppf(stats.norm.cdf(scores), 2 + COUNTS, scale=0.5)


def test_bridge_matches_the_closed_form(rates):
    model, draws = rates
    fit = pmm.fit_bridge(as_draws(rate=draws), model, random_seed=1)
    exact = stats.nbinom.logpmf(COUNTS, 2, 0.5).sum()
    assert abs(fit.log_evidence - exact) < 4 * fit.log_evidence_error < 0.1
    z = (fit.mean["rate"] - (2 + COUNTS) / 2) / fit.mean_error["rate"]
    assert 0.7 < z.std() < 1.4
    assert fit.evaluations == 2 * 4000
    assert np.isin(fit.sample(10)["posterior"]["rate"].values.round(9), draws.round(9)).all()


def test_bridge_on_a_hierarchy_sampled_by_nuts():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(1.0, 0.7, 40), 0.3)
    forward = pmm.ForwardModel(lambda x: np.log(x), vectorized=True)
    with pm.Model() as model:
        x = pm.LogNormal("x", pm.Normal("mu", 0, 2), pm.HalfNormal("tau"), shape=40)
        pm.Normal("y", forward(x), 0.3, observed=y)
        sampler = {"nuts_sampler": "pymc", **QUIET}
        idata = pm.sample(600, tune=300, chains=2, cores=1, random_seed=1, **sampler)
    fit = pmm.fit_bridge(idata, model, random_seed=1)

    def joint(tau):
        cov = 4 + (tau**2 + 0.09) * np.eye(40)
        return stats.multivariate_normal(cov=cov).pdf(y) * stats.halfnorm.pdf(tau)

    exact = np.log(integrate.quad(joint, 0.2, 2, epsabs=0)[0])
    assert abs(fit.log_evidence - exact) < 4 * fit.log_evidence_error < 0.2


def test_bridge_refuses_what_it_cannot_trust(rates):
    model, draws = rates
    with pytest.raises(pmm.FidelityError, match="more draws"):
        pmm.fit_bridge(as_draws(rate=draws), model, tolerance=1e-4)
    with pytest.raises(pmm.FidelityError, match="chains disagree"):
        pmm.fit_bridge(as_draws(rate=draws * np.array([1, 1, 1, 3])[:, None, None]), model)
    for wrong, message in [
        (as_draws(other=draws), "lack rate"),
        (as_draws(rate=draws[..., :3]), "lack rate"),
        (as_draws(rate=-draws), "outside the bounds"),
        (as_draws(rate=draws[:, :10]), "100 draws"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmm.fit_bridge(wrong, model)
    with pytest.raises(TypeError, match="model second"):
        pmm.fit_bridge(model)


def fit_level(centre, observed=1.0):
    with pm.Model():
        pm.Normal("y", pm.Normal("level", centre), observed=observed)
        return pmm.fit_laplace(random_seed=1)


@pytest.fixture(scope="module")
def fits():
    return {"low": fit_level(-1.0), "high": fit_level(1.0)}


def test_bridge_refuses_draws_for_other_data(fits):
    with pytest.raises(ValueError, match="other values of y"):
        pmm.fit_bridge(fit_level(1.0, observed=3.0).sample(200), fits["high"].model)


def test_bayes_factors_and_probabilities(fits):
    comparison = pmm.compare_models(fits)
    assert comparison.bayes_factor("high", "low") == pytest.approx(np.e)
    assert comparison.probabilities["low"] == pytest.approx(1 / (1 + np.e))
    table = comparison.table
    assert list(table.index) == ["high", "low"]
    assert table["log_bayes_factor"].tolist() == pytest.approx([0, -1])
    assert table.loc["low", "mean_log_likelihood"] == pytest.approx(stats.norm.logpdf(1) - 0.25)
    weighted = pmm.compare_models(fits, prior={"high": 1, "low": np.e})
    assert weighted.probabilities["low"] == pytest.approx(0.5)


def test_averaged_predictions(fits):
    comparison, high = pmm.compare_models(fits), np.e / (1 + np.e)
    y = comparison.predict(3000, random_seed=1)["posterior_predictive"]["y"]
    assert_mean(y, high)
    assert_mean((y - high) ** 2, 1.5 + high * (1 - high))
    levels = {name: fit.sample(3000, random_seed=1)["posterior"] for name, fit in fits.items()}
    mixed = comparison.average(levels, 3000, random_seed=1)
    assert (mixed["model"] == "high").mean() == pytest.approx(high, abs=1e-3)
    assert_mean(mixed["level"].isel(draw=mixed["model"] == "low"), 0.0)
    assert_mean(mixed["level"], high)


def test_bad_comparisons_are_refused(fits):
    with pytest.raises(ValueError, match="different data"):
        pmm.compare_models(fits | {"other": fit_level(0.0, observed=2.0)})
    with pytest.raises(ValueError, match="at least two"):
        pmm.compare_models({"low": fits["low"]})
    with pytest.raises(TypeError, match="fit_bridge"):
        pmm.compare_models({name: fit.sample(1) for name, fit in fits.items()})
    with pytest.raises(ValueError, match="one entry for each"):
        pmm.compare_models(fits, prior={"low": 1})
    with pytest.raises(ValueError, match="not negative"):
        pmm.compare_models(fits, prior={"low": 1, "high": -1})
    with pytest.raises(ValueError, match="The models are"):
        pmm.compare_models(fits).bayes_factor("low", "middle")
    with pytest.raises(ValueError, match="variable 'z'"):
        pmm.compare_models(fits).predict(var_names=["z"])
