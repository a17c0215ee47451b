"""What the plots draw, against a linear model whose posterior is known exactly."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import signal, stats

import pymc_multilevel as pmm
from pymc_multilevel._compat import from_groups, group, labelled
from risk_problems import given

LOADS, NOISE, SCATTER = np.arange(1.0, 9.0), 0.5, 0.2


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def springs(count, noise=None, memory=0.0, **extra):
    """A template, a table, exact draws of each spring's compliance, and its own estimate."""
    rng = np.random.default_rng(1)
    sds = NOISE * np.resize([1, 2, 4], count)
    shocks = rng.normal(size=(count, 50))
    errors = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks)[:, -len(LOADS) :]
    y = rng.normal(2, SCATTER, (count, 1)) * LOADS + sds[:, None] * errors
    table = pd.DataFrame(
        {
            "spring": np.repeat([f"S{i:03}" for i in range(count)], len(LOADS)),
            "load": np.tile(LOADS, count),
            "sd": sds.repeat(len(LOADS)),
            "stretch": y.ravel(),
        }
    )
    template = pmm.Multilevel(
        pmm.ForwardModel(lambda c, load: c[:, None] * load, vectorized=True),
        {"c": pmm.Population(pm.Normal, mu=pm.Flat.dist(), sigma=SCATTER), "load": "load"},
        {"stretch": noise or pmm.Noise(sigma="sd")},
        "spring",
        "load",
    )
    own, variances = y @ LOADS / (LOADS @ LOADS), sds**2 / (LOADS @ LOADS)
    weights = 1 / (variances + SCATTER**2)
    mu = rng.normal(np.average(own, weights=weights), weights.sum() ** -0.5, (1, 2000, 1))
    pull = variances * weights
    c = rng.normal((1 - pull) * own + pull * mu, np.sqrt((1 - pull) * variances))
    model = template.build(table.sample(frac=1, random_state=1))
    posterior = labelled({"c": c, "c_mu": mu[..., 0], **extra}, model, ("chain", "draw"))
    return template, table, from_groups({"posterior": posterior}), own


@pytest.fixture(scope="module")
def five():
    return springs(5)


@pytest.fixture(scope="module")
def many():
    return springs(500)


def drawn(ax, label):
    """The points (n, 2) of the line, or of the outline of the band, with this label."""
    (artist,) = [x for x in [*ax.lines, *ax.collections] if x.get_label().startswith(label)]
    return artist.get_xydata() if artist in ax.lines else artist.get_paths()[0].vertices


def test_fit_has_each_experiments_data_and_bands(five):
    template, table, idata, _ = five
    axes = pmm.plot_fit(idata, template, draws=1000)
    assert [ax.get_title() for ax in axes] == [f"spring S00{i}" for i in range(5)]
    np.testing.assert_array_equal(drawn(axes[2], "measured")[:, 1], table["stretch"][16:24])
    c = idata["posterior"]["c"].to_numpy()[0, :, 2]
    for label, sd in {"output": 8 * c.std(), "new": np.hypot(8 * c.std(), 4 * NOISE)}.items():
        x, y = drawn(axes[2], label).T
        assert np.ptp(y[x == 8]) == pytest.approx(2 * 1.645 * sd, rel=0.08)


def test_fit_of_many_ends_with_the_worst_and_runs_little(many):
    template, table, idata, _ = many
    spoilt = table.assign(stretch=table["stretch"] + 9.0 * (table["spring"] == "S123"))
    before = template.forward.runs
    axes = pmm.plot_fit(idata, template, spoilt)
    assert (len(axes), axes[-1].get_title()) == (12, "spring S123")
    assert template.forward.runs - before <= 4 * 500 + 12 * 100 + 10


def test_given_axes_are_used_and_no_figure_is_opened(five):
    template, _, idata, _ = five
    for plot in (pmm.plot_fit, pmm.plot_residuals, pmm.plot_population, pmm.plot_shrinkage):
        ax = Figure().subplots()
        assert plot(idata, template, ax=ax) is ax
        assert ax.get_xlabel() in ("load", "c")
        ax.figure.draw_without_rendering()
    assert not plt.get_fignums()


