"""Finding the posterior's modes from dispersed starts."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ...numerics.arrow import Frame
from .climbing import Climber, advance, place
from .density import Density
from .emulators import Emulators, Guess
from .structure import Structure

#: Starts go out in waves of these sizes, until each mode that matters is found three times.
_WAVES = (12, 6, 6, 12, 12)
#: The starts are tried on this many experiments first, if there are at least twice as many.
_FEW = 10
_MOST_STEPS = 30
_MOST_MODES = 12


@dataclass
class Modes:
    """Modes of the shared unknowns, best first, and other modes of single blocks."""

    frames: list[Frame]
    #: For each block that has several: their centres (modes, width) and factors (.., width, width).
    alternatives: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    #: How far below the best each dropped mode lies, in log probability.
    dropped: list[float] = field(default_factory=list)


class Search:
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
        self.runs, self.rng, self.report = emulators.runs, rng, report
        centre, scale = np.median(prior, axis=0), structure.partition.scale
        self.prior = np.clip(prior, centre - 3 * scale, centre + 3 * scale)
        self.scores = rng.choice([-1.0, 1.0], density.size)
        self.climbers: list[Climber] = []
        self._negligible = 12 + np.sqrt(density.size)

    def so_far(self) -> Modes | None:
        """The best mode yet, with its tangents installed."""
        ready = [c for c in self.climbers if hasattr(c, "frame") and np.isfinite(c.height)]
        best = max(ready, key=lambda climber: climber.mass, default=None)
        if best is None or not best.active.all():
            return None
        best.install()
        return Modes([best.frame])

    def run(self) -> Modes:
        count, sites = self.structure.count, self.density.sites
        active = np.ones(count, bool)
        if count >= 2 * _FEW and not all(site.crowded for site in sites):
            active = np.isin(np.arange(count), self.rng.choice(count, _FEW, replace=False))
        self.emulators.cover_prior(self.prior[:100])
        for wave, size in enumerate(_WAVES):
            self._climb(self._starts(size, active))
            families = self._families()
            sizes = [len(f) for f in families if f[0].mass > families[0][0].mass - 5]
            if min(sizes) >= 3 or (wave >= 2 and len(sizes) == 1):
                break
        if not active.all():
            self._extend(families)
            families = self._families()
        alternatives = self._alternatives(families)
        leaders = sorted((family[0] for family in families), key=lambda c: -c.mass)
        gaps = [leaders[0].mass - leader.mass for leader in leaders]
        kept = min(np.searchsorted(gaps, self._negligible), _MOST_MODES)
        self.leaders = leaders[:kept]
        return Modes([leader.frame for leader in self.leaders], alternatives, gaps[kept:])

    def guesses(self, modes: Modes) -> list[Guess]:
        """One for each mode of the shared unknowns, and for each further mode of the blocks."""
        local, centres = self.structure.partition.local, [(c, c.point) for c in self.leaders]
        for layer in range(max((len(own) for own, _ in modes.alternatives.values()), default=0)):
            centre = self.leaders[0].point.copy()
            for block, (own, _) in modes.alternatives.items():
                centre[local[block]] = own[layer % len(own)]
            centres.append((self.leaders[0], centre))
        count = 100 + 20 * max(site.inputs for site in self.density.sites)
        return [Guess(c.tangents, centre + c.guess(count, self.rng)) for c, centre in centres]

    def _draw(self) -> np.ndarray:
        return self.prior[self.rng.integers(len(self.prior))].copy()

    def _starts(self, count: int, active: np.ndarray) -> list[Climber]:
        """Joint draws from the prior at which every run works and the data are possible."""
        points = self.prior[6 * len(self.climbers) :][: 6 * count].reshape(count, 6, -1)
        # Where emulators stand in from the start, the best of a few draws costs no run.
        free = all(site.crowded for site in self.density.sites)
        points = np.array([max(few[: 6 if free else 1], key=self._height) for few in points])
        if not self.climbers and any(
            v is not None for v in self.density.model.rvs_to_initial_values.values()
        ):
            points[0] = self.density.start
        climbers = [Climber(self.density, self.structure, p, self.scores) for p in points]
        for climber in climbers:
            climber.restart(active)
        self._make_feasible(climbers)
        climbers = [climber for climber in climbers if np.isfinite(climber.height)]
        if not climbers and not self.climbers:
            raise self.density.sites[0].never_works()
        self.climbers += climbers
        return climbers

    def _height(self, point: np.ndarray) -> float:
        return self.density.evaluate(point).logp

    def _make_feasible(self, climbers: list[Climber]) -> None:
        local = self.structure.partition.local
        for attempt in range(40):
            truths = place(climbers, self.runs)
            stuck = [
                (c, t) for c, t in zip(climbers, truths, strict=True) if not np.isfinite(c.height)
            ]
            if not stuck or attempt == 39:
                return
            for climber, truth in stuck:
                failed = self.structure.blocks_of(truth.failed)
                working = np.flatnonzero(climber.active & ~failed)
                if failed.any() and len(working) and attempt % 5 < 4:
                    donors = self.rng.choice(working, failed.sum())
                    climber.point[local[failed]] = climber.point[local[donors]]
                else:  # a vague prior's draws overflow, so every other one comes nearer its start
                    pull = 0.7**attempt if attempt % 2 else 1.0
                    climber.point = self.density.start + pull * (self._draw() - self.density.start)
            climbers = [climber for climber, _ in stuck]

    def _climb(self, climbers: list[Climber], steps: int = _MOST_STEPS) -> None:
        for _ in range(5):
            for step in range(steps):
                if not (going := [climber for climber in climbers if not climber.done]):
                    break
                advance(going, self.runs)
                self._spare_runs(going, step)
                self.report()
            best = max(climbers, key=lambda c: c.mass, default=None)
            if best is None or best.anchored:
                return
            near = [c for c in climbers if c.mass > best.mass - max(100, abs(best.mass) / 2)]
            earlier = [c for c in self.climbers if c not in climbers and c.mass > best.mass - 20]
            if not any(site.crowded for site in self.density.sites) or self._follow(near + earlier):
                return
            for climber in near:
                climber.restart(climber.active)
            steps = 8

    def _follow(self, climbers: list[Climber]) -> bool:
        count = -(-100 // len(climbers))
        return self.emulators.follow(
            [Guess(c.tangents, c.point + c.guess(count, self.rng, 1.5)) for c in climbers]
        )

    def _spare_runs(self, going: list[Climber], step: int) -> None:
        """Stop the climbers that have joined a higher one, or have slowed down far below it."""
        peers = [c for c in self.climbers if hasattr(c, "frame")]
        for climber in going:
            higher = [c for c in peers if c.mass > climber.mass and not climber.anchored]
            gap = max((c.mass for c in higher), default=-np.inf) - climber.mass
            patience = 20 if step >= 10 else 60 if step >= 4 else np.inf
            hopeless = gap > self._negligible + patience * max(climber.gain, 1.0)
            climber.done |= hopeless or any(self._together(c, climber) for c in higher)

    def _together(self, leader: Climber, other: Climber) -> bool:
        return not self._strays(leader, other).any() and _distance(leader.frame, other.point) < 1

    def _strays(self, leader: Climber, other: Climber) -> np.ndarray:
        """The blocks in which another climber is far from a leader."""
        local = self.structure.partition.local
        lengths = np.linalg.norm(leader.frame.scores(other.point)[local], axis=1)
        return leader.active & (lengths > 2 + np.sqrt(local.shape[1]))

    def _families(self) -> list[list[Climber]]:
        """The climbers sorted by their mode of the shared unknowns, the best first."""
        families: list[list[Climber]] = []
        for climber in sorted(self.climbers, key=lambda c: -c.mass):
            for family in families:
                if _distance(family[0].frame, climber.point) < 1 or self._no_dip(
                    family[0], climber
                ):
                    family.append(climber)
                    break
            else:
                families.append([climber])
        return families

    def _no_dip(self, leader: Climber, other: Climber) -> bool:
        """Whether the density stays up halfway between two climbers that both matter."""
        if other.mass < max(c.mass for c in self.climbers) - self._negligible:
            return False
        middle = _twin(leader, (leader.point + other.point) / 2)
        place([middle], self.runs)
        return middle.height > min(leader.height, other.height) - 1

    def _extend(self, families: list[list[Climber]]) -> None:
        """Bring in the other experiments, for the modes that the few did not rule out."""
        best, local = families[0][0], self.structure.partition.local
        several = bool(self._alternatives(families))
        leaders = [f[0] for f in families if f[0].mass > best.mass - 3 * self._negligible]
        idle, self.climbers = local[~best.active], []
        for leader in leaders[:_MOST_MODES]:
            for attempt in range(8 if several and leader is best else 2 if len(leaders) < 4 else 1):
                climber = _twin(leader, leader.point.copy())
                climber.restart(np.ones(len(local), bool))
                donors = self.rng.choice(np.flatnonzero(best.active), len(idle))
                if attempt:
                    climber.point[idle] = (
                        self._draw()[idle] if several else leader.point[local[donors]]
                    )
                else:
                    climber.point[idle] = np.median(leader.point[local[best.active]], axis=0)
                self.climbers.append(climber)
        self._make_feasible(self.climbers)
        self.climbers = [climber for climber in self.climbers if np.isfinite(climber.height)]
        self._climb(self.climbers)

    def _alternatives(
        self, families: list[list[Climber]]
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Try the blocks where other climbers ended elsewhere, under the best shared unknowns.

        A block that does better there moves. One that fits about as well has several modes.
        """
        best, structure = families[0][0], self.structure
        local, tried = structure.partition.local, [best]
        grafts: list[Climber] = []
        for other in (climber for family in families for climber in family):
            strays = np.all([self._strays(known, other) for known in tried], axis=0)
            if strays.any() and len(grafts) < 4:
                graft = _twin(best, best.point.copy())
                graft.point[local[strays]] = other.point[local[strays]]
                graft.restart(strays, anchored=True)
                tried.append(other)
                grafts.append(graft)
        if grafts:
            place(grafts, self.runs)
            grafts = [graft for graft in grafts if np.isfinite(graft.height)]
            self._climb(grafts, steps=6)
        found = {block: [best] for block in range(structure.count)}
        fits = {climber: self._fits(climber) for climber in (best, *grafts)}
        for graft in grafts:
            for block in np.flatnonzero(
                graft.active & (fits[graft][0] > fits[best][0] - 10)
            ).tolist():
                if all(self._strays(known, graft)[block] for known in found[block]):
                    found[block].append(graft)
        point, alternatives = best.point.copy(), {}
        for block, own in found.items():
            top = max(own, key=lambda c: fits[c][1][block])
            point[local[block]] = top.point[local[block]]
            own = [c for c in own if fits[c][0][block] > fits[top][0][block] - 10]
            if len(own) > 1:
                alternatives[block] = (
                    np.array([c.point[local[block]] for c in own]),
                    np.array([c.frame.blocks[block] for c in own]),
                )
        if (point != best.point).any():
            better = _twin(best, point)
            place([better], self.runs)
            if np.isfinite(better.height):
                self._climb([better])
                families[0].insert(0, better)
                self.climbers.append(better)
        return alternatives

    def _fits(self, climber: Climber) -> tuple[np.ndarray, np.ndarray]:
        """For each block, the log of its mass without the population's pull, and with it."""
        climber.install()
        terms, volumes = self.density.evaluate(climber.point).terms, climber.frame.block_volumes
        data = np.where(self.density.is_prior, 0.0, terms)
        return self.structure.by_block(data) + volumes, self.structure.by_block(terms) + volumes


def _twin(climber: Climber, point: np.ndarray) -> Climber:
    twin = copy.copy(climber)
    twin.point, twin.tangents = point, dict(climber.tangents)
    twin.restart(climber.active)
    return twin


def _distance(frame: Frame, point: np.ndarray) -> float:
    """How far the shared unknowns are from a frame's centre; 1 is the edge of its bulk."""
    scores = frame.shared_scores(point)
    return float(np.linalg.norm(scores) / (1.5 + np.sqrt(len(scores))))
