"""Chains that the true simulator corrects, for rows on which importance weights fail."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...numerics.charts import Chart, State
from .chains import Cell, Chains
from .density import Evaluation
from .draws import Draws, named_statistics
from .runs import Runs


@dataclass
class _Walker:
    """A chain's state, with the true outputs of the rough rows there."""

    emulated: Evaluation
    true: Evaluation
    point: np.ndarray
    given: list[np.ndarray]


class Metropolis:
    """Delayed acceptance: emulators propose, and the simulator accepts for each experiment.

    Each iteration first moves everything but the rough blocks, which costs runs only if a shared
    unknown reaches the simulator, and then each rough block on its own (Christen and Fox 2005).
    """

    def __init__(
        self, chains: Chains, runs: Runs, rough: list[np.ndarray], report: Callable[[], None]
    ) -> None:
        self.chains, self.runs, self.rough, self.report = chains, runs, rough, report
        self.density, self.structure, self.rng = chains.density, chains.structure, chains.rng
        self.blocks = self.structure.blocks_of(rough)
        self.local = self.structure.partition.local
        self.whole = [replace(cell) for cell in chains.cells]
        self.partial = [self._holding_rough(cell) for cell in chains.cells]
        self.steps = np.full(len(self.blocks), 0.6)
        self.walkers: list[_Walker] = []

    def start(self, points: np.ndarray, fallback: np.ndarray) -> None:
        """Place the chains at draws, or as near them as the simulators allow, and tune."""
        starts = [state.point for state in self.chains.states[: self.chains.count]]
        for attempt in range(31):
            walkers, failures = self._walkers(starts)
            for i, (walker, failed) in enumerate(zip(walkers, failures, strict=True)):
                if any(map(np.any, failed)) or not np.isfinite(walker.true.logp):
                    other, blocks = (
                        points[self.rng.integers(len(points))],
                        self.structure.blocks_of(failed),
                    )
                    if attempt >= 29:
                        starts[i] = fallback
                    elif blocks.any() and attempt % 6 < 5:
                        starts[i] = starts[i].copy()
                        starts[i][self.local[blocks]] = other[self.local[blocks]]
                    else:
                        starts[i] = other
            if all(start is walker.point for start, walker in zip(starts, walkers, strict=True)):
                break
        self.walkers = walkers
        self.run(40, tune=True)

    def run(self, draws: int, tune: bool = False) -> Draws:
        self.runs.expect(draws * len(self.walkers) * sum(map(np.sum, self.rough)))
        rows, points, given = [], [], []
        for draw in range(draws):
            statistics = self._move_the_rest(tune)
            if self.blocks.any():
                self._move_blocks(2 / (draw + 4) if tune else 0.0)
            rows.append(
                [(*row[:-1], w.true.logp) for row, w in zip(statistics, self.walkers, strict=True)]
            )
            points.append([walker.point for walker in self.walkers])
            given.append([walker.given for walker in self.walkers])
            self.report()
        outputs = [
            np.array([[own[s] for own in row] for row in given]) for s in range(len(self.rough))
        ]
        found = Draws(np.array(points), named_statistics(np.array(rows)), outputs)
        return found.map(lambda x: x.swapaxes(0, 1))

    def _move_the_rest(self, tune: bool) -> list[tuple[float, ...]]:
        chains, proposals, rows = self.chains, [], []
        for walker in self.walkers:
            state = State(walker.point, walker.emulated.logp)
            row: tuple[float, ...] = (1.0, False, 0, -state.logp, 0.0, state.logp)
            chains.cells, chains.moving = self.whole, np.ones(len(state.point))
            if len(self.whole) > 1 and self.rng.random() < 0.3:
                state = chains.jump(state)
            elif not self.blocks.all() or len(self.structure.partition.shared):
                chains.cells, chains.moving[self.local[self.blocks]] = self.partial, 0.0
                for _ in range(2):
                    if self.rng.random() < 0.5 * bool(chains.modes.alternatives):
                        state = chains.flip(state, ~self.blocks)
                    else:
                        state, row = chains.slide(state, tune)
            proposals.append(state.point)
            rows.append(row)
        for i, (new, failed) in enumerate(zip(*self._walkers(proposals), strict=True)):
            old = self.walkers[i]
            ratio = new.true.logp - new.emulated.logp - old.true.logp + old.emulated.logp
            if not any(map(np.any, failed)) and np.log(self.rng.random()) < ratio:
                self.walkers[i] = new
        return rows

    def _move_blocks(self, gain: float) -> None:
        proposals = [self._wander(walker, gain) for walker in self.walkers]
        for i, (new, failed) in enumerate(zip(*self._walkers(proposals), strict=True)):
            old = self.walkers[i]
            change = new.true.terms - new.emulated.terms - old.true.terms + old.emulated.terms
            barred = np.where(self.structure.blocks_of(failed), -np.inf, 0.0)
            point, accepted = self.chains.accept_blocks(old.point, new.point, change, barred)
            given = [
                np.where(
                    self.structure.rows_of(accepted, s)[site.owner], new.given[s], old.given[s]
                )
                for s, site in enumerate(self.density.sites)
            ]
            self.walkers[i] = self._walker(point, given)

    def _wander(self, walker: _Walker, gain: float) -> np.ndarray:
        """A few Hamiltonian trajectories for each rough block, accepted on the emulators."""
        point, here = walker.point, walker.emulated
        factors = self.whole[self.chains.cell_of(point)].frame.blocks
        for _ in range(3):
            if self.rng.random() < 0.5 * bool(self.chains.modes.alternatives):
                point = self.chains.flip(self.chains.state(point), self.blocks).point
                here = self.density.evaluate(point)
                continue
            lengths = self.steps * self.blocks * self.rng.uniform(0.5, 1.3, len(self.blocks))
            moves = factors * lengths[:, None, None]
            first = self.rng.standard_normal(self.local.shape)
            momentum, moved, there = first, point.copy(), here
            for _ in range(5):
                momentum = momentum + np.einsum("nij,ni->nj", moves, there.gradient[self.local]) / 2
                moved[self.local] += np.clip(
                    np.einsum("nij,nj->ni", moves, momentum), -1e100, 1e100
                )
                there = self.density.evaluate(moved)
                momentum = momentum + np.einsum("nij,ni->nj", moves, there.gradient[self.local]) / 2
            kinetic = ((first**2).sum(axis=1) - (momentum**2).sum(axis=1)) / 2
            point, accepted = self.chains.accept_blocks(
                point, moved, there.terms - here.terms, kinetic
            )
            here = self.density.evaluate(point)
            self.steps *= np.exp(gain * (accepted - 0.8) * self.blocks)
        return point

    def _walkers(self, points: list[np.ndarray]) -> tuple[list[_Walker], list[list[np.ndarray]]]:
        """Walkers at new points and the rows that failed. A row that has not moved is not run."""
        sites, moved = self.density.sites, {}

        def wanted(p: int, s: int, x: np.ndarray) -> np.ndarray:
            known = self.walkers and not sites[s].downstream
            moved[p, s] = (
                (x != self.walkers[p].true.x[s]).any(axis=1) if known else np.ones(len(x), bool)
            )
            return self.rough[s] & moved[p, s]

        truths = self.density.simulate(self.runs, points, wanted, keep=False)
        for (p, s), rows in moved.items():
            if not rows.all():
                same = ~rows[sites[s].owner]
                truths[p].given[s][same] = self.walkers[p].given[s][same]
        walkers = [self._walker(point, t.given) for point, t in zip(points, truths, strict=True)]
        return walkers, [truth.failed for truth in truths]

    def _walker(self, point: np.ndarray, given: list[np.ndarray]) -> _Walker:
        return _Walker(
            self.density.evaluate(point), self.density.evaluate(point, given), point, given
        )

    def _holding_rough(self, cell: Cell) -> Cell:
        if cell.curvature is None or not self.blocks.any():
            return replace(cell)
        held = cell.curvature.frame(cell.frame.centre, 0.0, np.where(self.blocks, np.inf, 0.0))
        return replace(cell, chart=Chart.flat(held))
