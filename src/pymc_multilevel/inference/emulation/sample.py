"""``sample_emulated``: the call, its progress display, and the verdict on its result."""

import logging
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from scipy.sparse.csgraph import connected_components

from ... import _compat
from ...errors import FidelityError
from ...numerics.memory import require_memory
from ..given_model import given_model
from .density import Density
from .draws import Draws
from .job import Job
from .results import gather
from .rough import corrected
from .runs import OutOfRuns

_log = logging.getLogger("pymc_multilevel")


def sample_emulated(
    draws: int = 1000,
    *,
    chains: int = 4,
    model: pm.Model | None = None,
    tolerance: float = 0.1,
    max_runs: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> _compat.Draws:
    """Sample a posterior through emulators of its simulators, and check it with fresh runs.

    Parameters
    ----------
    draws, chains : int
        The size of the result. Chains are thinned until the effective sample size of every
        unknown is at least a quarter of ``draws * chains``.
    model : pymc.Model, optional
        Any model with continuous unknowns that calls a `ForwardModel`.
    tolerance : float
        The largest standard deviation of log(true density / emulated density) over the draws.
        Posterior means are off by at most about this many posterior standard deviations.
    max_runs : int, optional
        The most runs, of all simulators, that this call may make. By default 20,000 for each
        experiment, and at most a million more than 20,000 for each emulator.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    InferenceData or DataTree
        As from ``pm.sample``, with the groups ``log_likelihood`` and ``posterior_predictive``.
        ``["posterior"].attrs`` holds ``simulator_runs``, ``simulator_failures``,
        ``emulation_error`` and its bound, and their history by round.

    Raises
    ------
    FidelityError
        If the runs end first, or the chains do not mix; ``.result`` is the best result so far.
        Another call with the same seed, or with none, reuses the runs made.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_multilevel as pmm
    >>> decay = pmm.ForwardModel(lambda rate, t: np.exp(-rate * t), "(),(t)->(t)")
    >>> with pm.Model():
    ...     level = decay(pm.LogNormal("rate"), [1.0, 2.0])
    ...     y = pm.Normal("y", level, 0.01, observed=[0.6, 0.37])
    ...     idata = pmm.sample_emulated(200, random_seed=1, progressbar=False)
    >>> round(float(idata["posterior"]["rate"].mean()), 1), decay.runs < 500
    (0.5, True)
    """
    for name, value, least in [
        ("draws", draws, 20),
        ("chains", chains, 1),
        ("max_runs", max_runs, 1),
    ]:
        if value is not None and not (isinstance(value, Real) and float(value) >= least):
            hint = " A model is given as `model=`." if isinstance(value, pm.Model) else ""
            raise ValueError(f"`{name}` is {value!r}. Give a whole number from {least} up.{hint}")
    if not tolerance > 0:
        raise ValueError(f"`tolerance` is {tolerance!r}. Give a positive number, such as 0.1.")
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True), disable=not progressbar)
    with np.errstate(all="ignore"), progress:
        task = progress.add_task("Compiling")

        def show(text: str) -> None:
            progress.update(task, description=text)

        density, shape = Density(given_model(model)), (int(chains), int(draws))
        numbers = 4 * draws * chains * density.size  # the chains, a longer copy, and the result
        require_memory(numbers, f"{draws * chains:,} draws", "Ask for fewer draws.")
        return complete(Job(density, shape, tolerance, max_runs, random_seed, show))


def complete(job: Job) -> _compat.Draws:
    """Carry out a job, and return its result if it can be trusted."""
    try:
        draws = job.emulated() or corrected(job)
    except OutOfRuns as needed:
        state = (
            "nothing is checked yet" if not job.history else f"the error is {job.last.error:.2g}"
        )
        message = (
            f"max_runs={job.runs.limit:,} ended while {job.stage}, which needs at least "
            f"{needed.args[0]:,}. The tolerance is {job.tolerance}, and {state}. Call again with "
            "a larger max_runs; the runs made are reused."
        )
        best = job.best_so_far()
        raise FidelityError(message, best and _result(job, best)) from None
    result = _result(job, draws)
    if objection := _objection(job, draws):
        raise FidelityError(objection, result)
    job.runs.finish()
    job.report("done")
    if dropped := job.chains.modes.dropped:
        # Far below, most hierarchies have a mode in which the noise explains all the scatter.
        digits = min(dropped) / np.log(10)
        _log.log(
            logging.WARNING if digits < 20 else logging.INFO,
            "%d other mode(s) were dropped as negligible, with a probability of about 1e-%.0f.",
            len(dropped),
            digits,
        )
    if (share := draws.statistics["diverging"].mean()) > 0.01:
        _log.warning(
            "%.0f%% of the transitions diverged, so a narrow part of the posterior may be short of "
            "draws. Reparameterise the model, or narrow its priors.",
            100 * share,
        )
    return result


def _objection(job: Job, draws: Draws) -> str | None:
    if not job.last.passes(job.tolerance):
        return (
            f"The error stays at {job.last.error:.2g} against a tolerance of {job.tolerance}, or "
            "runs fail where they were not expected to. Use pm.sample, or raise the tolerance."
        )
    unweighed = connected_components(job.chains.crossings, directed=False)[0] > 1
    if unweighed or min(job.chains.modes.dropped, default=np.inf) < 5:
        return (
            "The posterior has modes whose weights could not be found. Rule out all but one "
            "through the priors, or use pm.sample_smc."
        )
    if (ratio := draws.mixing[1]) > 1.05 + 20 / len(draws.flat):
        return (
            f"The chains did not mix (R-hat {ratio:.2f}). Reparameterise the model, or give the "
            "unknowns that the data do not determine narrower priors."
        )
    return None


def _result(job: Job, draws: Draws) -> _compat.Draws:
    attrs = {
        "inference_library": "pymc_multilevel",
        "simulator_runs": job.runs.spent,
        "simulator_failures": job.runs.failures,
        "emulation_error": float(job.last.error) if job.history else np.inf,
        "emulation_error_bound": float(job.last.bound) if job.history else np.inf,
        "emulation_tolerance": job.tolerance,
        "runs_by_round": np.array([runs for runs, _ in job.history], dtype=int),
        "error_by_round": np.array([found.error for _, found in job.history], dtype=float),
        "correction": job.correction,
        "moves_beside_nuts": int(job.chains.helped),
        "modes": len(job.chains.cells),
        "modes_dropped": len(job.chains.modes.dropped),
    }
    job.report("gathering the results")
    return gather(job.density, draws, attrs, job.rng)
