import numpy as np
import pytest
from scipy import stats

import pymc_multilevel as pmm
from pymc_multilevel.cases import drainage


@pytest.fixture(scope="module")
def chaos():
    x, y = drainage.stored_runs(256, np.random.default_rng(0))
    return pmm.fit_chaos(x, y, drainage.MARGINALS, degree=3, explained=0.999)


def test_steady_rain_leaves_the_catchment_as_it_falls(monkeypatch):
    monkeypatch.setattr(drainage, "rainfall", lambda: np.full(601, 5.0))
    paved = 0.36 * drainage.TRUTH[0]
    millimetres_per_hour = 5 * paved + (5 - 1.5) * 0.1 * (1 - paved)
    expected = 60 + millimetres_per_hour * 160e4 / 3600
    assert drainage.outflow(drainage.TRUTH[None])[0, -1] == pytest.approx(expected)


def test_the_surrogate_knows_its_error(chaos):
    x, y = drainage.stored_runs(300, np.random.default_rng(1))
    error = ((chaos(x) - y) ** 2).mean(axis=0).sum() / y.var(axis=0).sum()
    assert error < 0.01
    assert 0.5 < chaos.loo_error / error < 2


@pytest.mark.parametrize("systematic", [False, True])
def test_the_likelihoods_are_those_of_the_thesis(chaos, systematic):
    data = drainage.measurements(np.random.default_rng(0))
    model = drainage.calibration(chaos, data, systematic)
    mean, correlation = chaos((drainage.LOWER + drainage.UPPER) / 2), np.eye(601)
    if systematic:
        model.set_initval(model["outflow_discrepancy"], drainage.TRUE_DISCREPANCY)
        mean = mean + drainage.discrepancy(drainage.TRUE_DISCREPANCY)
        correlation = np.exp(-np.abs(drainage.STEPS[:, None] - drainage.STEPS) / 50)
    point = model.initial_point()  # the middle of each range: sigma and the length are 50
    logp = model.compile_fn(model.observedlogp, inputs=model.value_vars, mode="FAST_COMPILE")
    expected = stats.multivariate_normal.logpdf(data, mean, 50**2 * correlation)
    assert logp(point) == pytest.approx(expected)
