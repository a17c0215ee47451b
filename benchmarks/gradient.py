"""Time one log-density with its gradient on the beams, beside other ways to write the model.

python benchmarks/gradient.py
"""

import time
import tracemalloc
import warnings

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch import numba_funcify
from scipy.optimize import approx_fprime

import pymc_multilevel as pmm
from pymc_multilevel.forward.op import PortableOp

SENSORS, LOAD, NOISE = np.array([0.25, 0.5, 0.75]), 30e3, 1e-4


def deflection(E, F, s):
    """Many beams at once: E and F have shape (runs,), s has shape (runs, sensors)."""
    near = np.minimum(s, 1 - s)
    return (F / (4e-4 * E))[:, None] * near * (3 - 4 * near**2)


def one_deflection(E, F, s):
    near = np.minimum(s, 1 - s)
    return F / (4e-4 * E) * near * (3 - 4 * near**2)


@numba.njit
def compiled_deflection(E, F, s):
    v = np.empty(s.shape)
    for i in range(len(E)):
        scale = F[i] / (4e-4 * E[i])
        for j in range(s.shape[1]):
            near = min(s[i, j], 1 - s[i, j])
            v[i, j] = scale * near * (3 - 4 * near**2)
    return v


class Expert(PortableOp):
    """A hand-written Op for this one model: one vectorised call, relative steps, no checks."""

    def __init__(self, beams):
        self.F, self.s = np.full(2 * beams, LOAD), np.tile(SENSORS, (2 * beams, 1))

    def make_node(self, E):
        return Apply(self, [E], [pt.dmatrix(), pt.dmatrix()])

    def compute(self, E):
        h = 1.5e-8 * np.abs(E)
        v = deflection(np.concatenate([E, E + h]), self.F, self.s)
        return v[: len(E)], (v[len(E) :] - v[: len(E)]) / h[:, None]

    def perform(self, node, inputs, outputs):
        outputs[0][0], outputs[1][0] = self.compute(inputs[0])

    def output_shapes(self, node, shapes):
        return [(shapes[0][0], 3)] * 2

    def pullback(self, inputs, outputs, cotangents):
        return [(cotangents[0] * outputs[1]).sum(axis=1)]


@numba_funcify.register(Expert)
def _(op, node, **kwargs):
    returned, compute = numba.types.UniTuple(numba.float64[:, ::1], 2), op.compute

    @numba.njit
    def kernel(E):
        with numba.objmode(result=returned):
            result = compute(E)
        return result

    return kernel


class WholeLikelihood(PortableOp):
    """The pattern of PyMC's black-box how-to: a log-likelihood, differenced input by input."""

    def __init__(self, data, gradient=False):
        self.data, self.gradient = data, gradient
        self.F, self.s = np.full(len(data), LOAD), np.tile(SENSORS, (len(data), 1))

    def make_node(self, E):
        return Apply(self, [E], [pt.dvector() if self.gradient else pt.dscalar()])

    def loglike(self, E):
        return -0.5 * np.sum(((self.data - deflection(E, self.F, self.s)) / NOISE) ** 2)

    def perform(self, node, inputs, outputs):
        E = inputs[0]
        value = approx_fprime(E, self.loglike, 1e-7) if self.gradient else self.loglike(E)
        outputs[0][0] = np.asarray(value)

    def output_shapes(self, node, shapes):
        return [shapes[0] if self.gradient else ()]

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * WholeLikelihood(self.data, gradient=True)(inputs[0])]


def build(variant, beams):
    rng = np.random.default_rng(1)
    data = one_deflection(rng.lognormal(np.log(15e9), 0.2, (beams, 1)), LOAD, SENSORS)
    data += rng.normal(0, NOISE, data.shape)
    signature = "(),(),(s)->(s)"
    predictors = {
        "native": lambda E: one_deflection(E[:, None], LOAD, SENSORS),
        "expert Op": lambda E: Expert(beams)(E)[0],
        "pmm, vectorised": lambda E: pmm.ForwardModel(deflection, signature, vectorized=True)(
            E, LOAD, SENSORS
        ),
        "pmm, njit": lambda E: pmm.ForwardModel(compiled_deflection, signature, vectorized=True)(
            E, LOAD, SENSORS
        ),
        "pmm, one by one": lambda E: pmm.ForwardModel(one_deflection, signature)(E, LOAD, SENSORS),
    }
    with pm.Model() as model:
        mean, sd = pm.Uniform("mean", 0, 100e9), pm.Uniform("sd", 0, 30e9)
        variance = pt.log1p((sd / mean) ** 2)
        E = pm.LogNormal("E", pt.log(mean) - variance / 2, pt.sqrt(variance), shape=beams)
        if variant == "how-to":
            pm.Potential("v", WholeLikelihood(data)(E))
        else:
            pm.Normal("v", predictors[variant](E), NOISE, observed=data)
    return model


def compile_gradient(model, mode):
    """The function that PyMC's NUTS calls, at two points in turn so that no result is reused."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")
        function = model.logp_dlogp_function(ravel_inputs=True, mode=mode)._pytensor_function
    function.trust_input = True
    x = np.concatenate([np.ravel(value) for value in model.initial_point().values()])
    y = x + 0.01

    def twice():
        function(x)
        function(y)

    twice()
    return twice


def race(contenders, rounds=40):
    """The least CPU microseconds per evaluation, over interleaved rounds of about 5 ms."""
    best = dict.fromkeys(contenders, 1e-3)
    seen = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, twice in contenders.items():
            repeats = max(1, int(2.5e-3 / best[name]))
            start = time.thread_time()
            for _ in range(repeats):
                twice()
            seen[name].append((time.thread_time() - start) / (2 * repeats))
            best[name] = min(seen[name])
    return {name: 1e6 * seconds for name, seconds in best.items()}


def main():
    variants = ["how-to", "expert Op", "pmm, vectorised", "native", "pmm, njit", "pmm, one by one"]
    default = "NUMBA" if int(pm.__version__[0]) >= 6 else "FAST_RUN"
    for mode in dict.fromkeys([default, "NUMBA"]):
        times = race({name: compile_gradient(build(name, 100), mode) for name in variants})
        print(f"\nPyMC {pm.__version__}, {mode}, 100 beams: microseconds per evaluation")
        for name, microseconds in times.items():
            print(f"  {name:18}{microseconds:9.1f}")
        for a, b in [(0, 2), (2, 1), (4, 3)]:
            print(f"  {variants[a]} / {variants[b]}: {times[variants[a]] / times[variants[b]]:.2f}")

    print("\nbeams, nanoseconds per beam, peak bytes per beam (vectorised)")
    for beams in (100, 1_000, 10_000):
        twice = compile_gradient(build("pmm, vectorised", beams), default)
        microseconds = race({"": twice})[""]
        tracemalloc.start()
        twice()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"  {beams:6} {1e3 * microseconds / beams:6.0f} {peak / beams:6.0f}")


if __name__ == "__main__":
    main()
