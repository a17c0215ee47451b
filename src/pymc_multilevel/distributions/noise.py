"""``Noise``: the error between a simulator's output and its measurement."""

from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from .priors import is_prior, register


class Noise:
    """Independent normal measurement error.

    Parameters
    ----------
    sigma : float, array, prior or tensor
        The standard deviation. A prior (a ``.dist()``) becomes the variable ``<output>_sigma``.
        In a template it may also be a column name or a function of the table.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> noise = pmm.Noise(sigma=pm.HalfNormal.dist(0.5))
    >>> with pm.Model() as model:
    ...     y = noise("y", pm.Normal("level"), observed=[0.9, 1.2])
    >>> model.free_RVs
    [level, y_sigma]
    """

    def __init__(self, sigma: Any) -> None:
        self.parameters = {"sigma": sigma}

    def __call__(
        self, name: str, mean: Any, *, observed: Any = None, dims: Any = None
    ) -> TensorVariable:
        """Add the likelihood of ``observed``, which has the shape of ``mean``, to the model."""
        sigma = self.parameters["sigma"]
        if is_prior(sigma):
            sigma = register(f"{name}_sigma", sigma)
        elif not isinstance(sigma, Variable) and not np.all(np.asarray(sigma) > 0):
            raise ValueError(
                f"The noise of {name!r} has sigma {np.min(sigma)}. Give a positive one, or None in "
                "place of the Noise for noise-free data."
            )
        return pm.Normal(name, mean, sigma, observed=observed, dims=dims)
