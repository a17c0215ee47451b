"""One patch of an emulator in training."""

from dataclasses import dataclass, field, replace

import numpy as np

from ...numerics.patch_fit import find_cut, fit_patch
from ...numerics.patches import Patch, Region, farthest_points, in_box
from .sites import Site


@dataclass(eq=False)
class Learner:
    """It serves one group of rows, for a cloud of inputs (points, inputs) within a box."""

    site: Site
    group: int
    box: np.ndarray
    cloud: np.ndarray
    #: How strongly the log-density depends on each output.
    importance: np.ndarray
    #: Its share of the draws.
    share: float = 1.0
    #: The measured variance over the one that leave-one-out predicts.
    optimism: float = 1.0
    stalled: bool = False
    patch: Patch = field(init=False)

    def __post_init__(self) -> None:
        self.region = Region.around(self.cloud, self.site.positive)
        self._radius = 1.1 * self.region.radii(self.cloud).max()

    @property
    def variance(self) -> float:
        """What the patch is expected to add to the variance of the log-density's error."""
        rows = len(self.site.members[self.group])
        return self.patch.error * self.optimism * rows * max(self.share, 0.005)

    @property
    def least(self) -> int:
        """Enough runs for a quadratic, and for judging it."""
        return (self.region.rank + 1) * (self.region.rank + 2) * 3 // 4 + 6

    @property
    def count(self) -> int:
        """The runs that worked in its region."""
        return len(self.nearby(self.site.known(self.group)[0]))

    def nearby(self, x: np.ndarray) -> np.ndarray:
        return x[in_box(x, self.box) & (self.region.radii(x) <= self._radius)]

    def move(self, visited: np.ndarray, total: int, importance: np.ndarray) -> None:
        """Serve the inputs now visited, which are part of ``total``; if few, the old ones too."""
        self.share, self.importance = len(visited) / total, importance
        few = len(visited) < 20 + 10 * self.site.inputs
        self.cloud = np.vstack([visited, self.cloud[:200]]) if few else visited
        self.__post_init__()

    def choose(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The points in the cloud that are farthest from the runs made."""
        # Points between two visited ones are within the prior's support too.
        ends = self.cloud[rng.integers(len(self.cloud), size=(2, 4 * count))]
        mixes = ends[0] + rng.uniform(0, 0.5, (4 * count, 1)) * (ends[1] - ends[0])
        candidates, scores = np.vstack([self.cloud, mixes]), self.region.scores
        x, _, failed = self.site.known(self.group)
        taken = self.nearby(np.vstack([x, failed]))
        return candidates[np.unique(farthest_points(scores(candidates), scores(taken), count))]

    def fit(self, enough: float) -> None:
        enough /= len(self.site.members[self.group]) * self.optimism * max(self.share, 0.005)
        site = self.site
        patch = fit_patch(
            *self._data(), self.cloud, site.positive, self.importance, enough, site.crowded
        )
        self.patch = replace(patch, box=self.box)

    def halves(self) -> list["Learner"]:
        """Two learners that meet where the outputs kink, or none if there is no such place."""
        x, y = self._data()
        if not (cut := find_cut(x, y, self.cloud, self.site.positive, self.importance)):
            return []
        halves, near = [], x[self.region.radii(x) <= 1.5 * self._radius]
        for side in (0, 1):
            box = self.box.copy()
            box[side, cut[0]] = cut[1]
            visited = self.cloud[in_box(self.cloud, box)]
            half = replace(self, box=box, cloud=np.vstack([visited, near[in_box(near, box)]]))
            half.share = self.share * len(visited) / len(self.cloud)
            halves.append(half)
        return halves

    def _data(self) -> tuple[np.ndarray, np.ndarray]:
        x, y, _ = self.site.known(self.group)
        own = in_box(x, self.box)
        if not own.any():
            raise self.site.never_works()
        return x[own], y[own]
