"""Which models have an evidence that can be computed, and the method to use for the others."""

import numpy as np
import pymc as pm
from pymc.logprob.transforms import CircularTransform
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType
from scipy.special import gammaln

from .._compat import PYMC_6
from ..distributions.push_forward_ops import FreshScores
from ..forward.interpreter import evaluate

#: The positions of n and eta among the inputs of PyMC's LKJ distributions.
_LKJ = {"_LKJCholeskyCovRV": slice(1, 3), "LKJCorrRV": slice(2, 4)}


def refuse_unsuitable(model: pm.Model, method: str) -> None:
    if not model.free_RVs:
        raise ValueError("The model has no unknowns. Its evidence is its likelihood, model.logp().")
    for rv in model.free_RVs:
        if not rv.dtype.startswith("float"):
            raise ValueError(
                f"{rv.name} is discrete, and {method} needs continuous unknowns. Use pm.sample, "
                "or pm.sample_smc for the evidence; or sum it out, as pm.Mixture does."
            )
        if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat | pm.ICAR):
            raise ValueError(
                f"{rv.name} has an improper prior, so the model has no evidence. Give it a proper "
                "prior, or use pm.sample."
            )
        if isinstance(model.rvs_to_transforms[rv], CircularTransform):
            raise ValueError(
                f"{rv.name} is an angle, and {method} cannot integrate around a circle. Use "
                "pm.sample, or pm.sample_smc for the evidence."
            )


def refuse_random(logp: TensorVariable, method: str) -> None:
    for x in ancestors([logp]):
        if isinstance(x.type, RandomType) or (x.owner and isinstance(x.owner.op, FreshScores)):
            raise ValueError(
                "The likelihood is random (pm.Simulator, pm.Minibatch or fresh=True), and "
                f"{method} needs the same value each time. Use pm.sample_smc."
            )


def log_prior_excess(model: pm.Model) -> float:
    """PyMC 5 multiplies an LKJ density by its normalising constant where it should divide."""
    excess = 0.0
    for rv in model.free_RVs:
        if not PYMC_6 and (place := _LKJ.get(type(rv.owner.op).__name__)):
            n, eta = (evaluate(x).item() for x in rv.owner.inputs[place])
            k, top = np.arange(1, n), eta + (n - 1) / 2
            excess += 2 * (k / 2 * np.log(np.pi) + gammaln(top - k / 2) - gammaln(top)).sum()
    return excess
