"""``Fit``: the result that all methods without MCMC return."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
import pymc as pm

from .._compat import Draws, from_groups
from ..numerics.designs import Seed
from ..numerics.memory import require_memory
from ..numerics.quadrature import Quadrature, resample
from .options import require_count
from .target import Target, flatten

#: Larger deterministic variables are left to `Fit.sample`.
_SUMMARISED = 256


class Piece(Protocol):
    """An approximation of the posterior around one mode."""

    @property
    def rule(self) -> Quadrature: ...

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray: ...


class Estimate(NamedTuple):
    """A value and its estimated error."""

    value: Any
    error: Any


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A posterior and its evidence, with estimates of their errors.

    `fit_laplace`, `fit_spectral`, `fit_transport` and `fit_bridge` each return one. Errors are of
    the size of one standard error, with any measured bias included.

    Attributes
    ----------
    log_evidence, log_evidence_error : float
    mean, sd, mean_error, sd_error : mapping of str to array
        By variable, in its own units and shape. Deterministic variables are included if they
        cost no simulator run and have at most 256 elements.
    error : float
        The largest of the error of the log-evidence and the errors of the free variables' means
        and standard deviations, these in posterior standard deviations.
    modes : tuple of (float, mapping)
        The probability of each mode that was found, and the free variables' means within it.
    runs : int
        Simulator runs.
    evaluations : int
        Likelihood evaluations. A gradient counts as one more than there are unknowns.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("level"), 1.0, observed=2.0)
    ...     fit = pmm.fit_laplace(random_seed=1)
    >>> print(f"{fit.mean['level']:.3f} {fit.sd['level']:.3f} {fit.log_evidence:.3f}")
    1.000 0.707 -2.266
    >>> fit.sample(100, random_seed=1)["posterior"]["level"].shape
    (1, 100)
    """

    log_evidence: float
    log_evidence_error: float
    mean: Mapping[str, Any]
    sd: Mapping[str, Any]
    mean_error: Mapping[str, Any]
    sd_error: Mapping[str, Any]
    error: float
    runs: int
    evaluations: int
    _target: Target = field(repr=False)
    _pieces: tuple[Any, ...] = field(repr=False)
    _rule: Quadrature = field(repr=False)

    @classmethod
    def of(cls, target: Target, pieces: Sequence[Piece], rule: Quadrature) -> Self:
        """Summarise the pieces of a posterior, whose rules were joined into ``rule``."""
        shapes = target.shapes
        names = [n for n in shapes if n in target.free or math.prod(shapes[n]) <= _SUMMARISED]
        moments = {
            name: rule.moments(flatten({name: values})).reshape(4, *shapes[name])
            for name, values in target.values(rule.points, names).items()
        }
        mean, sd, mean_error, sd_error = (
            frozen({name: table[row] for name, table in moments.items()}) for row in range(4)
        )
        error = largest_error(target, rule, flatten({name: moments[name] for name in target.free}))
        return cls(
            rule.log_mass, _evidence_error(target, rule), mean, sd, mean_error, sd_error, error,
            target.runs, target.evaluations, target, tuple(pieces), rule,
        )  # fmt: skip

    @property
    def model(self) -> pm.Model:
        return self._target.model

    @property
    def observed(self) -> Mapping[str, Any]:
        """The data that the evidence refers to."""
        return frozen(self._target.observed)

    @property
    def constraint_probability(self) -> float:
        """The prior probability of the model's constraints, by which the prior was divided."""
        return math.exp(self._target.log_prior_mass)

    @property
    def covariance(self) -> pd.DataFrame:
        """The posterior covariance of the free variables' elements, labelled like ``"k[0]"``."""
        matrix = self._rule.covariance(self._target.flat_values(self._rule.points))
        return pd.DataFrame(matrix, self._target.labels, self._target.labels)

    @cached_property
    def modes(self) -> tuple[tuple[float, Mapping[str, Any]], ...]:
        def centre(rule: Quadrature) -> Mapping[str, Any]:
            return frozen(
                {n: _mean(rule, x).value for n, x in self._target.values(rule.points).items()}
            )

        rules = [piece.rule for piece in self._pieces]
        return tuple((float(p), centre(rule)) for p, rule in zip(self._shares, rules, strict=True))

    @cached_property
    def information_gain(self) -> float:
        """The Kullback-Leibler divergence of the posterior from the prior, in nats."""
        rule, rows = self._rule, np.flatnonzero(self._rule.weights)
        weights = rule.weights[rows]
        if self._target.prior_is_simulated:  # each point then costs runs
            rows, weights = (
                resample(rule.weights.clip(min=0), 1024, np.random.default_rng(0)),
                np.ones(1024),
            )
        ratios = rule.log_values[rows] - self._target.log_prior(rule.points[rows]) - rule.log_mass
        finite = np.isfinite(ratios)  # not so where a point is rounded onto a bound
        return max(float(np.average(ratios[finite], weights=weights[finite])), 0.0)

    def expectation(self, quantity: Callable[[Mapping[str, np.ndarray]], Any]) -> Estimate:
        """The posterior mean of any quantity, and its error, at no likelihood evaluation.

        Parameters
        ----------
        quantity : callable
            Takes a dict of the variables in ``mean``, each with a leading dimension of some
            thousand points, and returns an array with that leading dimension.
        """
        points = self._rule.points
        values = np.asarray(quantity(self._target.values(points, list(self.mean))), float)
        if values.shape[:1] != (len(points),):
            raise ValueError(
                f"The quantity has shape {values.shape}, but needs one row for each of the "
                f"{len(points)} points. Index variables from the end, as in k[..., 0]."
            )
        return _mean(self._rule, values)

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 1,
        var_names: Sequence[str] | None = None,
        random_seed: Seed = None,
    ) -> Draws:
        """Draw from the posterior, and return what ``pm.sample`` returns.

        Parameters
        ----------
        draws : int
            Draws per chain.
        chains : int
        var_names : sequence of str, optional
            By default all free and deterministic variables. Those that depend on a simulator
            cost one evaluation per draw.
        random_seed : int or Generator, optional
        """
        require_count(draws=draws, chains=chains)
        rng, target = np.random.default_rng(random_seed), self._target
        names = [var_names] if isinstance(var_names, str) else var_names or target.names
        elements = 6 * target.size + 2 * sum(math.prod(target.shapes.get(n, ())) for n in names)
        require_memory(draws * chains * elements, f"{draws * chains:,} draws", "Take fewer.")
        before = target.runs
        owners = rng.choice(len(self._pieces), draws * chains, p=self._shares)
        points = np.empty((len(owners), target.size))
        for owner, count in zip(*np.unique(owners, return_counts=True), strict=True):
            points[owners == owner] = self._pieces[owner].draw(int(count), rng)
        values = target.values(points, names)
        values = {name: x.reshape(chains, draws, *x.shape[1:]) for name, x in values.items()}
        posterior = target.labelled(values, "chain", "draw")
        runs = self.runs + target.runs - before
        posterior.attrs.update(log_evidence=self.log_evidence, simulator_runs=runs)
        groups = {"posterior": posterior}
        for name, data in (("observed_data", target.observed), ("constant_data", target.constants)):
            if data:
                groups[name] = target.labelled(data)
        return from_groups(groups)

    def summary(self) -> pd.DataFrame:
        """The means and standard deviations of the free variables, with their errors."""
        columns = {
            column: np.hstack([getattr(self, column)[name].ravel() for name in self._target.free])
            for column in ("mean", "sd", "mean_error", "sd_error")
        }
        return pd.DataFrame(columns, self._target.labels)

    def __repr__(self) -> str:
        modes = f", {len(self._pieces)} modes" if len(self._pieces) > 1 else ""
        return (
            f"{type(self).__name__}: log evidence {self.log_evidence:.4f} ± "
            f"{self.log_evidence_error:.2g}{modes}, {self.evaluations:,} evaluations, "
            f"{self.runs:,} simulator runs\n"
            + self.summary().to_string(float_format="{:.5g}".format, max_rows=20)
        )

    @property
    def _shares(self) -> np.ndarray:
        shares = np.exp([piece.rule.log_mass - self.log_evidence for piece in self._pieces])
        return shares / shares.sum()


def _mean(rule: Quadrature, values: np.ndarray) -> Estimate:
    estimates = rule.mean(values.reshape(len(values), -1))
    return Estimate(*(x.reshape(values.shape[1:])[()] for x in estimates))


def _evidence_error(target: Target, rule: Quadrature) -> float:
    return math.hypot(rule.log_mass_error, target.prior_error)


def largest_error(target: Target, rule: Quadrature, moments: np.ndarray) -> float:
    """`Fit.error`, from `Quadrature.moments`. With no spread and no error, a value is constant."""
    with np.errstate(all="ignore"):
        relative = np.where(moments[2:] == 0, 0.0, moments[2:] / moments[1])
    errors = np.r_[relative.ravel(), _evidence_error(target, rule)]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def frozen(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A mapping of scalars and arrays that cannot be changed."""
    arrays = {name: np.array(value) for name, value in values.items()}
    for array in arrays.values():
        array.flags.writeable = False
    return MappingProxyType({name: array[()] for name, array in arrays.items()})
