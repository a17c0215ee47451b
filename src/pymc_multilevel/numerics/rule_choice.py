"""Choosing a `Rule` by its measured error, in few simulator runs.

A rule is tried at a few plausible parameter values and conditions, the rows, on outputs drawn
there from the simulator. Two things are measured:

- the error: the root mean square relative error of the density, from independent scrambles and
  from more nodes or a narrower kernel;
- the roughness: how far the change of the log-density over a short step is from what its slopes
  predict. A hard edge or a fold on the lines gives steps or spikes, which leave the values nearly
  right and the gradient wrong.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .density_rules import Rule

#: The log-densities (points, rows) that a rule gives to outputs (points, rows, m) in some rows.
Evaluate = Callable[[Rule, np.ndarray, np.ndarray], np.ndarray]

#: Roots are found on a grid with one axis per output.
MOST_SOLVED = 3
MOST_RUNS = 2**16
#: Up to this many runs, the aim is a quarter of the tolerance.
_CHEAP_RUNS = 2**10
_MODEST_RUNS = 2**12
_NODES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_NARROWINGS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
_STEP, _NUDGE, _ROUGHEST = 0.1, 1e-4, 0.25


@dataclass(frozen=True)
class Request:
    """What the user has fixed, and what the inputs allow."""

    method: str
    solve: tuple[int, ...] | None
    points: int | None
    #: The largest error allowed in the density of one observation.
    tolerance: float
    #: The number of scores that are the simulator's inputs, and which of those are bounded.
    inputs: int
    bounded: frozenset[int]
    noisy: bool
    positive: bool


class Outcome(NamedTuple):
    rule: Rule
    error: float
    roughness: float

    def excess(self, tolerance: float) -> float:
        """At most 1 if the rule is good enough."""
        return max(self.error / tolerance, self.roughness / _ROUGHEST)


class Chooser:
    """Tries rules on ``outputs`` (points, rows, m), the simulator's at ``scores`` (points, d)."""

    def __init__(
        self, evaluate: Evaluate, scores: np.ndarray, outputs: np.ndarray, request: Request
    ) -> None:
        self.evaluate, self.request = evaluate, request
        self.variables, self.m = scores.shape[1], outputs.shape[2]
        self.rows = np.arange(outputs.shape[1])
        worked = np.isfinite(outputs).all(axis=2).T
        self.failures = not worked.all()
        samples = [(scores[ok], outputs[ok, row]) for row, ok in enumerate(worked)]
        self.tests = np.stack([_test_points(y, len(scores)) for _, y in samples], axis=2)
        self.slopes = [_regress(z, (y - y.mean(0)) / y.std(0))[0] for z, y in samples]
        self.logs = [False]
        if request.positive and not request.noisy and all((y > 0).all() for _, y in samples):
            gain = np.mean([_gain_of_logs(z, y) for z, y in samples])
            self.logs = [True, False] if gain > 0.3 else [False]
        self._known: dict[tuple[Rule, bytes], np.ndarray] = {}

    def choose(self) -> list[Outcome]:
        """The first rule that is good enough, or else the best of each kind, the best first."""
        request, tried = self.request, []

        def excess(outcome: Outcome) -> float:
            return outcome.excess(request.tolerance)

        for attempt in self._attempts():
            if excess(outcome := attempt(_MODEST_RUNS)) <= 1:
                return [outcome]
            tried.append((outcome, attempt))
        tried.sort(key=lambda pair: excess(pair[0]))
        outcomes = [outcome for outcome, _ in tried]
        for i, (_, attempt) in enumerate([] if request.points else tried[:4]):
            outcomes[i] = attempt(MOST_RUNS // 4 if request.method == "kde" else MOST_RUNS)
            if excess(outcomes[i]) <= 1:
                return [outcomes[i]]
        return sorted(outcomes, key=excess)

    def _attempts(self) -> Iterator[Callable[[int], Outcome]]:
        """For each kind of rule, a function from a budget of runs to the outcome."""
        request = self.request
        if request.method != "kde" and self.m <= min(self.variables, MOST_SOLVED):
            for wave in self._directions():
                screened = [(self._screen(rule), rule) for rule in wave]
                for errors, rule in sorted(screened, key=lambda pair: _rms(pair[0])):
                    # Each further trial is made where this rule did worst.
                    rows = np.sort(np.argsort(-errors)[: -(-len(errors) // 3)])
                    yield partial(self._roots, rule, rows, errors.max())
        if request.method != "roots":
            yield from (partial(self._kde, log) for log in self.logs)

    def _directions(self) -> list[list[Rule]]:
        """The directions to solve in: first the promising ones, then a few more."""
        request = self.request
        if request.solve is not None:
            return [[Rule("roots", solve=request.solve)]]
        strength = {
            axes: min(abs(np.linalg.det(slope[list(axes)])) for slope in self.slopes)
            for axes in itertools.combinations(range(self.variables), self.m)
        }
        ranked = sorted(strength, key=strength.__getitem__, reverse=True)
        axes = [Rule("roots", solve=axes) for axes in ranked if max(axes) < request.inputs]
        if self.variables == self.m:
            return [axes]
        steepest = Rule("roots", solve=ranked[0], steepest=True)
        return [[steepest, *axes[:1]], axes[1:6]]

    def _variants(self, rule: Rule) -> list[Rule]:
        bounded = self.m == 1 and not rule.steepest and rule.solve[0] in self.request.bounded
        ways = itertools.product([True, False] if bounded else [False], self.logs)
        others = [i for i in range(self.variables) if i not in rule.solve]
        if self.m == 1 and len(others) > 1:
            strength = np.abs(self.slopes).sum(axis=0)[:, 0]
            rule = replace(rule, lead=max(others, key=strength.__getitem__))
        return [replace(rule, bounded=bounded, log=log) for bounded, log in ways]

    def _screen(self, rule: Rule) -> np.ndarray:
        """A first, crude error in each row."""
        if self.variables == self.m:
            return np.zeros(len(self.rows))
        rule = replace(self._variants(rule)[0], points=16, nodes=5)
        return _rms(self._halves(rule, self.rows)[0], axis=0)

    def _roots(self, rule: Rule, rows: np.ndarray, screened: float, budget: int) -> Outcome:
        request, aim = self.request, self.request.tolerance / 4
        if self.variables == self.m:  # nothing is averaged, so accuracy comes cheap
            fewest = 8 if self.m > 1 else 512 if self.failures else 16
            return self._nodes(rule, self.rows, fewest, budget, aim / 25)
        most = budget // 16 if request.points is None else MOST_RUNS // 16
        found = self._nodes(replace(rule, points=4), rows, 4, most, aim)
        rule, size = found.rule, found.rule.nodes**self.m
        if request.points:
            return Outcome(replace(rule, points=request.points), found.error, 0.0)
        # Where runs start to fail the integrand has a step, on which small rules agree by luck.
        fewest = 256 if self.failures else 32
        points, error, cheap = 16, screened, _power_below(_CHEAP_RUNS / size)
        while True:
            goal, ceiling = (aim, cheap) if points < cheap else (4 * aim, budget / size)
            wanted = points * np.clip(error / goal, 2, 4 if points >= cheap else np.inf)
            points = max(min(2 * _power_below(wanted * 0.99), _power_below(ceiling)), fewest)
            errors, logp = self._halves(replace(rule, points=points), rows)
            error = float(np.hypot(_rms(errors), found.error))
            outcome = Outcome(replace(rule, points=points), error, _roughness(logp))
            good = outcome.excess(request.tolerance) <= 1 and (points >= cheap or error <= 2 * aim)
            if good or 2 * points * size > budget or found.error > request.tolerance:
                return outcome

    def _nodes(self, rule: Rule, rows: np.ndarray, fewest: int, most: int, aim: float) -> Outcome:
        """The fewest nodes that meet the aim, or else the most accurate number."""
        tolerance = self.request.tolerance
        outcomes: list[Outcome] = []
        # A few lines need not reach every output, but the only line must.
        missed = 1.0 if self.variables == self.m else 0.0
        for nodes, more in itertools.pairwise(n for n in _NODES if n >= fewest):
            if outcomes and nodes**self.m > most:
                break
            runs = nodes**self.m * rule.points
            goal = 0.7 * tolerance if runs >= _CHEAP_RUNS else tolerance / 4 if runs >= 64 else aim
            for variant in self._variants(rule):
                coarse, fine = (self._logp(replace(variant, nodes=n), rows) for n in (nodes, more))
                error = float(_rms(_gap(coarse[0], fine[0], missed)))
                outcomes.append(Outcome(replace(variant, nodes=nodes), error, 0.0))
                if error <= goal:
                    return outcomes[-1]
        return min(outcomes, key=lambda outcome: outcome.error)

    def _kde(self, log: bool, budget: int) -> Outcome:
        request = self.request
        rows = self.rows[: -(-len(self.rows) // 3)]
        sizes = [4**k for k in range(5, 9) if 4**k <= budget]
        for points in [request.points] if request.points else sizes:
            # Scrambles vary slowest, so that the simulator's last batch serves each bandwidth.
            rules = [Rule("kde", points, log=log, narrowing=h) for h in _NARROWINGS]
            one, two = ([self._logp(replace(r, seed=s), rows) for r in rules] for s in (1, 2))
            outcomes = []
            for i, rule in enumerate(rules[:-1]):
                scatter = _rms(_gap(one[i][0], two[i][0])) / np.sqrt(2)
                # In a product over independent scrambles, the scatter averages out.
                shifts = [_gap(logp[i][0], logp[i + 1][0]) for logp in (one, two)]
                bias = np.sqrt(abs(np.mean(shifts[0] * shifts[1]))) * 4 / 3
                outcomes.append(Outcome(rule, float(np.hypot(scatter, bias)), _roughness(one[i])))
            best = min(outcomes, key=lambda outcome: outcome.excess(request.tolerance))
            if best.excess(request.tolerance) <= 1:
                break
        return best

    def _halves(self, rule: Rule, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The errors and log-densities of the mean of two independent rules of half the size."""
        one, two = (
            self._logp(replace(rule, points=rule.points // 2, seed=s), rows) for s in (1, 2)
        )
        return _gap(one[0], two[0]) / 2, np.logaddexp(one, two)

    def _logp(self, rule: Rule, rows: np.ndarray) -> np.ndarray:
        """Log-densities (4, points, rows) at the test points."""
        key = rule, rows.tobytes()
        if key not in self._known:
            tests = self.tests[:, :, rows]
            logp = self.evaluate(rule, rows, tests.reshape(-1, len(rows), self.m))
            self._known[key] = logp.reshape(tests.shape[:-1])
        return self._known[key]


def _test_points(y: np.ndarray, count: int) -> np.ndarray:
    """Outputs, the ends of a short step from each, and a nudge inside both: (4, count, m)."""
    y = np.resize(y, (count, y.shape[1]))
    step = _STEP / np.sqrt(2) * (np.random.default_rng(0).permutation(y) - y)
    return y + np.array([0, _NUDGE, 1 - _NUDGE, 1])[:, None, None] * step


@np.errstate(invalid="ignore")
def _roughness(logp: np.ndarray) -> float:
    slopes = (logp[1] - logp[0] + logp[3] - logp[2]) / _NUDGE
    mismatch = np.abs(logp[3] - logp[0] - slopes / 2)
    # A step may cross a gap or a true singularity, so no single one counts for much.
    return float(np.fmin(mismatch, 3 * _STEP).mean() / _STEP)


@np.errstate(invalid="ignore")
def _gap(one: np.ndarray, two: np.ndarray, missed: float = 1.0) -> np.ndarray:
    """The difference of two densities over their mean; ``missed`` where both are zero."""
    return np.nan_to_num(2 * np.tanh((one - two) / 2), nan=2 * missed)


def _regress(z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slopes (d, m) of a linear fit, and its mean squared residuals (m,)."""
    basis = np.column_stack([np.ones(len(z)), z])
    coefficients = np.linalg.lstsq(basis, y)[0]
    return coefficients[1:], np.mean((y - basis @ coefficients) ** 2, axis=0)


def _gain_of_logs(z: np.ndarray, y: np.ndarray) -> float:
    """The Box-Cox criterion: positive if the logs are closer to a linear normal model."""
    logs = np.log(y) - np.log(y).mean(axis=0)
    plain, logged = (_regress(z, x)[1] + 1e-20 for x in (np.exp(logs), logs))
    return float(np.log(plain / logged).mean())


def _rms(x: np.ndarray | Sequence[float], axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x), axis=axis))


def _power_below(x: float) -> int:
    return int(2 ** np.floor(np.log2(max(x, 1))))
