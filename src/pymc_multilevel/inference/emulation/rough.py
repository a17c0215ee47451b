"""When emulators stall: which rows the simulator must run at every draw, and in what way."""

import numpy as np

from .chains import Draws, until_mixed
from .checking import Check
from .correction import Metropolis, reweight
from .job import EFFECTIVE, Job


def corrected(job: Job) -> Draws:
    """Draws for which the rough rows are run, and the others pass the check."""
    chains, rough = job.chains, [np.zeros(site.rows, bool) for site in job.density.sites]
    found = job.last
    for _ in range(3):
        if found.efficiency < 0.5:
            break
        job.report("sampling")
        draws = job.emulated_draws(EFFECTIVE * 1.2 / found.efficiency)
        found = job.check(draws.flat, 40, 10)
        if found.efficiency > 0.6:
            rough = _all_rough(job, draws.flat, found, rough)
            job.report("correcting with the simulator")
            job.correction = "importance" if any(map(np.any, rough)) else "none"
            job.runs.expect(len(draws.flat) * sum(map(np.sum, rough)))
            if weighted := reweight(job.density, job.runs, draws, rough, job.rng):
                return weighted
            break
        job.emulators.learn_from(found.variances, thorough=False)
        job.emulators.improve(patient=True)
        found = job.check(chains.explore(150, jumps=True), 20, 6)
    points, cells = chains.explore(150, jumps=True), chains.cells
    found = job.check(points, 40, 10)
    for _ in range(3):
        rough = _all_rough(job, points, found, rough)
        job.report("correcting with the simulator")
        job.correction = "metropolis"
        metropolis = Metropolis(chains, job.runs, rough, job.report)
        metropolis.start(points, job.search.leaders[0].point)
        draws = until_mixed(metropolis.run, job.shape[1], EFFECTIVE)
        chains.cells, chains.moving, points = cells, np.ones(job.density.size), draws.flat
        if (found := job.check(points, 40, 6, skip=rough)).passes(job.tolerance):
            break
    return draws


def _all_rough(
    job: Job, points: np.ndarray, found: Check, rough: list[np.ndarray]
) -> list[np.ndarray]:
    """Set rows aside as rough until the others pass a fresh check."""
    for _ in range(5):
        rough = _rough(job, found, rough)
        if (found := job.check(points, 40, 10, skip=rough)).passes(job.tolerance):
            return rough
    return _all_rough(job, points, found, [np.ones_like(flags) for flags in rough])


def _rough(job: Job, found: Check, rough: list[np.ndarray]) -> list[np.ndarray]:
    """Add the rows near failures, and the worst, until the others are well within tolerance."""
    variances = np.sort(np.nan_to_num(np.concatenate(found.variances), nan=np.inf))
    # Errors that move together add up to more than their variances do.
    together = max(1.0, min(found.error**2 / (variances.sum() + 1e-300), 1e6))
    fine = variances[together * np.cumsum(variances) <= (0.35 * job.tolerance) ** 2]
    limit = fine.max(initial=0.0)
    return [
        old | (~(own <= limit) | fragile)[site.groups]
        for site, old, own, fragile in zip(
            job.density.sites, rough, found.variances, found.fragile, strict=True
        )
    ]
