"""Templates against the same models written by hand."""

import io

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_multilevel as pmm
from linear import density
from pymc_multilevel.distributions.moments import FROM_MOMENTS
from support import QUIET, assert_mean, deflection

TABLE = pd.DataFrame(
    {
        "beam": [1, 1, 1, 2, 10, 10],
        "position": [0.25, 0.5, 0.75, 0.5, 0.25, 0.5],
        "span": [1.0, 1.0, 1.0, 1.5, 2.0, 2.0],
        "deflection": [0.003, 0.005, 0.0035, 0.007, 0.0065, 0.01],
    }
)
POINT = {
    "E_mean": 15e9,
    "E_sd": 3e9,
    "E": np.array([14e9, 16e9, 15e9]),
    "F": np.array([29e3, 31e3, 30e3]),
    "h": 0.1005,
    "deflection_sigma": 3e-4,
}


def bend(E, F, h, s, L, b=1.0):
    return b * L * deflection(E, F, s) * (0.1 / h) ** 3


def template(**changes):
    inputs = {
        "E": pmm.Population(
            pm.LogNormal, mean=pm.Uniform.dist(0, 100e9), sd=pm.Uniform.dist(0, 30e9)
        ),
        "F": pmm.Population(pm.Normal, mu=30e3, sigma=3e3),
        "h": pm.Normal.dist(0.1, 0.001),
        "s": "position",
        "L": "span",
        "b": 1.0,
    }
    noise = pmm.Noise(sigma=pm.HalfNormal.dist(2e-4))
    return pmm.Multilevel(bend, inputs | changes, {"deflection": noise}, "beam", "position")


def expected_logp(table=TABLE):
    owners, sigma = np.searchsorted([1, 2, 10], table["beam"]), np.sqrt(np.log1p(0.04))
    mean = bend(
        POINT["E"][owners], POINT["F"][owners], POINT["h"], table["position"], table["span"]
    )
    return (
        -np.log(100e9 * 30e9)
        + stats.lognorm(sigma, scale=15e9 * np.exp(-(sigma**2) / 2)).logpdf(POINT["E"]).sum()
        + stats.norm(30e3, 3e3).logpdf(POINT["F"]).sum()
        + stats.norm(0.1, 0.001).logpdf(POINT["h"])
        + stats.halfnorm(scale=2e-4).logpdf(3e-4)
        + stats.norm(mean, 3e-4).logpdf(table["deflection"]).sum()
    )


def test_all_kinds_of_input_on_ragged_data():
    study = template()
    for _ in range(2):  # a template can be used again
        model = study.build(TABLE)
        assert {x.name for x in model.free_RVs} == set(POINT)
        assert model.coords["beam"] == (1, 2, 10)
        assert model.named_vars_to_dims["E"] == ("beam",)
    assert study.forward.runs == 0
    assert density(model, **POINT) == pytest.approx(expected_logp())


def with_rows(*rows):
    return pd.concat([TABLE, pd.DataFrame(list(rows))], ignore_index=True)


