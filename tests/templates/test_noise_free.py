"""Templates whose outputs are observed without noise."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_multilevel as pmm

UNKNOWN = pmm.Population(pm.Normal, mu=pm.Normal.dist(0, 1), sigma=1)
KNOWN = pmm.Population(pm.Normal, mu=0, sigma=2)
CURVES = pd.DataFrame({"id": list("ppqqrr"), "t": [0, 1, 0, 1, 0, 2], "y": [0.1, 1, -1, 0, 2, 1]})


def log_likelihood(model):
    (rv,) = model.observed_RVs
    return model.compile_logp(rv, sum=False, mode="FAST_COMPILE")(model.initial_point())[0]


def line(observed=None):
    inputs = {"a": UNKNOWN, "b": KNOWN, "t": "t"}
    return pmm.Multilevel(lambda a, b, t: a + b * t, inputs, {"y": None}, "id", along="t")


def test_populations_are_integrated_out():
    template = pmm.Multilevel(
        lambda a, b, F: F * (a + b), {"a": UNKNOWN, "b": KNOWN, "F": "F"}, {"y": None}, "id"
    )
    table = pd.DataFrame({"id": list("cabd"), "F": [1, 2.5, 1, 3], "y": [0.3, -2, 1, np.nan]})
    model = template.build(table)
    assert [rv.name for rv in model.free_RVs] == ["a_mu"]
    rows = table.set_index("id").loc[list(model.coords["id"])]
    np.testing.assert_allclose(log_likelihood(model), stats.norm(0, 5**0.5 * rows.F).logpdf(rows.y))


def test_measurements_along_an_experiment_are_one_vector():
    y, t = CURVES.y.to_numpy().reshape(3, 2), np.array([1, 1, 2])
    expected = stats.norm.logpdf(y[:, 0]) + stats.norm(0, 2 * t).logpdf(y[:, 1] - y[:, 0])
    np.testing.assert_allclose(log_likelihood(line().build(CURVES)), expected)


def test_several_outputs_are_joint():
    template = pmm.Multilevel(
        lambda a, b: {"u": a, "v": a + b}, {"a": UNKNOWN, "b": KNOWN}, {"u": None, "v": None}
    )
    table = pd.DataFrame({"u": [0.1, -1.0], "v": [2.0, 0.5]})
    expected = stats.multivariate_normal(cov=[[1, 1], [1, 5]]).logpdf(table)
    np.testing.assert_allclose(log_likelihood(template.build(table)), expected)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CURVES.iloc[:-1], "same number of rows"),
        (CURVES.assign(y=CURVES.y.mask(CURVES.index == 3)), "id q lacks a value of 'y'"),
        (pd.concat([CURVES, CURVES.iloc[::2].assign(t=5)]), "deficient rank"),
    ],
)
def test_tables_without_a_density_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        line().build(table)
