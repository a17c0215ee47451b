"""Features together: ragged tables with several outputs, updates, emulation and cross-validation.

Both outputs are linear in the unknowns, so every posterior is normal and known exactly.
"""

from functools import cache, partial

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import linalg, stats

import linear
import pymc_multilevel as pmm
from pymc_multilevel._compat import PYMC_6
from support import assert_mean


def make_table():
    rng, lengths = np.random.default_rng(5), [3, 1, 4, 2, 3, 2, 4, 1, 3]
    table = pd.DataFrame({"id": np.repeat(range(9), lengths), "x": rng.uniform(0, 2, sum(lengths))})
    k = rng.normal(2, 0.4, 9)[table["id"]]
    table["y"], table["z"] = np.array([k * table["x"], k]) + rng.normal(0, 0.5, (2, len(k)))
    table.loc[[0, 5, 16], "y"], table.loc[[3, 6, 15, 17], "z"] = np.nan, np.nan
    return table.sample(frac=1, random_state=0)


TABLE = make_table()
OLD, NEW = TABLE[TABLE["id"] < 6], TABLE[TABLE["id"] >= 6]


def template():
    return pmm.Multilevel(
        pmm.ForwardModel(
            lambda k, x: {"y": k[:, None] * x, "z": k[:, None] + 0 * x}, vectorized=True
        ),
        {"k": pmm.Population(pm.Normal, mu=pm.Normal.dist(0, 5), sigma=0.4), "x": "x"},
        {"y": pmm.Noise(0.5), "z": pmm.Noise(0.5, correlation_length=1.0)},
        experiment="id",
        along="x",
    )


def measurements(table):
    """The data, their slopes in (k_mu, k), and the covariance of their errors."""
    y, z = (table.dropna(subset=name) for name in "yz")
    slopes = np.r_[y["x"], np.ones(len(z))][:, None] * np.eye(10)[np.r_[y["id"], z["id"]] + 1]
    distances, others = (np.subtract.outer(*[z[name].to_numpy()] * 2) for name in ("x", "id"))
    errors = linalg.block_diag(np.eye(len(y)), np.exp(-abs(distances)) * (others == 0))
    return np.r_[y["y"], z["z"]], slopes, 0.25 * errors


def exact(table):
    """The posterior mean and covariance of (k_mu, k)."""
    data, slopes, errors = measurements(table)
    prior = 25 + np.diag([0, *[0.16] * 9])
    gain = prior @ slopes.T @ np.linalg.inv(slopes @ prior @ slopes.T + errors)
    return gain @ data, prior - gain @ slopes @ prior


def log_density(table, given):
    (data, slopes, errors), (mean, covariance) = measurements(table), exact(given)
    return stats.multivariate_normal(slopes @ mean, slopes @ covariance @ slopes.T + errors).logpdf(
        data
    )


def earlier():
    x = np.random.default_rng(0).multivariate_normal(*exact(OLD), 40_000)
    return linear.draws({"id": range(6)}, k_mu=x[:, 0], k=("id", x[:, 1:7]))


@cache
def updated(sampler):
    samplers = {
        "laplace": linear.exactly,
        "emulated": partial(pmm.sample_emulated, 500, chains=2, progressbar=False),
    }
    study = template()
    return study, study.update(earlier(), NEW, random_seed=1, sampler=samplers[sampler])


@pytest.mark.parametrize("sampler", ["laplace", "emulated"])
def test_an_update_and_its_predictions_are_those_of_all_the_data(sampler):
    (study, idata), (mean, covariance) = updated(sampler), exact(TABLE)
    assert study.forward.runs < 3 * 500 or sampler != "emulated"
    assert_mean(idata["posterior"]["k_mu"], mean[0])
    assert_mean((idata["posterior"]["k_mu"] - mean[0]) ** 2, covariance[0, 0])
    conditions = pd.DataFrame({"id": [8, 6, 8], "x": [3.0, 1.0, 0.5]})
    known = study.predict(idata, conditions)
    for row, (label, x) in enumerate(conditions.itertuples(index=False)):
        assert_mean(known["y"][..., row], x * mean[label + 1])
        assert_mean((known["z"][..., row] - mean[label + 1]) ** 2, covariance.diagonal()[label + 1])
    unseen = study.predict(idata, conditions, new=True, noise=True, random_seed=1)["z"] - mean[0]
    assert_mean(unseen[..., 0] * unseen[..., 2], covariance[0, 0] + 0.16 + 0.25 * np.exp(-2.5))
    with pytest.raises(ValueError, match="id 6 is in the posterior"):
        study.update(idata, NEW)


def test_cross_validation_of_an_update_equals_refitting():
    study, idata = updated("laplace")

    def loo(by):
        pointwise = study.log_likelihood(idata, NEW, by, draws=None, random_seed=1)
        result = az.loo(pointwise, pointwise=True)
        return (result.elpd_i if PYMC_6 else result.loo_i).to_numpy()

    groups = [TABLE["id"] == label for label in (6, 7, 8)]
    refits = [log_density(TABLE[own], TABLE[~own]) for own in groups]
    np.testing.assert_allclose(loo("experiment"), refits, atol=0.1)
    refits = []
    for name in "yz":
        for row in NEW[name].dropna().index:
            rest = TABLE.assign(**{name: TABLE[name].drop(row)})
            refits.append(log_density(TABLE, TABLE[:0]) - log_density(rest, TABLE[:0]))
    np.testing.assert_allclose(loo("measurement"), refits, atol=0.1)


def test_an_update_may_lack_an_output():
    new = NEW.assign(z=np.nan)
    idata = template().update(earlier(), new, random_seed=1, sampler=linear.exactly)
    assert_mean(idata["posterior"]["k"].sel(id=8), exact(pd.concat([OLD, new]))[0][9])
