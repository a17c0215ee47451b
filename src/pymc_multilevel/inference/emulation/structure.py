"""What a model's log-density shows of itself before any run: scales, and independent blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...numerics.arrow import Partition
from ...numerics.patches import unbend
from .density import Density

MOST_SHARED = 1000


@dataclass(frozen=True)
class Structure:
    """Each experiment's unknowns are a block. Given the shared ones, blocks are independent."""

    partition: Partition
    #: The block of each term of the log-density, and of each site's rows; -1 for none.
    term_blocks: np.ndarray
    row_blocks: list[np.ndarray]
    #: Which unknowns reach a simulator.
    simulated: np.ndarray

    @property
    def count(self) -> int:
        return len(self.partition.local)

    def by_block(self, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.term_blocks + 1, terms, self.count + 1)[1:]

    def rows_of(self, blocks: np.ndarray, site: int, others: bool = False) -> np.ndarray:
        """Spread a flag for each block over a site's rows; ``others`` for rows of no block."""
        return np.append(blocks, others)[self.row_blocks[site]]

    def blocks_of(self, rows: list[np.ndarray]) -> np.ndarray:
        """Which blocks have a flagged row at any site."""
        flags = np.zeros(self.count + 1, bool)
        for flagged, blocks in zip(rows, self.row_blocks, strict=True):
            flags[blocks[flagged]] = True
        return flags[:-1]


def survey(density: Density, prior: np.ndarray, rng: np.random.Generator) -> Structure:
    """Probe the density, with placeholders for the simulators. Sets the sites' scales too."""
    centre, scale = np.median(prior, axis=0), _spread(prior)
    _survey_inputs(density, prior, centre, scale, rng)
    point = next((p for p in (centre, *prior) if np.isfinite(density.evaluate(p).logp)), centre)
    nudge = 1e-3 * scale * rng.uniform(0.5, 1, density.size)

    def observe(point: np.ndarray) -> np.ndarray:
        found = density.evaluate(point)
        return np.nan_to_num(np.concatenate([found.terms, *[x.ravel() for x in found.x]]))

    base = observe(point)

    def changed(moved: np.ndarray) -> np.ndarray:
        other = point.copy()
        other[moved] += nudge[moved]
        return observe(other) != base

    edges = np.cumsum([0, *map(math.prod, density.shapes)])
    variables = [
        np.arange(a, b).reshape(s)
        for a, b, s in zip(edges, edges[1:], density.shapes, strict=False)
    ]
    terms, simulated = len(density.is_prior), np.zeros(density.size, bool)
    for variable in variables:
        simulated[variable] = changed(variable.ravel())[terms:].any()

    local, owners = np.empty((0, 0), int), np.full(len(base), -1)
    lengths = {n for v in variables if simulated[v].any() for n in v.shape if n > 1}
    for length in sorted(lengths, reverse=True) * bool(np.isfinite(density.evaluate(point).logp)):
        found, claimed = np.empty((length, 0), int), np.full(len(base), -1)
        for variable in sorted(variables, key=lambda v: not simulated[v].any()):
            for axis in np.flatnonzero(np.equal(variable.shape, length)):
                columns = np.moveaxis(variable, axis, 0).reshape(length, -1)
                own = _owners(changed, columns)
                if own is not None and np.all((own == claimed) | (own < 0) | (claimed < 0)):
                    found, claimed = np.hstack([found, columns]), np.maximum(own, claimed)
                    break
        if simulated[found].any() and found.size > local.size:
            local, owners = found, claimed

    shared = np.setdiff1d(np.arange(density.size), local)
    if len(shared) > MOST_SHARED:
        raise ValueError(
            f"{len(shared):,} unknowns are shared between experiments, and sample_emulated takes "
            f"at most {MOST_SHARED:,}. If they belong to single experiments, give the "
            "likelihood one term per experiment and not their sum; otherwise use pm.sample."
        )
    parts = np.split(owners[terms:], np.cumsum([s.rows * s.inputs for s in density.sites])[:-1])
    rows = [
        part.reshape(s.rows, -1).max(axis=1) for part, s in zip(parts, density.sites, strict=True)
    ]
    return Structure(Partition(shared, local, scale), owners[:terms], rows, simulated)


def _owners(changed: Callable[[np.ndarray], np.ndarray], columns: np.ndarray) -> np.ndarray | None:
    """The one block that each observed number depends on, found bit by bit; None if several."""
    blocks, owners, touched = np.arange(len(columns)), np.array(0), np.array(False)
    for bit in range(int(len(columns) - 1).bit_length()):
        off, on = (changed(columns[(blocks >> bit) % 2 == side].ravel()) for side in (0, 1))
        if (on & off).any():
            return None
        owners, touched = owners + (on.astype(int) << bit), touched | on | off
    return np.where(touched, owners, -1)


def _survey_inputs(
    density: Density,
    prior: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
    rng: np.random.Generator,
) -> None:
    extremes = centre + 8 * scale * rng.choice([-1, 1], (16, density.size))
    seen = [density.evaluate(point).x for point in (*prior, *extremes)]
    for s, site in enumerate(density.sites):
        x = np.array([inputs[s] for inputs in seen])
        # What one simulator hands to the next is not known yet.
        if not site.downstream:
            site.positive[:] = ~(x < 0).any(axis=(0, 1)) & (x[: len(prior)] > 0).all(axis=(0, 1))
        site.scale = _spread(unbend(x[: len(prior)], site.positive).reshape(-1, site.inputs))


def _spread(draws: np.ndarray) -> np.ndarray:
    """A standard deviation that heavy tails do not inflate."""
    low, high = np.nanquantile(draws, [0.16, 0.84], axis=0)
    return np.where(high > low, (high - low) / 2, 1e-3 * np.abs(high) + 1e-300)