def test_residuals_show_the_correlation_and_what_the_error_model_leaves():
    noise = pmm.Noise(sigma="sd", correlation_length=-1 / np.log(0.7))
    template, table, idata, _ = springs(500, noise, memory=0.7)
    truth = np.random.default_rng(1)
    truth.normal(size=(500, 50))
    posterior = group(idata)
    posterior["c"][:] = truth.normal(2, SCATTER, 500)
    scatter, lags = pmm.plot_residuals(from_groups({"posterior": posterior}), template, table)
    assert scatter.lines[1].get_ydata().std() == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(drawn(lags, "residuals")[:, 1], 0.7 ** np.arange(1, 5), atol=0.07)
    np.testing.assert_allclose(drawn(lags, "left by")[:, 1], 0, atol=0.07)


def test_population_is_its_density_with_the_specimens(many):
    template, _, idata, _ = many
    ax = pmm.plot_population(idata, template)
    x, density = drawn(ax, "population").T
    mean = float(idata["posterior"]["c_mu"].mean())
    np.testing.assert_allclose(density, stats.norm.pdf(x, mean, SCATTER), atol=0.02)
    medians = idata["posterior"]["c"].median(["chain", "draw"])
    np.testing.assert_allclose(drawn(ax, "each spring")[:, 0], medians)


def test_shrinkage_recovers_each_specimens_least_squares_estimate(many):
    template, _, idata, own = many
    alone = drawn(pmm.plot_shrinkage(idata, template), "own data alone")[:, 0]
    pooled = idata["posterior"]["c"].mean(["chain", "draw"]).to_numpy()
    assert np.std(alone - own) < 0.15 * np.std(pooled - own)


def test_a_hand_written_model():
    rng, times = np.random.default_rng(1), pd.Series([3.0, 1.0, 2.0], name="hours")
    idata, model = given(mu=rng.normal(0, 0.01, 200), k=rng.lognormal(0, 0.1, (200, 4)))
    ax = pmm.plot_population(idata, model, "k", dist=pm.LogNormal.dist(model["mu"], 0.3))
    x, density = drawn(ax, "population").T
    np.testing.assert_allclose(density, stats.lognorm.pdf(x, 0.3), atol=0.03)
    y, dims = rng.normal(size=(4, 3)), ["rod", "y_dim_1"]
    new = rng.normal(1, 2, (1, 4000, 4, 3))
    idata = from_groups(
        {
            "posterior": group(idata),
            "observed_data": xr.Dataset({"y": (dims, y)}, {"rod": list("abcd")}),
            "posterior_predictive": xr.Dataset({"y": (["chain", "draw", *dims], new)}),
        }
    )
    ax = pmm.plot_fit(idata, along=times, experiments=["c"])
    assert (ax.get_title(), ax.get_xlabel(), ax.get_ylabel()) == ("rod c", "hours", "y")
    np.testing.assert_array_equal(drawn(ax, "measured").T, [[1, 2, 3], y[2, [1, 2, 0]]])
    residuals = drawn(pmm.plot_residuals(idata, along=times)[0], "c")[:, 1]
    np.testing.assert_allclose(residuals, (y[2, [1, 2, 0]] - 1) / 2, atol=0.08)


def test_without_along_experiments_stand_side_by_side():
    k = pmm.Population(pm.Normal, mu=0, sigma=1)
    template = pmm.Multilevel(lambda k: 2 * k, {"k": k}, {"y": pmm.Noise(0.1)}, "rod")
    model = template.build(pd.DataFrame({"rod": list("aabc"), "y": [4.0, 4.1, 0.0, 2.0]}))
    draws = {"k": np.random.default_rng(1).normal([2, 0, 1], 0.05, (1, 100, 3))}
    idata = from_groups({"posterior": labelled(draws, model, ("chain", "draw"))})
    ax = pmm.plot_fit(idata, template)
    np.testing.assert_array_equal(drawn(ax, "measured").T, [[3, 3, 1, 2], [4, 4.1, 0, 2]])
    assert (
        dict(zip(ax.get_xticks(), [x.get_text() for x in ax.get_xticklabels()], strict=True))[3]
        == "a"
    )
    assert pmm.plot_residuals(idata, template).get_xlabel() == "Predicted y"


