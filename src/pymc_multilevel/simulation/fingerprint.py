"""A digest of all that a simulator's answers depend on, as far as that can be seen from here.

It covers the user's code and every value that the code refers to, but not comments, line numbers
or the insides of installed packages. It is the same in every process. Where it errs, it errs
towards seeing a change: that costs runs, where the opposite would cost the right answer.
"""

import ctypes
import hashlib
import importlib.util
import itertools
import logging
import math
import os
import random
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .bytecode import Summary, summarize

#: A glance hashes this many elements of a larger array, and only sums the rest.
_SAMPLE = 4096
#: How many values a quick look takes in, at about a microsecond each.
_QUICK = 1000
_ATOMS = (type(None), bool, int, float, complex, str, range, type(...))
_TALLIES = (int, float, list, dict, set, deque, np.ndarray)
#: Their state differs from one process to the next, and says nothing about the simulator.
_FLEETING = (logging.Logger, random.Random, np.random.RandomState, type(os.environ))
#: A new release of these is left to the spot check.
_FOUNDATIONS = {"numpy", "scipy", "pandas", "numba", "pymc_multilevel"}
_CLASS_DETAILS = {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__"}
_CLASS_DETAILS |= {"__annotations__", "__slotnames__", "__dataclass_fields__", "_abc_impl"}


@dataclass(frozen=True)
class Contents:
    """Stands for what a file or folder holds. For use in a ``fingerprint_parts`` method."""

    path: Path


class Fingerprint:
    """The digests of a simulator's ``memory`` and ``files``, and the user's ``modules`` in it.

    An object may name what it depends on with a method ``fingerprint_parts``. A ``glance`` is
    quicker on large arrays, and is for noticing a change within one process. With a limit on the
    ``effort``, what might take longer raises ``TimeoutError``.
    """

    def __init__(self, function: Any, glance: bool = False, effort: float = math.inf) -> None:
        self._effort = effort
        self.modules: set[str] = set()
        self._function, self._glance = function, glance
        self._home = getattr(function, "__module__", None)
        self._files = hashlib.sha256()
        self._open: dict[int, int] = {}
        self._done: dict[int, tuple[Any, bytes]] = {}
        self.memory = self._digest(function).hex()
        self.files = self._files.hexdigest()
        self._done.clear()

    @property
    def state(self) -> tuple[str, str]:
        return self.memory, self.files

    def __str__(self) -> str:
        return hashlib.sha256((self.memory + self.files).encode()).hexdigest()[:32]

    def _spend(self, effort: float) -> None:
        if effort >= self._effort < math.inf:
            raise TimeoutError
        self._effort -= min(effort, _QUICK)

    def _digest(self, value: Any) -> bytes:
        self._spend(1)
        if type(value) in _ATOMS:
            text = hex(value) if type(value) is int else ascii(value)
            return f"{len(text)}:{text}".encode()
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open or len(self._open) > 100:
            return b"loop%d" % self._open.get(id(value), -1)
        self._open[id(value)] = len(self._open)
        digest = hashlib.sha256(type(value).__name__.encode())
        for part in self._parts(value):
            raw = type(part) is memoryview and part.c_contiguous
            digest.update(part if raw else self._digest(part))
        del self._open[id(value)]
        self._done[id(value)] = value, digest.digest()  # the value is held, or its id is reused
        return digest.digest()

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in (list, tuple):
            return value
        if kind is bytes:
            self._spend(len(value) / 1000)
            return [memoryview(value)]
        if kind is dict:
            return [part for item in list(value.items()) for part in item]
        if kind is FunctionType:
            return self._of_function(value)
        if kind in (set, frozenset):
            return sorted(map(self._digest, value))
        if kind in (np.ndarray, np.memmap):
            return self._of_array(value)
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind in (property, cached_property):
            return [value.fget if kind is property else value.func]
        if kind is Contents:
            return self._of_file(value.path)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, ModuleType):
            return self._of_module(value)
        if isinstance(value, PurePath):
            return [str(value)]
        if isinstance(value, ctypes.CDLL):
            return self._of_file(Path(value._name or ""))
        if isinstance(value, _FLEETING) or kind is itertools.count:
            return ()
        if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType):
            return value.__name__, value.__self__
        if hasattr(kind, "fingerprint_parts"):
            return value.fingerprint_parts()
        return self._of_object(value)

    def _of_function(self, function: Any) -> Iterator[Any]:
        code, scope = summarize(function.__code__), {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not assigned yet
                scope[name] = cell.cell_contents
        if self._is_own(function.__globals__.get("__name__"), function.__code__.co_filename):
            yield from (code.digest, function.__defaults__, function.__kwdefaults__)
            yield vars(function) or None
            scope |= {n: function.__globals__[n] for n in code.globals if n in function.__globals__}
            for name in code.imports:
                yield from self._of_import(name)
        else:  # what a library wraps or was configured with may still be the user's
            yield from (function.__qualname__, _release(function.__module__))
        for name, value in scope.items():
            if not (name in code.tallies and isinstance(value, _TALLIES)):
                yield from (name, value)
                yield from self._attributes_used(value, code, ())

    def _attributes_used(self, module: Any, code: Summary, path: tuple[Any, ...]) -> Iterator[Any]:
        if isinstance(module, ModuleType) and module not in path and self._owns(module):
            for name in code.attributes:
                if name in vars(module):
                    yield from (name, vars(module)[name])
                    yield from self._attributes_used(vars(module)[name], code, (*path, module))

    def _of_module(self, module: ModuleType) -> Iterable[Any]:
        if not self._owns(module):
            return module.__name__, _release(module.__name__)
        # Of a module in Python, the functions that use it name the parts that matter.
        file = vars(module).get("__file__") or ".py"
        return () if file.endswith(".py") else self._of_file(Path(file))

    def _of_import(self, name: str) -> Iterable[Any]:
        """A module that the function imports as it runs, and so may not be loaded yet."""
        origin = _origin(name.partition(".")[0])
        if origin is None or _is_installed(origin):
            return ()
        path = Path(origin)
        sources = sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
        return [part for source in sources for part in self._of_file(source)]

    def _of_class(self, kind: type) -> Iterable[Any]:
        if not self._owns(sys.modules.get(kind.__module__)):
            return kind.__qualname__, _release(kind.__module__)
        members = {k: v for k, v in vars(kind).items() if k not in _CLASS_DETAILS}
        return kind.__bases__, dict(sorted(members.items()))

    def _of_object(self, value: Any) -> Iterable[Any]:
        kind, state = type(value), getattr(value, "__dict__", {})
        if "__wrapped__" in state and not self._owns(sys.modules.get(kind.__module__)):
            return kind, state["__wrapped__"]  # a cache or a compiler around a function
        if _pickles_itself(kind):
            self._spend(math.inf)
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # a lock, a file, a handle on compiled code
            return kind, dict(state)
        if isinstance(recipe, str):
            return kind, recipe
        _, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        if isinstance(state, dict):
            is_root = value is getattr(self._function, "__self__", self._function)
            idle = _tallies(self._function) if is_root else ()
            state = {
                name: state[name]
                for name in sorted(state, key=str)
                if not (name in idle and isinstance(state[name], _TALLIES))
            }
        return kind, arguments, state, list(items or ()), list(pairs or ())

    def _of_array(self, array: np.ndarray) -> Iterable[Any]:
        description = [array.dtype.str, str(array.dtype.names), str(array.shape)]
        self._spend(min(array.size, _SAMPLE) / 100)
        if self._glance and array.size > _SAMPLE and not array.dtype.hasobject:
            description.append(hex(array.ctypes.data))
            if array.flags.writeable:
                self._spend(array.size / 1000)
                raw = np.ravel(array, "K").view(np.uint8)
                words = raw[: len(raw) // 8 * 8].view(np.uint64)
                description += [hex(words.sum()), raw[-8:].tobytes().hex()]
            array = array.flat[:: array.size // _SAMPLE]
        if array.dtype.hasobject:
            return *description, array.tolist()
        return *description, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

    def _of_file(self, path: Path) -> Iterable[Any]:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            self._spend(50)
            with suppress(OSError):
                if file.is_file() and "__pycache__" not in file.parts:
                    stat = file.stat()
                    stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
                    name = "" if file is path else file.relative_to(path).as_posix()
                    self._files.update(os.fsencode(name) + _file_digest(file, stamp))
        return ()

    def _owns(self, module: ModuleType | None) -> bool:
        if module is None:  # defined by code that was run without being imported
            return True
        return self._is_own(module.__name__, vars(module).get("__file__"))

    def _is_own(self, module: str | None, file: str | None) -> bool:
        package = str(module).partition(".")[0]
        if module == self._home and package not in sys.stdlib_module_names:
            own = package not in _FOUNDATIONS or str(module).startswith("pymc_multilevel.cases")
        elif file is None:
            own = package == "__main__"
        else:
            own = package != "pymc_multilevel" and not _is_installed(file)
        if own and module and package != "pymc_multilevel":
            self.modules.add(module)
        return own


def quick_look(function: Any) -> str | None:
    """A glance that takes a millisecond at most and runs none of the user's code, or else None."""
    try:
        return str(Fingerprint(function, glance=True, effort=_QUICK))
    except Exception:
        return None


def _pickles_itself(kind: type) -> bool:
    """Whether a class outside Python and NumPy has its own way to be pickled, at whatever cost."""
    package = str(kind.__module__).partition(".")[0]
    if package == "numpy" or package in sys.stdlib_module_names:
        return False
    methods = ("__reduce__", "__reduce_ex__", "__getstate__")
    return any(getattr(kind, name) is not getattr(object, name) for name in methods)


def _tallies(function: Any) -> set[str]:
    """The attributes that a callable object only ever adds to, such as a count of its calls."""
    kind = type(getattr(function, "__self__", function))
    entry = getattr(function, "__func__", None) or kind.__call__
    if not isinstance(entry, FunctionType):
        return set()
    idle = set(summarize(entry.__code__).tallies)
    for member in (member for base in kind.__mro__ for member in vars(base).values()):
        member = member.fget if isinstance(member, property) else member
        if isinstance(member, FunctionType):
            idle -= summarize(member.__code__).reads
    return idle


@cache
def _is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    path = Path(file)
    inside = "site-packages" in path.parts or any(map(path.is_relative_to, folders))
    return inside or file.startswith("<frozen")


@cache
def _origin(package: str) -> str | None:
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
        if spec and spec.has_location and package != "pymc_multilevel":
            return spec.origin
    return None


def _release(module: str | None) -> str:
    package = str(module).partition(".")[0]
    if package in _FOUNDATIONS or package in sys.stdlib_module_names or package not in sys.modules:
        return package
    return f"{package} {vars(sys.modules[package]).get('__version__')}"


@lru_cache(maxsize=2**14)
def _file_digest(path: Path, stamp: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
