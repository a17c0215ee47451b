"""True values with a surrogate's derivatives, at one run per experiment and step.

Hamiltonian samplers stay exact with any fixed gradient, but a wrong one stalls them without a
single divergence. So it is watched, at no cost: from one call to the next, the simulator's
outputs should change as the surrogate's do. If they do not, or the sampler crawls, differences
take over for a spell, in which the chains reach the posterior. The surrogate then returns, with
its Jacobian shifted to agree with theirs. The number of spells is bounded, which keeps the chain
exact in the limit: the last one does not end.
"""

import logging
import threading
from typing import Any

import numpy as np

from ..numerics.expansion import Expansion, evaluate
from .batch import Batch
from .derivatives import Differences
from .signature import Layout
from .simulator import Simulator

_log = logging.getLogger("pymc_multilevel")

#: In calls: how often the gradient is judged, and how long differences stand in for it.
WINDOW, SPELL = 50, 1000
MAX_SPELLS = 16
_HARMLESS = 1e-4


class _Watch:
    """Judges and corrects the gradient for one kind of call.

    It takes medians, because a divergent trajectory says nothing about the posterior's bulk.
    """

    def __init__(self, runs: int, outputs: int, width: int) -> None:
        self.correction = np.zeros((runs, outputs, width))
        self.spells = self.differences_due = 0
        # The error in a trajectory's energy grows with the root of the number of unknowns.
        self.tolerance = min(0.1, 0.3 / np.sqrt(runs * width))
        self._errors: list[np.ndarray] = []
        self._crawls = 0
        self._gaps: list[np.ndarray] = []
        # By thread, as each of nutpie's has its own trajectory. They do not keep threading.local.
        self._last: dict[int, tuple[np.ndarray, ...]] = {}
        self._points: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def observe(self, x: np.ndarray, value: np.ndarray, predicted: np.ndarray) -> float | None:
        """Note a call. If it ends a bad window, start a spell and return the relative error."""
        now = (x, value, predicted)
        thread = threading.get_ident()
        last, self._last[thread] = self._last.get(thread, now), now
        step, change, expected = (a - b for a, b in zip(now, last, strict=True))
        miss = change - expected - (self.correction @ step[:, :, None])[:, :, 0]
        with np.errstate(all="ignore"):
            errors = np.linalg.norm(miss, axis=1) / np.linalg.norm(change, axis=1)
        self._errors.append(np.nan_to_num(errors, posinf=0))  # no change or no answer: no evidence
        self._crawls += self._crawling(x)
        if len(self._errors) < WINDOW:
            return None
        error = float(np.sqrt(np.mean(np.median(self._errors, axis=0) ** 2)))
        # Far from the posterior the log-density changes so much that a small error stalls too.
        stalled = self._crawls > WINDOW / 2 and (error > _HARMLESS or self.spells)
        self._errors, self._crawls = [], 0
        if error <= self.tolerance and not stalled:
            return None
        self.spells, self.differences_due = self.spells + 1, SPELL
        return error

    def learn(self, x: np.ndarray, gap: np.ndarray) -> None:
        """Note, in a spell, by how much the true Jacobian exceeds the surrogate's."""
        if self._crawling(x) or not self.differences_due:
            return  # the spell lasts until the step size has recovered
        self.differences_due -= 1
        if self.differences_due < SPELL // 4 and self.differences_due % 16 == 0:
            self._gaps.append(np.nan_to_num(gap))
        if not self.differences_due:
            self.correction, self._gaps = np.median(self._gaps, axis=0), []

    def _crawling(self, x: np.ndarray) -> bool:
        """Whether this step repeats the last, as in a trajectory of many hundreds of steps."""
        thread = threading.get_ident()
        older, old = self._points.get(thread, (x, x))
        self._points[thread] = old, x
        repeated = np.abs(x - 2 * old + older) < 0.02 * np.abs(x - old)
        return bool(repeated.sum() > (x != old).sum() / 2)


