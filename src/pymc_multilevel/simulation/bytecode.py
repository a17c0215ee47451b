"""What a function's compiled code does, and which names it uses."""

import dis
import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = (*_GLOBALS, *_ATTRIBUTES, "LOAD_DEREF")


class Summary(NamedTuple):
    """A piece of code, together with the functions and comprehensions inside it."""

    #: Of the instructions, without their places in the source.
    digest: str
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[str, ...]
    #: The names whose values it looks at.
    reads: frozenset[str]
    #: The names that it only adds to, as in ``calls.append(x)`` or ``count += 1``.
    tallies: frozenset[str]


@lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    steps = list(_instructions(code))
    text = [(step.opname, _operand(step)) for step in steps]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    loads = [(i, step.argval) for i, step in enumerate(steps) if step.opname in _LOADS]
    reads = frozenset(name for i, name in loads if not _only_adds(steps, i))

    def names(*operations: str) -> tuple[str, ...]:
        return tuple(sorted({step.argval for step in steps if step.opname in operations}))

    return Summary(
        digest=hashlib.sha256(ascii((arguments, text)).encode()).hexdigest(),
        globals=names(*_GLOBALS),
        attributes=names(*_ATTRIBUTES),
        imports=names("IMPORT_NAME"),
        reads=reads,
        tallies=frozenset(name for _, name in loads) - reads,
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _operand(step: dis.Instruction) -> Any:
    if isinstance(step.argval, frozenset):  # its order differs from one process to the next
        return sorted(map(ascii, step.argval))
    return None if isinstance(step.argval, CodeType) else step.argval


def _only_adds(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Whether the value loaded at some step is appended to, or is the target of ``+=``."""
    load, after = steps[at], steps[at + 1 : at + 12]
    if after[0].opname in _ATTRIBUTES and after[0].argval in ("append", "extend", "add"):
        return True
    if [(step.opname, step.arg) for step in after[1:3]] == [("COPY", 2)] * 2:  # name[key] += ...
        return any(step.argrepr == "+=" for step in after)
    for i, step in enumerate(after):
        if step.argrepr == "+=":
            store = [s for s in after[i + 1 : i + 3] if s.opname != "SWAP"][:1]
            return any(s.opname.startswith("STORE") and s.argval == load.argval for s in store)
    return False
