"""The rounds of an emulated job: find the modes, then sample, check and train in turn."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .chains import Chains
from .checking import Check, check
from .density import Density
from .draws import Draws, until_mixed
from .emulators import Emulators
from .runs import Runs
from .search import Modes, Search
from .structure import survey
from .tempering import Leaps, Tempering, suits_tempering

#: Chains are lengthened and thinned until every effective sample size is this share of the draws.
EFFECTIVE = 0.3
_MOST_ROUNDS = 14


class Job:
    def __init__(
        self,
        density: Density,
        shape: tuple[int, int],
        tolerance: float,
        max_runs: int | None,
        random_seed: Any,
        show: Callable[[str], None],
    ) -> None:
        self.density, self.shape, self.tolerance, self.show = density, shape, tolerance, show
        rows, groups = np.sum([(site.rows, len(site.members)) for site in density.sites], axis=0)
        limit = max_runs or min(20_000 * rows, 20_000 * groups + 1_000_000)
        self.runs = Runs(density.counts, limit, random_seed)
        self.rng = rng = np.random.default_rng(self.runs.seed)
        prior = density.draw_prior(300, rng)
        self.structure = survey(density, prior[:100], rng)
        self.emulators = Emulators(density, self.runs, tolerance, rng)
        kind = Tempering if suits_tempering(density, self.structure) else Search
        self.search = kind(density, self.structure, self.emulators, prior, rng, self.report)
        self.chains = self._chains(Modes([]))
        self.stage, self.correction = "finding modes", "none"
        #: The runs made and the error measured at the end of each round.
        self.history: list[tuple[int, Check]] = []

    def report(self, stage: str | None = None) -> None:
        self.stage = stage or self.stage
        error = f", error {self.last.error:.2g}" if self.history else ""
        self.show(f"Round {len(self.history) + 1}: {self.stage}; {self.runs.spent:,} runs{error}")

    @property
    def last(self) -> Check:
        return self.history[-1][1]

    def emulated(self) -> Draws | None:
        """Draws that pass the check, or None once it is clear that they need correcting."""
        modes, emulators = self.search.run(), self.emulators
        self.report("training")
        emulators.seed(self.search.guesses(modes))
        self.chains = chains = self._chains(modes)
        setbacks, ready = 0, False
        for turn in range(_MOST_ROUNDS):
            self.report("sampling")
            points = chains.explore(min(60 + 40 * turn, 200), jumps=False)
            if turn:
                chains.drop_negligible()
            if ready:
                draws = self.emulated_draws(EFFECTIVE)
                found = self.check(draws.flat, 40, 6)
                if found.passes(self.tolerance):
                    return draws
                setbacks, points = setbacks + 1, draws.flat
            else:
                found = self.check(points, 6 + 4 * turn, 6)
            errors = [np.inf] + [c.bulk_error for _, c in self.history]
            # Runs are spent in earnest only once the draws have stopped moving.
            settled = errors[-1] < 3 or (turn >= 1 and errors[-1] > 0.3 * errors[-2])
            self.learn(found, thorough=ready, patient=settled)
            crowded = self._grow_crowds(points, found) if settled else np.inf
            hopeful = emulators.expected_error < 0.9 * self.tolerance
            ready = settled and hopeful and crowded < self.tolerance
            stuck = turn >= 3 and errors[-1] > 0.7 * errors[-3]
            # While a check finds far more than was expected, more rounds will still help.
            known = turn >= 6 or errors[-1] < max(0.3, 2 * emulators.expected_error)
            stalled = (settled and not hopeful) or (stuck and not ready)
            beaten = found.has_failures or setbacks >= 3 or stalled
            if turn and known and beaten:
                break
        return None

    def learn(self, found: Check, thorough: bool = False, patient: bool = True) -> None:
        self.report("training")
        self.emulators.learn_from(found.variances, thorough)
        self.emulators.improve(patient)

    def _grow_crowds(self, points: np.ndarray, found: Check) -> float:
        """Check and refit shared emulators while that helps, and return their last error."""
        sites, errors = self.density.sites, [np.inf, np.inf]
        skip = [np.full(site.rows, not site.crowded) for site in sites]
        while True:
            parts = [
                v.sum() for v, site in zip(found.variances, sites, strict=True) if site.crowded
            ]
            errors.append(float(np.sqrt(sum(parts))))
            if not 0.8 * self.tolerance < errors[-1] < 0.8 * errors[-3]:
                return errors[-1]
            found = check(self.emulators, points, 40, 0, skip)
            self.emulators.improve(patient=False)

    def emulated_draws(self, share: float) -> Draws:
        chains = self.chains
        chains.run(60 if len(chains.cells) > 1 else 25, tune=True)
        spare, chains.states = chains.states[chains.count :], chains.states[: chains.count]
        draws = until_mixed(chains.run, self.shape[1], share)
        chains.states += spare
        return draws

    def check(self, points: np.ndarray, size: int, extremes: int, skip: Any = None) -> Check:
        self.report("checking")
        found = check(self.emulators, points, size, extremes, skip)
        if size > 10 and found.error < 0.9 * self.tolerance < self.tolerance < found.bound:
            found = check(self.emulators, points, 2 * size, extremes, skip)  # too close to call
        self.history.append((self.runs.spent, found))
        return found

    def best_so_far(self) -> Draws | None:
        """Draws from whatever stands in for the simulators by now, if anything does."""
        modes, self.correction = self.chains.modes, "none"
        if not (best := modes if modes.frames else self.search.so_far()):
            return None
        self.chains = self._chains(best)
        self.chains.explore(60, jumps=True)
        return self.emulated_draws(0.0)

    def _chains(self, modes: Modes) -> Chains:
        if isinstance(self.search, Tempering):
            return Leaps(self.search, modes, self.shape[0])
        return Chains(self.density, self.structure, modes, self.shape[0], self.rng)
