"""Each row of a table meets its own output of the simulator, and counts once."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import linear
import pymc_multilevel as pmm
from linear import density

# As many experiments as positions, so that shapes cannot tell the two apart.
TABLE, K = linear.table([1.0, 2.0, 3.0]), np.array([1.5, 2.5, 4.0])
STANDARD = pmm.Population(pm.Normal, mu=0, sigma=1)
PRIOR = stats.norm.logpdf(K).sum()
STORM = pd.DataFrame({"time": [0, 1, 2], "rain": [5, 1, 3], "level": [None, 6, 9]})


def study(function, signature=None, noise=None, **inputs):
    forward = pmm.ForwardModel(function, signature)
    return pmm.Multilevel(
        forward, {"k": STANDARD} | inputs, {"y": noise or pmm.Noise(1)}, "id", "x"
    )


def fit(table, mean):
    return PRIOR + np.nansum(stats.norm(mean).logpdf(table["y"]))


def tank(function, along):
    inputs = {"k": pm.Normal.dist(), "rain": "rain"}
    return pmm.Multilevel(function, inputs, {"level": pmm.Noise(1)}, along=along)


def test_unmeasured_rows_reach_the_simulator_in_order_of_the_first_column():
    model = tank(lambda k, rain: k * np.cumsum(rain), ["time", "rain"]).build(STORM[::-1])
    assert density(model, k=1) == pytest.approx(stats.norm.logpdf([1, 0, 0]).sum())


def test_a_table_in_order_of_another_column_is_refused_only_if_order_matters():
    with pytest.raises(ValueError, match="in order of 'time', but `along` sorts it by 'rain'"):
        tank(lambda k, rain: k * np.cumsum(rain), ["rain", "time"]).build(STORM)
    pointwise = tank(lambda k, rain: k * rain, ["rain", "time"])
    model, _ = pointwise.build(STORM), pointwise.build(STORM)
    assert pointwise.forward.runs == 2
    assert density(model, k=1) == pytest.approx(stats.norm.logpdf([1, 5, 6]).sum())


@pytest.mark.parametrize("table", [TABLE, TABLE.drop([1, 6])])
@pytest.mark.parametrize(
    ("template", "mean"),
    [
        (study(lambda k, x: k, "(),(x)->()", x="x"), lambda k, x: k),
        (study(lambda k, x: k * x, "(),()->()", x="x"), lambda k, x: k * x),
        (study(lambda k: k * np.array([1, 2, 3])), lambda k, x: k * x),
    ],
)
def test_outputs_per_experiment_per_row_and_per_gauge(template, mean, table):
    expected = fit(table, mean(K[table["id"]], table["x"]))
    assert density(template.build(table), k=K) == pytest.approx(expected)


def test_a_signature_that_makes_a_vector_scalar_is_refused():
    with pytest.raises(ValueError, match="'x' is a vector for each experiment"):
        study(lambda k, x: np.full(3, k * x), "(),()->(3)", x="x").build(TABLE)


def test_one_measurement_per_experiment_counts_once():
    peak = study(lambda k, x: k, "(),(x)->()", x="x")
    dataset = xr.Dataset({"y": ("id", [1.0, 2.0, 5.0])}, {"id": range(3), "x": [1.0, 2.0]})
    assert density(peak.build(dataset), k=K) == pytest.approx(fit(dataset, K))
    with pytest.raises(ValueError, match="'y' repeats one value in the rows of each id"):
        peak.build(dataset.to_dataframe())


def test_replicates_take_only_a_covariance_that_treats_them_alike():
    def replicated(covariance):
        observed = {"y": pmm.Noise(covariance=covariance)}
        return pmm.Multilevel(lambda k: k, {"k": STANDARD}, observed, "id").build(TABLE)

    errors = TABLE["y"].to_numpy().reshape(3, 3) - K[:, None]
    expected = stats.multivariate_normal(cov=np.eye(3) + 0.5).logpdf(errors).sum()
    assert density(replicated(np.eye(3) + 0.5), k=K) == pytest.approx(PRIOR + expected)
    with pytest.raises(ValueError, match="which row of the covariance"):
        replicated(np.diag([1.0, 4.0, 9.0]))


def test_rows_that_are_experiments_are_known_by_their_index():
    template = pmm.Multilevel(lambda k, x: k * x, {"k": STANDARD, "x": "x"}, {"y": pmm.Noise(1)})
    table = TABLE[:4].assign(y=[1.0, np.nan, 2.0, 3.0])
    labels = template.build(table).coords["experiment"]
    idata = linear.draws({"experiment": list(labels)}, k=("experiment", np.tile(K, (2, 1))))
    np.testing.assert_allclose(template.predict(idata, table.loc[[3, 2]])["k"][0, 0], K[[2, 1]])


def test_labels_match_however_they_are_stored():
    batches = pmm.Population(pm.Normal, mu=50, sigma=1, by="batch")
    template = linear.template(pmm.Population(pm.Normal, mu=batches, sigma=1e-9))

    def level(fitted, label):
        idata = linear.draws({"batch": fitted}, k_mu=("batch", np.tile([1.0, 2.0], (2, 1))))
        conditions = pd.DataFrame({"x": [1.0], "batch": [label]})
        return float(template.predict(idata, conditions, new=True)["y"].mean())

    days = np.array(["2024-03-01", "2024-04-15"], "datetime64[ns]")
    assert level([0.5, 1.0], 1) == pytest.approx(2)
    assert level(days, pd.Timestamp("2024-04-15")) == pytest.approx(2)
    with pytest.raises(ValueError, match="'north' and 'North' of 'batch' look like one"):
        level(["north", "south"], "North")


def test_simulating_again_replaces_the_truth_which_is_matched_by_label():
    template = linear.template(STANDARD, pmm.Noise(1e-9))
    table = template.simulate(template.simulate(TABLE), {"k": pd.Series(K)[::-1]})
    np.testing.assert_allclose(table["k"], K[TABLE["id"]])
    np.testing.assert_allclose(table["y"], table["k"] * table["x"])
    with pytest.raises(ValueError, match="no value for id 2"):
        template.simulate(TABLE, {"k": {0: 1.0, 1: 2.0}})


def test_what_cannot_fit_in_memory_is_refused_with_its_size():
    template, table = linear.template(pm.Normal.dist()), linear.table(np.ones(20_000))
    idata = linear.draws({}, k=np.zeros(2_000_000))
    with pytest.raises(MemoryError, match=r"60,000 rows for 2,000,000 draws .* GB"):
        template.predict(idata, table)
    with pytest.raises(MemoryError, match="`draws=`"):
        template.log_likelihood(idata, table, draws=None)
    axis = np.arange(10**6)
    with pytest.raises(MemoryError, match="long DataFrame"):
        template.simulate(xr.Dataset(coords={"id": axis, "x": axis}))
    assert template.forward.runs == 0
