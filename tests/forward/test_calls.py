"""Calling a ForwardModel: shapes, kinds of function, and bad input."""

import functools
import math
import pickle
import subprocess
import sys
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph

import pymc_multilevel as pmm
from support import SENSORS, deflection, value_and_gradient

BEAM = "(),(),(s)->(s)"
E = np.array([10e9, 15e9, 20e9, 12e9])


def together(E, F, s):
    return deflection(E[:, None], F[:, None], s)


@dataclass
class Unhashable:
    factor: float

    def __call__(self, E, F, s):
        return self.factor * deflection(E, F, s)


def mutates(E, F, s):
    result = together(E, F, s)
    E *= 1.05
    s += 1
    return result


BUFFER = np.empty(3)


def reuses(E, F, s):
    BUFFER[:] = deflection(E, F, s)
    s[:] = 0
    return BUFFER


@pytest.mark.parametrize(
    ("function", "vectorized", "rtol"),
    [
        (deflection, False, 1e-6),
        (together, True, 1e-6),
        (Unhashable(1.0), False, 1e-6),
        (functools.partial(lambda k, E, F, s: k * deflection(E, F, s), 1.0), False, 1e-6),
        (lambda E, F, s: [math.fabs(deflection(E, F, x)) if x else 0 for x in s], False, 1e-6),
        (lambda E, F, *, s: deflection(E, F, s), False, 1e-6),
        (mutates, True, 1e-6),
        (reuses, False, 1e-6),
        (lambda E, F, s: deflection(E, F, s).astype("float32"), False, 1e-3),
        (lambda E, F, s: together(E, F, s).astype("float32"), True, 1e-3),
    ],
)
def test_any_function_matches_the_native_graph(function, vectorized, rtol):
    beam = pmm.ForwardModel(function, BEAM, vectorized=vectorized)
    ours = value_and_gradient(lambda E, F: beam(E, F, s=SENSORS), E, 0.0)
    native = value_and_gradient(lambda E, F: deflection(E[:, None], F, SENSORS), E, 0.0)
    for factor in (1.0, 1.1, 1.2):  # later calls take the shortcut
        for got, expected in zip(ours(factor * E, 3e4), native(factor * E, 3e4), strict=True):
            np.testing.assert_allclose(got, expected, rtol=rtol)


def test_leading_dimensions_broadcast():
    beam, loads = pmm.ForwardModel(deflection, BEAM), np.array([[1e4], [2e4]])
    expected = deflection(E[:, None], loads[..., None], SENSORS)
    np.testing.assert_allclose(beam(s=SENSORS, F=loads, E=E), expected)
    assert beam.runs == 8
    assert beam(E[:0], 1.0, SENSORS).shape == (0, 3)
    assert pmm.ForwardModel(math.exp)(0.0) == 1.0


