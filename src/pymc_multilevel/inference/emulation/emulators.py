"""Training the sites' emulators where the posterior is, with runs where they are needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...numerics.patches import Quilt, everywhere, in_box
from .density import Density
from .learner import Learner
from .runs import Runs
from .sites import Site, StandIn

#: The most numbers held for one site's inputs over draws, and the most points in one cloud.
_ELEMENTS, _CLOUD = 20_000_000, 20_000
#: A row gets no more than this many times the runs that a quadratic takes, but for checks.
_MOST = 30
_ABSURD = 1e100


class Guess(NamedTuple):
    """Points from a guess at a mode, and stand-ins there for the sites that have no emulator."""

    stand_ins: Mapping[int, StandIn]
    points: np.ndarray


@dataclass
class Visits:
    """Where draws take one site: inputs (draws, rows, inputs), and each output's importance."""

    x: np.ndarray
    importance: np.ndarray


class Emulators:
    """The emulators of all sites, which it installs as their stand-ins."""

    def __init__(
        self, density: Density, runs: Runs, tolerance: float, rng: np.random.Generator
    ) -> None:
        self.density, self.runs, self.rng = density, runs, rng
        self.learners: list[list[list[Learner]]] = [[[] for _ in s.members] for s in density.sites]
        #: The variance to aim at, which leaves room for the check's confidence bound.
        self.target = (0.55 * tolerance) ** 2
        self._enough = 0.05 * self.target / sum(len(site.members) for site in density.sites)

    def __iter__(self) -> Any:
        return (learner for site in self.learners for own in site for learner in own)

    @property
    def expected_error(self) -> float:
        """By leave-one-out, which says little of shared emulators: their errors may cancel."""
        return float(np.sqrt(sum(x.variance for x in self if not x.site.crowded)))

    def visit(self, points: Sequence[np.ndarray] | np.ndarray) -> list[Visits]:
        """Where the sites are asked, at these points, with the stand-ins in place."""
        sites = self.density.sites
        x = [np.empty((len(points), site.rows, site.inputs)) for site in sites]
        squares, count = [np.zeros(len(site.owner)) for site in sites], 0
        for p, point in enumerate(points):
            found = self.density.evaluate(point)
            count += bool(usable := np.isfinite(found.logp + found.gradient.sum()))
            for s in range(len(sites)):
                x[s][p] = found.x[s]
                squares[s] += found.slopes[s] ** 2 if usable else 0.0
        return [
            Visits(x[s], np.sqrt(squares[s] / max(count, 1) + self._curvature(s, points[:6]) / 2))
            for s in range(len(sites))
        ]

    def _curvature(self, s: int, points: Any) -> Any:
        """How the log-density bends in each output. Its slope alone is zero at a perfect fit."""
        site = self.density.sites[s]
        if site.crowded:
            return 0.0
        outputs = [site.known(row)[1] for row in range(site.rows)]
        nudge = 0.01 * np.concatenate([y.std(axis=0) if len(y) else y.sum(axis=0) for y in outputs])
        bends, given = [], [None] * len(self.density.sites)
        for point in points:
            here, shift = self.density.evaluate(point), nudge * self.rng.choice([-1, 1], len(nudge))
            there = self.density.evaluate(point, [*given[:s], here.y[s] + shift])
            bends.append((here.slopes[s] - there.slopes[s]) / shift)
        return np.abs(np.median(np.nan_to_num(bends, posinf=0, neginf=0), axis=0))

    def thinned(self, points: np.ndarray) -> np.ndarray:
        """As many of the points as a visit can hold in memory."""
        size = max(site.rows * site.inputs for site in self.density.sites)
        return points[:: -(-len(points) // max(_ELEMENTS // size, 100))]

    def cover_prior(self, prior: np.ndarray) -> None:
        """Give the crowded sites a rough emulator over the prior, for the search to start on."""
        for s, site in enumerate(self.density.sites):
            if site.crowded:
                self._rough(s, self.visit(prior)[s].x)

    def follow(self, guesses: Sequence[Guess]) -> bool:
        """Move the crowded sites' emulators to some guesses; True if they were fair there."""
        sites = self.density.sites
        visits = []
        for stand_ins, points in guesses:
            self.density.install(stand_ins)
            visits.append(self.visit(points))
        misses = {
            s: self._rough(s, np.concatenate([visit[s].x for visit in visits]))
            for s, site in enumerate(sites)
            if site.crowded
        }
        return max(miss * self.weight(s) for s, miss in misses.items()) < 0.05

    def weight(self, s: int) -> float:
        """A site's rows, relative to the largest of the sites that share its runs."""
        site = self.density.sites[s]
        return site.rows / max(other.rows for other in self.density.sites if site.pools_with(other))

    def seed(self, guesses: Sequence[Guess]) -> None:
        """Train a patch for each row in each mode, given points from a guess at each mode."""
        trained: dict[int, Quilt] = {}
        for s, site in enumerate(self.density.sites):
            visits = []
            for stand_ins, points in guesses:
                # Tangents could hand the next simulator inputs that it would never get.
                self.density.install({**stand_ins, **trained})
                visits.append(self.visit(points)[s])
            if site.crowded:
                visits = [Visits(np.concatenate([v.x for v in visits]), visits[0].importance)]
            for group in range(len(site.members)):
                own: list[Learner] = []
                for visit in visits:
                    new = Learner(
                        site, group, everywhere(site.inputs), *self._cloud(site, group, visit)
                    )
                    centre = np.median(new.cloud, axis=0)
                    if all(old.region.radii(centre) > 1 + np.sqrt(site.inputs) for old in own):
                        own.append(new)
                self.learners[s][group] = own
            fresh = [learner for own in self.learners[s] for learner in own]
            self.run({x: x.choose(max(4, x.least - x.count), self.rng) for x in fresh})
            self.refit(fresh)
            site.stand_in = trained[s] = self.quilt(s)

    def move(self, visits: list[Visits]) -> None:
        """Give each patch the visited inputs that are nearest to it."""
        for site, visit, groups in zip(self.density.sites, visits, self.learners, strict=True):
            for group, own in enumerate(groups):
                cloud, importance = self._cloud(site, group, visit)
                radii = [
                    np.where(in_box(cloud, x.box), x.patch.region.radii(cloud), np.inf) for x in own
                ]
                nearest = np.argmin(radii, axis=0)
                for i, learner in enumerate(own):
                    learner.move(cloud[nearest == i], len(cloud), importance)

    def improve(self, patient: bool) -> None:
        """Refit; if ``patient``, add runs to the worst patches for as long as that helps."""
        self._add({learner: learner.least - learner.count for learner in self})
        while patient:
            able = [x for x in self if not x.stalled and not x.site.crowded]
            able.sort(key=lambda learner: learner.variance)
            total = np.cumsum([learner.variance for learner in able])
            if not able or total[-1] <= self.target:
                return
            worst = able[np.searchsorted(total, self.target / 2) :]
            before = {learner: (learner.count, learner.patch.error) for learner in worst}
            self._add({learner: 2 + before[learner][0] // 3 for learner in worst})
            halves = []
            for learner, (count, error) in before.items():
                # Smooth outputs gain far more than this from a third more runs.
                if learner.patch.error > 0.4 * error and count > 2 * learner.least:
                    halves += self._split(learner)
                learner.stalled = count > 10 * learner.least or learner.count == count
            self._add({half: half.least - half.count for half in halves})
            for learner in self:
                learner.stalled |= len(learner.site.known(learner.group)[0]) > _MOST * learner.least

    def _split(self, learner: Learner) -> list[Learner]:
        own = self.learners[self.density.sites.index(learner.site)][learner.group]
        if halves := learner.halves():
            own[own.index(learner) : own.index(learner) + 1] = halves
        return halves

    def learn_from(self, variances: list[np.ndarray], thorough: bool) -> None:
        """Add runs where a check found far more error than leave-one-out had led to expect.

        After a ``thorough`` check, leave-one-out is trusted that much less from then on.
        """
        surprised = {}
        for measured, groups in zip(variances, self.learners, strict=True):
            for variance, own in zip(measured, groups, strict=True):
                ratio = variance / (sum(learner.variance for learner in own) + 1e-300)
                for learner in own:
                    if ratio > 10 and variance > self.target and not learner.site.crowded:
                        surprised[learner] = learner.least // len(own) + 2
                    elif thorough:
                        learner.optimism *= float(np.clip(1.5 * ratio, 1, 10))
        self.run({learner: learner.choose(count, self.rng) for learner, count in surprised.items()})

    def quilt(self, s: int) -> Quilt:
        patches = [[learner.patch for learner in own] for own in self.learners[s]]
        return Quilt(patches, self.density.sites[s].groups)

    def refit(self, learners: Sequence[Learner]) -> None:
        for learner in learners:
            learner.fit(self._enough)

    def run(self, inputs: dict[Learner, np.ndarray]) -> None:
        for site in self.density.sites:
            if own := {key: x for key, x in inputs.items() if key.site is site and len(x)}:
                rows = [np.full(len(x), site.members[key.group][0]) for key, x in own.items()]
                site.run(self.runs, np.concatenate(rows), np.concatenate(list(own.values())))

    def _add(self, counts: dict[Learner, int]) -> None:
        self.run({learner: learner.choose(n, self.rng) for learner, n in counts.items() if n > 0})
        self.refit(list(counts))
        for s, site in enumerate(self.density.sites):
            site.stand_in = self.quilt(s)

    def _cloud(self, site: Site, group: int, visit: Visits) -> tuple[np.ndarray, np.ndarray]:
        rows = site.members[group]
        cloud = visit.x[:, rows].reshape(-1, site.inputs)
        if len(cloud) > _CLOUD:
            cloud = cloud[self.rng.choice(len(cloud), _CLOUD, replace=False)]
        if (np.abs(cloud) >= _ABSURD).any(axis=1).mean() > 0.9:
            raise ValueError(
                f"The fit drives the inputs of {site.simulator.name} beyond {_ABSURD:g}, "
                "so it cannot reach the data. Check the units of the data and the conditions."
            )
        usable = (
            site.inside(cloud)
            & (np.abs(cloud) < _ABSURD).all(1)
            & (cloud[:, site.positive] > 0).all(1)
        )
        importance = visit.importance[site.batch.places(rows)].reshape(len(rows), -1)
        return cloud[usable] if usable.any() else cloud, np.sqrt((importance**2).mean(axis=0))

    def _rough(self, s: int, x: np.ndarray) -> float:
        """Fit a crowded site to fresh runs at random visited inputs; return its former error."""
        site = self.density.sites[s]
        visit, former = Visits(x, np.ones(len(site.owner))), site.stand_in
        learners = [
            Learner(site, g, everywhere(site.inputs), *self._cloud(site, g, visit))
            for g in range(len(site.members))
        ]
        count = 20 + int(6 * site.inputs**2 * self.weight(s))
        before = [len(site.known(learner.group)[0]) for learner in learners]
        self.run({x: self.rng.permutation(x.cloud)[: min(count, 400)] for x in learners})
        misses = []
        for learner, old in zip(learners, before, strict=True):
            inputs, y, _ = site.known(learner.group)
            if len(y) < 2:
                raise site.never_works()
            y = y[old:] if len(y) > old + 1 else y
            spread = np.median(np.abs(y - np.median(y, axis=0)), axis=0)
            learner.importance = 1 / np.where(spread > 0, spread, np.inf)
            if isinstance(former, Quilt):
                errors = (former.predict(inputs[-len(y) :], learner.group) - y) * learner.importance
                misses.append(np.quantile(np.abs(np.nan_to_num(errors, nan=1e9)), 0.8))
            learner.fit(1e-8)
            self.learners[s][learner.group] = [learner]
        site.stand_in = self.quilt(s)
        return max(misses, default=np.inf)
