"""A simulator packed for other processes."""

import hashlib
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from ..errors import SimulatorError
from .calls import name_of
from .fingerprint import Fingerprint

_KEPT = 8

_unpacked: dict[str, Callable[..., Any]] = {}
_packing = threading.Lock()


class Parcel(NamedTuple):
    """A pickled function. With its ``key`` alone it names one that a worker has seen before.

    A function from a module is pickled as its name, so the worker imports it. The worker may lack
    the module, or find another function there, if a constant was set or the file edited since
    this process imported it. It then takes the copy in ``by_value``.
    """

    key: str
    fingerprint: str = ""
    by_name: bytes = b""
    by_value: bytes = b""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Parcel":
        fingerprint = Fingerprint(function)
        with _packing:
            try:
                by_name = cloudpickle.dumps(function)
            except Exception as error:
                raise SimulatorError(
                    f"{name_of(function)} cannot be sent to workers: {error}. Make the object "
                    "that cannot be pickled inside the function, or move both to a module."
                ) from error
            by_value = _with_modules(function, fingerprint.modules - {"__main__"})
        key = hashlib.sha256(by_name + fingerprint.memory.encode()).hexdigest()
        return cls(key, fingerprint.memory, by_name, b"" if by_value == by_name else by_value)

    def open(self) -> Callable[..., Any] | None:
        """The function; None if this is only its key, and this process has not seen it."""
        function = _unpacked.get(self.key)
        if function is None and self.by_name:
            function = _unpacked.setdefault(self.key, self._unpickle())
            for key in list(_unpacked)[:-_KEPT]:
                _unpacked.pop(key, None)
        return function

    def _unpickle(self) -> Callable[..., Any]:
        with suppress(Exception):
            function = pickle.loads(self.by_name)
            if not self.by_value or Fingerprint(function).memory == self.fingerprint:
                return function
        try:
            return pickle.loads(self.by_value or self.by_name)
        except Exception as error:
            raise SimulatorError(
                f"A worker could not load the simulator: {type(error).__name__}: {error}. "
                "Workers need the same Python and the same packages as this process."
            ) from error


def _with_modules(function: Callable[..., Any], names: set[str]) -> bytes:
    """The function pickled with its code from some modules; empty if that cannot be done."""
    names = names - cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules]
    modules = [m for m in modules if str(vars(m).get("__file__")).endswith(".py")]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(function) if modules else b""
    except Exception:
        return b""
    finally:
        for module in modules:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)
