import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph
from scipy import stats

import pymc_multilevel as pmm


def cubic(a, s):
    return a**3 + a * s


@pytest.fixture(scope="module")
def chaos():
    marginals = {"a": stats.uniform(-2, 4), "s": stats.norm()}
    return pmm.fit_chaos(cubic, marginals, max_runs=32, random_seed=0)


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA", pytensor.Mode("cvm", "fast_run")])
def test_values_and_gradients_equal_a_native_graph_also_when_vectorised(chaos, mode):
    # The second surrogate has the same shapes, and must not be merged with the first.
    other = pmm.fit_chaos(lambda a, s: -cubic(a, s), [stats.norm()] * 2, max_runs=32, random_seed=0)
    a, batch, s = pt.vector("a"), pt.matrix("batch"), np.array([[0.5], [-1.0]])
    graphs = []
    for y in chaos(a=a, s=s) - other(a, s), 2 * cubic(a, s):
        graphs += vectorize_graph([y, pt.grad((y**2).sum(), a)], {a: batch})
    results = pytensor.function([batch], graphs, mode=mode)(np.linspace(-1, 2, 12).reshape(4, 3))
    for ours, native in zip(results[:2], results[2:], strict=True):
        np.testing.assert_allclose(ours, native, atol=1e-9)


def test_the_jacobian_of_a_vector_output():
    t = np.arange(7.0)
    simulator = pmm.ForwardModel(lambda a, s: a * t + s**2, "(),()->(7)")
    chaos = pmm.fit_chaos(simulator, [stats.norm()] * 2, max_runs=16, random_seed=0)
    x = pt.vector("x")
    jacobian = pytensor.gradient.jacobian(chaos(x), x, vectorize=True)
    result = jacobian.eval({x: [1.0, 2.0]}, mode="FAST_COMPILE")
    np.testing.assert_allclose(result, np.c_[t, np.full(7, 4)], atol=1e-10)


def test_points_outside_the_support_have_zero_likelihood(chaos):
    with pm.Model() as model:
        pm.Normal("y", chaos([pm.Normal("a"), 1.0]), observed=0.0)
    logp = model.compile_fn(model.logp(), mode="FAST_COMPILE")
    assert logp({"a": 1.0}) == pytest.approx(stats.norm.logpdf([1, 2]).sum())
    assert logp({"a": 2.1}) == -np.inf


def test_nutpie_finds_the_posterior_of_quadrature(chaos):
    with pm.Model():
        a = pm.Uniform("a", -2, 2)
        pm.Normal("y", chaos(a=a, s=np.array([1.0, 2.0])), 0.5, observed=[2.2, 2.7])
        idata = pm.sample(500, tune=300, chains=2, cores=1, nuts_sampler="nutpie", random_seed=1,
                          progressbar=False, compute_convergence_checks=False)  # fmt: skip
    grid = np.linspace(-2, 2, 4001)
    density = stats.norm.pdf([2.2, 2.7], cubic(grid[:, None], np.array([1, 2])), 0.5).prod(axis=1)
    draws = idata["posterior"]["a"].values
    assert abs(draws.mean() - np.average(grid, weights=density)) < 4 * az.mcse(draws)


def logp_and_gradient(forward, table, **options):
    inputs = {"a": pmm.Population(pm.Normal, mu=pm.Normal.dist(), sigma=0.3), "s": "s"}
    template = pmm.Multilevel(forward, inputs, {"y": pmm.Noise(sigma=0.5)}, "item", **options)
    model = template.build(table)
    point = {name: np.linspace(0.2, 0.9, x.size).reshape(x.shape)
             for name, x in model.initial_point().items()}  # fmt: skip
    return np.hstack(model.compile_fn([model.logp(), model.dlogp()], mode="FAST_COMPILE")(point))


def test_template_with_a_condition(chaos):
    table = pd.DataFrame({"item": [1, 1, 2, 3], "s": [0.5, 0.5, 1, 2], "y": [0.1, 0.3, 1, 2]})
    expected = logp_and_gradient(cubic, table)
    np.testing.assert_allclose(logp_and_gradient(chaos, table), expected, rtol=1e-5)


@pytest.mark.parametrize("items", [[1, 1, 2, 2], [1, 1, 1, 2]], ids=["square", "ragged"])
def test_template_with_a_position_as_input(chaos, items):
    table = pd.DataFrame({"item": items, "s": [0.5, 0.7, 1, 2], "y": [0.1, 0.3, 1, 2]})
    expected = logp_and_gradient(cubic, table, along="s")
    np.testing.assert_allclose(logp_and_gradient(chaos, table, along="s"), expected, rtol=1e-5)
