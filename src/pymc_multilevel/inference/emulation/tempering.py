"""Finding and sampling the posterior of a few unknowns whose emulators are all shared.

Such emulators stand in from the start, so thousands of points cost no run. A mixture is led from
the prior to the posterior by adaptive importance sampling (Cornuet et al. 2012), which finds and
weighs the modes at once. It needs no curvature, which an integral over fixed points makes rough.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from ...numerics.arrow import Frame
from ...numerics.charts import State
from ...numerics.mixture import Mixture
from .chains import Chains
from .density import Density
from .draws import Draws
from .emulators import Emulators, Guess
from .search import Modes
from .structure import Structure

_MOST_UNKNOWNS = 12
_MOST_STAGES = 80
#: Below this share of effective proposals, half of the transitions are by NUTS.
_POOR = 0.03


def suits_tempering(density: Density, structure: Structure) -> bool:
    crowded = all(site.crowded for site in density.sites)
    return crowded and not structure.count and density.size <= _MOST_UNKNOWNS


class _Stage(NamedTuple):
    mixture: Mixture
    points: np.ndarray
    priors: np.ndarray
    likelihoods: np.ndarray


class Tempering:
    def __init__(
        self,
        density: Density,
        structure: Structure,
        emulators: Emulators,
        prior: np.ndarray,
        rng: np.random.Generator,
        report: Callable[[], None],
    ) -> None:
        self.density, self.structure, self.emulators = density, structure, emulators
        self.prior, self.rng, self.report = prior, rng, report
        self.stages: deque[_Stage] = deque(maxlen=6)
        self.mixture = Mixture.fit(prior, np.full(len(prior), 1 / len(prior)), rng)
        #: The share of the last stage's proposals that were effective.
        self.efficiency = 1.0

    def run(self) -> Modes:
        self.density.compile_terms()
        self.emulators.cover_prior(self.prior[:100])
        for _ in range(3):
            if self.emulators.follow([Guess({}, self.prior[:100])]):
                break
        power = 0.0
        for _ in range(_MOST_STAGES):
            self.propose()
            former, power = power, self._next_power(power)
            weights = self.refit(power)
            if former == 1:
                break
            # Each tenfold step narrows the inputs enough to be worth new runs.
            if former and np.floor(np.log10(former)) < np.floor(np.log10(power)):
                self.emulators.follow([Guess({}, self._resample(weights, 100))])
        return Modes([self._frame()])

    def so_far(self) -> Modes | None:
        return Modes([self._frame()]) if self.stages else None

    def guesses(self, modes: Modes) -> list[Guess]:
        return [Guess({}, self._resample(self._weights(1.0), 200))]

    def propose(self) -> np.ndarray:
        """Evaluate a stage of proposals, and return their weights under the posterior."""
        density = self.density
        points = self.mixture.draw(200 + 100 * density.size, self.rng)
        terms = np.array([density.terms_at(point) for point in points])
        sums = [terms[:, part].sum(axis=1) for part in (density.is_prior, ~density.is_prior)]
        priors, likelihoods = np.where(np.isfinite(sums), sums, -np.inf)
        if not self.stages and not np.isfinite(priors + likelihoods).any():
            raise density.sites[0].never_works()
        self.stages.append(_Stage(self.mixture, points, priors, likelihoods))
        weights = special.softmax(priors + likelihoods - self.mixture.log_density(points))
        self.efficiency = float(np.nan_to_num(1 / (weights @ weights) / len(points)))
        self.report()
        return weights

    def refit(self, power: float) -> np.ndarray:
        """Fit the mixture to the stages at a power of the likelihood; return their weights."""
        weights = self._weights(power)
        # A few points that hold all the weight would leave it no spread.
        cap = np.sort(weights)[-5 * self.density.size - 5]
        capped = np.minimum(weights, max(cap, 1e-300))
        self.mixture = Mixture.fit(self._points, capped / capped.sum(), self.rng)
        return weights

    @property
    def _points(self) -> np.ndarray:
        return np.concatenate([stage.points for stage in self.stages])

    def _weights(self, power: float | np.ndarray) -> np.ndarray:
        """Of the points of all stages, as if they had been drawn from all mixtures."""
        points, (mixtures, _, priors, likelihoods) = self._points, zip(*self.stages, strict=True)
        proposed = np.logaddexp.reduce([mixture.log_density(points) for mixture in mixtures])
        tempered = np.multiply.outer(power, np.concatenate(likelihoods))
        return special.softmax(np.concatenate(priors) + tempered - proposed, axis=-1)

    def _next_power(self, power: float) -> float:
        """The highest that leaves a good part of the points effective."""
        powers = np.geomspace(power or 1e-30, 1, 120)
        sizes = 1 / (self._weights(powers) ** 2).sum(axis=1)
        least = np.clip(20 * self.density.size, 0.3 * sizes.max(), 0.8 * sizes.max())
        return float(powers[sizes >= least][-1])

    def _resample(self, weights: np.ndarray, count: int) -> np.ndarray:
        return self.rng.choice(self._points, count, p=weights)

    def _frame(self) -> Frame:
        """About the highest point, with the shape of the mixture's largest component."""
        last, size = self.stages[-1], self.density.size
        top = last.points[np.argmax(last.priors + last.likelihoods)]
        factor = self.mixture.factors[self.mixture.shares.argmax()]
        return Frame(
            self.structure.partition, top, factor, np.empty((0, 0, size)), np.empty((0, 0, 0))
        )


