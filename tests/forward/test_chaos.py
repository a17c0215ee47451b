import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pymc_multilevel as pmm

MARGINALS = {"a": stats.uniform(0.1, 0.7), "b": stats.lognorm(0.5)}
T = np.arange(6.0)


def exact(a, b):
    return np.asarray(a)[..., None] ** 2 + T * (a * np.log(b))[..., None]


@pytest.fixture(scope="module")
def chaos():
    return pmm.fit_chaos(pmm.ForwardModel(exact, "(),()->(6)"), MARGINALS, max_runs=32)


def test_every_way_of_calling_agrees(chaos):
    a, b = np.array([0.1, 0.4, 0.8]), np.array([0.5, 1.0, 3.0])  # 0.1 + 0.7 rounds below 0.8
    table = pd.DataFrame({"b": b, "note": "text", "a": a})
    calls = [chaos(np.c_[a, b]), chaos(a, b), chaos(b=b, a=a), chaos(table), chaos(dict(table))]
    for result in calls:
        np.testing.assert_allclose(result, exact(a, b), atol=1e-10)
    np.testing.assert_allclose(chaos(a=a[:, None], b=b), exact(a[:, None], b), atol=1e-10)
    assert chaos([0.5, 1]).shape == (6,)
    assert chaos(np.empty((0, 2))).shape == (0, 6)
    many = np.random.default_rng(0).uniform(0.1, 0.8, (2, 150))
    np.testing.assert_allclose(chaos(many.T), exact(*many), atol=1e-10)


def test_a_row_of_a_table_goes_by_name(chaos):
    np.testing.assert_array_equal(chaos(pd.Series({"b": 0.3, "a": 0.6})), chaos([0.6, 0.3]))
    np.testing.assert_array_equal(chaos(pd.Series([0.6, 0.3])), chaos([0.6, 0.3]))


def test_what_cannot_fit_in_memory_is_refused(chaos):
    many = np.full(10**6, 0.5)
    with pytest.raises(MemoryError, match="1,000,000,000,000 points would take about 16,000 GB"):
        chaos(many[:, None], many)
    with pytest.raises(MemoryError, match="A fit to 1,000,000,000 runs"):
        pmm.fit_chaos(lambda a, b: pytest.fail("it ran"), MARGINALS, max_runs=10**9)


def test_the_jacobian_is_exact(chaos):
    expected = np.c_[2 * 0.5 + T * np.log(2), T * 0.5 / 2]
    np.testing.assert_allclose(chaos.jacobian(a=0.5, b=2), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ([0.81, 1], "'a' is 0.81, and its support is 0.1 to 0.8"),
        ([0.5, 0], "'b' is 0"),
        ([0.5, np.inf], "'b' is inf"),
        ([np.nan, 1], "'a' is nan"),
        ([0.5, 1, 2], r"needs \(..., 2\)"),
    ],
)
def test_bad_points_are_refused(chaos, point, message):
    for function in chaos, chaos.jacobian:
        with pytest.raises(ValueError, match=message):
            function(point)


def test_it_is_immutable_also_after_pickling(chaos):
    for surrogate in chaos, pickle.loads(pickle.dumps(chaos)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            surrogate.loo_error = 0
        for array in surrogate.expansion.coefficients, surrogate.loo_errors:
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 1


def test_saving_and_loading_changes_nothing(chaos, tmp_path):
    scalar = pmm.fit_chaos(lambda θ: θ**2, stats.gumbel_r(), max_runs=16)
    for original, point in (chaos, [0.3, 2]), (scalar, 0.3):
        original.save(tmp_path / "surrogate.nc")
        loaded = pmm.Chaos.load(tmp_path / "surrogate.nc")
        np.testing.assert_array_equal(loaded(point), original(point), strict=True)
        assert repr(loaded) == repr(original)


def test_a_file_of_format_1_still_opens():
    old = pmm.Chaos.load(Path(__file__).parent / "files" / "chaos-format-1.nc")
    np.testing.assert_allclose(old(a=0.3, b=2.0), exact(0.3, 2.0), atol=1e-10)
    assert (old.training_runs, old.failed_runs) == (32, 0)


def test_other_files_are_refused(chaos, tmp_path):
    path = tmp_path / "file.nc"
    chaos.save(path)
    good = xr.load_dataset(path, engine="h5netcdf")
    for dataset, message in [
        (good.assign_attrs(format_version=99), "Upgrade"),
        (good.drop_attrs(), "not a surrogate"),
        (good.drop_vars("offset"), "damaged"),
        (good.assign(indices=good["indices"] + 50), "damaged"),
    ]:
        dataset.to_netcdf(path, engine="h5netcdf")
        with pytest.raises(ValueError, match=message):
            pmm.Chaos.load(path)
    path.write_text("a,b")
    with pytest.raises(ValueError, match="not a surrogate"):
        pmm.Chaos.load(path)
