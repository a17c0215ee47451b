"""The NASA-shaped problem: its model, the stand-in's traits, and the default likelihood."""

from argparse import Namespace

import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import special, stats

import pymc_multilevel as pmm
from pymc_multilevel.cases import nasa

UNCOMPILED = pytensor.compile.Mode("py", None)


def point(**changes):
    values = nasa.TRUTH | changes
    return [special.logit((values[k] - a) / (b - a)) for k, (a, b) in nasa.INTERVALS.items()]


def reference(y, **changes):
    """The stand-in solved for p1 in closed form, and averaged over 2**15 points."""
    v, u = nasa.TRUTH | changes, stats.qmc.Sobol(3, rng=1).random_base2(15).T[..., None]
    z5, z4 = special.ndtri(u[:2])
    p5 = v["p5_mean"] + np.sqrt(v["p5_var"]) * z5
    p4 = v["p4_mean"] + np.sqrt(v["p4_var"]) * (v["rho"] * z5 + np.sqrt(1 - v["rho"] ** 2) * z4)
    offset, top = (nasa.stand_in(p1, v["p2"], u[2], p4, p5) for p1 in (0, np.pi / 5))
    p1 = np.arccos(np.clip(1 - (y - offset) / (top - offset), -0.99, 1 - 1e-12)) / 2.5
    size = v["p1_mean"] * (1 - v["p1_mean"]) / v["p1_var"] - 1
    density = stats.beta.pdf(p1, v["p1_mean"] * size, (1 - v["p1_mean"]) * size)
    return np.log(np.mean(density / (2.5 * (top - offset) * np.sin(2.5 * p1)), axis=0)).sum()


@pytest.fixture(scope="module")
def problem():
    simulator = pmm.ForwardModel(nasa.stand_in, vectorized=True)
    model = nasa.build(simulator)
    runs = simulator.runs
    logp = pytensor.function(model.value_vars, model.datalogp, UNCOMPILED)
    return model, simulator, runs, lambda **changes: logp(*point(**changes))


def test_the_default_is_accurate_and_frugal(problem):
    _, simulator, choosing, logp = problem
    assert choosing < 2500
    for changes in ({}, {"p2": 0.17, "p5_mean": -4.2, "p5_var": 2.0, "rho": -0.7}):
        before = simulator.runs
        assert logp(**changes) == pytest.approx(reference(nasa.observations(), **changes), abs=0.1)
        assert simulator.runs - before < 1000


def test_two_modes_in_p2_and_in_the_mean_of_p5(problem):
    logp = problem[3]
    assert logp(p2=0.15) == pytest.approx(logp())
    assert logp(p5_mean=-4.0, rho=-0.3) == pytest.approx(logp(), abs=0.2)
    assert max(logp(p2=0.5), logp(p5_mean=-0.5)) < logp() - 10


def test_only_unimodal_betas_are_allowed(problem):
    assert problem[3](p1_mean=0.79, p1_var=0.039) == -np.inf  # beta = 0.68
    assert problem[3](p1_mean=0.79, p1_var=0.025) > -np.inf  # beta = 1.18


def test_the_gradient_reaches_every_unknown_and_leads_in_from_afar(problem):
    model, logp = problem[0], problem[3]
    gradient = pytensor.function(
        model.value_vars, pytensor.grad(model.datalogp, model.value_vars), UNCOMPILED
    )
    value = pytensor.function(model.value_vars, model.datalogp, UNCOMPILED)
    x = np.array(point())
    steps = [(value(*x + h) - value(*x - h)) / 2e-7 for h in 1e-7 * np.eye(8)]
    assert np.all(np.abs(steps) > 1e-3)
    np.testing.assert_allclose(gradient(*x), steps, rtol=1e-2)
    far = {"p2": 0.55, "p5_mean": 0.0, "p5_var": 0.01}
    assert -np.inf < logp(**far) < -1000
    assert gradient(*point(**far))[5] > 0


def test_the_case_takes_a_function_and_a_table(tmp_path, monkeypatch):
    def prior_in_place_of_posterior(model, draws, chains, seed):
        names, fast = [rv.name for rv in model.free_RVs], {"mode": "FAST_COMPILE"}
        with pytest.warns(UserWarning, match="Potentials"):
            idata = pm.sample_prior_predictive(draws, model, names, seed, compile_kwargs=fast)
        idata["posterior"] = idata["prior"]
        return idata

    (tmp_path / "real.py").write_text("def h(p1, p2, p3, p4, p5): return p1 + p2 + p3 + p4 + p5")
    (tmp_path / "x1.csv").write_text("index,x1\n1,0.5\n2,3.0\n3,1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(nasa, "sample", prior_in_place_of_posterior)
    sources = {"function": "real:h", "observations": tmp_path / "x1.csv"}
    outcome = nasa.run(Namespace(draws=10, chains=1, seed=1, likelihoods=["roots"], **sources))
    assert outcome.idata["observed_data"]["y"].to_numpy().tolist() == [0.5, 3.0, 1.0]
    assert "gradient of h" in outcome.findings
    assert "stand-in" not in outcome.findings
