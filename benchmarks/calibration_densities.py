"""Simulation-based calibration of PushForward's methods and of the fits without MCMC.

python benchmarks/calibration_densities.py [--count 200] [WORD ...]
"""

import argparse
import logging
import sys
from unittest import mock

import numpy as np
import pymc as pm
from scipy import interpolate

import pymc_multilevel as pmm
from pymc_multilevel.forward.interpreter import Interpreter
from pymc_multilevel.inference.target import Target
from ranks import rank

DRAWS = 199
TIMES = np.linspace(0, 2, 5)


def response(a, b):
    """Skewed in a, with a fold and two hard edges in b."""
    return a + 0.5 * np.sin(3 * b)


class PushedForward:
    """The scatter of one input, from 20 outputs. The posterior is sampled exactly, on a grid.

    The rule is chosen anew for every ``renewal`` data sets; the others take it as it is.
    """

    def __init__(self, renewal, **options):
        self.renewal, self.options, self.count = renewal, options, 0

    def __call__(self, rng):
        truth = rng.normal()
        y = response(rng.lognormal(0, np.exp(0.4 * truth - 1.2), 20), rng.random(20))
        y += self.options.get("noise", 0) * rng.normal(size=20)
        if self.count % self.renewal == 0:
            self._build(y)
        self.count += 1
        self.data.set_value(y)
        nodes, grid = np.linspace(-4.5, 4.5, 28), np.linspace(-4.5, 4.5, 2001)
        logp = interpolate.PchipInterpolator(nodes, [self.logp(x)[0] for x in nodes])(grid)
        mass = np.cumsum(np.exp(logp - logp.max()))
        return {"scatter": (truth, np.interp(rng.random(DRAWS) * mass[-1], mass, grid))}

    def _build(self, y):
        with pm.Model() as model:
            sd = pm.math.exp(0.4 * pm.Normal("scatter") - 1.2)
            inputs = {"a": pm.LogNormal.dist(0, sd), "b": pm.Uniform.dist(0, 1)}
            forward, self.data = pmm.ForwardModel(response, vectorized=True), pm.Data("data", y)
            pmm.PushForward("y", forward, inputs, observed=self.data, **self.options)
        self.logp = Interpreter(model.value_vars, [model.logp()])


class Fitted:
    """The amplitude and rate of a decay from five noisy points: a skewed and curved posterior.

    The data enter through the simulator, so that every fit can use the same graphs.
    """

    def __init__(self, method):
        self.method, self.y = method, np.zeros(len(TIMES))
        forward = pmm.ForwardModel(self._residuals, "(),()->(5)", vectorized=True)
        with pm.Model() as self.model:
            residuals = forward(pm.Uniform("a", 0.5, 2), pm.LogNormal("k", 0, 0.7))
            pm.Normal("residuals", residuals, 0.25, observed=self.y)
        self.target = Target(self.model, method.__name__, 2, 1.0)

    def _residuals(self, a, k):
        return a[:, None] * np.exp(-k[:, None] * TIMES) - self.y

    def __call__(self, rng):
        a, k = rng.uniform(0.5, 2), rng.lognormal(0, 0.7)
        self.y, self.target.evaluations = rng.normal(a * np.exp(-k * TIMES), 0.25), 0
        module = sys.modules[self.method.__module__]
        with mock.patch.object(module, "Target", return_value=self.target):
            fit = self.method(self.model, random_seed=rng)
        draws = fit.sample(DRAWS, random_seed=rng)["posterior"]
        return {"a": (a, draws["a"]), "k": (k, draws["k"]), "a/k": (a / k, draws["a"] / draws["k"])}


STUDIES = {
    "`PushForward`, roots": lambda: PushedForward(5, method="roots"),
    "`PushForward`, roots, with `noise=0.05`": lambda: PushedForward(10, noise=0.05),
    "`PushForward`, KDE": lambda: PushedForward(10, method="kde"),
    "Wrong on purpose: `bandwidth=0.25`": lambda: PushedForward(200, bandwidth=0.25, points=256),
    "`fit_laplace`": lambda: Fitted(pmm.fit_laplace),
    "`fit_spectral`": lambda: Fitted(pmm.fit_spectral),
    "`fit_transport`": lambda: Fitted(pmm.fit_transport),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for label, study in STUDIES.items():
        if not options.words or any(word in label for word in options.words):
            print(
                rank(study(), options.count, refusals=(pmm.FidelityError,)).row(label), flush=True
            )
