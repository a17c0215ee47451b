"""`PushForward`: the distribution of a simulator's output when its inputs are random."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import convert_observed_data, normalize_rng_param
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from .._compat import register_logprob
from ..forward.interpreter import evaluate
from ..forward.model import ForwardModel, as_forward
from ..numerics.density_rules import Rule
from .noise import Noise
from .priors import is_prior, register
from .push_forward_density import log_density
from .push_forward_inputs import Propagation, sort_inputs
from .push_forward_tuning import Options, tune


@dataclass(eq=False)
class Likelihood:
    """What a `PushForward` variable knows besides its parameters."""

    name: str
    propagation: Propagation
    options: Options
    model: pm.Model | None

    @functools.cached_property
    def rule(self) -> Rule:
        """Without data, the rule is chosen at prior draws, and only if a density is asked for."""
        return tune(self.name, self.propagation, self.options, None, self.model)

    def describe(self, rule: Rule | None = None) -> str:
        return (rule or self.rule).describe(self.propagation.all_labels)


class PushForwardRV(SymbolicRandomVariable):
    """Draws the inputs and runs the simulator. Its parameters are the propagation's tensors."""

    name = "push_forward"
    _print_name = ("PushForward", "\\operatorname{PushForward}")
    likelihood: Likelihood

    @classmethod
    def rv_op(
        cls, likelihood: Likelihood, *params: Any, size: Any = None, rng: Any = None
    ) -> TensorVariable:
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        inner = [x.type() for x in params]
        propagation = likelihood.propagation.with_tensors(inner)
        if rv_size_is_none(size):
            batch = (propagation.experiments,) if propagation.varying else ()
        else:
            batch = tuple(size)
        count = len(propagation.all_labels)
        next_rng, scores = pm.Normal.dist(size=(count, *(batch or (1,))), rng=rng).owner.outputs
        draws = propagation.outputs([scores[i] for i in range(count)])
        draws = draws if propagation.support else draws[..., 0]
        cores = [",".join(f"p{i}_{axis}" for axis in range(x.ndim)) for i, x in enumerate(params)]
        inputs = ",".join(["[rng]", "[size]", *(f"({core})" for core in cores)])
        op = cls(
            inputs=[rng, size, *inner],
            outputs=[next_rng, draws if batch else draws[0]],
            extended_signature=f"{inputs}->[rng],({'m' if propagation.support else ''})",
        )
        op.likelihood = likelihood
        return op(rng, size, *params)

    def rebuild_rv(self, *params: Any, **options: Any) -> TensorVariable:
        return self.rv_op(self.likelihood, *params, **options)


def logp_under(rv: TensorVariable, value: Any, rule: Rule) -> TensorVariable:
    """The log-density of a `PushForward` variable under another rule than its own."""
    propagation = rv.owner.op.likelihood.propagation.with_tensors(rv.owner.inputs[2:])
    return log_density(propagation, rule, value)


def push_forwards(model: pm.Model) -> list[TensorVariable]:
    """The variables of a model whose density is approximate."""
    return [rv for rv in model.basic_RVs if isinstance(rv.owner.op, PushForwardRV)]


@register_logprob(PushForwardRV)
def _logp(op: PushForwardRV, values: Any, rng: Any, size: Any, *params: Any, **_: Any) -> Any:
    likelihood = op.likelihood
    return log_density(likelihood.propagation.with_tensors(params), likelihood.rule, values[0])


