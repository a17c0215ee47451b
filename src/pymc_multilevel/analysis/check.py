"""``check``: can this posterior be trusted?"""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from .._compat import Draws, group
from ..distributions.push_forward import logp_under, push_forwards
from ..forward.graph import simulator_calls
from ..forward.interpreter import evaluate
from ..inference.given_model import given_model
from ..inference.options import require_tolerance
from .at_draws import Sample, free_posterior, spread

OK, CAUTION, FAIL = "ok", "caution", "fail"
_FIRST_DRAWS, _DRAWS = 16, 64
_REFINE = "Leave `method`, `points` and `bandwidth` at their defaults, and lower `tolerance`."


@dataclass(frozen=True)
class Finding:
    """One line of a `Report`. Its ``status`` is ``"ok"``, ``"caution"`` or ``"fail"``."""

    topic: str
    value: float
    status: str
    text: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. It prints as a table, and ``report[topic]`` is one `Finding`."""

    findings: tuple[Finding, ...]
    #: The simulator runs that the check itself made.
    runs: int

    @property
    def ok(self) -> bool:
        """Whether nothing failed."""
        return all(finding.status != FAIL for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, topic: str) -> Finding:
        by_topic = {finding.topic: finding for finding in self.findings}
        if topic not in by_topic:
            raise KeyError(f"The report has no topic {topic!r}. It has {list(by_topic)}.")
        return by_topic[topic]

    def __repr__(self) -> str:
        width = max(len(finding.topic) for finding in self.findings)
        lines = []
        for finding in self.findings:
            head = f"{finding.status:8} {finding.topic:{width}}  "
            indents = {"initial_indent": head, "subsequent_indent": " " * len(head)}
            lines.append(textwrap.TextWrapper(100, **indents).fill(finding.text))  # type: ignore[arg-type]
        if not self.ok:
            verdict = "Do not trust this posterior yet."
        elif any(finding.status == CAUTION for finding in self.findings):
            verdict = "The posterior is usable, with the cautions above."
        else:
            verdict = "No problem was found."
        return "\n".join([*lines, f"{verdict} The check made {self.runs:,} simulator runs."])


def check(
    idata: Draws,
    model: pm.Model | None = None,
    *,
    draws: int | None = None,
    tolerance: float = 0.1,
    random_seed: int | None = 0,
) -> Report:
    """Report on convergence, failed runs, gradients and the error of approximate likelihoods.

    Each `PushForward` is evaluated again at posterior draws, under an independent rule with four
    times the points. The sd of the change in the log-likelihood bounds how far a posterior mean
    could move, in posterior sds. No check at the draws can see a mode that they missed.

    Parameters
    ----------
    idata : InferenceData or DataTree
        The result of any sampler.
    model : pymc.Model, optional
        By default, that of the enclosing ``with`` block.
    draws : int, optional
        The number of draws at which a `PushForward` is evaluated again. Each costs about seven
        times the runs of one likelihood. By default 16, and 64 if those leave the verdict open.
        The result of `sample_emulated` stands for a slow simulator, so there the default makes
        no run, and reports the errors that were measured before and during sampling.
    tolerance : float
        The error, in posterior sds, that passes. Beyond twice as much, the check fails.
    random_seed : int, optional
        For the scramble of the finer rule.

    Returns
    -------
    Report
        Print it, or read ``report.ok``, ``report.findings`` and ``report[topic].value``.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model() as model:
    ...     level = pm.Normal("level")
    ...     y = pm.Normal("y", pmm.ForwardModel(lambda x: 2 * x)(level), observed=[0.3])
    ...     idata = pm.sample(chains=2, cores=1, random_seed=1, progressbar=False)
    >>> report = pmm.check(idata, model=model)
    >>> report.ok, report["failed runs of <lambda>"].value
    (True, 0.0)
    """
    model = given_model(model)
    require_tolerance(tolerance)
    sample = Sample(idata, model, _DRAWS if draws is None else draws)
    approximate, attributes = push_forwards(model), group(idata).attrs
    emulated = "emulation_error" in attributes
    densities = [logp_under(rv, rv, rv.owner.op.likelihood.rule) for rv in approximate]
    calls = simulator_calls([*model.basic_RVs, *model.potentials, *densities])
    simulators = list(dict.fromkeys(call.op.evaluator.simulator for call in calls))
    before = sum(simulator.runs for simulator in simulators)

    # Rules are tuned on the scrambles with small seeds.
    seed = int(np.random.default_rng(random_seed).integers(2**10, 2**31))
    findings = [*_convergence(idata, model), *_conflicts(idata, model)]
    findings += map(_failures, simulators)
    if not emulated:  # that sampler uses no derivative of the simulator
        findings += [line for each in simulators for line in _gradient(each, calls, sample)]
    for rv in approximate:
        if emulated and draws is None and np.isfinite(rv.owner.op.likelihood.rule.error):
            findings.append(_as_chosen(rv, tolerance))
        else:
            findings.append(_fidelity(rv, sample, seed, tolerance, thorough=draws is not None))
    if emulated:
        findings.append(_emulation(attributes, tolerance))
    after = sum(simulator.runs for simulator in simulators)
    return Report(tuple(findings), after - before)


def _judge(
    topic: str, value: float, limits: tuple[float, float], text: str, advice: str
) -> Finding:
    """A finding that is fine up to the first limit and fails beyond the second, or if NaN."""
    sign = 1 if limits[0] <= limits[1] else -1
    passed = [sign * value <= sign * limit for limit in limits]
    status = OK if passed[0] else CAUTION if passed[1] else FAIL
    return Finding(topic, float(value), status, f"{text}." if status == OK else f"{text}. {advice}")


def _convergence(idata: Draws, model: pm.Model) -> Iterator[Finding]:
    posterior = free_posterior(idata, model)
    sizes = np.errstate(all="ignore")(az.ess)(posterior)
    if posterior.sizes["chain"] == 1:  # its halves stand in for two chains
        half = posterior.sizes["draw"] // 2
        posterior = posterior.isel(chain=0, drop=True).head(draw=2 * half).drop_vars("draw")
        posterior = posterior.coarsen(draw=half).construct(draw=("chain", "draw"))
    rhat, name = _worst(np.errstate(all="ignore")(az.rhat)(posterior), 1)
    advice = "The chains disagree: draw more, or use pm.sample_smc if there are several modes."
    yield _judge("R-hat", rhat, (1.01, 1.05), f"At most {rhat:.3f}, for {name}", advice)
    ess, name = _worst(sizes, -1)
    text = f"At least {ess:.0f} effective draws, for {name}"
    yield _judge("effective sample size", ess, (400, 100), text, "Draw more.")
    stats = group(idata, "sample_stats") if "sample_stats" in idata else {}
    if "diverging" in stats:
        count, total = int(stats["diverging"].sum()), stats["diverging"].size
        advice = "Raise `target_accept` or reparameterise. Failed runs also count as divergences."
        most = total / 100
        if group(idata).attrs.get("moves_beside_nuts"):
            most, advice = total / 2, "Other moves took over there; see that another seed agrees."
        yield _judge("divergences", count, (0, most), f"{count} in {total} draws", advice)


def _conflicts(idata: Draws, model: pm.Model) -> Iterator[Finding]:
    """Unknowns that the data drive far into a tail of their prior, as a wrong unit does."""
    posterior = free_posterior(idata, model)
    for rv in model.free_RVs:
        if set(ancestors(rv.owner.inputs)) & set(model.basic_RVs):
            continue
        try:
            below = evaluate(pm.logcdf(rv, np.median(posterior[rv.name], axis=(0, 1))))
        except NotImplementedError:
            continue
        if (tail := np.minimum(np.exp(below), abs(np.expm1(below))).min()) * below.size < 1e-5:
            text = f"The posterior lies in a tail of the prior that holds {tail:.0e}"
            advice = "Check the units of the data and of the prior, and look at `plot_fit`."
            yield Finding(f"prior of {rv.name}", float(tail), CAUTION, f"{text}. {advice}")


def _worst(diagnostics: Any, sign: int) -> tuple[float, str]:
    """The extreme value and its variable. Elements that are constant by design give NaN."""
    extremes = {
        name: float(
            np.nan_to_num(np.fmax.reduce(sign * x.to_numpy().ravel()), nan=np.inf, posinf=np.inf)
        )
        for name, x in diagnostics.data_vars.items()
    }
    name = max(extremes, key=extremes.__getitem__)
    return sign * extremes[name], name


def _failures(simulator: Any) -> Finding:
    failures, stored = simulator.failures, simulator.stored_failures
    advice = "Those inputs have zero likelihood: make sure that they are truly impossible."
    text = f"{failures:,} of {simulator.runs:,} runs" + f", and {stored:,} in the store" * bool(
        stored
    )
    return _judge(f"failed runs of {simulator.name}", failures + stored, (0, np.inf), text, advice)


def _gradient(simulator: Any, calls: Sequence[Apply], sample: Sample) -> Iterator[Finding]:
    """Compare the derivatives in use with central differences, for a few runs at three draws."""
    errors: dict[str, list[float]] = {}
    for call in calls:
        op = call.op
        if op.evaluator.simulator is not simulator or not op.layout.varied:
            continue
        for inputs in sample.evaluate(call.inputs, (0, sample.size // 2, sample.size - 1)):
            batch = op.batch(inputs)
            batch = batch.take(np.linspace(0, batch.size - 1, min(batch.size, 7)).astype(int))
            worked = ~np.isnan(simulator.run(batch)[batch.offsets[:-1]])
            if worked.any():
                found = op.evaluator.gradient_error(
                    batch.take(np.flatnonzero(worked)), op.layout.varied
                )
                for name, error in found.items():
                    errors.setdefault(name, []).append(error)
    if errors:
        # The median passes over a draw that happens to sit on a kink.
        medians = {name: float(np.median(values)) for name, values in errors.items()}
        name = max(medians, key=medians.__getitem__)
        yield _judge(
            f"gradient of {simulator.name}",
            medians[name],
            (0.01, 0.1),
            f"Relative error at most {medians[name]:.1g}, for {name}",
            "This slows NUTS and misleads optimisers. Check the Jacobian, or set `digits`.",
        )


def _fidelity(
    rv: TensorVariable, sample: Sample, seed: int, tolerance: float, thorough: bool
) -> Finding:
    likelihood, draws = rv.owner.op.likelihood, np.arange(sample.size)
    rules, change = [likelihood.rule, likelihood.rule.finer(seed)], np.zeros(sample.size)
    first = draws if thorough else draws[:: -(-sample.size // _FIRST_DRAWS)]
    for chosen in first, np.setdiff1d(draws, first):
        own, finer = sample.log_likelihoods(rv, rules, chosen).T
        with np.errstate(invalid="ignore"):
            change[chosen] = finer - own
        if spread(change[first]) < tolerance / 4:
            draws = first
            break
    change = change[draws]
    error, text = spread(change), f"By {likelihood.describe()}. "
    if np.isfinite(error):
        shifts = {
            name: abs(np.cov(x[draws], change)[0, 1] / x[draws].std(ddof=1))
            for name, x in sample.scalars().items()
            if np.ptp(x[draws])
        }
        text += f"Under a finer rule, posterior means could move by up to {error:.2g} sd"
        if shifts:
            name = max(shifts, key=shifts.__getitem__)
            text += f"; that of {name} moves most, by {shifts[name]:.2g}"
    else:
        text += "It, or a finer rule, gives zero likelihood at some draws"
    return _judge(f"likelihood of {rv.name}", error, (tolerance, 2 * tolerance), text, _REFINE)


def _as_chosen(rv: TensorVariable, tolerance: float) -> Finding:
    rule = rv.owner.op.likelihood.rule
    text = (
        f"By {rv.owner.op.likelihood.describe()}, whose error was {rule.error:.2g} where it was "
        f"chosen. `draws=16` measures it over the posterior, in about "
        f"{16 * (rule.runs + rule.finer(0).runs):,} runs per set of conditions"
    )
    return _judge(f"likelihood of {rv.name}", rule.error, (tolerance, 2 * tolerance), text, _REFINE)


def _emulation(attributes: Any, tolerance: float) -> Finding:
    error, runs = float(attributes["emulation_error"]), int(attributes["simulator_runs"])
    text = f"After {runs:,} runs, posterior means could be off by up to {error:.2g} sd"
    advice = "Call pmm.sample_emulated with a lower `tolerance` or a higher `max_runs`."
    return _judge("emulation", error, (tolerance, 2 * tolerance), text, advice)
