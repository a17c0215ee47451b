"""Worked problems, run by ``python -m pymc_multilevel CASE``.

Each module here is one case. The first line of its docstring is its summary, and it defines
``run(options) -> Outcome``. ``options`` has ``draws``, ``chains`` and ``seed``, and whatever
the module's optional ``add_arguments(parser)`` adds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Outcome:
    """What a case hands to the command line to print and save."""

    idata: Any
    variables: Sequence[str]
    runs: int
    figure: Figure
    findings: str = ""
