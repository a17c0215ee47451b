"""Inputs as text: placeholders, and the formats of numbers."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

# Double braces, since input files are full of single ones, of dollars and of percent signs.
_PLACEHOLDER = re.compile(r"\{\{ *([^\W\d]\w*)(?:\[(\d+(?:, *\d+)*)\])? *(:[^{}\n]*)?\}\}")
_FORMAT = re.compile(r"[<>]?[-+ ]?#?0?(\d*)(?:\.\d+)?[eEfFgG]")


def placeholders(text: str) -> list[str]:
    """The names of the inputs that a text asks for."""
    for match in _PLACEHOLDER.finditer(text):
        if match[3]:
            raise ValueError(
                f"The placeholder {match[0]} has a format. Write {{{{{match[1]}}}}}, and pass "
                f"format={{{match[1]!r}: {match[3][1:]!r}}}."
            )
    return [match[1] for match in _PLACEHOLDER.finditer(text)]


class Formats:
    """How numbers are written: at full precision, in one format, or in one for each input."""

    def __init__(self, given: str | Mapping[str, str] | None) -> None:
        by_name = given if isinstance(given, Mapping) else {}
        self.by_name = {name: _specification(text) for name, text in by_name.items()}
        self.default = None if given is None or given is by_name else _specification(given)

    def __bool__(self) -> bool:
        return bool(self.default or self.by_name)

    def fill(self, text: str, inputs: Mapping[str, Any]) -> str:
        """Replace the placeholders, in one pass, so that a value is never taken for one."""

        def written(match: re.Match[str]) -> str:
            index = tuple(map(int, match[2].split(","))) if match[2] else ()
            value = np.asarray(inputs[match[1]])[index]
            rows = np.reshape(value, (-1, np.shape(value)[-1]) if np.ndim(value) > 1 else (1, -1))
            return "\n".join(" ".join(self._word(match[1], x) for x in r) for r in rows.tolist())

        return _PLACEHOLDER.sub(written, text)

    def rounded(self, name: str, values: np.ndarray) -> np.ndarray:
        """Real numbers as they are once they have been written and read back."""
        if not (specification := self.by_name.get(name, self.default)):
            return values
        words = [format(x, specification) for x in np.ravel(values).tolist()]
        return np.array(words, float).reshape(np.shape(values))

    def _word(self, name: str, value: Any) -> str:
        specification = self.by_name.get(name, self.default if type(value) is float else None)
        if specification is None or isinstance(value, str):
            return str(value)
        word, match = format(value, specification), _FORMAT.fullmatch(specification)
        if match and match[1] and len(word) > int(match[1]):
            raise ValueError(
                f"{name} = {word} is wider than its format {specification!r}, and would shift "
                "the columns after it. Give it another format."
            )
        return word


def _specification(given: Any) -> str:
    """Python's spelling of ".6e", "%.6e" or "{:.6e}"."""
    text = re.sub(r"^%-", "<", str(given)).removeprefix("%").removeprefix("{:").removesuffix("}")
    if not _FORMAT.fullmatch(text):
        raise ValueError(f"Cannot write numbers as {given!r}. Give a format like '.6e' or '10.4f'.")
    return text
