"""Inner samples for many posterior draws at once, and the figures that they give for each."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from .designs import sobol
from .tails import Mixture, Response

#: Independent randomisations of the points, whose disagreement is the Monte Carlo error.
REPLICATES = 8
#: Probabilities below this are not resolved.
FLOOR = 1e-12
_BLOCK, _CELLS = 2**15, 2**30


class InnerSample:
    """A function's values and importance weights, of shape (draws, points), at Sobol points.

    Point ``i`` belongs to replicate ``i % REPLICATES``. Each draw has its own randomisation, so
    that errors average out. Without a mixture the weights are 1.
    """

    def __init__(
        self,
        response: Response,
        mixture: Mixture | None,
        count: int,
        width: int,
        rng: np.random.Generator,
    ) -> None:
        self.response, self.mixture = response, mixture
        self._seed = int(rng.integers(2**63))
        self._shifts = rng.integers(_CELLS, size=(count, REPLICATES, width), dtype=np.int32)
        self.values, self.weights = np.empty((count, 0)), np.empty((count, 0))

    def grow(self, size: int) -> "InnerSample":
        """Extend each draw's sample to ``size`` points."""
        net = sobol(size // REPLICATES, self._shifts.shape[-1], self._seed)
        self._net = (net * _CELLS).astype(np.int64)
        count, old = self.values.shape
        values, weights = np.empty((2, count * (size - old)))
        for start in range(0, len(values), _BLOCK):
            rows = np.arange(start, min(start + _BLOCK, len(values)))
            draws, points = np.divmod(rows, size - old)
            scores, weights[rows] = self.scores(draws, old + points)
            values[rows] = self.response(draws, scores)
        self.values = np.hstack([self.values, values.reshape(count, -1)])
        self.weights = np.hstack([self.weights, weights.reshape(count, -1)])
        return self

    def scores(self, draws: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores and weights of some points, which are made again rather than kept."""
        uniforms = self._uniforms(draws, points)
        if self.mixture is None:
            return ndtri(uniforms), np.ones(len(draws))
        return self.mixture.points(draws, uniforms)

    def nearness(self, thresholds: np.ndarray) -> np.ndarray:
        """For each point, the share of those of its component that are nearer their thresholds.

        Components are ranked apart because modes of failure may be in different units.
        """
        assert self.mixture is not None
        draws, points = np.divmod(np.arange(self.values.size), self.values.shape[1])
        components = self.mixture.components(draws, self._uniforms(draws, points))
        with np.errstate(invalid="ignore"):
            distances = np.nan_to_num(np.abs(self.values - thresholds[:, None]), nan=np.inf).ravel()
        shares = np.empty(len(draws))
        for component in np.unique(components):
            own = components == component
            shares[own] = rankdata(distances[own]) / own.sum()
        return shares.reshape(self.values.shape)

    def _uniforms(self, draws: np.ndarray, points: np.ndarray) -> np.ndarray:
        shifts = self._shifts[draws, points % REPLICATES]
        return ((self._net[points // REPLICATES] ^ shifts) + 0.5) / _CELLS


def mean_and_error(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's mean of terms (draws, points), and its standard error."""
    means = terms.reshape(len(terms), -1, REPLICATES).mean(axis=1)
    return means.mean(axis=1), means.std(axis=1, ddof=1) / np.sqrt(REPLICATES)


class Summary(NamedTuple):
    predictive: float
    median: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Figures:
    """A probability or a quantile for each draw, and for the mixture of all of them."""

    values: np.ndarray
    errors: np.ndarray
    predictive: float
    #: Each draw's part in ``predictive``, to first order, and its error: it is about their mean.
    parts: np.ndarray
    part_errors: np.ndarray
    #: For each draw, the threshold of its tail and the probability of it.
    thresholds: np.ndarray
    probabilities: np.ndarray
    #: For quantiles, their change per relative change in the probability; else None.
    slopes: np.ndarray | None = None

    @classmethod
    def probability(cls, values: np.ndarray, weights: np.ndarray, threshold: float) -> "Figures":
        below, errors = mean_and_error(weights * (values <= threshold))
        above, other_errors = mean_and_error(weights * (values > threshold))
        # Near 1 the complement is the better estimate, and it cannot pass 1.
        flip = (below > 0.5) & (other_errors <= errors)
        p, errors = (
            np.where(flip, 1 - above, below).clip(0, 1),
            np.where(flip, other_errors, errors),
        )
        return cls(p, errors, p.mean(), p, errors, np.full(len(p), threshold), p)

    @classmethod
    @np.errstate(invalid="ignore")  # infinite values stand for failed runs
    def quantile(cls, values: np.ndarray, weights: np.ndarray, probability: float) -> "Figures":
        levels = probability * np.array([0.8, 1, 1.2])
        low, own, high = _weighted_quantiles(values, weights, levels)
        (first,), (pooled,), (last,) = _weighted_quantiles(
            values.reshape(1, -1), weights.reshape(1, -1), levels
        )
        slopes, slope = (np.nan_to_num(x / 0.4, posinf=0) for x in (high - low, last - first))
        errors = mean_and_error(weights * (values <= own[:, None]))[1] / probability
        parts, part_errors = mean_and_error(weights * (values <= pooled) * (slope / probability))
        level = np.full(len(own), probability)
        return cls(own, slopes * errors, pooled, -parts, part_errors, own, level, slopes)

    def summary(self, level: float) -> Summary:
        """The figures, with the interval cleared of the width that the draws' own errors add."""
        ends, halves, _ = self._interval(level)
        if not self.errors.any():
            return Summary(self.predictive, *ends)
        with np.errstate(invalid="ignore"):
            moved = ends[0] + [0, -1, 1] * halves
            if self.slopes is None:
                moved = np.where(
                    ends > FLOOR, ends[0].clip(FLOOR) * np.exp([0, -1, 1] * halves), ends
                )
        return Summary(self.predictive, *np.where(np.isfinite(moved), moved, ends))

    def units(self, level: float) -> np.ndarray:
        """What a relative error of 1 in the tail's probability does to each of the summary."""
        if self.slopes is None:
            return np.maximum(self.summary(level), FLOOR)
        return np.array([self.slopes.mean(), *[self.slopes[x].mean() for x in self._near(level)]])

    def inner_errors(self, level: float) -> np.ndarray:
        """The errors of the summary that come from the inner samples."""
        _, halves, noise = self._interval(level)
        # The width that noise adds to the interval is itself known only roughly.
        halves, doubt = np.nan_to_num(halves, posinf=0), 0.4 * ndtri(0.5 + level / 2) * noise
        moves = np.hypot(halves, doubt) - halves
        moves = np.hypot(moves * [0, 1, 1], noise / np.sqrt(len(self.values)))
        moves *= self.summary(level)[1:] if self.slopes is None else 1
        return np.append(np.linalg.norm(self.part_errors) / len(self.values), moves)

    def skew_errors(self, level: float) -> np.ndarray:
        """An unbiased estimate of a probability is more often low than high, by about this much."""
        if self.slopes is not None:
            return np.zeros(4)
        return np.append(0, self._interval(level)[2] ** 2 / 2) * self.summary(level)

    @np.errstate(invalid="ignore")
    def _interval(self, level: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The median and the ends, their distances from it without noise, and the noise there.

        For a probability the last two are on the log scale.
        """
        ends = np.quantile(self.values, interval_levels(level), method="nearest")
        scaled, errors = ends, self.errors
        if self.slopes is None:
            scaled, errors = np.log(ends.clip(FLOOR)), errors / self.values.clip(FLOOR)
        noise = np.array([np.sqrt(np.mean(errors[x] ** 2)) for x in self._near(level)])
        squares = (scaled - scaled[0]) ** 2 - (ndtri(0.5 + level / 2) * noise) ** 2
        return ends, np.sqrt(squares.clip(0)), noise

    def _near(self, level: float) -> list[np.ndarray]:
        """The draws around the median and around each end of the interval."""
        order, reach = np.argsort(self.values), max(2, len(self.values) // 40)
        ranks = (interval_levels(level) * len(order)).astype(int)
        return [order[max(rank - reach, 0) : rank + reach] for rank in ranks]


def interval_levels(level: float) -> np.ndarray:
    """The probabilities of the median and of the ends of a central interval."""
    return np.array([0.5, 0.5 - level / 2, 0.5 + level / 2])


def _weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Quantiles (levels, rows). The weights have mean 1 only in theory, so are not rescaled."""
    order, (count, size) = np.argsort(values, axis=1), values.shape
    totals = np.take_along_axis(weights, order, axis=1).cumsum(axis=1) / size
    ranks = np.array([(totals < level).sum(axis=1) for level in levels]).clip(max=size - 1)
    return values[np.arange(count), order[np.arange(count), ranks]]
