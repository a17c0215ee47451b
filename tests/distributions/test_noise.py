"""Error models against SciPy's dense densities."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.graph.replace import vectorize_graph
from scipy import special, stats

import pymc_multilevel as pmm
from support import assert_mean

TIMES = np.array([0.0, 2.5, 0.3, 1.0, 7.0])
MEAN = np.array([[1.0, 2.0, 3.0, 2.5, 1.5], [2.0, 1.0, 0.5, 1.5, 3.0]])
DATA = MEAN + np.array([[0.1, -0.2, 0.3, 0.0, -0.4], [0.2, 0.1, -0.1, 0.5, 0.3]])
CORRELATION = np.exp(-np.abs(TIMES[:, None] - TIMES) / 2)
COVARIANCE = 0.04 * CORRELATION + 0.01


def logp(noise, mean=MEAN, **data):
    with pm.Model() as model:
        noise("y", mean, **{"along": TIMES, "observed": DATA} | data)
    return model.logp().eval(mode="FAST_COMPILE")


def dense(errors, covariance):
    """The normal log-density of each row's errors, without the missing ones."""
    total = 0.0
    for row, matrix in zip(errors, np.broadcast_to(covariance, (2, 5, 5)), strict=True):
        kept = ~np.isnan(row)
        total += stats.multivariate_normal(cov=matrix[np.ix_(kept, kept)]).logpdf(row[kept])
    return total


SD = 0.1 + 0.05 * MEAN
CASES = [
    ({"sigma": TIMES + 1}, lambda y: np.nansum(stats.norm(MEAN, TIMES + 1).logpdf(y))),
    ({"relative": 0.1}, lambda y: np.nansum(stats.norm(MEAN, 0.1 * MEAN).logpdf(y))),
    ({"sigma": 0.1, "relative": 0.05}, lambda y: np.nansum(stats.norm(MEAN, SD).logpdf(y))),
    ({"sigma": 0.2, "log": True}, lambda y: np.nansum(stats.lognorm(0.2, 0, MEAN).logpdf(y))),
    ({"sigma": 0.2, "nu": 4}, lambda y: np.nansum(stats.t(4, MEAN, 0.2).logpdf(y))),
    (
        {"sigma": 0.2, "nu": 4, "log": True},
        lambda y: np.nansum(stats.t(4, np.log(MEAN), 0.2).logpdf(np.log(y)) - np.log(y)),
    ),
    ({"covariance": COVARIANCE}, lambda y: dense(y - MEAN, COVARIANCE)),
    (
        {"covariance": np.array([COVARIANCE, 2 * COVARIANCE])},
        lambda y: dense(y - MEAN, [COVARIANCE, 2 * COVARIANCE]),
    ),
    (
        {"covariance": pd.DataFrame(COVARIANCE, TIMES, TIMES).iloc[::-1, ::-1]},
        lambda y: dense(y - MEAN, COVARIANCE),
    ),
    (
        {"sigma": 0.1, "relative": 0.05, "correlation_length": 2},
        lambda y: dense(y - MEAN, SD[:, :, None] * CORRELATION * SD[:, None]),
    ),
    (
        {"sigma": 0.2, "log": True, "correlation_length": 2},
        lambda y: dense(np.log(y / MEAN), 0.04 * CORRELATION) - np.nansum(np.log(y)),
    ),
]


@pytest.mark.parametrize(("options", "expected"), CASES)
@pytest.mark.parametrize("data", [DATA, np.where(MEAN == 2.5, np.nan, DATA)])
def test_the_density_is_the_textbook_one(options, expected, data):
    assert logp(pmm.Noise(**options), observed=data) == pytest.approx(expected(data), rel=1e-12)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.floats(0.01, 100), st.booleans())
def test_correlation_stays_within_each_experiment(lengths, length, labelled):
    rng = np.random.default_rng(lengths)
    times, errors = ([rng.normal(size=n) for n in lengths] for _ in range(2))
    expected = sum(
        stats.multivariate_normal(cov=np.exp(-abs(t[:, None] - t) / length)).logpdf(e)
        for t, e in zip(times, errors, strict=True)
    )
    data = {"along": times, "observed": errors}
    if labelled:
        order = rng.permutation(sum(lengths))
        data["experiment"] = [[f"E{i}"] * n for i, n in enumerate(lengths)]
        data = {key: np.concatenate(value)[order] for key, value in data.items()}
    assert logp(pmm.Noise(1.0, correlation_length=length), 0.0, **data) == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["NUMBA", "CVM"])
def test_correlated_noise_has_the_gradient_of_mvnormal(mode):
    with pm.Model() as model:
        level, sigma, length = pm.Normal("level"), pm.HalfNormal("sigma"), pm.HalfNormal("length")
        ours = pmm.Noise(sigma, correlation_length=length)("y", level, along=TIMES, observed=DATA)
        covariance = sigma**2 * pt.exp(-np.abs(TIMES[:, None] - TIMES) / length)
        theirs = pm.MvNormal("z", level * np.ones(5), covariance, observed=DATA)
    point, results = {"level": 1.5, "sigma_log__": -0.3, "length_log__": 0.4}, []
    for variable, backend in [(ours, mode), (theirs, "FAST_COMPILE")]:
        density = model.logp([variable])
        outputs = [density, *pt.grad(density, model.value_vars)]
        results.append(model.compile_fn(outputs, mode=backend)(point))
    np.testing.assert_allclose(*results, rtol=1e-11)
    batch = {x: pt.as_tensor(np.full(3, point[x.name])) for x in model.value_vars}
    together = vectorize_graph(model.logp([ours]), batch).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(together, np.full(3, results[1][0]))


