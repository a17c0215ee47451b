"""The places where a model calls a simulator, and the Op that stands in for each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch import numba_funcify

from ...errors import SimulatorError
from ...forward.backends import python_kernel
from ...forward.op import PortableOp, contract
from ...numerics.patches import Quilt
from ...simulation.batch import Batch
from ...simulation.derivatives import limits_of
from ...simulation.simulator import Simulator
from .runs import Runs

#: From inputs (rows, inputs) to the flat outputs and their Jacobian (outputs, inputs).
StandIn = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
Needed = Literal["nothing", "values", "slopes"]

#: Rows share emulators when there are at least this many for each set of conditions.
_CROWD = 16


class Site:
    """One call of a simulator: a row for each experiment, with some arguments unknown."""

    def __init__(
        self,
        simulator: Simulator,
        batch: Batch,
        unknown: tuple[int, ...],
        downstream: bool,
        crowded: bool,
    ) -> None:
        #: Whether some of its inputs are another site's outputs.
        self.downstream = downstream
        self.simulator, self.batch, self.unknown = simulator, batch, unknown
        self.rows, self.inputs = batch.size, sum(batch.widths(unknown))
        self.sizes = np.diff(batch.offsets)
        #: The row of each output.
        self.owner = np.repeat(np.arange(self.rows), self.sizes)
        self.limits = limits_of(simulator, batch.layout, unknown, batch.widths(unknown))
        self._bounded = bool(np.isfinite(self.limits).any())
        kinds: dict[Any, int] = {}
        groups = np.array([kinds.setdefault(key, len(kinds)) for key in self._conditions(batch)])
        self.crowded = crowded or self.rows >= _CROWD * len(kinds)
        #: The emulator of each row, and the rows of each emulator.
        self.groups = groups if self.crowded else np.arange(self.rows)
        order = np.argsort(self.groups, kind="stable")
        self.members = np.split(order, np.cumsum(np.bincount(self.groups))[:-1])
        #: Which inputs cannot be negative, and the spread of each (logged if so) under the prior.
        self.positive, self.scale = np.zeros(self.inputs, bool), np.ones(self.inputs)
        self._kinds = list(kinds)
        self._runs: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in self.members]

        self.stand_in: StandIn = self.placeholder
        #: Outputs to use in place of the stand-in's, NaN where there are none.
        self.given: np.ndarray | None = None
        #: The inputs and outputs of the last evaluation.
        self.x = self.y = np.empty(0)
        #: What the present evaluation depends on.
        self.needed: Needed = "slopes"

    def pools_with(self, other: "Site") -> bool:
        """Whether one site's runs serve the other, where their conditions are equal."""
        own, theirs = (
            (site.simulator, site.batch.layout, site.unknown, site.inputs) for site in (self, other)
        )
        return self.crowded and other.crowded and own == theirs

    def share_runs_with(self, other: "Site") -> None:
        if self.pools_with(other):
            pools = dict(zip(other._kinds, other._runs, strict=True))
            self._runs = [pools.get(*pair) for pair in zip(self._kinds, self._runs, strict=True)]

    def placeholder(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Harmless outputs that depend on every input of their own row."""
        y = 0.5 + 0.1 * np.sin(np.log(np.abs(x) + 1e-300) @ np.sqrt(2 + np.arange(self.inputs)))
        return y[self.owner], np.zeros((len(self.owner), self.inputs))

    def compute(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        if self.needed == "nothing":
            return np.full(len(self.owner), 0.5), np.zeros((len(self.owner), self.inputs))
        self.x = x = inputs[0].copy()
        if self.needed == "values" and isinstance(self.stand_in, Quilt):
            y, jacobian = self.stand_in(x, sloped=False)
        else:
            y, jacobian = self.stand_in(x)
        if self.given is not None:
            y = np.where(np.isnan(self.given), y, self.given)
        if self._bounded and self.stand_in != self.placeholder:
            y = np.where(self.inside(x)[self.owner], y, np.nan)
        self.y = y
        return y.copy(), jacobian

    def inside(self, x: np.ndarray) -> np.ndarray:
        return np.all((x >= self.limits[:, 0]) & (x <= self.limits[:, 1]), axis=1)

    def matches(self, batch: Batch, x: np.ndarray) -> bool:
        """Whether a batch is this site's at the inputs ``x``."""
        own = self.batch.moved(self.unknown, x.T, np.arange(self.rows))
        alike = batch.layout == own.layout and all(
            a.shape == b.shape and (i in self.unknown or a.tobytes() == b.tobytes())
            for i, (a, b) in enumerate(zip(batch.columns, own.columns, strict=True))
        )
        return alike and np.allclose(batch.gather(self.unknown), x.T, 1e-10, 0)

    def groups_of(self, batch: Batch) -> np.ndarray | None:
        """The shared emulator for each run of another batch; None unless all have one."""
        if not self.crowded or batch.layout.names != self.batch.layout.names:
            return None
        kinds = {kind: group for group, kind in enumerate(self._kinds)}
        groups = np.array([kinds.get(key, -1) for key in self._conditions(batch)])
        return groups if np.all(groups >= 0) else None

    def _conditions(self, batch: Batch) -> Iterator[tuple[Any, ...]]:
        known = [column for i, column in enumerate(batch.columns) if i not in self.unknown]
        return zip(*[[row.tobytes() for row in c] for c in known], [0] * batch.size, strict=True)

    def never_works(self) -> SimulatorError:
        return SimulatorError(
            f"No start was found: at every draw from the prior, {self.simulator.name} failed or "
            "the data were impossible. Check the simulator there, or narrow the priors."
        )

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Add up values that are given for each output."""
        return np.bincount(self.owner, values, self.rows)

    def run(self, runs: Runs, rows: np.ndarray, x: np.ndarray, keep: bool = True) -> np.ndarray:
        """The simulator's flat outputs for the given rows at inputs (len(rows), inputs)."""
        if not len(rows):
            return np.empty(0)
        batch = self.batch.moved(self.unknown, np.ascontiguousarray(x.T), rows)
        values = runs(self.simulator, batch)
        if keep:
            groups = self.groups[rows]
            order = np.argsort(groups, kind="stable")
            for own in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
                y = values[batch.places(own)].reshape(len(own), -1)
                self._runs[groups[own[0]]].append((x[own], y))
        return values

    def known(self, group: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inputs and outputs of a group's runs that worked, and the inputs that failed."""
        empty = np.empty((0, self.inputs)), np.empty((0, self.sizes[self.members[group][0]]))
        x, y = (np.concatenate(parts) for parts in zip(empty, *self._runs[group], strict=True))
        self._runs[group][:] = [(x, y)]
        worked = np.isfinite(y).all(axis=1)
        return x[worked], y[worked], x[~worked & self.inside(x) & np.isfinite(x).all(axis=1)]


class Emulate(PortableOp):
    """Gives whatever a site's stand-in gives, so that one compiled graph serves every stage."""

    __props__ = ("site",)
    may_fail = True

    def __init__(self, site: Site) -> None:
        self.site = site

    def make_node(self, x: Any) -> Apply:
        shapes = self.output_shapes(None, None)
        return Apply(self, [x], [pt.tensor(dtype="float64", shape=shape) for shape in shapes])

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        storage[0][0], storage[1][0] = self.site.compute(inputs)

    def output_shapes(self, node: Any, shapes: Any) -> list[tuple[int, ...]]:
        return [(len(self.site.owner),), (len(self.site.owner), self.site.inputs)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        site = self.site
        sizes = pt.constant(site.sizes if np.ptp(site.sizes) else site.sizes[0])
        return [contract(cotangents[0], outputs[1], sizes, (site.rows, site.inputs))]


@numba_funcify.register(Emulate)
def _kernel(op: Emulate, node: Apply, **_: Any) -> Any:
    return python_kernel(op.site.compute, node)
