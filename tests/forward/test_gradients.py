"""The accuracy of gradients, and their cost in runs."""

import ctypes
import math

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.gradient import NullTypeGradError
from scipy.integrate import solve_ivp

import pymc_multilevel as pmm
from pymc_multilevel.forward.graph import simulator_calls
from pymc_multilevel.forward.inlined import inline
from support import SENSORS, deflection, value_and_gradient

BEAM = "(),(),(s)->(s)"


def together(E, F, s):
    return deflection(E[:, None], F[:, None], s)


def slope(forward, at):
    x = pt.tensor(shape=np.shape(at))
    return pytensor.grad(forward(x).sum(), x).eval({x: at}, mode="FAST_COMPILE")


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "FAST_RUN"])
def test_run_counts(mode):
    batches = []
    beam = pmm.ForwardModel(
        lambda E, F, s: batches.append(len(E)) or together(E, F, s), BEAM, vectorized=True
    )
    E, F, data = pt.dvector(), pt.dscalar(), pytensor.shared(SENSORS)
    cost = beam(E, F, data).sum()
    graphs = [cost, *([cost, *pytensor.grad(cost, wrt)] for wrt in ([E], [E, F]))]
    value, one, two = (pytensor.function([E, F], graph, mode=mode) for graph in graphs)
    shape = pytensor.function([E, F], beam(E, F, data).shape, mode=mode, on_unused_input="ignore")
    moduli = np.linspace(1e10, 2e10, 50)

    def spent(function, moduli, load):
        batches.clear()
        before = beam.runs
        function(moduli, load)
        assert beam.runs - before == sum(batches)
        return batches

    assert spent(shape, moduli, 1.0) == []
    assert spent(one, moduli, 1.0) == [8, 100]  # the precision is measured once
    assert spent(one, moduli, 2.0) == [100]
    assert spent(one, moduli[:7], 2.0) == [14]
    for load in (3.0, 4.0):
        assert spent(two, load * moduli, load) == [150]
        assert spent(two, load * moduli, load) == spent(value, load * moduli, load) == []
    assert spent(value, moduli, 5.0) == [50]
    assert spent(one, moduli, 5.0) == [50]


def test_an_ordinary_gradient_takes_the_shortcut(monkeypatch):
    forward, x = pmm.ForwardModel(lambda x: np.exp(x), vectorized=True), np.array([0.5, 1.0])
    compiled = value_and_gradient(forward, x)
    compiled(2 * x)
    monkeypatch.delattr("pymc_multilevel.simulation.batch.Batch.__init__")
    np.testing.assert_allclose(compiled(x)[1], np.exp(x) * np.cos([0, 1]), rtol=1e-6)


def test_integers_are_not_differenced():
    forward = pmm.ForwardModel(lambda x, n: sum(x for _ in range(n)), gradient="forward")
    x, n = pt.dscalar(), pt.lscalar()
    gradient = pytensor.grad(forward(x, n), x).eval({x: 2.0, n: 3}, mode="FAST_COMPILE")
    assert (gradient, forward.runs) == (pytest.approx(3), 2)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(-12, 12), st.sampled_from([0, 1e-13, -1e-7, 1e-3, 0.7, -2]))
def test_steps_suit_any_unit_and_inputs_near_zero(exponent, at):
    unit = 10.0**exponent
    if exponent > 0 and 0 < abs(at) < 1e-3:
        at = 0.0  # within 1e-7 of zero on a large scale, nothing shows what the scale is
    forward = pmm.ForwardModel(lambda x: math.exp(math.tanh(x / unit)))
    expected = math.exp(math.tanh(at)) / math.cosh(at) ** 2 / unit
    assert slope(forward, at * unit) == pytest.approx(expected, rel=1e-4, abs=0)


def test_a_narrow_feature_far_from_zero():
    forward = pmm.ForwardModel(lambda t: math.exp(math.tanh(t - 1e8)), gradient="forward")
    assert slope(forward, 1e8) == pytest.approx(1, rel=1e-2)


@pytest.mark.parametrize("gradient", ["auto", "forward", "central"])
def test_steps_stay_within_bounds(gradient):
    def inside(x):
        assert 1 <= x <= 2
        return x**2

    forward = pmm.ForwardModel(inside, bounds={"x": (1, 2)}, gradient=gradient)
    np.testing.assert_allclose(slope(forward, [1.0, 1.5, 2.0]), [2, 3, 4], rtol=1e-6)


@pytest.mark.parametrize("gradient", ["auto", "forward", "central"])
def test_a_failure_on_one_side_uses_the_other(gradient):
    forward = pmm.ForwardModel(
        lambda x: np.where(x <= 2, x**2, np.nan), vectorized=True, gradient=gradient
    )
    compiled = value_and_gradient(lambda x: forward(x)[0], [0.0])
    for x in (1.0, 1.5, 2.0):
        assert compiled([x])[1] == pytest.approx(2 * x, rel=1e-5)
    assert forward.failures == 1


