"""The differences between PyMC 5 (ArviZ 0) and PyMC 6 (ArviZ 1), and their private names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.logprob.abstract import _logprob
from pytensor.graph.replace import _vectorize_node

PYMC_6 = int(pm.__version__.split(".")[0]) >= 6

#: What ``pm.sample`` returns: ``arviz.InferenceData`` or ``xarray.DataTree``.
Draws = Any

#: Registers how an Op takes batched inputs. PyTensor has no public name for this.
register_vectorization = _vectorize_node.register
#: Registers the log-density of an Op, as PyMC's guide to new distributions does.
register_logprob = _logprob.register


def from_groups(groups: Mapping[str, xr.Dataset]) -> Draws:
    """Gather datasets into what ``pm.sample`` returns."""
    if PYMC_6:
        return xr.DataTree.from_dict(dict(groups))
    import arviz as az  # not at the top: it takes a second, and PyMC 6 puts it off too

    return az.InferenceData(**groups)


def group(idata: Draws, name: str = "posterior") -> xr.Dataset:
    """Return one group of a result as a dataset."""
    return idata[name].to_dataset() if PYMC_6 else idata[name]


def labelled(values: Mapping[str, Any], model: pm.Model, leading: tuple[str, ...]) -> xr.Dataset:
    """Arrays as a dataset with the model's dimensions and labels, after some leading ones."""
    variables = {}
    for name, value in values.items():
        count = np.ndim(value) - len(leading)
        named = (*model.named_vars_to_dims.get(name, ()), *[None] * count)[:count]
        dims = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(named)]
        variables[name] = ([*leading, *dims], value)
    dataset = xr.Dataset(variables)
    labels = {dim: model.coords.get(dim) or range(size) for dim, size in dataset.sizes.items()}
    return dataset.assign_coords(
        {dim: pd.Index(own, tupleize_cols=False) for dim, own in labels.items()}
    )


def smooth_weights(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Pareto-smooth finite log importance weights; return them normalised, with Pareto k."""
    if PYMC_6:
        from arviz_stats.base import array_stats

        smoothed, k = array_stats.psislw(-log_weights)  # it negates its input
    else:
        import arviz as az

        smoothed, k = az.psislw(log_weights.copy())
    return np.asarray(smoothed), float(k)


def inlined(node: Any) -> list[Any]:
    """The outputs of an ``OpFromGraph`` node, with its inner graph in its place."""
    if PYMC_6:
        from pytensor.compile.rewriting import inline_ofg_node
    else:
        from pytensor.tensor.rewriting.ofg import inline_ofg_node
    return inline_ofg_node(node)