@pytest.mark.parametrize("vectorized", [False, True])
def test_ragged_outputs_are_concatenated(vectorized):
    sensors = [SENSORS[:2], SENSORS, SENSORS[:1], SENSORS[1:]]
    beam = pmm.ForwardModel(together if vectorized else deflection, BEAM, vectorized=vectorized)
    owners, flat = np.repeat(range(4), [2, 3, 1, 2]), np.concatenate(sensors)
    draws = np.stack([E, 2 * E])
    ours = value_and_gradient(lambda E: beam(E, 3e4, sensors), draws)(draws)
    native = value_and_gradient(lambda E: deflection(E[:, owners], 3e4, flat), draws)(draws)
    for got, expected in zip(ours, native, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_several_outputs_vector_inputs_text_and_integers():
    def simulator(p, n, kind, t):
        assert type(n) is int
        sign = {"up": 1, "down": -1}[kind]
        return {"total": p.sum() * n, "path": sign * np.outer(t, p), "unused": None}

    forward = pmm.ForwardModel(simulator, "(k),(),(),(t)->(t,k),()", outputs=["path", "total"])
    p, times = np.array([[1.0, 2.0], [3.0, 4.0]]), [[1.0], [2.0, 3.0]]
    result = forward(p, [2, 3], ["up", "down"], times)
    np.testing.assert_array_equal(result["path"], [[1, 2], [-6, -8], [-9, -12]])
    np.testing.assert_array_equal(result["total"], [6, 21])
    x = pt.tensor(shape=(2, 2))
    result = forward(x, [2, 3], ["up", "down"], times)
    gradient = pytensor.grad(result["path"].sum() + result["total"].sum(), x)
    np.testing.assert_allclose(gradient.eval({x: p}, mode="FAST_COMPILE"), [[3, 3], [-2, -2]], 1e-6)


def test_an_output_length_that_no_input_has_is_learnt_from_one_run():
    forward = pmm.ForwardModel(lambda x: x * np.arange(5), "()->(t)")
    with pm.Model():
        assert forward(pm.Normal("x", shape=2)).type.shape == (2, 5)
    assert forward.runs == 1
    picky = pmm.ForwardModel(lambda x: [x, x] if x > 0 else math.nan, "()->(t)")
    np.testing.assert_array_equal(picky([-1.0, 2.0]), [[np.nan] * 2, [2, 2]])
    with pytest.raises(ValueError, match="Write the length there"):
        pmm.ForwardModel(lambda x: x * np.arange(5), "()->(t)")(pt.dscalar())


def test_a_vectorised_graph_is_one_batch():
    batches = []
    beam = pmm.ForwardModel(
        lambda E, F, s: batches.append(len(E)) or together(E, F, s),
        BEAM,
        vectorized=True,
        gradient="forward",
    )
    x, many = pt.tensor(shape=(4,)), pt.dmatrix()
    output = beam(x, 3e4, SENSORS)
    graph = vectorize_graph([output, pytensor.grad(output.sum(), x)], {x: many})
    draws = np.outer([1, 2, 3], E)
    value, gradient = pytensor.function([many], graph, mode="FAST_COMPILE")(draws)
    np.testing.assert_allclose(value, deflection(draws[..., None], 3e4, SENSORS))
    np.testing.assert_allclose(gradient, -value.sum(-1) / draws, rtol=1e-6)
    assert batches == [24]


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("failure", ["nan", "raise", "partly"])
def test_a_failed_run_is_nan_counted_and_reported(vectorized, failure, caplog):
    def simulator(x):
        if failure == "raise" and np.any(x < 0):
            raise pmm.SimulationFailed
        if failure == "nan" and not vectorized and x < 0:
            return math.nan
        return np.stack([x, np.sqrt(x)], axis=-1)

    forward = pmm.ForwardModel(simulator, "()->(2)", vectorized=vectorized)
    np.testing.assert_array_equal(forward([4.0, -1.0, 9.0]), [[4, 2], [np.nan] * 2, [9, 3]])
    assert (forward.runs, forward.failures) == (3, 1)
    assert "x=-1.0" in caplog.text


def test_a_failure_has_zero_likelihood_and_bounds_spare_the_run():
    forward = pmm.ForwardModel(
        lambda x: math.sqrt(x) if x < 4 else math.nan, bounds={"x": (0, None)}
    )
    with pm.Model() as model:
        pm.Normal("y", forward(pm.Normal("x")), observed=1.0)
    logp = model.compile_logp(mode="FAST_COMPILE")
    with np.errstate(invalid="ignore"):
        assert logp({"x": -1.0}) == logp({"x": 5.0}) == -np.inf
    assert (forward.runs, forward.failures) == (1, 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda E, F, s: s[:2], r"shape \(3,\), but returned shape \(2,\)"),
        (lambda E, F, s: s[:, None], r"shape \(3,\), but returned shape \(3, 1\)"),
        (lambda E, F, s: 1.0, r"shape \(3,\), but returned shape \(\)"),
        (lambda E, F, s: None, "returned None"),
        (lambda E, F, s: s * 1j, "real numbers"),
        (lambda E, F, s: {"v": s}, "outputs="),
        (lambda E, F, s: s[7], r"(?s)IndexError.*E=15000000000\.0.*s\[7\]"),
    ],
)
def test_a_bug_is_a_simulator_error(function, message):
    with pytest.raises(pmm.SimulatorError, match=message) as caught:
        pmm.ForwardModel(function, BEAM)(15e9, 3e4, SENSORS)
    assert pickle.loads(pickle.dumps(caught.value)).inputs["F"] == 3e4


