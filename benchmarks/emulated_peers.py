"""Runs per experiment for a smallest ESS of 1000: samplers without gradients, and sample_emulated.

    python benchmarks/emulated_peers.py --data FOLDER [PROBLEM ...]

Each peer starts in the right mode, and all but impala with a tuned proposal, free of charge. Costs
are scaled from the ESS that it reached. NUTS with differences is in emulated.py.
"""

import argparse
import logging
import time
from pathlib import Path

import arviz as az
import emcee
import numpy as np
from impala import superCal

from emulated import PROBLEMS, counted
from pymc_multilevel.inference.emulation.density import Density
from pymc_multilevel.inference.emulation.job import Job
from pymc_multilevel.inference.emulation.sample import complete

NAMES = ["beams", "theophylline", "michaelis-menten-40", "lynx-hare", "warfarin"]


def smallest_ess(draws):
    return min(float(az.ess(draws[..., i])) for i in range(draws.shape[-1]))


def use_the_simulator(site):
    rows, flat = np.arange(site.rows), np.zeros((len(site.owner), site.inputs))
    site.stand_in = lambda x: (site.simulator.run(site.batch.moved(site.unknown, x.T, rows)), flat)


def gibbs(job, iterations=12_000):
    """Metropolis within Gibbs: vectorised, accepted per experiment, with a ridge move."""
    density, structure, rng = job.density, job.structure, np.random.default_rng(1)
    frame, partition = job.chains.cells[0].frame, structure.partition
    shared, local, unsimulated = partition.shared, partition.local, ~structure.simulated
    free, kept = shared[unsimulated[shared]], np.ix_(*[unsimulated[shared]] * 2)
    spread = np.linalg.cholesky(np.linalg.inv(np.linalg.inv(frame.corner @ frame.corner.T)[kept]))
    point, draws, runs = frame.centre.copy(), [], 0
    here = density.evaluate(point)

    def metropolis(move, given):
        there = density.evaluate(point + move, given)
        return (
            (point + move, there)
            if np.log(rng.random()) < there.logp - here.logp
            else (point, here)
        )

    def walk(unknowns):
        scores = np.zeros(len(point))
        scores[unknowns] = 2.4 / np.sqrt(unknowns.shape[-1]) * rng.normal(size=unknowns.shape)
        return frame.push(scores)

    for _ in range(iterations):
        if local.size:
            there = density.evaluate(moved := point + walk(local))
            point, accepted = job.chains.accept_blocks(point, moved, there.terms - here.terms, 0.0)
            outputs = np.where(
                structure.rows_of(accepted, 0)[density.sites[0].owner], there.y[0], here.y[0]
            )
            here, runs = density.evaluate(point, [outputs]), runs + 1
        if len(free) < len(shared):
            (point, here), runs = (
                metropolis(walk(shared[structure.simulated[shared]]), None),
                runs + 1,
            )
        for _ in range(3):  # these need no run
            move = np.zeros(len(point))
            move[free] = 2 / np.sqrt(len(free)) * spread @ rng.normal(size=len(free))
            point, here = metropolis(move, here.y)
        draws.append(point)
    return runs, smallest_ess(np.reshape(draws, (2, -1, len(point))))


def ensemble(job, evaluations=100_000):
    """emcee with differential evolution moves."""
    frame, rng = job.chains.cells[0].frame, np.random.default_rng(1)
    size = len(frame.centre)
    walkers = frame.centre + [frame.push(z) for z in rng.normal(size=(2 * size + 16, size))]
    moves = [(emcee.moves.DEMove(), 0.8), (emcee.moves.DESnookerMove(), 0.2)]
    sampler = emcee.EnsembleSampler(
        *walkers.shape, lambda x: job.density.evaluate(x).logp, moves=moves
    )
    sampler.run_mcmc(walkers, evaluations // len(walkers))
    # On a short chain this estimate is too low, in emcee's favour.
    return evaluations, evaluations / sampler.get_autocorr_time(tol=0).max()


def hierarchical(job, iterations=9000):
    """impala's calibHier, in which all inputs and the noise vary between experiments."""
    site, model = job.density.sites[0], job.density.model
    centre, rows = (
        np.log(job.density.evaluate(job.chains.cells[0].frame.centre).x[0]),
        np.arange(site.rows),
    )
    bounds = {f"x{i}": np.array([x.min() - 1, x.max() + 1]) for i, x in enumerate(centre.T)}
    data, runs = model.rvs_to_values[model.observed_RVs[0]].data.ravel(), [0]

    def simulator(x):
        runs[0] += len(x) / site.rows
        batch = site.batch.moved(site.unknown, np.exp(x).T, np.resize(rows, len(x)))
        # impala reads each experiment's own columns from its row.
        return np.repeat(site.simulator.run(batch).reshape(-1, len(data)), site.rows, axis=0)

    noise = np.std(data - job.density.evaluate(job.chains.cells[0].frame.centre).y[0])
    setup, k = superCal.CalibSetup(bounds, theta0_start=np.full((1, site.inputs), 0.5)), site.inputs
    setup.addVecExperiments(
        yobs=data,
        model=superCal.ModelF(simulator, bounds.keys(), exp_ind=site.owner),
        sd_est=[noise] * site.rows,
        s2_df=[20] * site.rows,
        s2_ind=site.owner,
        theta_ind=site.owner,
    )
    setup.setTemperatureLadder(np.ones(1))
    setup.setMCMC(nmcmc=iterations, decor=100, start_var_theta=1e-5, start_var_ls2=1e-2)
    setup.setHierPriors(np.full(k, 0.5), np.eye(k), k + 2, 0.01 * np.eye(k))
    np.random.seed(1)  # noqa: NPY002  (impala uses the global generator)
    found = superCal.calibHier(setup)
    draws = np.hstack([found.theta0[:, 0], found.theta[0][:, 0].reshape(iterations, -1)])
    return runs[0] * 2 / 3, smallest_ess(draws[iterations // 3 :].reshape(2, -1, draws.shape[1]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in options.names:
        build, count, _ = PROBLEMS[name]
        (model, simulator), clock = counted(build, options.data), time.process_time()
        job = Job(Density(model), (4, 1000), 0.1, None, 1, lambda _: None)
        complete(job)
        seconds = time.process_time() - clock + 0.01 * simulator.runs
        print(f"{name}: sample_emulated {simulator.runs / count:,.0f}; {seconds:.0f} s at 10 ms")
        use_the_simulator(job.density.sites[0])
        for peer in (gibbs, ensemble, hierarchical)[: 2 + (count > 1)]:
            runs, ess = peer(job)
            cost = 1000 * runs / ess
            print(
                f"  {peer.__name__}: {cost:,.0f} (ESS {ess:.0f} reached); its runs alone take "
                f"{0.01 * cost * count / seconds:,.0f} times as long",
                flush=True,
            )


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