def test_borrowing_box_and_discrepancy(five):
    sds, rng = {"simple": 3, "staged": 1, "multilevel": 1}, np.random.default_rng(1)
    values = rng.normal(0, list(sds.values()), (2, 2000, 3))
    ax = pmm.plot_borrowing(
        xr.Dataset({"E": (["chain", "draw", "approach"], values)}, {"approach": list(sds)})
    )
    for name, sd in sds.items():
        assert drawn(ax, name)[:, 1].max() == pytest.approx(0.4 / sd, rel=0.1)

    template, _, idata, _ = five
    x, y = drawn(
        pmm.plot_box(pmm.propagate("c", idata, template, draws=200, random_seed=1)), "predictive"
    ).T
    mu = idata["posterior"]["c_mu"].to_numpy()
    np.testing.assert_allclose(
        y, stats.norm.cdf(x, mu.mean(), np.hypot(mu.std(), SCATTER)), atol=0.03
    )

    noise = pmm.Noise(sigma="sd", discrepancy=pmm.Legendre(1, 1.0, domain=(0, 10)))
    template, _, idata, _ = springs(5, noise, stretch_discrepancy=np.tile([1.0, 2.0], (1, 2000, 1)))
    for source in (template, noise):
        x, y = drawn(ax := pmm.plot_discrepancy(idata, source), "median").T
        np.testing.assert_allclose(y, 1 + 2 * np.sqrt(3) * (x / 5 - 1), atol=1e-9)
        assert ax.get_ylabel() == "Discrepancy of stretch"


def test_surrogate_plots():
    x = np.random.default_rng(1).normal(size=(60, 2))
    y = x @ [[1, 0], [2, 1]]
    chaos = pmm.fit_chaos(x, y, {"a": stats.norm(), "b": stats.norm()})
    ax = pmm.plot_sobol(chaos)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [5 / 6, 1 / 6] * 2)
    np.testing.assert_allclose(drawn(pmm.plot_sobol(chaos, [0, 5]), "b"), [[0, 0.8], [5, 1]])
    ax = pmm.plot_validation(chaos, x, y + 0.5 * y.std(axis=0), output=1)
    assert "60 runs: 0.25" in ax.texts[0].get_text()


def test_emulation_bandwidth_and_marginals():
    attrs = {"runs_by_round": [50, 90], "error_by_round": [np.inf, 0.02]}
    attrs |= {"emulation_tolerance": 0.1, "emulation_error_bound": 0.03}
    posterior = group(given(k=np.zeros(4))[0]).assign_attrs(attrs)
    ax = pmm.plot_emulation(from_groups({"posterior": posterior}))
    assert drawn(ax, "measured")[1].tolist() == [90, 0.02]
    assert ax.texts[0].get_text() == "1: inf"

    columns = {"error": [3, 1, np.inf], "scatter": 0.5, "effective_draws": [90, 90, 2]}
    sweep = pd.DataFrame(columns | {"k_mean": 1.0, "k_sd": 0.1}, [1, 0.1, 0.01])
    assert drawn(pmm.plot_bandwidth(sweep), "least error")[0, 0] == 0.1
    labels = pmm.plot_bandwidth(sweep, "k").get_legend_handles_labels()[1]
    assert "too few draws to tell" in labels

    with pm.Model():
        pm.Normal("y", pm.Normal("k", shape=2), 1.0, observed=[2.0, 4.0])
        axes = pmm.plot_marginals(pmm.fit_spectral(random_seed=1), "k")
    x, density = axes[1].lines[0].get_xydata().T
    assert axes[1].get_xlabel() == "k[1]"
    np.testing.assert_allclose(density, stats.norm.pdf(x, 2, 0.5**0.5), atol=1e-3)


def test_bad_input_is_named(five):
    template, table, idata, _ = five
    other = from_groups(
        {
            "posterior": group(idata),
            "observed_data": xr.Dataset({"stretch": ("row", table["stretch"] + 1)}),
        }
    )
    for call, message in [
        (lambda: pmm.plot_fit(idata), "posterior_predictive"),
        (lambda: pmm.plot_fit(other, template), "Pass that one as `table`"),
        (lambda: pmm.plot_fit(idata, template, table.replace("S001", "X")), "posterior lacks"),
        (lambda: pmm.plot_fit(idata, template, experiments=["S9"]), "labels of the spring"),
        (lambda: pmm.plot_fit(idata, template, output="strech"), "'stretch'"),
        (lambda: pmm.plot_population(idata, template, "load"), "'c'"),
        (lambda: pmm.plot_population(idata, template, level=90), r"such as 0\.9"),
        (lambda: pmm.plot_population(idata, template, ax=Figure()), "Matplotlib axes"),
        (lambda: pmm.plot_discrepancy(idata, template), "no discrepancy"),
        (lambda: pmm.plot_emulation(idata), "sample_emulated"),
        (lambda: pmm.plot_marginals(idata), "fit_spectral"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_importing_the_package_loads_neither_matplotlib_nor_pymc():
    code = "import sys, pymc_multilevel; print({'matplotlib', 'pymc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
