"""Prediction, updating and cross-validation, against a posterior that is known exactly."""

from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import linear
import pymc_multilevel as pmm
import reused_nuts
from pymc_multilevel._compat import PYMC_6, labelled
from pymc_multilevel.distributions.fitted import FittedDensity
from support import QUIET, assert_mean

SLOPES = np.random.default_rng(3).normal(2, 0.4, 12)
TABLE = linear.table(SLOPES)
OLD = TABLE[TABLE["id"] < 6]
IDATA = linear.exact_draws(OLD)
POSTERIOR = IDATA["posterior"]
SAMPLING = {"draws": 1200, "tune": 400, "chains": 1, "nuts_sampler": "pymc", **QUIET}


def test_known_specimens_keep_their_draws_and_the_rows_their_order():
    study = linear.template()
    conditions = pd.DataFrame({"id": ["4", "1", "4"], "x": [9.0, 5.0, 0.5]}, index=[7, 3, 5])
    result = study.predict(IDATA, conditions, draws=100)
    k = POSTERIOR["k"].sel(draw=result["draw"], id=[4, 1, 4]).to_numpy()
    np.testing.assert_allclose(result["y"], k * [9, 5, 0.5])
    assert (result["row"].values.tolist(), result["x"].values.tolist()) == ([7, 3, 5], [9, 5, 0.5])
    assert study.forward.runs == 2 * 100
    with pytest.raises(ValueError, match=r"no id 77.*new=True"):
        study.predict(IDATA, conditions.assign(id=77))


def test_new_specimens_are_drawn_from_the_population_with_correlated_noise():
    study = linear.template(noise=pmm.Noise(0.5, correlation_length=2))
    conditions = pd.DataFrame({"id": [0, 0, 99], "x": [1.0, 2.0, 2.0]})
    result = study.predict(IDATA, conditions, new=True, noise=True, random_seed=1)
    z = ((result["k"] - POSTERIOR["k_mu"]) / POSTERIOR["k_sigma"]).to_numpy()
    errors = (result["y"] - result["k"] * result["x"]).to_numpy() / 0.5
    for draws, expected in [(z, [1, 1, 0]), (errors, [1, np.exp(-0.5), 0])]:
        for row in range(3):
            assert_mean(draws[..., 0] * draws[..., row], expected[row])
    again = [
        study.predict(IDATA, conditions[["x"]], new=True, draws=4, random_seed=2) for _ in "ab"
    ]
    assert again[0].identical(again[1])


def test_the_discrepancy_keeps_the_domain_of_the_fit():
    study = linear.template(pm.Normal.dist(), pmm.Noise(0.5, discrepancy=pmm.Legendre(1, 1.0)))
    model, rng = study.build(OLD), np.random.default_rng(0)
    idata = linear.draws({}, k=rng.normal(size=4), y_discrepancy=("term", rng.normal(size=(4, 2))))
    idata["constant_data"] = labelled(pm.backends.arviz.find_constants(model), model, ())
    k, b = (idata["posterior"][name].to_numpy() for name in ("k", "y_discrepancy"))
    conditions = pd.DataFrame({"x": [2.5]})
    np.testing.assert_allclose(
        study.predict(idata, conditions)["y"][..., 0], 2.5 * k + b @ [1, 0.5 * 3**0.5]
    )
    without = study.predict(idata, conditions * 4, discrepancy=False)
    np.testing.assert_allclose(without["y"][..., 0], 10 * k)
    with pytest.raises(ValueError, match="defined from 1 to 3"):
        study.predict(idata, conditions * 4)
    with pytest.raises(ValueError, match="id 0 is in the posterior"):
        study.update(idata, OLD)


WEIGHED = OLD.assign(w=OLD["id"] * 10.0 + 40, batch=np.where(OLD["id"] < 3, "a", "b"))
SLOPE = linear.draws({}, b=np.arange(4.0))


def test_a_covariate_carries_over_to_new_conditions():
    study = linear.template(lambda table: pm.Normal("b") * table["w"].to_numpy() / 70)
    conditions = pd.DataFrame({"id": [50], "x": [2.0], "w": [35]})
    with pytest.raises(ValueError, match=r"template\.build"):
        study.predict(SLOPE, conditions)
    study.build(WEIGHED)
    np.testing.assert_allclose(study.predict(SLOPE, conditions)["y"].values.ravel(), range(4))


def test_a_function_of_the_whole_table_is_never_recomputed_on_another():
    study = linear.template(
        lambda table: pm.Normal("b") * (table["w"] / table["w"].mean()).to_numpy()
    )
    study.build(WEIGHED)
    conditions = pd.DataFrame({"id": [1], "x": [13.0], "w": [50]})
    np.testing.assert_allclose(
        study.predict(SLOPE, conditions)["y"].values.ravel(), 10 * np.arange(4)
    )
    for changed in (conditions.assign(w=60), conditions.assign(id=50)):
        with pytest.raises(ValueError, match="depends on the others"):
            study.predict(SLOPE, changed)