class PushForward(pm.distributions.Continuous):
    """The distribution of a simulator's output when some of its inputs are random.

    This is the likelihood of noise-free data, and with ``noise`` that of noisy data with the
    experiments' own inputs integrated out. Given ``observed``, the simulator is run at once, a few
    hundred to a few thousand times, to check that a density exists and to choose how to compute it.

    Parameters
    ----------
    name : str
    forward : callable or ForwardModel
        The simulator. Its output for one experiment is a scalar or a vector of length m.
    inputs : dict
        By the simulator's input names. A bare ``.dist()`` is integrated out, independently for
        each key and experiment; a tuple key takes a ``pm.MvNormal.dist``. Anything else is
        conditioned on. Parameters and conditions have one value, or one per experiment.
    observed : array_like, optional
        Of shape (experiments,) or (experiments, m).
    noise : float, array, tensor, prior or Noise, optional
        The sd of independent normal measurement error; it broadcasts against ``observed``.
        A prior becomes the variable ``<name>_sigma``.
    method : {"auto", "roots", "kde"}
        ``"roots"`` solves the simulator for the observation and has no bandwidth; ``"kde"``
        smooths simulated outputs. ``"auto"`` goes by measured error.
    solve_for : str or tuple of str, optional
        The m inputs that ``"roots"`` solves for.
    points : int, optional
        The number of Sobol points. If it is given, the tolerance is not enforced.
    bandwidth : float or array of shape (m,), optional
        The sd of the kernel of ``"kde"``.
    fresh : bool
        Have ``"kde"`` draw new random points at each evaluation. The likelihood is then random
        and has no gradient; it serves as a baseline.
    tolerance : float
        The error allowed in the log-likelihood.
    **kwargs
        ``dims``, ``shape`` and the other keywords of every PyMC distribution.

    Raises
    ------
    ValueError
        If the output is constant, discrete or of deficient rank, or an observation is impossible.
    FidelityError
        If no rule reaches the tolerance.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> def stretch(load, stiffness):
    ...     return load / stiffness
    >>> with pm.Model():
    ...     mu = pm.Normal("mu")
    ...     inputs = {"load": pm.LogNormal.dist(0, 0.1), "stiffness": pm.LogNormal.dist(mu, 0.2)}
    ...     y = pmm.PushForward("y", stretch, inputs, observed=[0.8, 1.1, 0.9, 1.3])
    >>> pmm.PushForward.describe(y)
    'roots along the steepest direction, 32 Sobol points x 4 nodes, on logs'
    """

    rv_type = PushForwardRV
    rv_op = PushForwardRV.rv_op

    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> Any:
        data = None if observed is None else _as_data(name, observed)
        return super().__new__(cls, name, *args, observed=observed, _for=(name, data), **kwargs)

    @classmethod
    def dist(
        cls,
        forward: Any,
        inputs: Mapping[Any, Any],
        *,
        noise: Any = None,
        method: str = "auto",
        solve_for: Any = None,
        points: int | None = None,
        bandwidth: Any = None,
        fresh: bool = False,
        tolerance: float = 0.1,
        _for: tuple[str, np.ndarray | None] = ("PushForward", None),
        **kwargs: Any,
    ) -> TensorVariable:
        """The same distribution without a name, for ``pm.draw`` and ``pm.logp``."""
        name, data = _for
        forward = _shaped(as_forward(forward), inputs, data)
        propagation = sort_inputs(forward, inputs, _noise_sd(name, noise))
        options = Options(method, solve_for, points, bandwidth, fresh, tolerance)
        model = pm.Model.get_context(error_if_none=False)
        likelihood = Likelihood(name, propagation, options.checked(propagation), model)
        if data is not None:
            table = _by_experiment(name, data, propagation.support)
            likelihood.rule = tune(name, propagation, likelihood.options, table, model)
        return super().dist([likelihood, *propagation.tensors], **kwargs)

    @staticmethod
    def describe(variable: TensorVariable) -> str:
        """How the density of a `PushForward` variable is computed, in words."""
        return variable.owner.op.likelihood.describe()

    def support_point(rv: Any, *_: Any) -> TensorVariable:
        propagation = rv.owner.op.likelihood.propagation.with_tensors(rv.owner.inputs[2:])
        centre = propagation.outputs([np.full(1, 0.1)] * len(propagation.labels))
        centre = centre if propagation.support else centre[:, 0]
        return pt.full_like(rv, centre if propagation.varying else centre[0])


def _as_data(name: str, observed: Any) -> np.ndarray:
    data = convert_observed_data(observed)
    if isinstance(data, Variable):
        data = evaluate(data)
    data = np.ma.filled(np.ma.asarray(data, dtype=float), np.nan)
    if not data.size:
        raise ValueError(f"{name!r} has no observations. Leave `observed` out to draw from it.")
    if len(bad := np.argwhere(~np.isfinite(np.atleast_1d(data)))):
        raise ValueError(
            f"The observation {name}{bad[0].tolist()} is missing or infinite. Drop that "
            "experiment, with its conditions; it says nothing about the unknowns."
        )
    return data


def _noise_sd(name: str, noise: Any) -> Any:
    if isinstance(noise, Noise):
        if set(noise.parameters) != {"sigma"} or noise.log or noise.discrepancy is not None:
            raise ValueError(
                "PushForward integrates out independent normal noise only: give just `sigma`. For "
                "any other kind, make the error an input of the simulator, given as a `.dist()`."
            )
        noise = noise.parameters["sigma"]
    return register(f"{name}_sigma", noise) if is_prior(noise) else noise


def _shaped(forward: Any, inputs: Mapping[Any, Any], data: np.ndarray | None) -> Any:
    """Without a signature, the columns of the data are the simulator's outputs."""
    plain = isinstance(forward, ForwardModel) and not (forward.signature or forward.outputs)
    if not plain or data is None or data.ndim != 2:
        return forward
    count = max(len(forward.names), sum(np.size(key) for key in inputs))
    return forward.with_signature(f"{','.join(['()'] * count)}->({data.shape[1]})")


def _by_experiment(name: str, data: np.ndarray, support: tuple[int, ...]) -> np.ndarray:
    lead = data.ndim - len(support)
    if lead not in (0, 1) or data.shape[lead:] != support:
        raise ValueError(
            f"{name!r} has observations of shape {data.shape}, but the simulator's output has "
            f"shape {support}. Give one row per experiment."
        )
    return data.reshape(-1, *(support or (1,)))