@pytest.mark.parametrize(
    ("options", "covariance"),
    [
        ({"sigma": 0.5, "correlation_length": 2}, 0.25 * CORRELATION),
        ({"covariance": COVARIANCE}, COVARIANCE),
    ],
)
def test_draws_have_the_covariance(options, covariance):
    with pm.Model():
        y = pmm.Noise(**options)("y", np.ones((4000, 5)), along=TIMES)
    errors = pm.draw(y, random_seed=1, mode="FAST_COMPILE") - 1
    for i, j in zip(*np.triu_indices(5), strict=True):
        assert_mean([errors[:, i] * errors[:, j]], covariance[i, j])


def test_data_that_may_change_are_followed():
    with pm.Model() as model:
        pmm.Noise(0.5)("y", 1.0, observed=pm.Data("data", [1.0, 2.0]))
        pm.set_data({"data": [1.0, 2.0, 3.0]})
    expected = stats.norm(1, 0.5).logpdf([1, 2, 3]).sum()
    assert model.logp().eval(mode="FAST_COMPILE") == pytest.approx(expected)


def test_legendre_discrepancy_is_normalised_with_laplace_priors():
    coefficients = np.array([0.3, -0.2, 0.1, 0.4])
    with pm.Model() as model:
        noise = pmm.Noise(0.2, discrepancy=pmm.Legendre(3, scale=2.0))
        noise("y", MEAN, along=TIMES, observed=DATA)
    terms = [np.sqrt(2 * k + 1) * special.eval_legendre(k, TIMES / 3.5 - 1) for k in range(4)]
    variable = model["y_discrepancy"]
    density = (
        pm.logp(model["y"], DATA, warn_rvs=False).sum() + pm.logp(variable, coefficients).sum()
    )
    expected = stats.norm(MEAN + coefficients @ terms, 0.2).logpdf(DATA).sum()
    expected += stats.laplace(0, 2).logpdf(coefficients).sum()
    assert density.eval({variable: coefficients}, mode="FAST_COMPILE") == pytest.approx(expected)


def test_gaussian_process_has_the_covariance_of_its_kernel():
    with pm.Model() as model:
        values = pmm.GaussianProcess(2.0, length=1.5, domain=(-3, 8))("bias", TIMES)
    unit = pt.eye(model["bias"].type.shape[0])
    basis = vectorize_graph(values, {model["bias"]: unit}).eval(mode="FAST_COMPILE")
    r = np.sqrt(5) * np.abs(TIMES[:, None] - TIMES) / 1.5
    np.testing.assert_allclose(basis.T @ basis, 4 * (1 + r + r**2 / 3) * np.exp(-r), atol=0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pmm.Noise(sigam=1), "Did you mean 'sigma'"),
        (lambda: pmm.Noise(), "needs `sigma`"),
        (lambda: pmm.Noise(relative=0.1, log=True), "relative already"),
        (lambda: pmm.Noise(1, covariance=COVARIANCE), r"Drop \['sigma'\]"),
        (lambda: pmm.Noise(covariance=np.array([[1, 2], [2, 1]])), "not positive definite"),
        (lambda: pmm.Noise(covariance=np.array([[1, 0.5], [0, 1]])), r"symmetric, at entry \[0, 1"),
        (lambda: logp(pmm.Noise(covariance=np.eye(3))), "3 rows"),
        (lambda: logp(pmm.Noise(TIMES)), r"`sigma` of 'y' is 0 in y\[0, 0\]"),
        (lambda: logp(pmm.Noise(0, relative=0)), "sd of 'y' is 0"),
        (lambda: logp(pmm.Noise([1, 2])), r"`sigma` has shape \(2,\)"),
        (lambda: logp(pmm.Noise("column")), "Outside a template"),
        (lambda: logp(pmm.Noise(1), mean=MEAN.T), "mean of shape"),
        (lambda: logp(pmm.Noise(1, log=True), observed=DATA - 1), r"-0.6 in y\[1, 2\]"),
        (lambda: logp(pmm.Noise(1, correlation_length=1), along=None), "times or positions"),
        (
            lambda: logp(pmm.Noise(1, correlation_length=1), along=[0, 1, 2, 1, 3]),
            r"along = 1 in one experiment: y\[0, 1\] and y\[0, 3\]",
        ),
        (lambda: logp(pmm.Noise(1, discrepancy=pmm.Legendre(2, 1, (0, 5)))), "needed at 7"),
        (lambda: pmm.Legendre(2.5, 1), "whole number"),
        (lambda: logp(pmm.Noise(1, discrepancy=pmm.GaussianProcess(1, 1e-5))), "would need"),
    ],
)
def test_bad_input_is_refused_with_the_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