def by_hand(table, labelled=True):
    codes, labels = pd.factorize(table["batch"], sort=True)
    pm.modelcontext(None).add_coord("batch", labels)
    return pm.Normal("k_mu", 50, **{"dims": "batch"} if labelled else {"shape": len(labels)})[codes]


@pytest.mark.parametrize("mu", [by_hand, pmm.Population(pm.Normal, mu=50, sigma=1, by="batch")])
def test_batches_are_matched_by_label(mu):
    study = linear.template(pmm.Population(pm.Normal, mu=mu, sigma=1e-9))
    study.build(WEIGHED)
    idata = linear.draws({"batch": ["a", "b"]}, k_mu=("batch", np.tile([1.0, 2.0], (400, 1))))
    conditions = pd.DataFrame({"id": [0, 1], "x": 1.0, "batch": ["c", "b"]})
    y = study.predict(idata, conditions, new=True, random_seed=1)["y"]
    assert_mean(y[..., 0], 50)
    np.testing.assert_allclose(y[..., 1], 2)


def test_batches_without_labels_are_refused():
    study = linear.template(pmm.Population(pm.Normal, mu=lambda t: by_hand(t, False), sigma=1))
    study.build(WEIGHED)
    idata = linear.draws({}, k_mu=("k_mu_dim_0", np.ones((4, 2))))
    with pytest.raises(ValueError, match="depends on the others"):
        study.predict(idata, pd.DataFrame({"id": [0, 1], "x": 1.0, "batch": ["c", "b"]}), new=True)


def test_a_potential_constrains_new_specimens():
    def k(table):
        value = pm.Normal("slope", dims="id")
        pm.Potential("positive", pm.math.switch(value > 0, 0, -np.inf))
        return value

    study = linear.template(k)
    study.build(OLD)
    y = study.predict(IDATA, TABLE[:6], new=True, draws=400, random_seed=1)["y"]
    assert_mean(y[..., 0], np.sqrt(2 / np.pi))


def test_the_fitted_density_keeps_skew_and_dependence():
    rng = np.random.default_rng(0)
    x = np.log(rng.gamma(1.5, size=8000))
    points = np.c_[x, rng.normal(0, np.exp(x / 2))]
    exact = stats.loggamma(1.5).logpdf(x) + stats.norm(0, np.exp(x / 2)).logpdf(points[:, 1])
    normal = stats.multivariate_normal(points.mean(axis=0), np.cov(points.T)).logpdf(points)
    fitted = FittedDensity(points[:4000])
    assert np.mean((exact - fitted.at(points))[4000:]) < 0.02 < 0.2 < np.mean(exact - normal)


def test_chained_updates_give_the_full_posterior():
    study = linear.template()
    first = study.update(IDATA, TABLE[TABLE["id"].between(6, 8)], random_seed=1, **SAMPLING)
    sampler = partial(reused_nuts.sample, draws=1200, mode="CVM")
    second = study.update(first, TABLE[TABLE["id"] > 8], random_seed=2, sampler=sampler)
    posterior, exact = second["posterior"], linear.exact_draws(TABLE, 40_000)["posterior"]
    assert set(posterior.data_vars) == {"k_mu", "k_sigma", "k"}
    assert posterior["id"].values.tolist() == [9, 10, 11]
    for pick in (lambda p: p["k_mu"], lambda p: p["k_sigma"], lambda p: p["k"].sel(id=10)):
        # Three stages of Monte Carlo error, each of an effective size of about 1000.
        ours, theirs = pick(posterior), pick(exact)
        assert abs(ours.mean() - theirs.mean()) < 4 * np.sqrt(3 / 1000) * theirs.std()
        assert float(ours.std() / theirs.std()) == pytest.approx(1, abs=4 * np.sqrt(3 / 2000))
    with pytest.raises(ValueError, match="id 0 is in the posterior"):
        study.update(second, OLD)


def test_data_from_another_population_are_reported():
    study = linear.template(pmm.Population(pm.Normal, mu=pm.Normal.dist(0, 5), sigma=0.4))
    idata = linear.draws({}, k_mu=np.random.default_rng(0).normal(2, 0.1, 4000))
    study.update(idata, linear.table(SLOPES + 0.2), 1, sampler=linear.exactly)
    with pytest.raises(pmm.FidelityError, match=r"outside what the old draws .* 'k_mu'") as raised:
        study.update(idata, linear.table(SLOPES + 2), 1, sampler=linear.exactly)
    assert raised.value.result["posterior"]["k_mu"].mean() > 2.4


def test_an_update_counts_no_earlier_data_twice():
    def k(table):
        slope = pm.Normal("slope", 0, 5)
        pm.Normal("handbook", slope, 0.1, observed=2.0)
        return slope

    study = pmm.Multilevel(lambda k, x: k * x, {"k": k, "x": "x"}, {"y": pmm.Noise(0.5)}, along="x")
    study.build(TABLE[:3])
    idata = linear.draws({}, slope=np.random.default_rng(0).normal(2, 0.1, 4000))
    idata["observed_data"] = xr.Dataset({"handbook": 2.0, "y": ("y_row", TABLE["y"][:3])})
    with pytest.raises(ValueError, match="these very values of 'y'"):
        study.update(idata, TABLE[:3])
    new = linear.table([2.0], sigma=0)
    slope = study.update(idata, new, 1, sampler=linear.exactly)["posterior"]["slope"]
    assert_mean((slope - 2) ** 2, 1 / (100 + 14 / 0.25))


