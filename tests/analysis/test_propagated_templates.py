"""Propagating a template's posterior. The draws are made up, so every answer has a closed form."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import ndtr, ndtri

import pymc_multilevel as pmm
from pymc_multilevel._compat import from_groups, labelled

COUNT = 40
TABLE = pd.DataFrame(
    {"spring": list("aabb"), "batch": list("xxyy"), "t": [1.0, 2.0] * 2, "N": 2.0, "y": 1.0}
)
ANY, POSITIVE = pm.Normal.dist(), pm.HalfNormal.dist()
K = pmm.Population(pm.LogNormal, mu=ANY, sigma=POSITIVE)


def fitted(inputs, noise=None, **values):
    """A template of y = load t / k, and draws that all have the given values."""
    forward = pmm.ForwardModel(lambda k, load, t: (load / k)[:, None] * t, vectorized=True)
    observed = {"y": noise or pmm.Noise(sigma=0.1)}
    template = pmm.Multilevel(forward, inputs | {"t": "t"}, observed, "spring", "t")
    model = template.build(TABLE)
    shapes = {x.name: x.shape.eval(mode="FAST_COMPILE") for x in model.free_RVs}
    draws = {
        name: np.broadcast_to(values.get(name, 1.0), (1, COUNT, *shape))
        for name, shape in shapes.items()
    }
    return template, from_groups({"posterior": labelled(draws, model, ("chain", "draw"))})


def propagate(function, fit, **options):
    template, idata = fit
    return pmm.propagate(function, idata, template, random_seed=1, **options)


def assert_lognormal(result, mu, sigma):
    score = (np.log(result.quantile(0.001).predictive) - mu) / sigma
    assert score == pytest.approx(ndtri(0.001), abs=0.04)


@pytest.fixture(scope="module")
def springs():
    noise = pmm.Noise(sigma=POSITIVE, log=True)
    return fitted({"k": K, "load": "N"}, noise, k_mu=0.5, k_sigma=0.3, y_sigma=0.4, k=[2, 4])


def test_an_input_needs_no_conditions_and_no_runs(springs):
    result = propagate("k", springs)
    assert_lognormal(result, 0.5, 0.3)
    assert springs[0].forward.runs == result.runs == 0


def test_an_output_with_and_without_its_noise(springs):
    conditions = {"t": 3.0, "N": 2.0}
    assert_lognormal(propagate("y", springs, conditions=conditions), np.log(6) - 0.5, 0.3)
    noisy = propagate("y", springs, conditions=conditions, noise=True)
    assert_lognormal(noisy, np.log(6) - 0.5, 0.5)


def test_a_limit_state_of_the_output_under_a_new_load(springs):
    inputs = {"load": pm.LogNormal.dist(0, 0.4), "limit": 20.0}
    result = propagate(
        lambda y, limit: limit - y.max(), springs, inputs=inputs, conditions={"t": [3.0, 1.0]}
    )
    exact = ndtr((np.log(3 / 20) - 0.5) / 0.5)
    assert result.failure_probability().predictive == pytest.approx(exact, rel=0.1)


def test_a_tested_specimen_keeps_its_own_value(springs):
    inputs, conditions = {"load": pm.LogNormal.dist(0, 0.4)}, {"spring": "b", "t": 1.0}
    assert_lognormal(propagate("y", springs, inputs=inputs, conditions=conditions), -np.log(4), 0.4)


def test_a_new_batch_varies_and_a_fitted_one_does_not():
    batches = pmm.Population(pm.Normal, mu=ANY, sigma=POSITIVE, by="batch")
    nested = pmm.Population(pm.LogNormal, mu=batches, sigma=0.3)
    fit = fitted({"k": nested, "load": 1.0}, k_mu_mu=0.2, k_mu_sigma=0.4, k_mu=[-1, 1])
    assert_lognormal(propagate("k", fit), 0.2, 0.5)
    assert_lognormal(propagate("k", fit, conditions={"batch": "x"}), -1, 0.3)


def test_correlated_populations():
    fit = fitted({("k", "load"): pmm.Correlated(K, K)}, k_load_correlation=0.875)
    assert_lognormal(propagate("y", fit, conditions={"t": 1.0}), 0, 0.5)
    with pytest.raises(ValueError, match="only some of the correlated"):
        propagate("y", fit, inputs={"load": 1.0}, conditions={"t": 1.0})


def test_a_copula_of_other_families():
    first, second = (
        pmm.Population(pm.Weibull, alpha=POSITIVE, beta=2.0),
        pmm.Population(pm.Gumbel, mu=ANY, beta=0.5),
    )
    fit = fitted({("k", "load"): pmm.Correlated(first, second, correlation=-0.6)}, k_alpha=5.0)

    def scores(k, load):
        return ndtri(stats.weibull_min.cdf(k, 5, scale=2)) + ndtri(stats.gumbel_r.cdf(load, 1, 0.5))

    result = propagate(pmm.ForwardModel(scores, vectorized=True), fit, emulate=False)
    assert result.quantile(0.001).predictive == pytest.approx(ndtri(0.001) * 0.8**0.5, abs=0.04)


def test_a_function_of_the_table_follows_a_replaced_input():
    fit = fitted({"load": POSITIVE, "k": lambda table, load: 2 * load})
    assert_lognormal(
        propagate("k", fit, inputs={"load": pm.LogNormal.dist(0, 0.3)}), np.log(2), 0.3
    )


def test_an_output_includes_the_discrepancy():
    noise = pmm.Noise(sigma=0.1, log=True, discrepancy=pmm.Legendre(1, 1.0, domain=(0, 2)))
    fit = fitted({"k": K, "load": 1.0}, noise, k_mu=0.0, y_discrepancy=[0.7, 0.1])
    result = propagate("y", fit, conditions={"t": 2.0})
    assert_lognormal(result, np.log(2) + 0.7 + 0.1 * np.sqrt(3), 1)


def test_a_noise_that_uses_the_noise_of_another_output():
    observed = {
        "N": pmm.Noise(POSITIVE),
        "y": pmm.Noise(lambda rows, N_sigma: N_sigma / 2, log=True),
    }
    template = pmm.Multilevel(lambda k: {"N": k, "y": k}, {"k": POSITIVE}, observed)
    draws = {"k": np.full((1, COUNT), 3.0), "N_sigma": np.ones((1, COUNT))}
    idata = from_groups({"posterior": labelled(draws, template.build(TABLE), ("chain", "draw"))})
    assert_lognormal(propagate("y", (template, idata), noise=True), np.log(3), 0.5)


def test_bad_input_is_named(springs):
    for function, options, message in [
        ("z", {}, "no output or input 'z'"),
        ("y", {"conditions": {"N": 1.0}}, "needs the column 't'"),
        ("y", {"conditions": {"t": 1.0}}, "input 'load' has no value"),
        ("y", {"conditions": {"t": [1.0, 2.0], "N": 1.0}}, "must be one number"),
        ("k", {"conditions": {"spring": "c"}}, "has no spring c"),
        ("k", {"conditions": {"spring": ["a", "b"]}}, "more than one spring"),
        ("k", {"inputs": {"laod": 1.0}}, "'laod', which neither"),
    ]:
        with pytest.raises(ValueError, match=message):
            propagate(function, springs, **options)
