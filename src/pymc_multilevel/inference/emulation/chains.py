"""Markov chains on the emulated posterior: NUTS within a mode, and jumps between modes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...numerics.arrow import Curvature, Frame
from ...numerics.charts import Chart, State
from ...numerics.nuts import Statistics, transition
from .density import Density
from .draws import Draws, named_statistics
from .moves import Funnel, differential_moves
from .search import Modes
from .structure import Structure

#: What NUTS aims to accept, alone and with sweeps of random walks that reach where it does not.
_ACCEPTANCE, _ACCEPTANCE_WITH_SWEEPS = 0.85, 0.65
_SWEEPS = 28


@dataclass
class Cell:
    """The part of the space nearest to one mode, and how to move within it."""

    chart: Chart
    curvature: Curvature | None = None
    step: float = 0.3
    funnel: Funnel | None = None
    #: The blocks of earlier draws, and how many of their differences to try between transitions.
    archive: np.ndarray | None = None
    sweeps: int = 0

    @property
    def frame(self) -> Frame:
        return self.chart.frame


class Chains:
    def __init__(
        self,
        density: Density,
        structure: Structure,
        modes: Modes,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self.density, self.structure, self.modes, self.rng = density, structure, modes, rng
        self.cells = [Cell(Chart.flat(frame)) for frame in modes.frames]
        self.count = count
        self.states: list[State] = []
        #: Jumps accepted between each pair of cells.
        self.crossings = np.zeros((len(self.cells),) * 2, int)
        self.moving = np.ones(density.size)
        self._tuned = 0

    @property
    def helped(self) -> bool:
        """Whether other moves take over in the necks and at the walls where NUTS diverges."""
        return all(cell.funnel or cell.sweeps for cell in self.cells)

    def cell_of(self, point: np.ndarray) -> int:
        if len(self.cells) == 1:
            return 0
        return int(np.argmin([np.sum(c.frame.shared_scores(point) ** 2) for c in self.cells]))

    def state(self, point: np.ndarray) -> State:
        return State(point, float(self.density.terms_at(point).sum()))

    def scatter(self) -> None:
        """Start the chains afresh, some in each mode."""
        self.states, local = [], self.structure.partition.local
        for chain in range(max(self.count, len(self.cells), 4)):
            frame = self.modes.frames[chain % len(self.cells)]
            centre = frame.centre.copy()
            for block, (centres, _) in self.modes.alternatives.items():
                if chain >= len(self.cells):
                    centre[local[block]] = centres[chain % len(centres)]
            shift = frame.push(self.rng.normal(size=len(centre)))
            trials = (centre + part * shift for part in (0.7, 0.2, 0.02))
            usable = (x for x in trials if np.isfinite(np.hstack(self.density(x))).all())
            self.states.append(self.state(next(usable, frame.centre)))

    def explore(self, draws: int, jumps: bool) -> np.ndarray:
        """Adapt to the emulators as they now are, and return some points (points, unknowns)."""
        self.states = [self.state(state.point) for state in self.states]
        if not self.states or not all(np.isfinite(state.logp) for state in self.states):
            self.scatter()
        self._adapt(self.run(25, tune=True, jumps=False, skip=10))
        found = self.run(draws, tune=True, jumps=jumps)
        self._adapt(found)
        self.explored = found
        return found.flat

    def drop_negligible(self) -> None:
        """Forget the modes that the chains left, or found to be far below the best."""
        cells = np.array([self.cell_of(point) for point in self.explored.flat])
        logp, masses = self.explored.statistics["lp"].ravel(), np.full(len(self.cells), -np.inf)
        for i, cell in enumerate(self.cells):
            if (cells == i).sum() >= 10:
                masses[i] = logp[cells == i].mean() + cell.frame.log_volume
        gaps = masses.max() - masses
        keep = gaps < 10 + np.sqrt(self.density.size) / 2
        if not keep.all():
            self.modes.dropped += gaps[~keep & np.isfinite(gaps)].tolist()
            staying = [state for state in self.states if keep[self.cell_of(state.point)]]
            self.states = [staying[i % len(staying)] for i in range(len(self.states))]
            self.cells = [cell for cell, kept in zip(self.cells, keep, strict=True) if kept]
            self.modes.frames = [f for f, kept in zip(self.modes.frames, keep, strict=True) if kept]
            self.crossings = self.crossings[np.ix_(keep, keep)]

    def run(self, draws: int, tune: bool = False, jumps: bool = True, skip: int = 0) -> Draws:
        """Advance every chain. While tuning, the step sizes adapt."""
        points = np.empty((len(self.states), draws, self.density.size))
        rows = np.empty((len(self.states), draws, len(Statistics._fields) + 2))
        self._tuned = 0
        for draw in range(draws):
            for chain, state in enumerate(self.states):
                state = self.flip(self.jump(state)) if jumps else self.flip(state)
                state, row = self.slide(self.shuffle(self.rescale(state)), tune)
                self.states[chain], points[chain, draw], rows[chain, draw] = state, state.point, row
        return Draws(points, named_statistics(rows)).map(lambda x: x[:, skip:])

    def slide(self, state: State, tune: bool) -> tuple[State, tuple[float, ...]]:
        """A NUTS transition with the metric of the state's cell."""
        cell = self.cells[index := self.cell_of(state.point)]
        momentum = self.rng.standard_normal(len(self.moving)) * self.moving
        chart, position = cell.chart.around(state.point)
        # With one step size, some trajectories would return to their start or its mirror image.
        step = cell.step * self.rng.uniform(0.8, 1.2)
        new, found = transition(chart.reader(self.density), position, momentum, step, self.rng)
        if tune:
            self._tuned += 1
            gain = 2.5 * len(self.cells) ** 0.5 / (self._tuned + 3) ** 0.7
            aim = _ACCEPTANCE_WITH_SWEEPS if cell.sweeps else _ACCEPTANCE
            cell.step = max(cell.step * np.exp(gain * (found.acceptance_rate - aim)), 0.02)
        elif self.cell_of(new.point) != index:  # the way back would use another metric
            new = state
        return new, (*found, cell.step, new.logp)

    def jump(self, state: State) -> State:
        """Propose the point that has the same scores in another mode's frame."""
        if len(self.cells) == 1:
            return state
        here = self.cell_of(state.point)
        there = (here + self.rng.integers(1, len(self.cells))) % len(self.cells)
        old, new = self.cells[here].frame, self.cells[there].frame
        # Mirror images, the commonest kind of twin modes, need the scores' signs turned.
        scores = old.scores(state.point) * self.rng.choice([-1.0, 1.0])
        proposal = self.state(new.centre + new.push(scores))
        ratio = proposal.logp - state.logp + new.log_volume - old.log_volume
        if np.log(self.rng.random()) < ratio and self.cell_of(proposal.point) == there:
            self.crossings[here, there] += 1
            return proposal
        return state

    def rescale(self, state: State) -> State:
        """Propose another spread for a population."""
        if not (funnel := self.cells[here := self.cell_of(state.point)].funnel):
            return state
        point, log_jacobian = funnel.propose(state.point, self.rng)
        proposal = self.state(point)
        accepted = np.log(self.rng.random()) < proposal.logp - state.logp + log_jacobian
        return proposal if accepted and self.cell_of(point) == here else state

    def shuffle(self, state: State) -> State:
        """Random walks of the blocks, each accepted on its own."""
        cell, local = self.cells[self.cell_of(state.point)], self.structure.partition.local
        if cell.archive is None or not cell.sweeps:
            return state
        point, terms = state.point, self.density.terms_at(state.point)
        for step in differential_moves(cell.archive, cell.sweeps, self.rng):
            moved = point.copy()
            moved[local] += step
            there = self.density.terms_at(moved)
            point, accepted = self.accept_blocks(point, moved, there - terms, 0.0)
            terms = np.where(np.append(accepted, False)[self.structure.term_blocks], there, terms)
        return State(point, float(terms.sum()))

    def flip(self, state: State, allowed: np.ndarray | None = None) -> State:
        """Propose that blocks with several modes move between two of them, each on its own."""
        if not self.modes.alternatives:
            return state
        local, point = self.structure.partition.local, state.point.copy()
        volumes = np.zeros(self.structure.count)
        for block, (centres, factors) in self.modes.alternatives.items():
            if allowed is None or allowed[block]:
                a, b = self.rng.permutation(len(centres))[:2]
                stretch = factors[b] @ np.linalg.inv(factors[a]) * self.rng.choice([-1.0, 1.0])
                point[local[block]] = centres[b] + stretch @ (point[local[block]] - centres[a])
                volumes[block] = np.linalg.slogdet(stretch)[1]
        change = self.density.terms_at(point) - self.density.terms_at(state.point)
        return self.state(self.accept_blocks(state.point, point, change, volumes)[0])

    def accept_blocks(
        self, old: np.ndarray, new: np.ndarray, change: np.ndarray, extra: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Metropolis for each block, given the change in the terms and more for each block."""
        structure, point = self.structure, old.copy()
        accepted = np.log(self.rng.random(structure.count)) < structure.by_block(change) + extra
        # A term thought to be of no block has changed, so the blocks are not independent here.
        accepted &= not np.any(np.abs(change[structure.term_blocks < 0]) > 1e-9)
        point[structure.partition.local[accepted]] = new[structure.partition.local[accepted]]
        return point, accepted

    def _adapt(self, draws: Draws) -> None:
        """Give each cell the mean curvature of its draws, corrected by their spread."""
        points, partition = draws.flat, self.structure.partition
        cells = np.array([self.cell_of(point) for point in points])
        for i, cell in enumerate(self.cells):
            if len(own := self.rng.permutation(points[cells == i])) < 10:
                continue
            some = own[: int(np.clip(400 // (len(partition.shared) + 5), 2, 16))]
            cell.curvature = Curvature.measure(lambda p: self.density(p)[1], some, partition)
            chart = Chart.measure(self.density, cell.curvature.frame(own.mean(axis=0)))
            chart = chart.trimmed(self.density, own[:300])
            chart.taper[several := list(self.modes.alternatives)] = 0.0
            positions, read = (
                np.array(list(map(chart.locate, own[:300]))),
                chart.reader(self.density),
            )
            forces = np.array([read(position)[1] for position in positions])
            # The geometric mean of two estimates of scale, as in nutpie.
            factors = np.sqrt(positions.std(axis=0) / forces.std(axis=0))
            factors[partition.local[several]] = 1.0
            cell.chart = chart.stretched(np.clip(np.nan_to_num(factors, nan=1.0), 0.02, 50))
            cell.funnel = Funnel.measure(self.density, cell.frame, some)
            cell.archive = own[:, partition.local]
            # A normal posterior allows a pace of about 1.4. Walls in a few blocks hold up all.
            pace = cell.step * self.density.size**0.25
            walled = partition.local.size and pace < (1.1 if cell.sweeps else 0.55)
            cell.sweeps = _SWEEPS if walled else 0