def test_chains_that_disagree_are_no_prior():
    study = linear.template(pmm.Population(pm.Normal, mu=pm.Normal.dist(0, 5), sigma=0.4))
    stuck = np.random.default_rng(0).normal(np.repeat([1, 2], 1000), 0.1)
    with pytest.raises(ValueError, match="'k_mu' are worth only"):
        study.update(linear.draws({}, k_mu=stuck), TABLE)


def test_an_update_carries_batches_that_it_does_not_see():
    batches = pmm.Population(pm.Normal, mu=0, sigma=3, by="batch")
    study = linear.template(pmm.Population(pm.Normal, mu=batches, sigma=1))
    old = np.random.default_rng(0).multivariate_normal([1, 2], [[1, 0.8], [0.8, 1]], 20_000)
    idata = linear.draws({"batch": ["a", "b"]}, k_mu=("batch", old))
    table = linear.table([3.0, 5.0], sigma=0).assign(batch=np.repeat(["b", "c"], 3))
    levels = study.update(idata, table, 1, sampler=linear.exactly)["posterior"]["k_mu"]
    variance = 1 + 0.25 / 14
    gain = 1 / (1 + variance)
    for label, mean in {"a": 1 + 0.8 * gain, "b": 2 + gain, "c": 45 / (9 + variance)}.items():
        assert_mean(levels.sel(batch=label), mean)


def test_three_ways_side_by_side():
    sigma = np.where(TABLE["id"] == 0, 6.0, 0.5)
    population = pmm.Population(pm.Normal, mu=pm.Normal.dist(0, 5), sigma=0.4)
    study = linear.template(population, pmm.Noise("sigma"))
    k = study.borrow_strength(TABLE.assign(sigma=sigma), 0, random_seed=1, sampler=linear.exactly)[
        "k"
    ]
    estimates = (TABLE["x"] * TABLE["y"]).groupby(TABLE["id"]).sum().to_numpy() / 14
    for approach, others in {
        "simple": estimates[:0],
        "staged": estimates[1:],
        "multilevel": estimates[1:],
    }.items():
        weight = 1 / (0.16 + 0.25 / 14)
        variance = 1 / (1 / 25 + len(others) * weight)
        mean, variance = variance * weight * others.sum(), variance + 0.16
        share = variance / (variance + 36 / 14)
        mean += share * (estimates[0] - mean)
        assert_mean(k.sel(approach=approach), mean)
        assert_mean((k.sel(approach=approach) - mean) ** 2, share * 36 / 14)


def test_each_measurement_is_judged_given_the_others():
    study, table = linear.template(noise=pmm.Noise(0.5, correlation_length=2)), OLD[::-1]
    result = study.log_likelihood(IDATA, table, draws=4)
    x, y = np.array([1.0, 2, 3]), OLD["y"].to_numpy()[:3]
    covariance = 0.25 * np.exp(-abs(x[:, None] - x) / 2)
    errors = y - float(result["posterior"]["k"][0, 0, 0]) * x
    for i in range(3):
        rest = np.delete(range(3), i)
        expected = stats.multivariate_normal(cov=covariance).logpdf(errors)
        expected -= stats.multivariate_normal(cov=covariance[np.ix_(rest, rest)]).logpdf(
            errors[rest]
        )
        assert float(result["log_likelihood"]["y"][0, 0, -1 - i]) == pytest.approx(expected)


def test_each_experiment_is_judged_as_a_new_specimen():
    table = linear.table(np.linspace(1, 3, 12))
    idata = linear.exact_draws(table, 1000)
    result = linear.template().log_likelihood(idata, table, by="experiment", random_seed=1)
    x, y = np.array([1.0, 2, 3]), table["y"].to_numpy().reshape(-1, 3)

    def marginal(posterior):
        pairs = zip(
            posterior["k_mu"].values.ravel(), posterior["k_sigma"].values.ravel(), strict=True
        )
        laws = (
            stats.multivariate_normal(mu * x, tau**2 * np.outer(x, x) + 0.25 * np.eye(3))
            for mu, tau in pairs
        )
        return np.array([law.logpdf(y) for law in laws])

    ratio = np.exp(
        result["log_likelihood"]["y"].values.reshape(-1, 12) - marginal(idata["posterior"])
    )
    assert_mean([ratio.ravel()], 1)
    assert ratio.std() < 0.2
    refit = np.log(np.exp(marginal(linear.exact_draws(table[3:], 1000)["posterior"])[:, 0]).mean())
    loo = az.loo(result, pointwise=True)
    assert float((loo.elpd_i if PYMC_6 else loo.loo_i)[0]) == pytest.approx(refit, abs=0.1)
