"""``sweep_bandwidth``: how the posterior depends on the bandwidth of a KDE likelihood."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable
from scipy.special import softmax

from .._compat import Draws
from ..distributions.push_forward import push_forwards
from ..distributions.push_forward_tuning import Options
from ..inference.given_model import given_model
from ..numerics.density_rules import Rule
from .at_draws import Sample, spread


def sweep_bandwidth(
    idata: Draws,
    model: pm.Model | None = None,
    bandwidths: Any = None,
    *,
    variable: str | None = None,
    points: int | None = None,
    draws: int = 200,
) -> pd.DataFrame:
    """The error and the posterior that a KDE likelihood would have at each of several bandwidths.

    Too wide a kernel biases the likelihood and too narrow a one makes it erratic. Nothing is
    sampled again: the draws are reweighted, and all bandwidths share the same simulator runs.

    Parameters
    ----------
    idata : InferenceData or DataTree
        Draws from the model, whichever method its `PushForward` uses.
    model : pymc.Model, optional
    bandwidths : array_like of shape (k,) or (k, outputs), optional
        The kernel's sds. By default, from 1/2 down to 1/256 of the data's sd.
    variable : str, optional
        The name of the `PushForward`, if the model has several.
    points : int, optional
        The KDE's Sobol points. By default the model's own, or 4096 if it uses roots.
    draws : int
        The number of draws to reweight.

    Returns
    -------
    DataFrame
        One row per bandwidth. ``error`` is the sd over the draws of the log-likelihood's distance
        from that of a finer version of the model's own rule, and ``scatter`` the part of it that
        comes from the choice of points. ``effective_draws`` says how far the remaining columns,
        ``<name>_mean`` and ``<name>_sd`` of each scalar variable, can be trusted.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model() as model:
    ...     x = pm.Normal.dist(pm.Normal("mu"), 1)
    ...     y = pmm.PushForward("y", lambda x: 2 * x, {"x": x}, observed=[0.3, -1.0, 2.2])
    ...     prior = pm.sample_prior_predictive(20, var_names=["mu"], random_seed=1)
    >>> prior["posterior"] = prior["prior"]  # in place of pm.sample, to keep this example short
    >>> float(pmm.sweep_bandwidth(prior, model, [2, 0.1, 1e-5], points=256)["error"].idxmin())
    0.1
    """
    model = given_model(model)
    rv = _chosen(model, variable)
    likelihood, sample = rv.owner.op.likelihood, Sample(idata, model, draws)
    own, m = likelihood.rule, likelihood.propagation.m
    if bandwidths is None:
        data = sample.evaluate([rv], [0])[0][0].reshape(-1, m)
        bandwidths = 0.5 ** np.arange(1, 9)[:, None] * data.std(axis=0)
    points = points or (own.points if own.method == "kde" else 4096)
    widths = [
        Options(points=points, bandwidth=h).checked(likelihood.propagation).bandwidth
        for h in np.atleast_1d(bandwidths)
    ]
    current, reference = sample.log_likelihoods(rv, [own, own.finer(2**10)]).T
    one, two = (
        sample.log_likelihoods(rv, [Rule("kde", points, seed, bandwidth=h) for h in widths]).T
        for seed in (0, 1)
    )
    rows = []
    for first, second in zip(one, two, strict=True):
        weights = softmax(first - current)
        row = {
            "error": spread(first - reference),
            "scatter": spread(first - second) / np.sqrt(2),
            "effective_draws": 1 / np.sum(weights**2),
        }
        for name, x in sample.values.items():
            if x.ndim == 1:
                row[f"{name}_mean"] = mean = weights @ x
                row[f"{name}_sd"] = np.sqrt(weights @ (x - mean) ** 2)
        rows.append(row)
    index = pd.Index([h[0] if m == 1 else h for h in widths], name="bandwidth", tupleize_cols=False)
    return pd.DataFrame(rows, index)


def _chosen(model: pm.Model, name: str | None) -> TensorVariable:
    variables = {rv.name: rv for rv in push_forwards(model)}
    if name is None and len(variables) == 1:
        (name,) = variables
    if name not in variables:
        raise ValueError(
            f"The model's PushForward variables are {list(variables)}. A sweep needs exactly one; "
            "choose it with `variable`."
        )
    return variables[name]
