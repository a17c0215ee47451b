"""How a simulator is called: its parameters, and the shapes that go in and come out."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

#: The core dimensions of one argument or output: names, or fixed sizes.
Dims = tuple[str | int, ...]

_GROUP = r"\((?:\w+(?:,\w+)*,?)?\)"
_GROUPS = rf"{_GROUP}(?:,{_GROUP})*"
_Kind = inspect.Parameter


@dataclass(frozen=True)
class Layout:
    """One way of calling a simulator: the arguments given, and the shapes for one run."""

    names: tuple[str, ...]
    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    #: How many leading arguments go by position; the rest go by name.
    positional: int
    #: The keys of the dict that the simulator returns, if it returns one.
    keys: tuple[str, ...] | None = None
    #: The positions of the real arguments that are not constants.
    varied: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return hash(self.names)  # looked up at every evaluation, so kept short


@dataclass(frozen=True)
class Parameters:
    """The parameters of a Python function."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    #: How many may go by position; None if any number may.
    positional: int | None
    any_keyword: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Parameters":
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # some built-in functions do not say
            return cls((), (), None, False)
        kinds = [p.kind for p in parameters]
        named = [p for p in parameters if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        positional = sum(p.kind != _Kind.KEYWORD_ONLY for p in named)
        return cls(
            names=tuple(p.name for p in named),
            required=tuple(p.name for p in named if p.default is p.empty),
            positional=None if _Kind.VAR_POSITIONAL in kinds else positional,
            any_keyword=_Kind.VAR_KEYWORD in kinds,
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Name the arguments, in the function's order; also say how many go by position."""
        if self.positional is not None and len(args) > self.positional:
            raise TypeError(
                f"The simulator takes {self.positional} arguments by position, "
                f"but {len(args)} were given."
            )
        order = [*self.names, *(f"x{i}" for i in range(len(self.names), len(args)))]
        given = dict(zip(order, args, strict=False))
        if twice := [name for name in kwargs if name in given]:
            raise TypeError(f"The input {twice[0]!r} is given both by position and by name.")
        self.check([*order[: min(len(args), len(self.names))], *kwargs])
        given |= kwargs
        if not given:
            raise TypeError("Give the simulator at least one input.")
        leading = next((i for i, name in enumerate(order) if name not in given), len(order))
        positional = leading if self.positional is None else min(leading, self.positional)
        return {name: given[name] for name in order if name in given} | given, positional

    def check(self, names: Sequence[str]) -> None:
        """Refuse names that the function lacks, and the lack of names that it needs."""
        for name in names:
            if name not in self.names and not self.any_keyword:
                raise TypeError(
                    f"The simulator has no input {name!r}. {suggest(name, self.names, 'inputs')}"
                )
        if missing := [name for name in self.required if name not in names]:
            raise TypeError(f"The simulator also needs {missing}. Give a value for each.")


def named_inputs(names: Iterable[str]) -> inspect.Signature:
    """The Python signature of a function that takes these inputs, by position or by name."""
    try:
        return inspect.Signature([_Kind(name, _Kind.POSITIONAL_OR_KEYWORD) for name in names])
    except (TypeError, ValueError) as error:
        raise ValueError(f"Inputs need distinct names that Python allows, but: {error}.") from None


def parse(signature: str) -> tuple[tuple[Dims, ...], tuple[Dims, ...]]:
    """Split a gufunc signature into the dimensions of its inputs and of its outputs."""
    text = "".join(signature.split())
    if not re.fullmatch(rf"{_GROUPS}->{_GROUPS}", text):
        raise ValueError(
            f"Cannot read the signature {signature!r}. Write one pair of brackets for each input "
            "and output, as in '(),(),(s)->(s)'."
        )
    inputs, outputs = (
        tuple(
            tuple(int(dim) if dim.isdigit() else dim for dim in re.findall(r"\w+", group))
            for group in re.findall(_GROUP, side)
        )
        for side in text.split("->")
    )
    return inputs, outputs


def suggest(name: object, options: Iterable[object], noun: str) -> str:
    """A sentence that names the option nearest to a mistyped name, or else lists them all."""
    folded = {str(option).strip().lower(): option for option in options}
    if near := difflib.get_close_matches(str(name).lower(), folded, n=1):
        return f"Did you mean {folded[near[0]]!r}?"
    return f"The {noun} are {list(folded.values())[:30]}."
