"""Helpers that several test modules share."""

import warnings
from contextlib import contextmanager

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

SENSORS = np.array([0.25, 0.5, 0.75])
QUIET = {"progressbar": False, "compute_convergence_checks": False}


def deflection(E, F, s):
    """One beam; it also takes arrays and tensors that broadcast."""
    near = 0.5 - abs(s - 0.5)
    return F / (4e-4 * E) * near * (3 - 4 * near**2)


def value_and_gradient(function, *examples, mode="FAST_COMPILE"):
    """Compile a weighted sum of a tensor function's output, with its gradients."""
    inputs = [pt.tensor(shape=(None,) * np.ndim(example)) for example in examples]
    output = function(*inputs)
    cost = (output.ravel() * pt.cos(pt.arange(output.size).astype("float64"))).sum()
    return pytensor.function(inputs, [output, *pytensor.grad(cost, inputs)], mode=mode)


def assert_mean(draws, expected):
    """The mean of (chain, draw) values is within four Monte Carlo errors of the expected one."""
    draws = np.asarray(draws)
    ess = float(az.ess(draws))
    assert ess > 50
    assert abs(draws.mean() - expected) < 4 * draws.std() / np.sqrt(ess)


@contextmanager
def without_pymc_notices():
    """Ignore what PyMC says of its own future, whatever the model."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`find_MAP` will", FutureWarning)
        yield


def find_map(model, **options):
    with without_pymc_notices():
        return pm.find_MAP(model=model, progressbar=False, **options)
