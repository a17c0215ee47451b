"""Evaluating parts of a model at some of its posterior draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.replace import clone_replace
from pytensor.tensor import TensorVariable

from .._compat import Draws
from ..distributions.push_forward import logp_under
from ..forward.interpreter import Interpreter
from ..numerics.density_rules import Rule
from ..templates.draws import posterior_of


class Sample:
    """Up to ``count`` draws of a model's free variables, spread evenly over chains and draws."""

    def __init__(self, idata: Draws, model: pm.Model, count: int) -> None:
        if count < 8:
            raise ValueError(f"`draws` is {count}. Give at least 8.")
        self.model, posterior = model, free_posterior(idata, model)
        total = posterior.sizes["chain"] * posterior.sizes["draw"]
        picks = np.linspace(0, total - 1, min(count, total)).round().astype(int)
        chain, draw = np.divmod(picks, posterior.sizes["draw"])
        #: For each free variable, an array of shape (draws, *shape).
        self.values = {rv.name: posterior[rv.name].to_numpy()[chain, draw] for rv in model.free_RVs}
        self.size = len(picks)

    def evaluate(self, graphs: Sequence[TensorVariable], draws: Any = None) -> list[list[Any]]:
        """The values of graphs of the model's variables, at all the draws or the chosen ones."""
        model = self.model
        inputs = [rv.type() for rv in model.free_RVs]
        known = dict(zip(model.free_RVs, inputs, strict=True))
        known |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        outputs = clone_replace(list(graphs), known, rebuild_strict=False)
        function = Interpreter(inputs, outputs)
        chosen = range(self.size) if draws is None else draws
        return [function(*[x[i] for x in self.values.values()]) for i in chosen]

    def log_likelihoods(
        self, rv: TensorVariable, rules: Sequence[Rule], draws: Any = None
    ) -> np.ndarray:
        """The summed log-density of a `PushForward` variable, of shape (draws, rules)."""
        graphs = [logp_under(rv, rv, rule).sum() for rule in rules]
        return np.reshape(self.evaluate(graphs, draws), (-1, len(rules)))

    def scalars(self) -> dict[str, np.ndarray]:
        """The draws of each element of each variable, under names such as ``x[3]``."""
        return {
            f"{name}{list(index) or ''}": values[:, *index].astype(float)
            for name, values in self.values.items()
            for index in np.ndindex(values.shape[1:])
        }


def free_posterior(idata: Draws, model: pm.Model) -> Any:
    """The draws of the model's free variables, which the result must hold."""
    posterior = posterior_of(idata)
    if missing := [rv.name for rv in model.free_RVs if rv.name not in posterior]:
        raise ValueError(
            f"The posterior lacks the model's variables {missing}. Pass the model that was "
            "sampled, and keep all its free variables in `var_names`."
        )
    return posterior[[rv.name for rv in model.free_RVs]]


def spread(differences: np.ndarray) -> float:
    """The sd of differences of log-likelihoods; infinite if either of two was zero somewhere."""
    return float(np.std(differences, ddof=1)) if np.isfinite(differences).all() else np.inf
