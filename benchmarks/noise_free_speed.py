"""Time one PushForward likelihood with its gradient, beside SciPy's KDE on the same points.

python benchmarks/noise_free_speed.py
"""

import time

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pymc_multilevel as pmm
from pymc_multilevel.cases import nasa

POINTS, SIZES = 8192, (50, 500, 5000)


def likelihood(data, **options):
    """A function from observations to one evaluation, simulator runs and gradient included."""
    with pm.Model() as model:
        unknowns = {name: pm.Uniform(name, *ends) for name, ends in nasa.INTERVALS.items()}
        simulator, y = pmm.ForwardModel(nasa.stand_in, vectorized=True), pm.Data("data", data)
        pmm.PushForward("y", simulator, nasa.aleatory(unknowns), observed=y, **options)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    shares = [(nasa.TRUTH[name] - a) / (b - a) for name, (a, b) in nasa.INTERVALS.items()]
    truth, rng = stats.logistic.ppf(shares), np.random.default_rng(0)

    def evaluate(observations):
        y.set_value(observations)
        function(truth + rng.normal(0, 1e-3, 8))  # a new point, so that no run is reused

    return evaluate


if __name__ == "__main__":
    outputs = np.concatenate([nasa.observations(seed=seed) for seed in range(300)])
    contenders = {
        "scipy gaussian_kde.logpdf, value only": stats.gaussian_kde(outputs[-POINTS:]).logpdf,
        "KDE, value and gradient": likelihood(outputs[:50], method="kde", points=POINTS),
        "roots, value and gradient": likelihood(outputs[:50]),
    }
    best = pd.DataFrame(np.inf, list(contenders), SIZES)
    for size in SIZES:
        for _ in range(5 if size > 500 else 15):
            for name, evaluate in contenders.items():
                start = time.process_time()
                evaluate(outputs[:size])
                best.loc[name, size] = min(best.loc[name, size], time.process_time() - start)
    print("CPU milliseconds, by number of observations")
    print((1e3 * best).to_string(float_format="{:.3g}".format))
