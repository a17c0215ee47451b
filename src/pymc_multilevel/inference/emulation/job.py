"""``sample_emulated``: find the modes, emulate them, sample, check, and correct if need be."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from scipy.sparse.csgraph import connected_components

from ... import _compat
from ...errors import FidelityError
from .chains import Chains, Draws, until_mixed
from .checking import Check, check
from .correction import Metropolis, reweight
from .density import Density
from .emulators import Emulators
from .results import gather
from .runs import OutOfRuns, Runs
from .search import Modes, Search
from .structure import survey

_log = logging.getLogger("pymc_multilevel")

#: Chains are lengthened and thinned until every effective sample size is this share of the draws.
_EFFECTIVE = 0.3
_MOST_ROUNDS = 14


def sample_emulated(
    draws: int = 1000,
    *,
    chains: int = 4,
    model: pm.Model | None = None,
    tolerance: float = 0.1,
    max_runs: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> _compat.Draws:
    """Sample a posterior through emulators of its simulators, and check it with fresh runs.

    Parameters
    ----------
    draws, chains : int
        The size of the result. Chains are thinned until the effective sample size of every
        unknown is at least a quarter of ``draws * chains``.
    model : pymc.Model, optional
        Any model with continuous unknowns that calls a `ForwardModel`.
    tolerance : float
        The largest standard deviation of log(true density / emulated density) over the draws.
        Posterior means are off by at most about this many posterior standard deviations.
    max_runs : int, optional
        The most runs, of all simulators, that this call may make. By default 20,000 for each
        experiment, and at most a million more than 20,000 for each emulator.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    InferenceData or DataTree
        As from ``pm.sample``, with the groups ``log_likelihood`` and ``posterior_predictive``.
        ``["posterior"].attrs`` holds ``simulator_runs``, ``simulator_failures``,
        ``emulation_error`` and its bound, and their history by round.

    Raises
    ------
    FidelityError
        If the runs end first, or the chains do not mix; ``.result`` is the best result so far.
        Another call with the same seed, or with none, reuses the runs made.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_multilevel as pmm
    >>> decay = pmm.ForwardModel(lambda rate, t: np.exp(-rate * t), "(),(t)->(t)")
    >>> with pm.Model():
    ...     level = decay(pm.LogNormal("rate"), [1.0, 2.0])
    ...     y = pm.Normal("y", level, 0.01, observed=[0.6, 0.37])
    ...     idata = pmm.sample_emulated(200, random_seed=1, progressbar=False)
    >>> round(float(idata["posterior"]["rate"].mean()), 1), decay.runs < 500
    (0.5, True)
    """
    for name, value, least in [
        ("draws", draws, 20),
        ("chains", chains, 1),
        ("max_runs", max_runs, 1),
    ]:
        if value is not None and not (np.ndim(value) == 0 and np.isreal(value) and value >= least):
            raise ValueError(f"`{name}` is {value!r}. Give a whole number of at least {least}.")
    if not tolerance > 0:
        raise ValueError(f"`tolerance` is {tolerance!r}. Give a positive number, such as 0.1.")
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True), disable=not progressbar)
    with np.errstate(all="ignore"), progress:
        task = progress.add_task("Compiling")
        job = Job(
            Density(pm.modelcontext(model)),
            (int(chains), int(draws)),
            tolerance,
            max_runs,
            random_seed,
            lambda text: progress.update(task, description=text),
        )
        return job.run()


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
        self.runs = Runs((site.simulator for site in density.sites), limit, random_seed)
        self.rng = rng = np.random.default_rng(self.runs.seed)
        prior = density.draw_prior(100, rng)
        self.structure = survey(density, prior, rng)
        self.emulators = Emulators(density, self.runs, tolerance, rng)
        self.search = Search(
            density, self.structure, self.emulators, self.runs, prior, rng, self.report
        )
        self.chains: Chains | None = None
        self.stage, self.correction = "finding modes", "none"
        #: The runs made and the error measured at the end of each round.
        self.history: list[tuple[int, Check]] = []

    def report(self, stage: str | None = None) -> None:
        self.stage = stage or self.stage
        error = f", error {self.history[-1][1].error:.2g}" if self.history else ""
        self.show(f"Round {len(self.history) + 1}: {self.stage}; {self.runs.spent:,} runs{error}")

    def run(self) -> _compat.Draws:
        try:
            draws = self._sample()
        except OutOfRuns as needed:
            error = (
                f"The error is {self.history[-1][1].error:.2g}"
                if self.history
                else "Nothing is checked yet"
            )
            raise FidelityError(
                f"max_runs={self.runs.limit:,} ended while {self.stage}, which needs at least "
                f"{needed.args[0]:,}. {error}, and the tolerance is {self.tolerance}. Call again "
                "with a larger max_runs; the runs made are reused.",
                self._best_so_far(),
            ) from None
        assert self.chains is not None
        result, ratio = self._result(draws), draws.mixing()[1]
        if self.history[-1][1].bound > self.tolerance:
            raise FidelityError(
                f"The error stays at {self.history[-1][1].error:.2g}, above the tolerance of "
                f"{self.tolerance}. Use pm.sample, or raise the tolerance.",
                result,
            )
        if connected_components(self.chains.crossings, directed=False)[0] > 1:
            raise FidelityError(
                "The posterior has several modes, and no jump between some was accepted, so their "
                "weights are unknown. Rule out all but one through the priors, or use pm.sample_smc.",
                result,
            )
        if ratio > 1.05 + 20 / len(draws.flat):
            raise FidelityError(
                f"The chains did not mix (R-hat {ratio:.2f}). Reparameterise the model, or give "
                "the unknowns that the data do not determine narrower priors.",
                result,
            )
        self.runs.finish()
        self._mention(draws)
        self.show(
            f"Done in {len(self.history)} rounds: {self.runs.spent:,} runs, error {self.history[-1][1].error:.2g}"
        )
        return result

    def _sample(self) -> Draws:
        modes, emulators = self.search.run(), self.emulators
        self.report("training")
        emulators.seed(self.search.guesses(modes))
        self.chains = chains = Chains(self.density, self.structure, modes, self.shape[0], self.rng)
        setbacks, ready = 0, False
        for turn in range(_MOST_ROUNDS):
            self.report("sampling")
            points = chains.explore(min(60 + 40 * turn, 200), jumps=False)
            if turn:
                chains.drop_negligible()
            if ready:
                draws = self._emulated_draws(_EFFECTIVE)
                found = self._check(draws.flat, 40, 6)
                if found.passes(self.tolerance):
                    return draws
                setbacks, points = setbacks + 1, draws.flat
            else:
                found = self._check(points, 6 + 4 * turn, 6)
            errors = [np.inf] + [c.error for _, c in self.history]
            settled = errors[-1] < 3 or (turn >= 1 and errors[-1] > 0.3 * errors[-2])
            self.report("training")
            emulators.learn_from(found.variances, thorough=ready)
            emulators.improve(patient=settled)
            crowded = sum(
                v.sum()
                for v, s in zip(found.variances, self.density.sites, strict=True)
                if s.crowded
            )
            hopeful = emulators.expected_error < 0.9 * self.tolerance
            ready = settled and hopeful and crowded < (2 * self.tolerance) ** 2
            stuck = turn >= 3 and errors[-1] > 0.7 * errors[-3]
            known = turn >= 6 or errors[-1] < max(1, 3 * emulators.expected_error)
            if (
                known
                and turn
                and (found.has_failures or setbacks >= 3 or not hopeful or (stuck and not ready))
            ):
                break
        return self._corrected(found)

    def _emulated_draws(self, share: float) -> Draws:
        chains = self.chains
        assert chains is not None
        chains.run(60 if len(chains.cells) > 1 else 25, tune=True)
        spare, chains.states = chains.states[chains.count :], chains.states[: chains.count]
        draws = until_mixed(chains.run, self.shape[1], share)
        chains.states += spare
        return draws

    def _check(self, points: np.ndarray, size: int, extremes: int, skip: Any = None) -> Check:
        self.report("checking")
        found = check(self.emulators, points, size, extremes, skip)
        if size > 10 and found.error < 0.9 * self.tolerance < self.tolerance < found.bound:
            found = check(self.emulators, points, 2 * size, extremes, skip)  # too close to call
        self.history.append((self.runs.spent, found))
        return found

    def _corrected(self, found: Check) -> Draws:
        """Draws for which the rough rows are run, and the others pass the check."""
        chains, rough = self.chains, [np.zeros(site.rows, bool) for site in self.density.sites]
        assert chains is not None
        for _ in range(3):
            if found.efficiency < 0.5:
                break
            self.report("sampling")
            draws = self._emulated_draws(_EFFECTIVE * 1.2 / found.efficiency)
            found = self._check(draws.flat, 40, 10)
            if found.efficiency > 0.6:
                rough = self._all_rough(draws.flat, found, rough)
                self.report("correcting with the simulator")
                self.correction = "importance" if any(map(np.any, rough)) else "none"
                self.runs.expect(len(draws.flat) * sum(map(np.sum, rough)))
                if corrected := reweight(self.density, self.runs, draws, rough, self.rng):
                    return corrected
                break
            self.emulators.learn_from(found.variances, thorough=False)
            self.emulators.improve(patient=True)
            found = self._check(chains.explore(150, jumps=True), 20, 6)
        points, cells = chains.explore(150, jumps=True), chains.cells
        found = self._check(points, 40, 10)
        for _ in range(3):
            rough = self._all_rough(points, found, rough)
            self.report("correcting with the simulator")
            self.correction = "metropolis"
            metropolis = Metropolis(chains, self.runs, rough, self.report)
            metropolis.start(points, self.search.leaders[0].point)
            draws = until_mixed(metropolis.run, self.shape[1], _EFFECTIVE)
            chains.cells, chains.moving, points = cells, np.ones(self.density.size), draws.flat
            if (found := self._check(points, 40, 6, skip=rough)).passes(self.tolerance):
                break
        return draws

    def _all_rough(
        self, points: np.ndarray, found: Check, rough: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Set rows aside as rough until the others pass a fresh check."""
        for _ in range(5):
            rough = self._rough(found, rough)
            if (found := self._check(points, 40, 10, skip=rough)).passes(self.tolerance):
                return rough
        return self._all_rough(points, found, [np.ones_like(flags) for flags in rough])

    def _rough(self, found: Check, rough: list[np.ndarray]) -> list[np.ndarray]:
        """Add the rows near failures, and the worst, until the others are well within tolerance."""
        variances = np.sort(np.nan_to_num(np.concatenate(found.variances), nan=np.inf))
        # Errors that move together add up to more than their variances do.
        together = max(1.0, min(found.error**2 / (variances.sum() + 1e-300), 1e6))
        fine = variances[together * np.cumsum(variances) <= (0.35 * self.tolerance) ** 2]
        limit = fine.max(initial=0.0)
        return [
            old | (~(own <= limit) | fragile)[site.groups]
            for site, old, own, fragile in zip(
                self.density.sites, rough, found.variances, found.fragile, strict=True
            )
        ]

    def _best_so_far(self) -> _compat.Draws:
        """Draws from whatever stands in for the simulators by now, if anything does."""
        if self.chains is None:
            if (best := self.search.best) is None or not best.active.all():
                return None
            best.install()
            modes = Modes([best.frame])
            self.chains = Chains(self.density, self.structure, modes, self.shape[0], self.rng)
        self.chains.moving, self.correction = np.ones(self.density.size), "none"
        self.chains.cells = [
            type(cell)(frame)
            for cell, frame in zip(self.chains.cells, self.chains.modes.frames, strict=True)
        ]
        self.chains.explore(60, jumps=True)
        return self._result(self._emulated_draws(0.0))

    def _result(self, draws: Draws) -> _compat.Draws:
        assert self.chains is not None
        last = self.history[-1][1] if self.history else None
        attrs = {
            "inference_library": "pymc_multilevel",
            "simulator_runs": self.runs.spent,
            "simulator_failures": self.runs.failures,
            "emulation_error": float(last.error) if last else np.inf,
            "emulation_error_bound": float(last.bound) if last else np.inf,
            "emulation_tolerance": self.tolerance,
            "runs_by_round": np.array([runs for runs, _ in self.history], dtype=int),
            "error_by_round": np.array([found.error for _, found in self.history], dtype=float),
            "correction": self.correction,
            "modes": len(self.chains.cells),
            "modes_dropped": len(self.chains.modes.dropped),
        }
        self.report("gathering the results")
        return gather(self.density, draws, attrs, self.rng)

    def _mention(self, draws: Draws) -> None:
        assert self.chains is not None
        if dropped := self.chains.modes.dropped:
            _log.warning(
                "%d other local mode(s) were dropped as negligible; the highest is about %.0f log "
                "units below the best.",
                len(dropped),
                min(dropped),
            )
        if (share := draws.statistics["diverging"].mean()) > 0.01:
            _log.warning(
                "%.0f%% of the transitions diverged. At a bound that is harmless; otherwise, "
                "reparameterise the model.",
                100 * share,
            )
