"""Levenberg-Marquardt ascents from many starts in step, on tangents to the simulators.

A hierarchical density has no useful peak: it grows without end as a population's spread shrinks.
So the height of a point is the mean log-density at two probes, one standard deviation to either
side of it, and the ascent ends in the bulk of a mode.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from ...numerics.arrow import Curvature, Frame
from ...numerics.patches import unbend
from .density import Density, Truth
from .runs import Runs
from .sites import Site, StandIn
from .structure import Structure

_LONGEST_STEP = 1.5  # in units of the prior's spread


@dataclass(frozen=True)
class Tangents:
    """Each row's outputs as a linear function of its inputs, logged where they are positive."""

    site: Site
    u: np.ndarray
    y: np.ndarray
    slope: np.ndarray
    #: How far each row has moved since its slopes were measured, in units of the site's scale.
    travel: np.ndarray

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        site = self.site
        shift = (unbend(x, site.positive) - self.u)[site.owner]
        stretch = np.where(site.positive, x, 1.0)[site.owner]
        return self.y + np.einsum("oi,oi->o", self.slope, shift), self.slope / stretch

    def moved(self, x: np.ndarray, y: np.ndarray) -> "Tangents":
        """The tangents at new inputs, with Broyden's update for the rows that were run there."""
        site, predicted = self.site, self(x)[0]
        y, u = np.where(np.isnan(y), predicted, y), unbend(x, site.positive)
        shift = (u - self.u) / site.scale
        length = np.linalg.norm(shift, axis=1)
        direction = shift / site.scale / np.maximum(length, 1e-3)[:, None] ** 2
        slope = self.slope + (y - predicted)[:, None] * direction[site.owner]
        surprised = site.by_row((y - predicted) ** 2) > 0.1 * site.by_row((y - self.y) ** 2)
        return Tangents(site, u, y, slope, self.travel + length * np.where(surprised, 20, 1))


