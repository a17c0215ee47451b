"""One specimen's inputs from its own data, from an update, and from all the data at once."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from .._compat import Draws
from .labels import positions
from .population import Population
from .table import Table

if TYPE_CHECKING:
    from .multilevel import Multilevel


def borrow_strength(
    template: "Multilevel",
    table: Table,
    specimen: Any,
    sampler: Callable[..., Draws],
    options: Mapping[str, Any],
    rng: np.random.Generator,
) -> xr.Dataset:
    own = [
        name
        for name, x in template.each_input.items()
        if isinstance(x, Population) and x.by in (None, table.dim)
    ]
    if template.experiment is None or template.is_noise_free or not own or len(table.labels) < 2:
        raise ValueError(
            "Borrowing strength needs an `experiment` column with two or more labels, a "
            "Population, and data with a Noise."
        )
    if (number := positions([specimen], table.labels)[0]) < 0:
        raise ValueError(
            f"The table has no measurement of {table.dim} {specimen!r}. Check the label."
        )
    alone, others = (table.subset((table.owners == number) == flag) for flag in (True, False))
    seeds = iter(rng.integers(2**31, size=4).tolist())

    def fit(part: pd.DataFrame) -> Draws:
        return sampler(model=template.build(part), random_seed=next(seeds), **options)

    results = {
        "simple": fit(alone),
        "staged": template.update(fit(others), alone, next(seeds), sampler=sampler, **options),
        "multilevel": fit(table.source),
    }
    label = {table.dim: table.labels[number]}
    parts = [
        xr.Dataset({name: x["posterior"][name].sel(label, drop=True) for name in own})
        for x in results.values()
    ]
    approaches = pd.Index(list(results), name="approach", dtype=object)
    return xr.concat(parts, approaches).transpose("chain", "draw", ...)
