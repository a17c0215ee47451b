import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_multilevel as pmm
from support import assert_mean


@pytest.mark.parametrize("digits", [16, 6])
def test_mode_and_curvature_through_a_black_box(digits):
    forward = pmm.ForwardModel(lambda x: float(f"{np.exp(x):.{digits}g}"))
    with pm.Model():
        pm.Normal("y", forward(pm.Normal("x")), 0.2, observed=3.0)
        fit = pmm.fit_laplace(random_seed=1)
    mode = optimize.brentq(lambda x: 25 * (3 - np.exp(x)) * np.exp(x) - x, 0, 2)
    curvature = 1 + 25 * np.exp(mode) * (2 * np.exp(mode) - 3)
    height = stats.norm.logpdf(mode) + stats.norm.logpdf(3, np.exp(mode), 0.2)
    assert fit.mode["x"] == pytest.approx(mode, abs=1e-4)
    assert fit.curvature.loc["x", "x"] == pytest.approx(curvature, rel=0.01)
    assert fit.log_evidence == pytest.approx(height + np.log(2 * np.pi / curvature) / 2, abs=0.005)


def test_the_error_is_measured_truly_and_by_default_corrected():
    with pm.Model():
        pm.Poisson("y", pm.LogNormal("rate", 0.0, 2.0), observed=3)
        fit, default = pmm.fit_laplace(tolerance=1, random_seed=1), pmm.fit_laplace(random_seed=1)
    u = np.linspace(-10, 5, 3001)
    weights = stats.norm.pdf(u, 0, 2) * stats.poisson.pmf(3, np.exp(u)) * (u[1] - u[0])
    missed = abs(fit.mean["rate"] - np.average(np.exp(u), weights=weights))
    assert fit.mean_error["rate"] == pytest.approx(missed, rel=0.3)
    assert abs(fit.log_evidence - np.log(weights.sum())) < 1.5 * fit.log_evidence_error < 0.1

    assert (fit.corrected, default.corrected) == (False, True)
    assert missed > 0.1 * fit.sd["rate"]
    mean = np.average(np.exp(u), weights=weights)
    assert default.mean["rate"] == pytest.approx(mean, abs=0.03 * default.sd["rate"])
    assert default.mode["rate"] == fit.mode["rate"]
    assert_mean(default.sample(4000, random_seed=1)["posterior"]["rate"], mean)


def test_many_experiments_need_few_runs_each():
    data = np.random.default_rng(0).normal(2.0, 1.0, 60)
    forward = pmm.ForwardModel(lambda x: 2 * x, vectorized=True)
    with pm.Model():
        pm.Normal("y", forward(pm.Normal("x", pm.Normal("mean"), shape=60)), observed=data)
        fit = pmm.fit_laplace(random_seed=1)
    exact = stats.multivariate_normal(cov=4 + 5 * np.eye(60)).logpdf(data)
    assert fit.log_evidence == pytest.approx(exact, abs=1e-4)
    assert fit.runs < 60 * 1500


def test_small_errors_of_many_unknowns_are_corrected():
    counts, u = np.random.default_rng(0).poisson(100, 150), np.linspace(-1, 1, 401)[:, None]
    with pm.Model():
        pm.Poisson("y", pm.LogNormal("rate", 4.0, shape=150), observed=counts)
        fit = pmm.fit_laplace(tolerance=0.05, starts=1, random_seed=1)
    u = np.log(counts) + u
    joint = stats.norm.pdf(u, 4) * stats.poisson.pmf(counts, np.exp(u))
    exact = np.log(np.trapezoid(joint, u, axis=0)).sum()
    assert fit.corrected
    assert abs(fit.log_evidence - exact) < 4 * fit.log_evidence_error < 0.3


@pytest.mark.parametrize(
    "build",
    [
        lambda: pm.Normal("y", pm.Normal("x") ** 2, 0.3),
        lambda: pm.Normal("y", (pm.Normal("x", shape=2) ** 2).sum(), 0.2, observed=2.0),
        lambda: pm.Normal(
            "y", pm.Normal("x", 0.0, pm.HalfNormal("s"), shape=3), observed=[0.1] * 3
        ),
    ],
    ids=["banana", "ring", "funnel"],
)
def test_a_posterior_far_from_normal_is_refused(build):
    with pm.Model():
        build()
        with pytest.raises(pmm.FidelityError, match="fit_transport") as caught:
            pmm.fit_laplace(starts=2, random_seed=1)
    assert caught.value.result.error > 1