@pytest.mark.parametrize("scale", [1.0, math.pi])
@pytest.mark.parametrize("at", [[0.3, 1.234, 4.0], 0.0])
def test_auto_copes_with_six_digits(scale, at):
    forward = pmm.ForwardModel(lambda x: scale * float(f"{math.exp(x):.6g}"))
    np.testing.assert_allclose(slope(forward, at), scale * np.exp(at), rtol=5e-3)


def test_rounded_output_with_a_narrow_feature():
    forward = pmm.ForwardModel(lambda T: float(f"{2 + math.tanh(T - 900):.6g}"))
    assert slope(forward, 900.5) == pytest.approx(1 / math.cosh(0.5) ** 2, rel=1e-2)


@pytest.mark.parametrize("method", ["RK45", "LSODA", "BDF"])
def test_auto_copes_with_an_adaptive_solver(method):
    def logistic(rate):
        solution = solve_ivp(
            lambda t, y: rate * y * (1 - y), (0, 2), [0.1], method, rtol=1e-6, atol=1e-9
        )
        return solution.y[0, -1]

    rates = np.linspace(0.5, 2, 12)
    y = 1 / (1 + 9 * np.exp(-2 * rates))
    np.testing.assert_allclose(slope(pmm.ForwardModel(logistic), rates), 2 * y * (1 - y), 5e-3)


@pytest.mark.parametrize(
    "pack",
    [lambda dE, dF: {"F": dF, "E": dE}, lambda *both: both, lambda *both: np.stack(both, axis=-1)],
)
def test_a_jacobian_function_costs_one_run(pack):
    def jacobian(E, F, s):
        return pack(-deflection(E, F, s) / E, deflection(E, F, s) / F)

    beam, E = pmm.ForwardModel(deflection, BEAM, gradient=jacobian), np.array([1e10, 2e10])
    ours = value_and_gradient(lambda E, F: beam(E, F, SENSORS), E, 0.0)(E, 3e4)
    native = value_and_gradient(lambda E, F: deflection(E[:, None], F, SENSORS), E, 0.0)(E, 3e4)
    for got, expected in zip(ours, native, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-12)
    assert beam.runs == 2
    assert max(beam.gradient_error(E, 3e4, SENSORS, wrt=["E", "F"]).values()) < 1e-8
    with pytest.raises(pmm.SimulatorError, match="no derivative for 's'"):
        beam.gradient_error(E, 3e4, SENSORS, wrt=["s"])


def test_second_derivatives_are_refused():
    x = pt.dscalar()
    with pytest.raises(NullTypeGradError, match="first derivatives only"):
        pytensor.grad(pytensor.grad(pmm.ForwardModel(math.exp)(x), x), x)


def test_two_simulators_never_share_a_kernel():
    x = pt.dscalar()
    for a, b in [(2, 3), (7, 8)]:
        both = [pmm.ForwardModel(lambda x, k=k: k * x)(x) for k in (a, b)]
        assert pytensor.function([x], both, mode="NUMBA")(1.0) == [a, b]


def test_an_njit_simulator_that_calls_a_library_takes_turns():
    double = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(lambda x: 2 * x)
    function = numba.njit(lambda x: double(x))
    for thread_safe in (False, True):
        forward = pmm.ForwardModel(function, thread_safe=thread_safe)
        (node,) = simulator_calls([forward(pt.dscalar())])
        assert (inline(node.op, node) is not None) == thread_safe


@numba.njit
def one_compiled(a, b, t):
    if a > 100:
        raise KeyError("a bug")
    return np.sqrt(a) * b[0] + b[1] * t


@numba.njit
def all_compiled(a, b, t):
    if a.max() > 100:
        raise KeyError("a bug")
    return (np.sqrt(a) * b[:, 0])[:, None] + b[:, 1:] * t


@pytest.mark.parametrize(
    ("function", "mode"), [(one_compiled, "NUMBA"), (all_compiled, "FAST_RUN")]
)
def test_an_njit_simulator_runs_without_python(function, mode, monkeypatch):
    forward = pmm.ForwardModel(function, "(),(k),(t)->(t)", vectorized=function is all_compiled)
    a, b = np.array([1.0, 4.0]), np.array([2.0, 3.0])
    ours = value_and_gradient(lambda a, b: forward(a, b, SENSORS), a, b, mode=mode)
    native = value_and_gradient(lambda a, b: pt.sqrt(a)[:, None] * b[0] + b[1] * SENSORS, a, b)
    ours(2 * a, b)
    before = forward.runs
    with monkeypatch.context() as patch:
        patch.delattr("pymc_multilevel.simulation.batch.Batch.__init__")
        patch.delattr("pymc_multilevel.simulation.routine.Routine.__call__")
        results = ours(a, b)
    assert forward.runs - before == 8
    for got, expected in zip(results, native(a, b), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)
    assert np.isnan(ours([-1.0, 4.0], b)[0]).tolist() == [[True] * 3, [False] * 3]
    assert forward.failures > 0
    with pytest.raises(pmm.SimulatorError, match="a bug"):
        ours(100 * a, b)