class Leaps(Chains):
    """Chains that choose among a few of the mixture's draws and where they stand."""

    def __init__(self, tempering: Tempering, modes: Modes, count: int) -> None:
        super().__init__(tempering.density, tempering.structure, modes, count, tempering.rng)
        self.tempering = tempering

    def explore(self, draws: int, jumps: bool) -> np.ndarray:
        for _ in range(2):
            weights = self.tempering.propose()
            self.tempering.refit(1.0)
        stage = self.tempering.stages[-1]
        picks = self.rng.choice(len(weights), (self.count, draws), p=weights)
        self.states = [self.state(point) for point in stage.points[picks[:, 0]]]
        self.explored = Draws(
            stage.points[picks], {"lp": (stage.priors + stage.likelihoods)[picks]}
        )
        if self.tempering.efficiency < _POOR:
            return super().explore(draws, jumps)
        return self.explored.flat

    def slide(self, state: State, tune: bool) -> tuple[State, tuple[float, ...]]:
        efficiency = self.tempering.efficiency
        if efficiency < _POOR and self.rng.random() < 0.5:
            return super().slide(state, tune)
        tries = round(1 / np.clip(efficiency, 0.2, 0.5))
        # A walk frees a chain from a place that the mixture makes too little of.
        new = (self._walk if self.rng.random() < 0.2 else self._leap)(state, tries)
        return new, (float(new is not state), False, tries, -new.logp, 0.0, new.logp)

    def _walk(self, state: State, tries: int) -> State:
        factors = self.tempering.mixture.factors
        for factor in factors[self.rng.integers(len(factors), size=tries)]:
            step = factor @ self.rng.normal(0, 1.5 / np.sqrt(len(factor)), len(factor))
            trial = self.state(state.point + step)
            if np.log(self.rng.random()) < trial.logp - state.logp:
                state = trial
        return state

    def _leap(self, state: State, tries: int) -> State:
        """Iterated sampling-importance-resampling (Andrieu, Doucet and Holenstein 2010)."""
        mixture = self.tempering.mixture
        options = [state, *map(self.state, mixture.draw(tries, self.rng))]
        ratios = np.array([option.logp for option in options])
        ratios -= mixture.log_density(np.array([option.point for option in options]))
        weights = special.softmax(np.where(np.isfinite(ratios), ratios, -np.inf))
        # Proposing only the others moves more often than choosing among all (Liu 1996).
        leaving = weights[1:].sum()
        if leaving > 0:
            other = 1 + self.rng.choice(tries, p=weights[1:] / leaving)
            if self.rng.random() * (1 - weights[other]) < leaving:
                state = options[other]
        return state
