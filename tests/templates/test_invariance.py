"""The log-density does not depend on the order of rows, on labels, or on units."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_multilevel as pmm
from linear import density

TABLE = pd.DataFrame(
    {
        "tank": [0, 0, 0, 0, 1, 1, 2, 2, 2],
        "site": [0, 0, 0, 0, 1, 1, 0, 0, 0],
        "time": [0.0, 1.0, 2.5, 4.0, 0.5, 3.0, 0.0, 1.0, 2.0],
        "rain": [2.0, 0.5, 3.0, 0.5, 1.0, 1.0, 4.0, 0.2, 1.5],
        "level": [2.1, np.nan, 5.2, 6.3, 1.4, 2.9, 3.1, 3.6, np.nan],
        "flow": [np.nan, 0.7, 1.9, 0.9, 0.8, np.nan, 2.2, 0.4, 1.0],
    }
)
GAIN, DRAIN, SITES = np.array([1.0, 1.4, 0.8]), np.array([0.5, 0.7, 0.4]), np.array([0.1, 0.3])


def fill(gain, drain, time, rain):
    """It steps through time, so the order of its rows matters."""
    return {"level": gain * np.cumsum(rain), "flow": rain * np.exp(-drain * time)}


def logp(table, tanks=range(3), sites=range(2), length=1.0, time=1.0):
    """At one point, for given labels of the tanks and sites, and given factors on the units."""
    sites_mu = pmm.Population(pm.Normal, mu=0, sigma=0.5, by="site")
    gain = pmm.Population(pm.LogNormal, mu=sites_mu, sigma=0.3)
    drain = pmm.Population(pm.Weibull, mean=pm.Uniform.dist(0, 2 / time), sd=0.2 / time)
    bias = pmm.Legendre(1, scale=length)
    template = pmm.Multilevel(
        fill,
        {("gain", "drain"): pmm.Correlated(gain, drain), "time": "time", "rain": "rain"},
        {
            "level": pmm.Noise(
                0.2 * length, relative=0.05, correlation_length=2 * time, discrepancy=bias
            ),
            "flow": pmm.Noise(0.4, log=True, nu=5),
        },
        experiment="tank",
        along=["time", "rain"],
    )
    model = template.build(table)
    tank, site = (
        [list(labels).index(x) for x in model.coords[dim]]
        for dim, labels in [("tank", tanks), ("site", sites)]
    )
    return density(
        model,
        gain_mu=SITES[site],
        gain=GAIN[tank],
        drain=DRAIN[tank] / time,
        drain_mean=0.6 / time,
        gain_drain_correlation=0.4,
        level_discrepancy=np.array([0.1, -0.2]) * length,
    )


@cache
def reference():
    value = logp(TABLE)
    assert np.isfinite(value)
    return value


def labels(count):
    kinds = st.integers(-(10**6), 10**6), st.from_regex(r"[a-z]{1,2}\d{0,3}", fullmatch=True)
    return st.one_of([st.lists(x, min_size=count, max_size=count, unique=True) for x in kinds])


@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.permutations(range(9)), labels(3), labels(2), st.floats(-9, 9), st.floats(-9, 9))
def test_rows_labels_and_units(order, tanks, sites, log_length, log_time):
    length, time = 10**log_length, 10**log_time
    table = (TABLE * [1, 1, time, length, length, length]).assign(
        tank=np.take(tanks, TABLE["tank"]), site=np.take(sites, TABLE["site"])
    )
    value = logp(table.loc[order].reset_index(drop=True), tanks, sites, length, time)
    # Lengths: the measurements and two coefficients. Rates: three drains and their mean.
    lengths = TABLE[["level", "flow"]].count().sum() + 2
    constant = 4 * np.log(time) - lengths * np.log(length)
    assert value - constant == pytest.approx(reference(), abs=1e-5)
