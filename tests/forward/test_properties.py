"""Properties that hold for any input: of the log-density, of gradients and of saved objects."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import pymc_multilevel as pmm
from support import value_and_gradient

quick = settings(derandomize=True, deadline=None, database=None, max_examples=20)

TIMES = np.array([0.5, 1.0, 2.0])


def saturation(a, b, t):
    """Arithmetic and a root only, which round alike in every way of calling. NaN for a < -1."""
    return (np.sqrt(1 + a) * t.T / (1 + b * b * t.T)).T


@pytest.fixture(scope="module")
def log_densities(tmp_path_factory):
    """One model's log-density and gradient, for each way of making its runs."""
    store, functions = tmp_path_factory.mktemp("store") / "runs.sqlite", []
    with ThreadPoolExecutor(3) as threads:
        ways = [
            {},
            {"vectorized": True},
            {"vectorized": True, "executor": threads},
            {"workers": 1},
            {"workers": 2, "store": store},
        ]
        models = [pmm.ForwardModel(saturation, "(),(),(t)->(t)", **way) for way in ways]
        for forward in models:
            with pm.Model() as model:
                mean = forward(pm.Flat("a", shape=5), pm.Flat("b"), TIMES)
                pm.Normal("y", mean, 0.3, observed=np.linspace(0, 1, 15).reshape(5, 3))
            functions.append(model.compile_fn([model.logp(), model.dlogp()], mode="FAST_COMPILE"))
            functions[-1]({"a": np.ones(5), "b": 1.0})  # the precision is measured here
        yield functions
    for forward in models:
        forward.close()


@quick
@given(arrays(float, 5, elements=st.floats(-1.2, 50)), st.floats(-3, 3))
def test_the_log_density_does_not_depend_on_how_runs_are_made(log_densities, a, b):
    with np.errstate(invalid="ignore"):
        first, *others = (np.hstack(function({"a": a, "b": b})) for function in log_densities)
    assert (first[0] == -np.inf) == (a < -1).any()
    for other in others:
        np.testing.assert_array_equal(other, first)


@quick
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    exponents=st.tuples(st.integers(-9, 9), st.integers(-9, 9)),
    gradient=st.sampled_from(["auto", "forward", "central"]),
    vectorized=st.booleans(),
)
def test_gradients_match_complex_steps(seed, lengths, exponents, gradient, vectorized):
    rng, units = np.random.default_rng(seed), 10.0 ** np.array(exponents)
    weights, times = rng.normal(size=2), [rng.uniform(0.5, 2, n) for n in lengths]

    def simulator(a, v, t):
        return (np.sin(v @ weights / units[1] + t.T) * np.exp(a / units[0] * t.T)).T

    def outputs(a, v):
        return np.concatenate([simulator(*run) for run in zip(a, v, times, strict=True)])

    options = {"gradient": gradient, "vectorized": vectorized}
    forward = pmm.ForwardModel(simulator, "(),(k),(t)->(t)", **options)
    shapes = [(len(times),), (len(times), 2)]
    compiled = value_and_gradient(lambda a, v: forward(a, v, times), *map(np.empty, shapes))
    for _ in range(2):  # the second takes the shortcut
        point = [
            unit * rng.uniform(-1, 1, shape) for unit, shape in zip(units, shapes, strict=True)
        ]
        _, *slopes = compiled(*point)
        for which, unit in enumerate(units):
            for index in np.ndindex(shapes[which]):
                moved = [x.astype(complex) for x in point]
                moved[which][index] += 1e-20j * unit
                expected = 1e20 * outputs(*moved).imag @ np.cos(np.arange(sum(lengths)))
                assert unit * slopes[which][index] == pytest.approx(expected, abs=1e-4)


FINITE = st.floats(allow_nan=False, allow_infinity=False)
TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=4)
RUN = st.tuples(FINITE, st.integers(-(2**63), 2**63 - 1), TEXT, st.lists(FINITE, min_size=1))


@quick
@given(st.lists(RUN, min_size=1, max_size=5))
def test_a_store_gives_back_every_bit(runs):
    def simulator(x, n, label, t):
        if n % 3 == 1:
            raise pmm.SimulationFailed(label or "no label")
        return t[::-1], x

    inputs = list(map(list, zip(*runs, strict=True)))
    with tempfile.TemporaryDirectory() as folder:
        stores = [None, *[Path(folder, "runs.sqlite")] * 2]
        models = [pmm.ForwardModel(simulator, "(),(),(),(t)->(t),()", store=s) for s in stores]
        results = [b"".join(part.tobytes() for part in model(*inputs)) for model in models]
        table = models[-1].store.table()
        for model in models:
            model.close()
    assert results[0] == results[1] == results[2]
    assert models[-1].runs == 1  # the spot check
    assert {*zip(table["x"], table["n"], table["label"], strict=True)} == {r[:3] for r in runs}


MARGINALS = [stats.norm(3, 2), stats.uniform(-1e9, 3e9), stats.lognorm(0.4), stats.t(4)]
MARGINALS += [stats.beta(2, 5), stats.gamma(3, scale=1e-6), stats.weibull_min(2)]


@quick
@given(
    seed=st.integers(0, 2**32),
    marginals=st.lists(st.sampled_from(MARGINALS), min_size=1, max_size=3),
    shape=st.sampled_from([(), (1,), (3,), (7,)]),
)
def test_a_surrogate_loads_equal_and_has_the_gradient_of_its_values(seed, marginals, shape):
    rng = np.random.default_rng(seed)
    u = rng.uniform(0.02, 0.98, (60, len(marginals)))
    x = np.column_stack([m.ppf(column) for m, column in zip(marginals, u.T, strict=True)])
    y = np.exp(u @ rng.uniform(0.2, 0.5, (len(marginals), *shape)))
    chaos = pmm.fit_chaos(x, y, marginals, degree=4)
    with tempfile.TemporaryDirectory() as folder:
        chaos.save(Path(folder, "chaos.nc"))
        loaded = pmm.Chaos.load(Path(folder, "chaos.nc"))
    for name in ("names", "loo_error", "loo_errors", "training_runs", "mean", "variance"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(chaos, name), strict=True)
    np.testing.assert_array_equal(loaded(x), chaos(x), strict=True)
    steps = 1e-6 * x.std(axis=0)
    for j, step in enumerate(np.diag(steps)):
        rise = (chaos(x + step) - chaos(x - step)) / 2
        np.testing.assert_allclose(loaded.jacobian(x)[..., j] * steps[j], rise, atol=1e-12)
