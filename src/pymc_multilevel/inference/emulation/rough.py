"""When emulators stall: which rows the simulator must run at every draw, and in what way."""

import numpy as np

from .checking import Check
from .draws import Draws, until_mixed
from .importance import reweighted
from .job import EFFECTIVE, Job
from .metropolis import Metropolis


def corrected(job: Job) -> Draws:
    """Draws for which the rough rows are run, and the others pass the check."""
    rough = [np.zeros(site.rows, bool) for site in job.density.sites]
    points, found = _trained(job)
    even = found.efficiency > 0.5
    for _ in range(4):
        rough = _all_rough(job, points, found, rough)
        job.report("correcting with the simulator")
        if not any(map(np.any, rough)):
            draws = job.emulated_draws(EFFECTIVE)
        elif even and (weighted := reweighted(job, rough)):
            draws, job.correction = weighted, "importance"
        else:
            draws, job.correction, even = _metropolis(job, points, rough), "metropolis", False
        if (found := job.check(points := draws.flat, 40, 6, skip=rough)).passes(job.tolerance):
            break
    return draws


def _metropolis(job: Job, points: np.ndarray, rough: list[np.ndarray]) -> Draws:
    chains, cells = job.chains, job.chains.cells
    metropolis = Metropolis(chains, job.runs, rough, job.report)
    metropolis.start(points, chains.modes.frames[0].centre)
    draws = until_mixed(metropolis.run, job.shape[1], EFFECTIVE)
    chains.cells, chains.moving = cells, np.ones(job.density.size)
    return draws


def _trained(job: Job) -> tuple[np.ndarray, Check]:
    """Train on while that makes the weights more even; a round costs far less than correcting."""
    efficiencies = [0.0, 0.0]
    while True:
        job.report("sampling")
        found = job.check(points := job.chains.explore(100, jumps=True), 40, 10)
        efficiencies.append(found.efficiency)
        if efficiencies[-1] > 0.8 or efficiencies[-1] < min(efficiencies[-3:-1]) + 0.1:
            return points, found
        job.learn(found)


def _all_rough(
    job: Job, points: np.ndarray, found: Check, rough: list[np.ndarray]
) -> list[np.ndarray]:
    """Set rows aside as rough until the others pass a fresh check."""
    for _ in range(5):
        rough = _rough(job, found, rough)
        # Where many are rough, the rest have tails that a later check would find, at a high price.
        rough = [flags | (flags.mean() > 0.25) for flags in rough]
        if (found := job.check(points, 40, 10, skip=rough)).passes(job.tolerance):
            return rough
    return [np.ones_like(flags) for flags in rough]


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
