"""From the options of a `PushForward` to its `Rule`."""

import logging
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from ..errors import FidelityError
from ..forward.interpreter import evaluate
from ..numerics.density_rules import Rule
from ..numerics.designs import normal_sobol
from ..numerics.memory import require_memory
from ..numerics.rule_choice import MOST_SOLVED, Chooser, Outcome, Request
from ..simulation.signature import suggest
from .push_forward_density import log_density
from .push_forward_inputs import Propagation
from .push_forward_pilot import Pilot, simulate, usable_rows

_log = logging.getLogger("pymc_multilevel")

METHODS = ("auto", "roots", "kde")
MOST_POINTS = 2**20
#: One likelihood is one batch of runs, which must fit in memory.
MOST_BATCH = 2**25


@dataclass(frozen=True)
class Options:
    """The keywords of `PushForward` that shape its rule."""

    method: str = "auto"
    solve_for: Any = None
    points: int | None = None
    bandwidth: Any = None
    fresh: bool = False
    tolerance: float = 0.1

    def checked(self, propagation: Propagation) -> "Options":
        """Refuse what makes no sense; make the method explicit, and ``solve_for`` positions."""
        if self.method not in METHODS:
            raise ValueError(f"`method` is {self.method!r}. Give one of {METHODS}.")
        points = 1 if self.points is None else self.points
        if not isinstance(points, Integral) or not 1 <= points <= MOST_POINTS:
            raise ValueError(
                f"`points` is {points!r}. Give a whole number from 1 to {MOST_POINTS}."
            )
        if not self.tolerance > 0:
            raise ValueError(f"`tolerance` is {self.tolerance!r}. Give a positive number.")
        implied = {self.method} - {"auto"}
        implied |= {"roots"} if self.solve_for is not None else set()
        implied |= {"kde"} if self.bandwidth is not None or self.fresh else set()
        if len(implied) > 1:
            raise ValueError(
                "`solve_for` belongs to method='roots', and `bandwidth` and `fresh` to "
                "method='kde'. Keep the keywords of one method."
            )
        method, m = implied.pop() if implied else "auto", propagation.m
        if method == "roots" and m > MOST_SOLVED:
            raise ValueError(f"Roots are found for up to {MOST_SOLVED} outputs. Use method='kde'.")
        solve, bandwidth = self._solve(propagation), self._bandwidth(m)
        return replace(self, method=method, solve_for=solve, bandwidth=bandwidth)

    def _solve(self, propagation: Propagation) -> tuple[int, ...] | None:
        if self.solve_for is None:
            return None
        names, labels = np.atleast_1d(self.solve_for).tolist(), propagation.labels
        for name in names:
            if name not in labels:
                raise ValueError(
                    f"`solve_for` names {name!r}, which is not integrated out. "
                    + suggest(name, labels, "inputs given as a `.dist()`")
                )
        if not len(set(names)) == len(names) == propagation.m:
            raise ValueError(
                f"`solve_for` is {names}. Name {propagation.m} different input(s), one per output."
            )
        return tuple(map(labels.index, names))

    def _bandwidth(self, m: int) -> tuple[float, ...] | None:
        if self.bandwidth is None:
            return None
        widths = np.ravel(self.bandwidth)
        if widths.dtype.kind not in "fi" or len(widths) not in (1, m) or not (widths > 0).all():
            raise ValueError(
                f"`bandwidth` is {self.bandwidth!r}. Give the kernel's sd, in the output's units: "
                "one positive number, or one per output. Leave it out to have it chosen."
            )
        return tuple(np.broadcast_to(widths, m).astype(float).tolist())


