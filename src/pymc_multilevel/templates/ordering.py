"""Making sure that a simulator which steps through time gets its rows in order of time.

Rows reach it sorted by the first ``along`` column. A table that is kept in order of another one
suggests that the columns were listed the wrong way round, which matters for some simulators only.
"""

from typing import TYPE_CHECKING

import numpy as np
import pymc as pm

from .assembly import Assembly
from .table import Table

if TYPE_CHECKING:
    from .multilevel import Multilevel


def refuse_if_order_matters(template: "Multilevel", table: Table, rival: str) -> None:
    """Run each experiment sorted in both ways, at one draw of the priors, and compare."""
    along = list(dict.fromkeys([rival, *table.along]))
    other = Table(table.source, template.experiment, along, table.outputs)
    try:
        ours, theirs = (_outputs(template, x) for x in (table, other))
        if np.isfinite(ours).any() and np.allclose(ours, theirs, 1e-6, 0, equal_nan=True):
            return
    except NotImplementedError:  # an improper prior cannot be drawn from
        pass
    raise ValueError(
        f"The table is in order of {rival!r}, but `along` sorts it by {table.along[0]!r}, and the "
        f"order may matter to the simulator. List {rival!r} first in `along`, or sort the table "
        f"by {table.along[0]!r}."
    )


def _outputs(template: "Multilevel", table: Table) -> np.ndarray:
    outputs = Assembly(template, table).forecast(noise=False, discrepancy=False).outputs
    values = pm.draw([x.mean for x in outputs.values()], random_seed=0, mode="FAST_COMPILE")
    return np.array(values)[:, np.argsort(table.positions)]
