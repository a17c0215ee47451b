"""check and sweep_bandwidth, on draws from posteriors that are known exactly."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_multilevel as pmm
from pymc_multilevel import _compat
from pymc_multilevel._compat import from_groups

Y = np.random.default_rng(0).normal(size=40)
NOISE = np.random.default_rng(1).normal(size=(4, 1000))
#: The posterior of mu, under a flat prior, if Y is normal about it with sd 1.
DRAWS = Y.mean() + NOISE / np.sqrt(len(Y))


def result(mu=DRAWS, diverging=None, **attrs):
    coords = {"chain": range(len(mu)), "draw": range(mu.shape[1])}
    groups = {"posterior": xr.Dataset({"mu": (list(coords), mu)}, coords, attrs)}
    if diverging is not None:
        groups["sample_stats"] = xr.Dataset({"diverging": (list(coords), diverging)}, coords)
    return from_groups(groups)


def ordinary(forward=lambda x: x):
    with pm.Model() as model:
        pm.Normal("y", forward(pm.Flat("mu")), 1, observed=Y)
    return model


def noise_free(**options):
    forward = pmm.ForwardModel(lambda a, b: a + b, vectorized=True)
    with pm.Model() as model:
        inputs = {"a": pm.Normal.dist(pm.Flat("mu"), 0.995), "b": pm.Normal.dist(0, 0.1)}
        pmm.PushForward("y", forward, inputs, observed=Y, **options)
    return model, forward


def test_a_model_without_a_simulator_passes():
    with ordinary():
        report = pmm.check(result(diverging=NOISE > 9))
    assert report
    assert [f.topic for f in report.findings] == ["R-hat", "effective sample size", "divergences"]
    assert str(report).endswith("No problem was found. The check made 0 simulator runs.")


@pytest.mark.parametrize(
    ("idata", "topic", "status"),
    [
        (result(DRAWS + np.arange(4)[:, None]), "R-hat", "fail"),
        (result(DRAWS[:1] + np.linspace(0, 1, 1000)), "R-hat", "fail"),
        (result(DRAWS.reshape(1, -1)), "R-hat", "ok"),
        (result(0 * DRAWS), "R-hat", "fail"),
        (result(DRAWS[:, :10].repeat(100, axis=1)), "effective sample size", "fail"),
        (result(diverging=NOISE > 3), "divergences", "caution"),
        (result(diverging=NOISE > 1), "divergences", "fail"),
        (result(simulator_runs=500, emulation_error=0.05), "emulation", "ok"),
        (result(simulator_runs=500, emulation_error=0.5), "emulation", "fail"),
    ],
)
def test_verdicts(idata, topic, status):
    report = pmm.check(idata, model=ordinary())
    assert report[topic].status == status
    assert report.ok == (status != "fail")


def test_failed_runs_and_a_wrong_jacobian_are_reported():
    def cube(x):
        return x**3 if x < 5 else np.nan

    forward = pmm.ForwardModel(cube, gradient=lambda x: {"x": 2 * x**2})
    forward(np.array([1.0, 6.0, 7.0]))
    report = pmm.check(result(), model=ordinary(forward))
    assert (report["failed runs of cube"].value, report.runs) == (2, forward.runs - 3)
    assert report["gradient of cube"].value == pytest.approx(1 / 3, rel=1e-4)
    assert "Do not trust" in str(report)


def test_an_exact_likelihood_has_no_error_and_a_poor_rule_fails():
    good = pmm.check(result(), model=noise_free()[0], draws=16)
    assert good.ok
    assert good["likelihood of y"].value < 1e-8
    assert good["gradient of <lambda>"].value < 1e-5
    poor = pmm.check(result(), model=noise_free(solve_for="b", points=16)[0], draws=16)
    assert poor["likelihood of y"].status == "fail"


def test_the_check_is_frugal_where_the_verdict_is_plain_or_the_simulator_slow():
    model, emulated = noise_free()[0], result(simulator_runs=500, emulation_error=0.05)
    free, asked = (pmm.check(emulated, model=model, draws=draws) for draws in (None, 16))
    assert (free.runs, free.ok) == (0, True)
    assert "where it was chosen" in free["likelihood of y"].text
    assert "Under a finer rule" in asked["likelihood of y"].text
    assert asked.runs < pmm.check(result(), model=model).runs < 1.1 * asked.runs
    # Nobody has measured a rule that was given.
    given = pmm.check(emulated, model=noise_free(solve_for="b", points=16)[0])
    assert given["likelihood of y"].status == "fail"


def test_the_error_of_a_wide_bandwidth_is_the_known_one():
    # A bandwidth h turns the log-likelihood into -n (mu - mean)^2 / 2 / (1 + h^2).
    finding = pmm.check(result(), model=noise_free(bandwidth=1.0)[0], draws=100)["likelihood of y"]
    scores = NOISE.ravel()[np.linspace(0, NOISE.size - 1, 100).round().astype(int)]
    assert finding.value == pytest.approx((1 / 1.25 - 1 / 2) * np.std(scores**2 / 2), rel=0.03)


def test_a_sweep_shows_bias_and_scatter_for_the_runs_of_one_bandwidth():
    model, forward = noise_free()
    start, idata = forward.runs, result()
    table = pmm.sweep_bandwidth(idata, model, [0.7, 0.15, 1e-3], points=1024, draws=100)
    middle = forward.runs
    pmm.sweep_bandwidth(idata, model, 0.15, points=1024, draws=100)
    assert forward.runs - middle == middle - start
    wide, right, narrow = (table.iloc[i] for i in range(3))
    assert right.error < min(wide.error, narrow.error) / 3
    assert wide.scatter < wide.error / 10
    assert narrow.scatter > narrow.error / 3
    assert wide.mu_sd / right.mu_sd == pytest.approx(np.sqrt(1.49 / 1.0225), rel=0.1)


def test_bad_arguments():
    with pm.Model() as other:
        pm.Normal("nu")
    with pytest.raises(ValueError, match=r"lacks the model's variables \['nu'\]"):
        pmm.check(result(), model=other)
    with pytest.raises(TypeError, match="must hold a posterior"):
        pmm.check(other, model=other)
    with pytest.raises(ValueError, match="needs exactly one"):
        pmm.sweep_bandwidth(result(), ordinary())


@pytest.mark.parametrize(("noise", "flagged"), [(0.8, False), (13.8, True)])
def test_a_posterior_far_out_in_its_prior_earns_a_caution(noise, flagged):
    with pm.Model() as model:
        level = pm.Normal("level", pm.Flat("mean"), shape=2)
        pm.Normal("y", level, pm.HalfNormal("noise"), observed=[0.0, 1.0])
    z = np.random.default_rng(0).normal(size=(4, 500, 4))
    values = {"mean": z[..., 0], "level": z[..., 1:3], "noise": noise + 0.1 * z[..., 3]}
    idata = _compat.from_groups({"posterior": _compat.labelled(values, model, ("chain", "draw"))})
    topics = [x.topic for x in pmm.check(idata, model=model).findings if x.status != "ok"]
    assert topics == ["prior of noise"] * flagged
    with pytest.raises(TypeError, match="`model` is missing"):
        pmm.check(idata)
