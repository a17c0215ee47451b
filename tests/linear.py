"""A straight line with a normal slope per specimen, whose posterior is known exactly."""

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_multilevel as pmm
from pymc_multilevel._compat import from_groups


def line(k, x):
    return k[:, None] * x


def template(k=None, noise=None, **inputs):
    if k is None:
        k = pmm.Population(pm.Normal, mu=pm.Normal.dist(0, 5), sigma=pm.HalfNormal.dist(1))
    return pmm.Multilevel(
        pmm.ForwardModel(line, vectorized=True),
        {"k": k, "x": "x"} | inputs,
        {"y": noise or pmm.Noise(sigma=0.5)},
        experiment="id",
        along="x",
    )


def table(slopes, sigma=0.5, first=0, seed=0):
    labels, x = np.repeat(np.arange(len(slopes)), 3), np.tile([1.0, 2.0, 3.0], len(slopes))
    y = np.asarray(slopes)[labels] * x + sigma * np.random.default_rng(seed).normal(size=len(x))
    return pd.DataFrame({"id": labels + first, "x": x, "y": y})


def exact_draws(data, count=4000, sigma=0.5):
    """Independent draws of the default template's posterior, by quadrature over k_sigma."""
    rng, sums = np.random.default_rng(1), (data["x"] * data["y"]).groupby(data["id"]).sum()
    estimates, variance = sums.to_numpy() / 14, sigma**2 / 14
    tau = np.linspace(1e-4, 5, 20_000)
    total = tau**2 + variance
    precision, pull = len(sums) / total + 1 / 25, estimates.sum() / total
    logp = pull**2 / precision - (estimates**2).sum() / total - tau**2
    logp = (logp - len(sums) * np.log(total) - np.log(precision)) / 2
    weights = np.exp(logp - logp.max())
    picks = rng.choice(len(tau), count, p=weights / weights.sum())
    mu = rng.normal(pull[picks] / precision[picks], precision[picks] ** -0.5)
    share = (tau[picks] ** 2 / total[picks])[:, None]
    k = rng.normal(share * estimates + (1 - share) * mu[:, None], np.sqrt(share * variance))
    return draws({"id": sums.index}, k_mu=mu, k_sigma=tau[picks], k=("id", k))


def exactly(model, random_seed):
    """A sampler for models whose posterior is normal, which needs no compiling."""
    fit = pmm.fit_laplace(model, starts=1, random_seed=random_seed)
    return fit.sample(2000, chains=2, random_seed=random_seed)


def draws(coords, **values):
    """Arrays, or (dimension, array), as two chains of a posterior."""
    variables = {}
    for name, value in values.items():
        *dims, array = value if isinstance(value, tuple) else (value,)
        variables[name] = (
            ["chain", "draw", *dims],
            np.reshape(array, (2, -1, *np.shape(array)[1:])),
        )
    dataset = xr.Dataset(variables, coords)
    lead = {"chain": [0, 1], "draw": np.arange(dataset.sizes["draw"])}
    return from_groups({"posterior": dataset.assign_coords(lead)})


def density(model, **point):
    """The log-density of a model's variables at their own, untransformed values."""
    values = point | {x.name: model.rvs_to_values[x].eval() for x in model.observed_RVs}
    given = {x: np.asarray(values[x.name], float) for x in model.basic_RVs}
    terms = sum(pm.logp(x, given[x], warn_rvs=False).sum() for x in model.basic_RVs)
    free = {x: given[x] for x in model.free_RVs}
    return float(terms.eval(free, mode="FAST_COMPILE", on_unused_input="ignore"))
