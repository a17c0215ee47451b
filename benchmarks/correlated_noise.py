"""Correlated noise against pm.MvNormal: CPU time of a log-density with its gradient."""

import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_multilevel as pmm


def compiled(points, dense):
    rng = np.random.default_rng(0)
    times, data = np.cumsum(rng.uniform(0.5, 1.5, points)), rng.normal(size=points)
    with pm.Model() as model:
        mean = pm.Normal("level") + pm.Normal("amplitude") * np.sin(times / 50)
        sigma, length = pm.HalfNormal("sigma"), pm.HalfNormal("length", 3)
        if dense:
            covariance = sigma**2 * pt.exp(-np.abs(times[:, None] - times) / length)
            pm.MvNormal("y", mean, covariance, observed=data)
        else:
            pmm.Noise(sigma, correlation_length=length)("y", mean, along=times, observed=data)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    return lambda: function(np.array([0.1, 0.2, 0.1, 0.7]))


def seconds(function):
    start, calls = time.process_time(), 0
    while (elapsed := time.process_time() - start) < 0.2:
        function()
        calls += 1
    return elapsed / calls


def main():
    contenders = {("MvNormal", 601): compiled(601, True)}
    contenders |= {("Noise", n): compiled(n, False) for n in (601, 10_000, 100_000)}
    theirs, ours = (np.hstack(contenders[name, 601]()) for name in ("MvNormal", "Noise"))
    print(
        f"PyMC {pm.__version__}; largest relative difference {np.abs(ours / theirs - 1).max():.1e}"
    )
    times = np.median([[seconds(f) for f in contenders.values()] for _ in range(5)], axis=0)
    for (name, points), each in zip(contenders, times, strict=True):
        print(f"{name:<9}{points:>8,} points {each * 1e6:>9,.0f} us")
    print(f"Ratio at 601 points: {times[0] / times[1]:.0f}")


if __name__ == "__main__":
    main()