@pytest.mark.parametrize(
    ("options", "args", "kwargs", "message"),
    [
        ({"signature": "(),()"}, (), {}, "Cannot read the signature"),
        ({"signature": "(),(s)->(s)"}, (), {}, "2 input"),
        ({"bounds": {"e": (0, 1)}}, (), {}, "Did you mean 'E'"),
        ({"bounds": {"E": (1, 0)}}, (), {}, "lower below upper"),
        ({"gradient": "exact"}, (), {}, "'auto'"),
        ({}, (1.0, 1.0), {}, r"also needs \['s'\]"),
        ({}, (1.0, 1.0), {"S": SENSORS}, "Did you mean 's'"),
        ({}, (1.0, 1.0, 0.5), {}, "Pass an array"),
        ({}, (E, [1.0, 2.0], SENSORS), {}, "do not broadcast"),
        ({}, (None, 1.0, SENSORS), {}, "real numbers or text"),
        ({"signature": "(),(),(2)->(2)"}, (1.0, 1.0, SENSORS), {}, "length 3 in 's' but 2"),
        ({"signature": None}, (1.0, 1.0, [[1], [1, 2]]), {}, "unequal arrays"),
    ],
)
def test_bad_input_names_the_cause(options, args, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmm.ForwardModel(deflection, **{"signature": BEAM} | options)(*args, **kwargs)


def test_a_pickled_copy_counts_with_the_original():
    forward = pmm.ForwardModel(lambda x: x)
    cloudpickle.loads(cloudpickle.dumps(forward))([1.0, 2.0])
    assert forward.runs == 2


def test_workers_and_arrays_do_without_the_slow_imports():
    code = (
        "import sys, pymc_multilevel.simulation.workers, pymc_multilevel as pmm\n"
        "assert 'numba' not in sys.modules\n"
        "from scipy import stats\n"
        "pmm.fit_chaos(lambda x: x, stats.norm(), max_runs=9)(0.5)\n"
        "assert not {'pytensor', 'xarray', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class Opaque:
    """Pickling it might take any time, so it is not looked into."""

    gain = 1.0

    def __getstate__(self):
        pytest.fail("it was looked into")


@pytest.mark.parametrize("size", [1, 10_000, 2_000_000])
def test_the_last_point_is_forgotten_when_the_function_changes(size):
    table, scratch = np.ones(size), {}

    def simulator(x):
        scratch["x"] = x
        return scratch["x"] * table[1 % size]

    forward, x = pmm.ForwardModel(simulator), pt.dscalar()
    assert forward(2.0) == forward(2.0) == 2
    assert forward.runs == (1 if size < 1e6 else 2)  # too much to check at every call
    table[1 % size] = 3
    assert forward(2.0) == 6
    y = forward(x)
    for table[1 % size] in (4, 5):
        assert pytensor.function([x], y, mode="FAST_COMPILE")(2.0) == 2 * table[1 % size]


def test_a_function_that_cannot_be_looked_into_is_run_again():
    solver = Opaque()
    forward = pmm.ForwardModel(lambda x: x * solver.gain)
    assert forward(2.0) == 2
    solver.gain = 3.0
    assert forward(2.0) == 6


def test_what_cannot_fit_in_memory_is_refused_before_any_run():
    forward, many = pmm.ForwardModel(lambda x, y: x + y), np.ones(10**6)
    with pytest.raises(MemoryError, match="1,000,000,000,000 runs would take about 72,000 GB"):
        forward(many[:, None], many)
    field = pmm.ForwardModel(lambda x: x.sum(), "(n)->()")
    with pytest.raises(MemoryError, match="Differences in 1,000,000 inputs"):
        value_and_gradient(field, many)(many)
    assert forward.runs == field.runs == 0


def test_rows_out_of_bounds_are_not_run():
    forward = pmm.ForwardModel(lambda t: t.sum(), "(t)->()", bounds={"t": (0, 5)})
    np.testing.assert_array_equal(forward([[1.0, 9.0], [2.0, 3.0]]), [np.nan, 5])
    ragged = [[1.0], [2.0, -1.0, 1.0], [], [2.0, 2.0], [np.nan]]
    np.testing.assert_array_equal(forward(ragged), [1, np.nan, 0, 4, np.nan])
    assert (forward.runs, forward.failures) == (4, 0)
