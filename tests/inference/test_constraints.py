"""A constraint belongs to the prior, which is divided by its probability."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import special, stats

import pymc_multilevel as pmm
from pymc_multilevel.inference import constraints


def require(condition):
    pm.Potential("constraint", pt.switch(condition, 0.0, -np.inf))


def ordered(family, *params, size, transform=transforms.ordered, **options):
    start = np.linspace(0.1, 0.9, size)[:: 1 if transform.ascending else -1]
    return family("x", *params, size=size, transform=transform, initval=start, **options)


def below_a_truncated_child():
    width = pm.Uniform("width", 1, 2)
    require(pm.TruncatedNormal("x", lower=-width, upper=width) < 0)


CASES = {
    "ordered": (lambda: ordered(pm.Normal, size=12), 1 / special.factorial(12)),
    "ordered in a hierarchy": (lambda: ordered(pm.Gamma, 2, pm.HalfNormal("s"), size=4), 1 / 24),
    "positive and descending": (
        lambda: ordered(pm.Normal, size=3, transform=transforms.Ordered(True, False)),
        1 / 48,
    ),
    "unlike elements": (lambda: ordered(pm.Normal, [0, 1], size=2), stats.norm.cdf(0.5**0.5)),
    "ordered, then cut": (lambda: require(ordered(pm.Uniform, size=3)[0] > 0.5), 1 / 48),
    "log transform": (lambda: pm.Normal("x", 1, transform=transforms.log), stats.norm.cdf(1)),
    "elementwise": (lambda: require(pm.Normal("x", size=2) > pm.Normal("low")), 1 / 3),
    "truncated child": (below_a_truncated_child, 0.5),
    "symbolic child": (lambda: require(pm.Weibull("x", pm.Uniform("k", 1, 2), 1) > 1), 1 / np.e),
    "likelihood": (lambda: pm.Potential("data", -((pm.Normal("x") - 1) ** 2)), 1),
    "zero at the start only": (lambda: pm.Potential("data", -(pm.Normal("x") ** 2)), 1),
    "own transforms": (lambda: pm.Dirichlet("p", pm.HalfNormal("a", size=3)), 1),
}


@pytest.mark.parametrize("case", CASES)
def test_the_prior_probability_of_a_constraint(case):
    build, exact = CASES[case]
    with pm.Model() as model:
        build()
    log_mass, error = constraints.log_prior_mass(model, model.initial_point(0), 0.02)
    assert error <= 0.005
    assert log_mass == pytest.approx(np.log(exact), abs=4 * error + 1e-12)


def test_an_ordered_prior_has_the_evidence_of_its_sorted_twin():
    with pm.Model():
        pm.Normal("y", ordered(pm.Normal, size=2).sum(), observed=1.0)
        fit = pmm.fit_transport(tolerance=0.01, random_seed=1)
    assert fit.log_evidence == pytest.approx(stats.norm.logpdf(1, 0, 3**0.5), abs=0.02)
    assert fit.constraint_probability == pytest.approx(0.5)
    assert fit.information_gain == pytest.approx((np.log(3) - 2 / 3 + 2 / 9) / 2, abs=0.02)


def test_a_constraint_too_rare_to_count_is_refused(monkeypatch):
    monkeypatch.setattr(constraints, "_MOST", 10_000)
    with pm.Model():
        require(pm.Normal("x") > 6)
        with pytest.raises(pmm.FidelityError, match=r"Only 0 of .* pm.Truncated"):
            pmm.fit_laplace()


def test_a_constraint_on_a_prior_without_draws_is_refused():
    with pm.Model():
        require(pm.CustomDist("x", logp=lambda x: pm.logp(pm.Normal.dist(), x)) > -1)
        with pytest.raises(ValueError, match="cannot be drawn from"):
            pmm.fit_laplace()