@np.errstate(all="ignore")
def tune(
    name: str, propagation: Propagation, options: Options, data: Any, model: pm.Model | None
) -> Rule:
    """Check that the data (experiments, m), if any, have a density, and choose its rule."""
    pilot = Pilot(name, propagation, model)
    if data is not None and pilot.experiments not in (1, len(data)):
        raise ValueError(
            f"{name!r} has {len(data)} observations, but its inputs have values for "
            f"{pilot.experiments} experiments. Give each input one value, or one per observation."
        )
    anchors = pilot.anchors(data)
    groups = pilot.experiments
    if not any(isinstance(x, Variable) for x in propagation.varying):
        groups = propagation.grouped()[0].experiments
    rows, labels = pilot.rows(anchors), propagation.all_labels
    # With nothing to average, runs are cheap and every narrow feature counts.
    count = 256 if len(labels) == propagation.m else 64 if rows.experiments <= 3 else 32
    scores = normal_sobol(count, len(labels), 0)
    outputs = simulate(rows, scores[:, None])
    usable = usable_rows(name, rows, outputs)
    rows = rows.take(usable)
    if data is not None and propagation.noise is None:
        pilot.refuse_unreachable(data, anchors[0])
    if options.bandwidth is not None or options.fresh:
        rule = Rule("kde", options.points or 4096, bandwidth=options.bandwidth, fresh=options.fresh)
        return _affordable(name, rule, propagation, groups)

    def try_rule(rule: Rule, picks: np.ndarray, y: np.ndarray) -> np.ndarray:
        return evaluate(log_density(rows.take(picks), rule, y if rows.support else y[..., 0]))

    # Errors of single observations add up like independent ones. Over a narrow posterior only
    # their part along the score counts, which was at most half on the problems tried.
    size = 0 if data is None else len(data)
    scale = np.sqrt(max(np.clip(size, 25, 100), size / 4))
    sources = [propagation.locate(i)[0] for i in range(len(propagation.labels))]
    request = Request(
        method=options.method,
        solve=options.solve_for,
        points=options.points,
        tolerance=options.tolerance / scale,
        inputs=len(sources),
        bounded=frozenset(i for i, s in enumerate(sources) if s.family.bounded and not s.vector),
        noisy=propagation.noise is not None,
        positive=data is None or bool((data > 0).all()),
    )
    outcomes = Chooser(try_rule, scores, outputs[:, usable], request).choose()
    measured = options.points is None or outcomes[0].rule.method == "kde"
    rule = replace(outcomes[0].rule, error=float(outcomes[0].error * scale) if measured else np.nan)
    if outcomes[0].excess(request.tolerance) > 1:
        report = "".join(f"\n  {_account(o, labels, scale, request)}" for o in outcomes)
        message = (
            f"The likelihood of {name!r} does not reach the tolerance of {options.tolerance:g}:"
            f"{report}\n{_advice(options)}"
        )
        if options.points is None and options.method != "kde":
            raise FidelityError(message, rule)
        _log.warning(message)
    _log.info("%s: %s", name, rule.describe(labels))
    return _affordable(name, rule, propagation, groups)


def _affordable(name: str, rule: Rule, propagation: Propagation, groups: int) -> Rule:
    """The rule, if one batch of it for so many sets of conditions is within the limits."""
    advice = (
        "Lower `points`, raise `tolerance`, or round the conditions so that experiments share them."
    )
    if rule.runs * groups > MOST_BATCH:
        raise ValueError(
            f"One likelihood of {name!r} would take {rule.runs:,} runs for each of {groups:,} sets "
            f"of conditions, and the limit is {MOST_BATCH:,} in all. {advice}"
        )
    what = f"One likelihood of {name!r}, in {rule.runs * groups:,} runs,"
    # The inputs and outputs, each also moved along every input for the gradient.
    width = len(propagation.all_labels) + propagation.m
    require_memory(rule.runs * groups * width**2, what, advice)
    return rule


def _account(outcome: Outcome, labels: list[str], scale: float, request: Request) -> str:
    text = f"{outcome.rule.describe(labels)}: error {outcome.error * scale:.2g}"
    if outcome._replace(error=0.0).excess(request.tolerance) > 1:
        text += ", and a wrong gradient, as a fold, a hard edge or a weak input gives"
    return text


def _advice(options: Options) -> str:
    if options.method != "auto":
        return "Leave out `method` and `solve_for` to have them chosen, or raise `points`."
    return (
        "Give an input a model variable with one value per experiment, or allow for measurement "
        "error with `noise=`. To go on regardless, raise `tolerance` or set `points`, and let "
        "pmm.check say how far the posterior could be off."
    )
