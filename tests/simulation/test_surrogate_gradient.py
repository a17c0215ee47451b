import pickle

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_multilevel as pmm
from pymc_multilevel.simulation import surrogate_gradient
from pymc_multilevel.simulation.surrogate_gradient import MAX_SPELLS, SPELL, WINDOW

MARGINALS = {"b": stats.uniform(0, 2), "a": stats.uniform(0, 2)}  # not in the arguments' order


def growth(a, b):
    return np.exp(a) + a * b**2


def surrogate(factor=1.0):
    return pmm.fit_chaos(lambda a, b: factor * growth(a, b), MARGINALS, max_runs=64, random_seed=0)


def differentiate(forward):
    a, b = pt.vectors("a", "b")
    y = forward(a, b)
    return pytensor.function([a, b], [y, *pt.grad(y.sum(), [a, b])], mode="FAST_COMPILE")


def walk(function, calls, spread):
    rng = np.random.default_rng(0)
    for _ in range(calls):
        a, b = 1 + spread * rng.uniform(-1, 1, (2, 3))
        result = function(a, b)
    return result, [growth(a, b), np.exp(a) + b**2, 2 * a * b]


def test_a_good_surrogate_costs_one_run_per_experiment(caplog):
    forward = pmm.ForwardModel(growth, gradient=surrogate())
    result, expected = walk(differentiate(pickle.loads(pickle.dumps(forward))), 200, spread=0.9)
    np.testing.assert_array_equal(result[0], expected[0])
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    assert forward.runs == 3 * 200
    assert not caplog.records


def test_a_biased_gradient_is_measured_and_mended(caplog):
    forward = pmm.ForwardModel(growth, gradient=surrogate(1.2))
    assert forward.gradient_error(1.0, 1.0) == pytest.approx({"a": 0.2, "b": 0.2}, rel=1e-4)
    function = differentiate(forward)
    walk(function, WINDOW + SPELL, spread=0.02)
    before = forward.runs
    result, expected = walk(function, 200, spread=0.02)
    np.testing.assert_allclose(result, expected, rtol=0.02)
    assert forward.runs - before == 3 * 200
    assert "off by 20%" in caplog.text


def test_a_hopeless_gradient_gives_way_to_differences(caplog, monkeypatch):
    monkeypatch.setattr(surrogate_gradient, "SPELL", 20)
    forward = pmm.ForwardModel(growth, gradient=surrogate(-1))
    result, expected = walk(differentiate(forward), (WINDOW + 20) * MAX_SPELLS + 30, spread=0.9)
    np.testing.assert_allclose(result, expected, rtol=1e-5)
    assert "finite differences are used from here on" in caplog.text


def test_runs_outside_the_surrogates_support_are_differenced():
    _, by_a, _ = differentiate(pmm.ForwardModel(growth, gradient=surrogate()))([1, 3], [1, 1])
    np.testing.assert_allclose(by_a, np.exp([1, 3]) + 1, rtol=1e-6)


def test_unnamed_inputs_match_the_unknown_arguments_by_position():
    t, x = np.arange(3.0), np.random.default_rng(0).normal(size=(20, 2))
    chaos = pmm.fit_chaos(x, x[:, :1] ** 2 + x[:, 1:] * t, [stats.norm()] * 2)
    forward = pmm.ForwardModel(lambda t, p: p[0] ** 2 + p[1] * t, "(t),(2)->(t)", gradient=chaos)
    p = pt.vector("p")
    gradient = pt.grad(forward(t, p).sum(), p).eval({p: [2.0, 1.0]}, mode="FAST_COMPILE")
    np.testing.assert_allclose(gradient, [12, 3])
    with pytest.raises(ValueError, match="has 3 output"):
        pt.grad(forward(t[:2], p).sum(), p).eval({p: [2.0, 1.0]}, mode="FAST_COMPILE")


def test_an_unknown_that_the_surrogate_lacks_is_named():
    forward = pmm.ForwardModel(lambda a, c: a * c, gradient=surrogate())
    with pytest.raises(ValueError, match=r"differentiated in \['a', 'c'\]"):
        differentiate(forward)([1.0], [1.0])


def test_nuts_stays_exact_and_efficient_with_a_gradient_that_is_30_percent_off(caplog):
    wrong = pmm.fit_chaos(lambda a: 1.3 * np.exp(a), stats.norm(), max_runs=32, random_seed=0)

    def exponential(a):
        assert forward.runs < 50 * 1400 * 30  # stalled, each of the draws takes 1,023 steps
        return np.exp(a)

    forward = pmm.ForwardModel(exponential, vectorized=True, gradient=wrong)
    data = np.linspace(1, 3, 50)
    with pm.Model():
        pm.Normal("y", forward(pm.Normal("a", shape=50)), 0.05, observed=data)
        idata = pm.sample(400, tune=300, chains=2, cores=1, nuts_sampler="nutpie", random_seed=1,
                          progressbar=False, compute_convergence_checks=False)  # fmt: skip
    grid = np.linspace(-0.5, 1.5, 4001)[:, None]
    density = stats.norm.pdf(grid) * stats.norm.pdf(data, np.exp(grid), 0.05)
    draws = idata["posterior"]["a"].values
    errors = draws.mean(axis=(0, 1)) - (grid * density).sum(axis=0) / density.sum(axis=0)
    assert np.abs(errors / az.mcse(idata)["a"].values).max() < 4.5
    assert "from here on" not in caplog.text


def test_a_crawling_sampler_gets_differences_until_it_recovers():
    forward = pmm.ForwardModel(growth, gradient=surrogate(1.01))  # within the tolerance
    function = differentiate(forward)
    for a in np.linspace(1, 1.1, WINDOW + SPELL + 20):
        _, by_a, _ = function([a], [1.0])
    assert by_a == pytest.approx(np.exp(1.1) + 1, rel=1e-6)