@pytest.mark.parametrize(
    "table",
    [
        TABLE.sample(frac=1, random_state=0),
        TABLE.assign(beam=["B1", "B1 ", " B1", "B2", "B10", "B10"]),
        TABLE.assign(beam=[1, "1", 1.0, "2", 10, " 10"]),
        TABLE.assign(beam=["\u00e91", "e\u03011", "\u00e91", "\u00e92", "\u00e910", "\u00e910"]),
        TABLE.assign(beam=pd.Categorical(["A", "A", "A", "a", "mean", "mean"])),
        TABLE.astype(str),
        TABLE.convert_dtypes(),
        TABLE.astype("category"),
        TABLE.reindex([0, 1, 99, 2, 3, 98, 4, 5]),
        TABLE.reindex([0, 1, 99, 2, 3, 4, 5]).astype(object).fillna(" "),
        with_rows({"beam": 2, "position": 0.1, "span": 1.5}, {"beam": 7, "position": 0.1}),
        with_rows({"beam": 2, "position": 0.1, "span": 1.5, "deflection": "n/a"}, {"beam": 2}),
        TABLE.assign(note=["ok", None, 3, "1,5", [], ""]),
        TABLE.rename(columns={"beam": " beam", "span": "span "}),
        TABLE.set_index(["beam", "position"]),
        TABLE.set_index(["beam", "position"]).to_xarray().assign(span=("beam", [1, 1.5, 2])),
        TABLE.set_index(["beam", "position"]).to_xarray().assign(weather=("day", [3, 1, 2])),
    ],
)
def test_an_untidy_table_gives_the_clean_result(table):
    assert density(template().build(table), **POINT) == pytest.approx(expected_logp())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(columns={"position": "Positon"}), "Did you mean 'Positon'"),
        (TABLE.assign(span=[1, 1, None, 1.5, 2, 2]), "'span' is missing in row 2"),
        (
            TABLE.assign(position=[0.25, None, 0.75, 0.5, 0.25, 0.5]),
            "'position' is missing in row 1",
        ),
        (TABLE.assign(span=[1, 1, 3, 1.5, 2, 2]), "'span' varies within beam 1"),
        (TABLE.assign(beam=[1, None, None, 2, 10, None]), "no label in row 1"),
        (TABLE.assign(span="1,5"), "decimal comma"),
        (TABLE.assign(deflection="<0.1"), "'<0.1' in row 0"),
        (TABLE.assign(deflection=np.inf), "infinite"),
        (TABLE.assign(span=np.inf), "'span' is infinite in row 0"),
        (with_rows({**TABLE.sum(), "beam": "Total"}), "'Total', which looks like a summary"),
        (with_rows({**TABLE.mean(), "beam": "Mean"}, {**TABLE.std(), "beam": "SD"}), "'Mean', "),
        (TABLE.assign(beam=["B1", "b1", "B1", "B2", "B3", "B3"]), "'B1' and 'b1' of 'beam'"),
        (TABLE.assign(beam=["B-1", "B1", "B-1", "B-2", "B-3", "B-3"]), "look like one"),
        (TABLE.assign(beam=["B1", "B 1.", "B1", "B2", "B3", "B3"]), "look like one"),
        (pd.read_csv(io.StringIO("sep=,\n" + TABLE.to_csv(index=False))), "skiprows="),
        (TABLE.assign(position=pd.Timestamp("2020-01-01")), "dates"),
        (TABLE[:0], "no value"),
        (pd.concat([TABLE, TABLE[["span"]]], axis=1), "two columns"),
        (pd.DataFrame({"beam;position": ["1;2"]}), "sep="),
        ("beams.csv", "read_csv"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        template().build(table)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: template(H=0.1), "no input 'H'. Did you mean 'h'"),
        (lambda: template(h=pm.Normal), r"Normal.dist\("),
        (lambda: template(h=2 * pm.Normal.dist()), "expression"),
        (lambda: template(h=None), "Give a number"),
        (lambda: pmm.Population(pm.Normal, mu=0, sigam=1), "Did you mean 'sigma'"),
        (lambda: pmm.Population(pm.Normal, mu=0, sd=1), "both mean and sd"),
        (lambda: pmm.Population(pm.Normal.dist()), "PyMC class"),
        (lambda: template(F=pmm.Population(pm.Beta, mean=0.5, sd=0.6)).build(TABLE), "no Beta"),
    ],
)
def test_a_wrong_template_is_refused_with_the_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_replicates_and_a_function_of_the_table():
    study = pmm.Multilevel(
        lambda k, weight: k * weight,
        {"k": pm.Normal.dist(), "weight": lambda table: table["span"] ** 2},
        {"deflection": pmm.Noise(sigma="position")},
        experiment="beam",
    )
    expected = stats.norm(2 * TABLE["span"] ** 2, TABLE["position"]).logpdf(TABLE["deflection"])
    model = study.build(TABLE.astype(str)[::-1])
    assert density(model, k=2.0) == pytest.approx(expected.sum() + stats.norm.logpdf(2))
    assert study.forward.runs == 3


SCIPY = {
    pm.Normal: lambda mu, sigma: stats.norm(mu, sigma),
    pm.LogNormal: lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    pm.Gamma: lambda alpha, scale: stats.gamma(alpha, scale=scale),
    pm.Beta: stats.beta,
    pm.Weibull: lambda alpha, beta: stats.weibull_min(alpha, scale=beta),
    pm.Gumbel: stats.gumbel_r,
    pm.Uniform: lambda lower, upper: stats.uniform(lower, upper - lower),
}


@pytest.mark.parametrize("family", SCIPY)
@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.floats(0.001, 0.02), st.floats(0.002, 5))
def test_mean_and_sd_are_what_was_asked(family, mean, variation):
    dist = family.dist(**FROM_MOMENTS[family](np.float64(mean), np.float64(mean * variation)))
    parameters = dist.owner.op.dist_params(dist.owner)
    frozen = SCIPY[family](*[float(x.eval(mode="FAST_COMPILE")) for x in parameters])
    assert (frozen.mean(), frozen.std()) == pytest.approx((mean, mean * variation), rel=1e-6)


def test_simulate_follows_the_truth_and_keeps_the_rows():
    conditions = pd.DataFrame({"beam": np.arange(4000)[::-1] // 2, "position": [0.5, 0.25] * 2000})
    truth = {"E_mean": 15e9, "E_sd": 3e9, "deflection_sigma": 1e-4}
    table = template(L=1.0).simulate(conditions, truth, random_seed=1)
    pd.testing.assert_frame_equal(table[["beam", "position"]], conditions)
    pd.testing.assert_frame_equal(table, template(L=1.0).simulate(conditions, truth, random_seed=1))
    assert_mean([table["E"][::2]], 15e9)
    assert_mean([(table["E"][::2] - 15e9) ** 2], 9e18)
    errors = table["deflection"] - bend(*(table[c] for c in ["E", "F", "h", "position"]), 1.0)
    assert_mean([errors**2], 1e-8)
    with pytest.raises(ValueError, match="Did you mean 'E_sd'"):
        template(L=1.0).simulate(conditions, {"E_std": 1})


@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_wide_priors_in_si_units_converge(sampler):
    study = pmm.Multilevel(
        lambda E, h: np.stack([1e10 / E, 1e-6 / h], axis=-1),
        {"E": pm.Normal.dist(50e9, 100e9), "h": pm.Normal.dist(2e-6, 1e-6)},
        {"y": pmm.Noise(sigma=1e-3)},
        along="gauge",
    )
    model = study.build(pd.DataFrame({"gauge": [0, 1], "y": [0.5, 0.25]}))
    idata = pm.sample(
        300, chains=2, cores=1, model=model, nuts_sampler=sampler, random_seed=1, **QUIET
    )
    assert_mean(1e10 / idata["posterior"]["E"], 0.5)
    assert_mean(1e-6 / idata["posterior"]["h"], 0.25)