class Climber:
    """One ascent. ``active`` flags the blocks that take part; ``anchored`` fixes the rest too."""

    def __init__(
        self, density: Density, structure: Structure, point: np.ndarray, scores: np.ndarray
    ) -> None:
        self.density, self.structure, self.point, self.scores = density, structure, point, scores
        self.tangents: dict[int, Tangents] = {}
        self.offset = np.zeros(len(point))
        self.frame: Frame
        self.restart(np.ones(structure.count, bool))

    def restart(self, active: np.ndarray, anchored: bool = False) -> None:
        self.active, self.anchored = active, anchored
        self.weights = np.append(active, True)[self.structure.term_blocks].astype(float)
        self.damping, self.block_damping = 1e-2, np.where(active, 1e-2, np.inf)
        self.height, self.gain, self.done = -np.inf, np.inf, False
        self._last_mass = -np.inf

    def rows(self, s: int) -> np.ndarray:
        """The rows of a site that are run as the climber moves."""
        rows = self.structure.rows_of(self.active, s, not self.anchored)
        return rows & (not self.density.sites[s].crowded)

    @property
    def mass(self) -> float:
        """The log of the mode's probability, up to a constant and a few units of error."""
        idle = self.frame.block_volumes[~self.active].sum()
        return self.height + self.frame.log_volume - idle

    def install(self, tangents: Mapping[int, StandIn] | None = None) -> None:
        self.density.install(tangents or self.tangents)

    def guess(self, count: int, rng: np.random.Generator, width: float = 1.0) -> np.ndarray:
        """Displacements (count, unknowns) within its mode, going by the curvature."""
        return width * np.array(
            [self.frame.push(z) for z in rng.normal(size=(count, len(self.point)))]
        )

    def probe(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The height of a point, its gradient and its terms."""
        a, b = (
            self.density.evaluate(point + side * self.offset, None, self.weights)
            for side in (1, -1)
        )
        return (a.logp + b.logp) / 2, (a.gradient + b.gradient) / 2, (a.terms + b.terms) / 2

    def propose(self) -> np.ndarray:
        """Settle what needs no run, and return the next point to run."""
        self.install()
        partition = self.structure.partition
        free, before = ~self.structure.simulated, self._last_mass
        free[partition.local[~self.active]] = False
        # The probes follow the frame, and the frame follows the noise level.
        for _ in range(1 + free.any()):
            self.settle(np.flatnonzero(free & (not self.anchored)))
            curvature = Curvature.measure(lambda p: self.probe(p)[1], self.point[None], partition)
            self.frame = curvature.frame(self.point)
            self.height, gradient, self._terms = self._spread_probes()
        self._last_mass = self.mass
        self._drift = abs(self._last_mass - before)
        if self.anchored:
            curvature, gradient = replace(curvature, edge=0 * curvature.edge), gradient.copy()
            gradient[partition.shared] = 0.0
        self.gain = np.sum(curvature.frame(self.point).pull(gradient) ** 2) / 2
        moving = self.structure.simulated[partition.shared]
        stiffest = np.abs(np.diag(curvature.corner))[moving].max(initial=0)
        damped = curvature.frame(self.point, self.damping * stiffest * moving, self.block_damping)
        scores = damped.pull(np.nan_to_num(gradient))
        scores[partition.shared] *= _shortening(
            damped.push(scores)[partition.shared] / partition.scale[partition.shared]
        )
        step = damped.push(scores)
        step[partition.local] *= _shortening((step / partition.scale)[partition.local])
        for _ in range(8):
            self._promise = self.probe(self.point + step)
            if self._promise[0] > self.height:
                return self.point + step
            step = step / 2.5
        self.done = True
        return self.point

    def _spread_probes(self) -> tuple[float, np.ndarray, np.ndarray]:
        """Set the probes by the frame, or nearer if the density ends there, and probe."""
        offset = self.frame.push(self.scores)
        offset[self.structure.partition.local[~self.active]] = 0.0
        for part in (1.0, 0.3, 0.1, 0.01, 0.0):
            self.offset = part * offset
            if np.isfinite((found := self.probe(self.point))[0]):
                break
        return found

    def settle(self, free: np.ndarray) -> None:
        """Maximise the height over some unknowns, without a run."""
        if not len(free):
            return
        start, scale = self.point, self.structure.partition.scale[free]

        def at(shift: np.ndarray) -> np.ndarray:
            point = start.copy()
            point[free] += scale * shift
            return point

        def depth(shift: np.ndarray) -> tuple[float, np.ndarray]:
            height, gradient, _ = self.probe(at(shift))
            if not np.isfinite(height + gradient.sum()):
                return 800.0, np.zeros(len(free))
            # Far from the data the density falls off exponentially; this tames it.
            rise = height - level
            return -np.arcsinh(rise / size), -gradient[free] * scale / np.hypot(size, rise)

        if not np.isfinite(level := self.probe(start)[0]):
            self.offset = 0 * self.offset
            level = self.probe(start)[0]
        size = 10 + abs(level) / 10
        options = {"maxfun": 15, "ftol": 0.02 / size, "gtol": 0.1 / size}
        bounds = optimize.Bounds(-3, 3)
        found = optimize.minimize(
            depth, np.zeros(len(free)), jac=True, bounds=bounds, options=options
        )
        if found.fun < 0:
            self.point = at(found.x)

    def judge(self, point: np.ndarray, truth: Truth) -> None:
        """Take the step if the simulators bear it out, and adapt the damping."""
        self.install()
        x = self.density.evaluate(point, truth.given).x
        tangents = {s: own.moved(x[s], truth.given[s]) for s, own in self.tangents.items()}
        # The old slopes, so that the probes differ from the promised ones by the runs alone.
        self.install({s: replace(own, slope=self.tangents[s].slope) for s, own in tangents.items()})
        height, _, terms = self.probe(point)
        failed, by_block = self.structure.blocks_of(truth.failed), self.structure.by_block
        if truth.any_failed:
            height = -np.inf
        gains = np.where(failed, -np.inf, by_block(terms - self._terms))
        self.block_damping = self.block_damping * _adjustment(
            gains, by_block(self._promise[2] - self._terms)
        )
        gain, promised = height - self.height, self._promise[0] - self.height
        self.damping *= float(_adjustment(gain, promised))
        if gain > 0:
            self.point, self.tangents, self.height = point, tangents, height
            self.frame = replace(self.frame, centre=point)
        else:
            self.damping, self.block_damping = (
                max(self.damping, 1e-3),
                np.maximum(2 * self.block_damping, 1e-4),
            )
            self.tangents = {
                s: replace(own, travel=20 * own.travel) for s, own in self.tangents.items()
            }
        small = 0.3 + 0.01 * len(point) * (self.active.mean() if len(self.active) else 1)
        stuck = promised < small / 10 and self.damping > 1
        self.done = stuck or (self.gain < small and self._drift < 4 * small)


def measure_slopes(climbers: Sequence[Climber], runs: Runs) -> None:
    """Difference, in one batch for each site, the rows whose slopes have gone stale."""
    for s in climbers[0].tangents if climbers else ():
        site, k = climbers[0].density.sites[s], climbers[0].density.sites[s].inputs
        stale = [np.flatnonzero(c.rows(s) & (c.tangents[s].travel > 0.4)) for c in climbers]
        rows = np.concatenate(stale)
        u = np.concatenate([c.tangents[s].u[own] for c, own in zip(climbers, stale, strict=True)])
        y = np.concatenate(
            [
                c.tangents[s].y[site.batch.places(own)]
                for c, own in zip(climbers, stale, strict=True)
            ]
        )
        # Long enough for a rounded output, and never longer than that share of the input itself.
        steps = 1e-3 * np.minimum(site.scale, np.where(site.positive, 1.0, np.inf)) + 0 * u
        if site.downstream:
            steps = 1e-3 * np.abs(u) + 1e-3 * (u == 0)
        owner = np.repeat(np.arange(len(rows)), site.sizes[rows])
        slopes, pending = np.zeros((len(y), k)), np.arange(len(rows))
        for side in (1, -1):
            moved = u[pending] + side * np.eye(k)[:, None] * steps[pending]
            moved = np.exp(moved, out=moved.copy(), where=site.positive).reshape(-1, k)
            values = site.run(runs, np.tile(rows[pending], k), moved, keep=False).reshape(k, -1).T
            places = np.flatnonzero(np.isin(owner, pending))
            found = side * (values - y[places, None]) / steps[owner[places]]
            slopes[places] = np.where(np.isnan(found), slopes[places], found)
            pending = np.unique(owner[places][np.isnan(found).any(axis=1)])
        for climber, own in zip(climbers, stale, strict=True):
            old, places = climber.tangents[s], site.batch.places(own)
            new = replace(old, slope=old.slope.copy(), travel=old.travel.copy())
            new.slope[places], slopes, new.travel[own] = (
                slopes[: len(places)],
                slopes[len(places) :],
                0,
            )
            climber.tangents[s] = new


def place(climbers: Sequence[Climber], runs: Runs) -> list[Truth]:
    """Run the climbers' rows where they stand, and give them flat tangents there."""
    density = climbers[0].density
    truths = _simulate(climbers, [c.point for c in climbers], runs)
    for climber, truth in zip(climbers, truths, strict=True):
        climber.install(_stand_ins(climber))
        here = density.evaluate(climber.point, truth.given)
        for s, site in enumerate(density.sites):
            if not site.crowded:
                flat, stale = np.zeros((len(site.owner), site.inputs)), np.ones(site.rows)
                u = unbend(here.x[s], site.positive)
                climber.tangents[s] = Tangents(
                    site, u, np.nan_to_num(here.y[s], nan=0.5), flat, stale
                )
        climber.install()
        climber.offset = 0 * climber.offset
        climber.height = -np.inf if truth.any_failed else climber.probe(climber.point)[0]
    return truths


def advance(climbers: Sequence[Climber], runs: Runs) -> None:
    """Take one step with each climber."""
    measure_slopes(climbers, runs)
    points = [climber.propose() for climber in climbers]
    going = [(c, point) for c, point in zip(climbers, points, strict=True) if not c.done]
    if going:
        climbers, points = [c for c, _ in going], [point for _, point in going]
        for climber, point, truth in zip(
            climbers, points, _simulate(climbers, points, runs), strict=True
        ):
            climber.judge(point, truth)


def _simulate(climbers: Sequence[Climber], points: Sequence[np.ndarray], runs: Runs) -> list[Truth]:
    return climbers[0].density.simulate(
        runs,
        points,
        wanted=lambda p, s, x: climbers[p].rows(s),
        prepare=lambda p: climbers[p].install(_stand_ins(climbers[p])),
    )


def _stand_ins(climber: Climber) -> dict[int, StandIn]:
    sites = enumerate(climber.density.sites)
    return {s: climber.tangents.get(s, site.placeholder) for s, site in sites if not site.crowded}


def _shortening(steps: np.ndarray) -> np.ndarray:
    longest = np.abs(steps).max(axis=-1, keepdims=True, initial=_LONGEST_STEP)
    return _LONGEST_STEP / longest


def _adjustment(gain: np.ndarray | float, promised: np.ndarray | float) -> np.ndarray:
    """The factor on the damping, by how much of a promised gain came true."""
    shortfall = np.nan_to_num(np.subtract(promised, gain), nan=np.inf) / (np.abs(promised) + 0.1)
    return np.select([shortfall < 0.3, shortfall < 0.75], [0.1, 0.7], 6.0)
