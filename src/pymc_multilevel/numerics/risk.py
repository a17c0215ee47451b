"""Tail figures for every posterior draw, from runs that all the draws share.

The function is the same for all draws; only the distribution of its inputs differs. So one emulator
serves them all. It is used only after fresh runs have shown that it gives the figure in hand to
within the tolerance. Otherwise the function itself is run at every point.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..errors import FidelityError
from . import radial, tails
from .designs import normal_sobol
from .nested import FLOOR, Figures, InnerSample, mean_and_error
from .tails import Mixture, Particles, Response

_log = logging.getLogger(__name__)

#: Runs for the first emulator and for each check, checks, and the runs that an emulator keeps.
_TYPICAL, _CHECK, _ROUNDS, _KEPT = 64, 128, 12, 2000
#: An emulator takes so many numbers as input, and the inner samples hold so many points.
_WIDEST, _MOST_POINTS = 60, 2**23
#: The share of runs that may fail unremarked where no tail is in question.
_FEW_FAILURES = 1e-3


class Answer(NamedTuple):
    figures: Figures
    #: The errors of the four summaries, other than that of having only so many draws.
    errors: np.ndarray
    #: Why the figures cannot be trusted, if they cannot.
    problem: str | None


@dataclass(eq=False)
class Study:
    """A function of uncertain inputs, and the runs made of it so far."""

    #: The inputs (n, any) at draws and scores, and the function of them.
    inputs: Response
    function: radial.Function
    count: int
    width: int
    tolerance: float
    #: The value that a failed run stands for; NaN if it must not matter.
    failed: float
    max_runs: float
    #: Whether the function takes runs. If not, its points are as cheap as an emulator's.
    costly: bool
    emulate: bool
    rng: np.random.Generator
    runs: int = 0
    failures: int = 0
    _x: list[np.ndarray] = field(default_factory=list)
    _y: list[np.ndarray] = field(default_factory=list)
    _bulk: tuple[np.ndarray, float] | None = None

    def probability(self, sign: int, threshold: float, level: float) -> Answer:
        """The probability that ``sign`` times the function is at most the threshold."""
        return self._tail(
            sign,
            level,
            lambda run, effort: tails.search_below(
                run, threshold, self.count, self.width, self.rng, effort
            ),
            lambda run, centres: np.full(self.count, threshold),
            lambda values, weights: Figures.probability(values, weights, threshold),
        )

    def quantile(self, sign: int, probability: float, level: float) -> Answer:
        """A quantile, up to the median, of ``sign`` times the function."""
        return self._tail(
            sign,
            level,
            lambda run, effort: tails.search_lowest(
                run, probability, self.count, self.width, self.rng, effort
            ),
            lambda run, centres: tails.rough_quantiles(run, centres, probability, self.count),
            lambda values, weights: Figures.quantile(values, weights, probability),
        )

    def bulk(self) -> tuple[np.ndarray, float]:
        """Equally likely values (draws, points), and the emulator's error in their sd."""
        self._bulk = self._bulk or self._sample_bulk()
        return self._bulk

    def _tail(
        self,
        sign: int,
        level: float,
        search: Callable[[Response, int], Particles],
        thresholds: Callable[[Response, np.ndarray], np.ndarray],
        figures: Callable[[np.ndarray, np.ndarray], Figures],
    ) -> Answer:
        def sampled(response: Response) -> InnerSample:
            # Beside the sample itself, a far wider search costs little.
            centres = tails.centres(response, scouts.join(search(response, 32)), self.rng)
            mixture = Mixture.towards(response, centres, thresholds(response, centres))
            return self._sample(response, mixture).grow(self._first_size() // 4)

        def judged(sample: InnerSample, bias: float) -> tuple[Answer, bool]:
            """The answer, and whether it wants more points."""
            low = figures(_filled(sample.values, -np.inf), sample.weights)
            units, inner = low.units(level), low.inner_errors(level)
            gap = np.zeros(4)
            if np.isnan(sample.values).any():
                high = figures(_filled(sample.values, np.inf), sample.weights)
                gap = np.abs(np.subtract(high.summary(level), low.summary(level)))
            errors = np.hypot(inner, bias * units) + low.skew_errors(level) + gap
            if not (gap <= self.tolerance * units).all():
                return Answer(low, errors, self._blame_failures()), False
            # Each draw's own figure must be roughly right too, or its error is not to be trusted.
            scales = low.values.clip(FLOOR) if low.slopes is None else low.slopes
            own = np.quantile(low.errors / scales.clip(1e-300), 0.75) / self.tolerance
            if own <= 5 and (inner <= self.tolerance * units).all():
                return Answer(low, errors, None), own > 2 and not (direct and self.costly)
            problem = (
                f"The Monte Carlo error is still above the tolerance {self.tolerance:g} with "
                f"{sample.values.shape[1]:,} points for each draw, as it is for a thin failure "
                "region. Raise `tolerance` or `max_runs`, or lower `draws`."
            )
            return Answer(low, errors, problem), True

        if not self.width:
            values = sign * self._bulk_of_constants()
            found = figures(_filled(values, -np.inf), np.ones_like(values))
            problem = self._blame_failures() if np.isnan(values).any() else None
            return Answer(found, np.zeros(4), problem)

        self._begin()
        true = self._response(sign, self._learn)
        scouts, bias, sample = search(true, 1), np.inf, None
        for done in range(_ROUNDS * self.emulate):
            if self.runs + 2 * _CHECK > self.max_runs or (done > 3 and bias > 40 * self.tolerance):
                break
            sample = sampled(self._response(sign, self._emulator()))
            found = figures(_filled(sample.values, -np.inf), sample.weights)
            if (bias := self._check_tail(sample, found, true, level)) <= self.tolerance:
                break
        direct = bias > self.tolerance
        if direct:
            if problem := self._refuse_direct(bias):
                if sample is None:
                    raise FidelityError(problem)
                return judged(sample, bias)[0]._replace(problem=problem)
            sample, bias = sampled(self._response(sign, self._run)), 0.0
        assert sample is not None
        sample.grow(self._first_size())
        while True:
            answer, wanting = judged(sample, bias)
            if not (wanting and self._double(sample, direct)):
                return answer

    def _check_tail(
        self, sample: InnerSample, found: Figures, true: Response, level: float
    ) -> float:
        """The share of the tail's probability that is on the wrong side, plus its standard error.

        Every point may be run. Those near the threshold are favoured, since they are what the next
        emulator needs, and so are those that carry the probability.
        """
        p, inside = found.probabilities.clip(FLOOR), found.thresholds[:, None]
        inside = tails.in_tail(sample.values, inside)
        relative = (1 / p.clip(np.quantile(p, 0.5 - level / 2)) + 1 / p.mean())[:, None] / 2
        masses = sample.weights * relative / inside.size
        near = (0.1 + relative * p[:, None]) / (sample.nearness(found.thresholds) + 0.02)
        chances = 4 * near / near.sum() + masses * inside / ((masses * inside).sum() or 1)
        chances /= chances.sum()
        terms = np.empty((2, 0))
        for _ in range(2):  # a check that passes may be lucky, so it is made once more
            picks = self.rng.choice(chances.size, _CHECK, p=chances.ravel())
            at = draws, points = np.divmod(picks, chances.shape[1])
            values = true(draws, sample.scores(draws, points)[0])
            wrong = tails.in_tail(values, found.thresholds[draws]) != inside[at]
            wrong |= np.isnan(values) != np.isnan(sample.values[at])
            terms = np.hstack([terms, [wrong, np.isnan(values)] * (masses[at] / chances[at])])
            (bias, lost), errors = terms.mean(axis=1), terms.std(axis=1) / np.sqrt(terms.shape[1])
            if lost - 2 * errors[1] > self.tolerance:
                raise FidelityError(self._blame_failures())
            if bias + errors[0] > self.tolerance:
                break
        return bias + errors[0]

    def _sample_bulk(self) -> tuple[np.ndarray, float]:
        if not self.width:
            return self._usable(self._bulk_of_constants()), 0.0
        self._begin()
        true, bias, allowed = self._response(1, self._learn), np.inf, self.tolerance / 5
        for done in range(_ROUNDS * self.emulate):
            if self.runs + _CHECK > self.max_runs or (done > 3 and bias > 10 * allowed):
                break
            emulated = self._response(1, self._emulator())
            draws = self.rng.integers(self.count, size=_CHECK)
            scores = normal_sobol(_CHECK, self.width, self.rng)
            values = true(draws, scores)
            if np.isnan(values).sum() > 2:
                raise FidelityError(self._blame_failures())
            if (bias := _relative_misfit(values, emulated(draws, scores))) <= allowed:
                break
        if direct := bias > allowed:
            if problem := self._refuse_direct(bias):
                raise FidelityError(problem)
            emulated, bias = self._response(1, self._run), 0.0
        sample = self._sample(emulated, None).grow(self._first_size())
        aim = allowed if direct and self.costly else allowed / 2
        while (error := _cdf_error(self._usable(sample.values))) > aim:
            if not self._double(sample, direct):
                break
        if error > allowed:
            raise FidelityError(
                f"The Monte Carlo error of the distribution function is still {error:.2g}. "
                "Raise `tolerance` or `max_runs`, or lower `draws`."
            )
        return self._usable(sample.values), bias

    def _bulk_of_constants(self) -> np.ndarray:
        """Without variability, each draw has one value. It is repeated for each replicate."""
        if not self._y:
            self._learn(self.inputs(np.arange(self.count), np.empty((self.count, 0))))
        return np.tile(_filled(self._y[0], self.failed)[:, None], 8)

    def _usable(self, values: np.ndarray) -> np.ndarray:
        missing = np.isnan(values)
        if missing.mean() > _FEW_FAILURES or missing.all(axis=1).any():
            raise FidelityError(self._blame_failures())
        if not missing.any():
            return values
        return np.where(missing, np.nanmedian(values, axis=1, keepdims=True), values)

    def _response(self, sign: int, function: radial.Function) -> Response:
        return lambda draws, z: sign * _filled(function(self.inputs(draws, z)), self.failed)

    def _run(self, x: np.ndarray) -> np.ndarray:
        if self.runs + len(x) > self.max_runs:
            raise FidelityError(
                f"`max_runs` is {self.max_runs:,.0f}, and the next step would take the runs to "
                f"{self.runs + len(x):,}. Raise it."
            )
        y = self.function(x)
        self.runs, self.failures = self.runs + len(x), self.failures + int(np.isnan(y).sum())
        return y

    def _learn(self, x: np.ndarray) -> np.ndarray:
        y, valid = self._run(x), np.isfinite(x).all(axis=1) | (not self.width)
        self._x.append(x[valid])
        self._y.append(y[valid])
        return y

    def _begin(self) -> None:
        """Make the typical runs that set an emulator's scales."""
        if self.emulate and not self._x:
            draws = self.rng.integers(self.count, size=2 * _TYPICAL)
            x = self.inputs(draws, normal_sobol(len(draws), self.width, self.rng))
            self.emulate = x.shape[1] <= _WIDEST and bool(np.isfinite(x).all())
            self._learn(x[: _TYPICAL * (1 + (x.shape[1] > 8))])

    def _emulator(self) -> radial.Function:
        x, y, typical = np.vstack(self._x), np.concatenate(self._y), len(self._y[0])
        rows = np.arange(len(y))
        kept = (rows < typical) | (rows >= len(y) - _KEPT)
        return radial.emulate(x[kept], y[kept], typical)

    def _first_size(self) -> int:
        return max(256, 2 ** int(np.ceil(np.log2(2**14 / self.count))))

    def _sample(self, response: Response, mixture: Mixture | None) -> InnerSample:
        return InnerSample(response, mixture, self.count, self.width, self.rng)

    def _double(self, sample: InnerSample, direct: bool) -> bool:
        more = sample.values.size
        if 2 * more > _MOST_POINTS or (direct and self.runs + more > self.max_runs):
            return False
        sample.grow(2 * sample.values.shape[1])
        return True

    def _refuse_direct(self, bias: float) -> str | None:
        """Say why the function cannot be run at every point; or log that it will be."""
        needed = self.count * self._first_size()
        cause = "No emulator is in use"
        if np.isfinite(bias):
            cause = f"No emulator follows the function closely enough (its error is {bias:.2g})"
        if self.runs + needed > self.max_runs:
            return (
                f"{cause}, and without one the {self.count} draws take at least {needed:,} more "
                "runs. Raise `max_runs` or `tolerance`, or lower `draws`."
            )
        if self.emulate:
            _log.warning(
                "%s, so it is run at least %s more times. Fewer `draws` would take fewer runs.",
                cause,
                f"{needed:,}",
            )
        return None

    def _blame_failures(self) -> str:
        return (
            f"{self.failures:,} of {self.runs:,} runs failed or were out of bounds, at inputs that "
            "are likely enough to change the answer. Say what value such a run stands for, or "
            "truncate the inputs. A collapse is `failed=-np.inf` if low values fail, and "
            "`failed=np.inf` if high ones do, as with `above=`."
        )


def _filled(values: np.ndarray, filler: float) -> np.ndarray:
    return np.where(np.isnan(values), filler, values)


def _relative_misfit(values: np.ndarray, emulated: np.ndarray) -> float:
    """The root mean square error over the values' sd; infinite unless both fail alike."""
    finite = np.isfinite(values)
    if not finite.any() or (finite != np.isfinite(emulated)).any():
        return np.inf
    values, errors = values[finite], emulated[finite] - values[finite]
    # The range between the quartiles keeps a few huge values from excusing errors elsewhere.
    scale = min(values.std(), np.subtract(*np.quantile(values, [0.75, 0.25])))
    return float(np.sqrt(np.mean(errors**2)) / scale) if scale > 0 else np.inf


def _cdf_error(values: np.ndarray) -> float:
    """The typical error of a draw's distribution function, at the worst of three levels."""
    cuts = np.quantile(values, [0.2, 0.5, 0.8], axis=1, method="inverted_cdf")
    return max(np.sqrt(np.mean(mean_and_error(values <= x[:, None])[1] ** 2)) for x in cuts)
