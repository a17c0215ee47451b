"""Making PyMC's samplers and nutpie stop for a simulator's bug, and start where it works.

nutpie turns every exception into a divergence and returns a full, wrong trace; PyMC drops the
draws made so far. Neither has a hook for this, so a few of their functions are wrapped, once,
when a simulator first enters a graph. Models without a simulator behave as before.
"""

import functools
import importlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from .._compat import Draws, from_groups, labelled
from ..errors import SimulatorError
from ..simulation.processes import interrupt
from .starts import avoiding_failures


class _Alarm:
    """Where nutpie's threads leave an error for the thread that waits for them."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.heard = threading.Event()


#: One for each of nutpie's samplers that is under way.
_alarms: list[_Alarm] = []


def watched(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call a function from what may be one of nutpie's threads, passing its error on to nutpie."""
    try:
        if _alarms and _alarms[-1].error is not None and _in_other_thread():
            raise SimulatorError("Sampling is being stopped after an earlier error.")
        return function(argument)
    except BaseException as error:
        alarms = list(_alarms) if _in_other_thread() else []
        for alarm in alarms:
            alarm.error = alarm.error or error
        for alarm in alarms:  # held until the draws are saved, so that no false ones are added
            alarm.heard.wait(timeout=5)
        raise


def _in_other_thread() -> bool:
    return threading.get_ident() != threading.main_thread().ident


@functools.cache
def wrap_pymc() -> None:
    _wrap("pymc.sampling.mcmc", "_sample_many", _keeping_draws)
    _wrap("pymc.sampling.mcmc", "_mp_sample", _keeping_draws)
    _wrap("pymc.initial_point", "make_initial_point_fn", _safe_jitter)
    for module in ("pymc.sampling.mcmc", "pymc.tuning.starting"):
        _wrap(module, "make_initial_point_fns_per_chain", _safe_chain_starts)
    _wrap("pymc.tuning.starting", "make_initial_point_fn", _safe_start)


@functools.cache
def wrap_nutpie() -> None:
    nutpie: Any = importlib.import_module("nutpie.sample")
    nutpie._BackgroundSampler = type(
        "_BackgroundSampler", (_Stoppable, nutpie._BackgroundSampler), {}
    )


def _wrap(path: str, name: str, wrapper: Callable[..., Any]) -> None:
    module = importlib.import_module(path)
    if original := getattr(module, name, None):  # find_MAP starts differently by version
        setattr(module, name, functools.wraps(original)(functools.partial(wrapper, original)))


def _safe_start(original: Callable[..., Any], *, model: pm.Model, **options: Any) -> Any:
    return avoiding_failures(original(model=model, **options), model)


def _safe_jitter(original: Callable[..., Any], *, model: pm.Model, **options: Any) -> Any:
    propose = original(model=model, **options)
    # Without jitter the point is wanted for its shapes, which must cost no run.
    if not options.get("jitter_rvs") or not options.get("return_transformed", True):
        return propose
    return functools.partial(watched, avoiding_failures(propose, model))


def _safe_chain_starts(original: Callable[..., Any], *, model: pm.Model, **options: Any) -> Any:
    proposers = original(model=model, **options)
    safe = {propose: avoiding_failures(propose, model) for propose in set(proposers)}
    return [safe[propose] for propose in proposers]


def _keeping_draws(original: Callable[..., Any], **options: Any) -> None:
    try:
        original(**options)
    except Exception as raised:
        error = raised if isinstance(raised, SimulatorError) else raised.__cause__
        if not isinstance(error, SimulatorError):
            raise
        with suppress(AttributeError, TypeError):  # a trace backend that keeps its own draws
            error.draws = _gather(options["traces"], options["tune"], options["model"])
        raise error from error.__cause__


def _gather(traces: Sequence[Any], tune: int, model: pm.Model) -> Draws:
    """The draws of unfinished chains, the shorter ones padded with NaN."""

    def chain(trace: Any, draws: slice) -> xr.Dataset:
        names = [name for name in trace.varnames if not name.endswith("__")]
        values = {name: trace.get_values(name)[: len(trace)][draws] for name in names}
        return labelled(values, model, ("draw",))

    started = [trace for trace in traces if len(trace)]
    if not started:
        return None
    index = xr.DataArray([trace.chain for trace in started], dims="chain")
    parts = {"warmup_posterior": slice(tune), "posterior": slice(tune, None)}
    return from_groups(
        {
            name: xr.concat([chain(trace, draws) for trace in started], index, join="outer")
            for name, draws in parts.items()
        }
    )


class _Stoppable:
    """Added to nutpie's sampler, so that waiting for it raises the error of a simulator."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._alarm = _Alarm()
        _alarms.append(self._alarm)
        self._release = weakref.finalize(self, _alarms.remove, self._alarm)
        super().__init__(*args, **kwargs)

    def wait(self, *, timeout: float | None = None) -> Any:
        nutpie: Any = super()
        deadline = time.monotonic() + (np.inf if timeout is None else timeout)
        while self._alarm.error is None:
            try:
                trace = nutpie.wait(timeout=min(0.1, max(deadline - time.monotonic(), 0.0)))
            except TimeoutError:
                if time.monotonic() >= deadline:
                    raise
            except RuntimeError:
                if self._alarm.error is None:
                    raise
            else:
                if self._alarm.error is None:
                    self._release()
                    return trace
        raise self._stop(self._alarm.error)

    def abort(self) -> Any:
        if self._alarm.error is not None:
            raise self._stop(self._alarm.error)
        return self._ending("abort")

    def cancel(self) -> None:
        self._ending("cancel")

    def _stop(self, error: BaseException) -> BaseException:
        nutpie: Any = super()
        if isinstance(error, SimulatorError):
            self._save_warmup = True
            with suppress(Exception):  # there may be no draw yet
                error.draws = nutpie.inspect()
        self.cancel()
        return error

    def _ending(self, how: str) -> Any:
        interrupt()  # Ctrl-C reaches the main thread only, and the others may wait for hours
        self._alarm.heard.set()
        try:
            return getattr(super(), how)()
        except (RuntimeError, ValueError):  # it has ended already
            if self._alarm.error is None:
                raise
        finally:
            self._release()