class SurrogateGradient:
    """A method of differentiation, as in `derivatives`, that asks an expansion."""

    def __init__(self, expansion: Expansion, names: tuple[str, ...], by_position: bool) -> None:
        self.expansion, self.names, self.by_position = expansion, names, by_position
        self._watches: dict[tuple[Layout, int, tuple[int, ...]], _Watch] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return SurrogateGradient, (self.expansion, self.names, self.by_position)

    def __call__(
        self, simulator: Simulator, batch: Batch, wrt: tuple[int, ...], value: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        positions, columns = self._match(batch, wrt)
        shape = (batch.size, len(self.expansion.offset), len(columns))
        key = (batch.layout, batch.size, wrt)
        watch = self._watches.get(key) or self._watches.setdefault(key, _Watch(*shape))
        if watch.spells == MAX_SPELLS:
            return Differences()(simulator, batch, wrt, value)
        x = np.array(batch.gather(positions).T, float, order="C")
        slopes = self.expansion.jacobian(x)[:, :, columns]
        if watch.differences_due:
            value, exact = Differences()(simulator, batch, wrt, value)
            with self._lock:
                watch.learn(x[:, columns], exact.reshape(shape) - slopes)
            return value, exact

        if value is None:
            value = simulator.run_admissible(batch)
        predicted, _ = evaluate(x, *self.expansion.arrays)
        outputs, jacobian = value.reshape(predicted.shape), slopes + watch.correction
        with self._lock:
            if (error := watch.observe(x[:, columns], outputs, predicted)) is not None:
                _report(simulator.name, error, watch)
        failed = np.isnan(outputs[:, 0])
        jacobian[failed] = 0
        # Outside its support the surrogate has no gradient, so those runs are differenced.
        if len(rows := np.flatnonzero(np.isnan(predicted[:, 0]) & ~failed)):
            _, exact = Differences()(simulator, batch.take(rows), wrt, outputs[rows].ravel())
            jacobian[rows] = exact.reshape(len(rows), *shape[1:])
        return value, jacobian.reshape(len(value), -1)

    def _match(self, batch: Batch, wrt: tuple[int, ...]) -> tuple[tuple[int, ...], list[int]]:
        """The arguments that make up the surrogate's inputs, and the inputs that are in ``wrt``."""
        layout, count = batch.layout, len(self.names)
        if batch.shapes is None or batch.offsets[1] != len(self.expansion.offset):
            raise ValueError(
                f"The gradient's surrogate has {len(self.expansion.offset)} output(s), which is "
                "not what each run gives here. Fit it to runs with the same outputs."
            )
        if set(self.names) <= set(layout.names):
            choices = [tuple(map(layout.names.index, self.names))]
        else:
            leading = [tuple(range(stop + 1)) for stop in range(len(layout.names))]
            choices = [layout.varied, *leading] if self.by_position else []
        for positions in choices:
            widths = batch.widths(positions)
            if sum(widths) == count and set(wrt) <= set(positions):
                owners = np.repeat(positions, widths)
                return positions, [int(j) for i in wrt for j in np.flatnonzero(owners == i)]
        raise ValueError(
            f"The gradient's surrogate has the inputs {list(self.names)}, but the simulator takes "
            f"{list(layout.names)} and is differentiated in {[layout.names[i] for i in wrt]}. "
            "Fit the surrogate in every unknown input, with marginals named like the arguments."
        )


def _report(name: str, error: float, watch: _Watch) -> None:
    if watch.spells == 1:
        action = "It is being corrected by finite differences; a better surrogate would save runs."
    elif watch.spells == MAX_SPELLS:
        action = (
            "Corrections did not mend it, so finite differences are used from here on. "
            "Fit the surrogate to more runs, or with narrower marginals."
        )
    else:
        return
    _log.warning(
        "The surrogate gradient of %s is off by %.3g%%, enough to stall NUTS. %s",
        name,
        100 * error,
        action,
    )
