import numpy as np
import pymc as pm
import pytest
from scipy import integrate, stats

import pymc_multilevel as pmm
from without_mcmc_problems import Answer, gauss_legendre

# The data of Nagel (2017), sections 8.5.1 and 8.5.2. The expected values are by quadrature.
KNOWN_SD = [8.78, 4.05, 12.58, 3.60, 11.05, 8.70, 20.80, 1.23, 19.36, 12.07]
UNKNOWN_SD = [31.23, 27.50, 24.91, 25.99, 32.88, 36.41, 27.81, 25.19, 37.96, 34.84]
REFERENCES = pytest.mark.parametrize("reference", ["adaptive", "prior"])


@REFERENCES
def test_table_8_2(reference):
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 11.5, 1.5), 5.0, observed=KNOWN_SD)
        fit = pmm.fit_spectral(reference=reference, random_seed=1)
    found = [1e15 * np.exp(fit.log_evidence), fit.mean["mu"], fit.sd["mu"]]
    assert found == pytest.approx([3.73248, 10.89463, 1.08821], abs=1e-4)
    assert fit.evaluations <= 500
    assert (fit.coefficients**2).sum() == pytest.approx(1.0)
    assert (fit.coefficients.iloc[0] > 0.9999) == (reference == "adaptive")


@REFERENCES
def test_table_8_3_with_marginals(reference):
    with pm.Model():
        pm.Normal("y", pm.Uniform("mu", 20, 40), pm.Uniform("sigma", 2, 10), observed=UNKNOWN_SD)
        fit = pmm.fit_spectral(reference=reference, random_seed=1)
    found = [1e14 * np.exp(fit.log_evidence), *fit.summary()[["mean", "sd"]].to_numpy().ravel()]
    assert found == pytest.approx([1.18312, 30.47181, 1.80996, 5.55692, 1.38425], abs=2e-4)
    assert fit.evaluations <= 1000

    def joint(mu, sigma):
        return (
            np.prod([stats.norm.pdf(y, mu, sigma) for y in UNKNOWN_SD], axis=0) / 160 / 1.18312e-14
        )

    mu, sigma = np.array([[25.0], [30.0], [33.0]]), np.array([3.0, 5.0, 9.9])
    assert fit.marginal("sigma", "mu")(sigma, mu) == pytest.approx(joint(mu, sigma), abs=1e-4)
    exact = integrate.quad_vec(lambda m: joint(m, sigma), 20, 40)[0]
    assert fit.marginal("sigma")(sigma) == pytest.approx(exact, abs=1e-4)
    assert fit.marginal("sigma")([1.0, 11.0]).tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"labels out of \['mu', 'sigma'\]"):
        fit.marginal("tau")
    with pytest.raises(TypeError, match="takes 1 array"):
        fit.marginal("mu")(1.0, 2.0)


def test_a_stored_surrogate_in_place_of_the_simulator(tmp_path):
    def decay(a, k):
        return a[..., None] * np.exp(-k[..., None] * np.arange(3.0))

    marginals, y = {"a": stats.uniform(1, 1), "k": stats.uniform(0, 1)}, [1.9, 1.0, 0.7]
    x = np.random.default_rng(0).uniform([1, 0], [2, 1], (100, 2))
    pmm.fit_chaos(x, decay(*x.T), marginals).save(tmp_path / "decay.nc")
    chaos = pmm.Chaos.load(tmp_path / "decay.nc")
    with pm.Model():
        pm.Normal("y", chaos(a=pm.Uniform("a", 1, 2), k=pm.Uniform("k")), 0.1, observed=y)
        fit = pmm.fit_spectral(random_seed=1)
    exact = gauss_legendre(
        lambda x: stats.norm.logpdf(y, decay(*x.T), 0.1).sum(axis=1), (1, 2), (0, 1)
    )
    table = fit.summary()
    assert max(exact.errors(Answer(fit.log_evidence, table["mean"], table["sd"]))) < 0.003
    assert fit.runs == 0


def test_marginals_of_correlated_lognormals():
    with pm.Model():
        a = pm.LogNormal("a", 0.0, 0.3)
        pm.LogNormal("c", -pm.math.log(pm.LogNormal("b", pm.math.log(a), 0.4)), 0.2)
        fit = pmm.fit_spectral(random_seed=1)
    x, y = np.array([0.5, 1.0, 2.0]), np.array([1.5, 0.8, 0.7])
    assert fit.marginal("b")(x) == pytest.approx(stats.lognorm.pdf(x, 0.5), rel=1e-4)
    pair = stats.multivariate_normal(cov=[[0.29, -0.09], [-0.09, 0.09]]).pdf(np.log([x, y]).T)
    assert fit.marginal("c", "a")(x, y) == pytest.approx(pair / (x * y), rel=1e-4)


def test_a_banana_gets_a_curved_reference():
    with pm.Model():
        pm.Normal("y", pm.Normal("x") ** 2, 0.5)
        fit = pmm.fit_spectral(random_seed=1)
    assert [fit.log_evidence, fit.mean["y"], fit.sd["y"]] == pytest.approx([0, 1, 1.5], abs=0.005)
    assert fit.evaluations < 3000
    y = np.array([-0.5, 0.3, 2.0, 5.0])
    exact = integrate.quad_vec(lambda x: stats.norm.pdf(x) * stats.norm.pdf(y, x**2, 0.5), -6, 6)[0]
    assert fit.marginal("y")(y) == pytest.approx(exact, rel=0.005)
    pair = stats.norm.pdf(1.0) * stats.norm.pdf(y, 1.0, 0.5)
    assert fit.marginal("x", "y")(1.0, y) == pytest.approx(pair, abs=1e-3)


@pytest.mark.parametrize("seed", [2, 5])
def test_a_curved_reference_loses_no_arm_of_a_thin_banana(seed):
    with pm.Model():
        pm.Normal("y", pm.Normal("a") ** 2 - pm.Normal("b", 0, 3), 0.3, observed=0.0)
        fit = pmm.fit_spectral(random_seed=seed)
    exact = integrate.quad(lambda a: stats.norm.pdf(a) * stats.norm.pdf(a**2, 0, 9.09**0.5), -6, 6)
    assert fit.log_evidence == pytest.approx(np.log(exact[0]), abs=5e-4)


def test_the_error_estimate_covers_a_heavy_tail():
    with pm.Model():
        pm.StudentT("x", 5.0)
        fit = pmm.fit_spectral(tolerance=0.02, random_seed=1)
    assert abs(fit.sd["x"] - np.sqrt(5 / 3)) < 3 * fit.sd_error["x"]


def test_a_hopeless_reference_fails_without_negative_variance():
    with pm.Model():
        pm.Normal("y", pm.Normal("x", shape=2), 0.02, observed=[1.0, 2.0])
        with pytest.raises(pmm.FidelityError, match="reference='adaptive'") as caught:
            pmm.fit_spectral(reference="prior", max_evaluations=1000, random_seed=1)
        with pytest.raises(ValueError, match="reference must be"):
            pmm.fit_spectral(reference="posterior")
    assert np.all(caught.value.result.sd["x"] >= 0)
    assert np.isfinite(caught.value.result.log_evidence)
