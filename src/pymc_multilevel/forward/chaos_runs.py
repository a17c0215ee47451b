"""Checking the runs and marginals that a surrogate is fitted to."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..numerics.expansion import read_only
from ..numerics.expansion_fit import varies
from ..numerics.marginals import apply_warps, standardize
from ..simulation.signature import suggest
from .chaos import default_names, refuse_outside

MAX_INPUTS = 300
_FAR = 6  # standard deviations


class Inputs(NamedTuple):
    """The inputs of a surrogate."""

    names: tuple[str, ...]
    marginals: tuple[Any, ...]
    warps: np.ndarray
    recurrences: np.ndarray

    @property
    def fewest_runs(self) -> int:
        """A linear fit must leave a run to check it against."""
        return max(len(self.names) + 2, 5)


class Runs(NamedTuple):
    """Distinct runs with an answer, and what the user should know about the others."""

    z: np.ndarray  # (inputs, runs), standardised
    y: np.ndarray  # (runs, outputs)
    failed: int
    notes: list[str]

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(note, stacklevel=3)


def read_marginals(marginals: Any, fallback_names: Sequence[Any], degree: int) -> Inputs:
    """Name and standardise marginals given as a dict, as a list or singly."""
    if isinstance(marginals, Mapping):
        names, marginals = tuple(map(str, marginals)), tuple(marginals.values())
    else:
        is_list = isinstance(marginals, list | tuple | np.ndarray)
        marginals = tuple(marginals) if is_list else (marginals,)
        named = len(set(fallback_names)) == len(marginals) == len(fallback_names)
        named = named and all(isinstance(name, str) for name in fallback_names)
        names = tuple(fallback_names) if named else default_names(len(marginals))
    if not 0 < len(names) <= MAX_INPUTS:
        raise ValueError(f"Give between 1 and {MAX_INPUTS} marginals, not {len(names)}.")
    standardized = {}  # by identity, as one distribution is often repeated
    for name, marginal in zip(names, marginals, strict=True):
        try:
            if id(marginal) not in standardized:
                standardized[id(marginal)] = standardize(marginal, degree)
        except (TypeError, ValueError) as error:
            raise type(error)(f"The marginal of {name!r} cannot be used: {error}.") from None
    warps, recurrences = zip(*(standardized[id(m)] for m in marginals), strict=True)
    return Inputs(names, marginals, read_only(warps), read_only(recurrences))


def read_runs(x: Any, y: Any, inputs: Inputs) -> Runs:
    """Set failed runs aside, merge repeated ones, and refuse what cannot be fitted."""
    x, y = _as_tables(x, y, inputs.names)
    complete = np.isfinite(x).all(axis=1) & np.isfinite(y).all(axis=1)
    failed, notes = int((~complete).sum()), []
    if failed:
        notes.append(
            f"{failed} of {len(x)} runs hold NaN or infinity and were set aside; `failed_runs` has "
            "the count. Where the simulator fails, the surrogate only extrapolates."
        )
    # Failed runs stand in as a valid point here, so that the message has the user's row.
    if complete.any():
        valid = np.where(complete[:, None], x, x[complete.argmax()])
        refuse_outside(valid, inputs.warps, inputs.names)
    x, y, repeats = _merge_repeats(x[complete], y[complete])
    if repeats:
        notes.append(
            f"{repeats} runs are duplicates of another run's inputs. Each group was merged into "
            "one run with its mean output, as duplicated rows would hide the leave-one-out error."
        )
    if len(x) < inputs.fewest_runs:
        raise ValueError(
            f"Too few runs: {len(x)} are usable ({failed} hold NaN, {repeats} are duplicates), and "
            f"{len(inputs.names)} input(s) need at least {inputs.fewest_runs}. Add runs; ten per "
            "input is a good start."
        )
    if not varies(y).any():
        raise ValueError(
            "The output is constant over all runs, so there is nothing to fit and no input "
            "matters. Check that the simulator uses its inputs, and that y is the right column."
        )
    for name, moves in zip(inputs.names, varies(x), strict=True):
        if not moves:
            raise ValueError(
                f"The input {name!r} is constant over all runs, so its effect cannot be learned. "
                "Leave it and its marginal out."
            )
    z = apply_warps(x, inputs.warps)
    _refuse_distant(z, inputs)
    return Runs(z, y, failed, notes + _dependence(z, inputs.names))


def _as_tables(x: Any, y: Any, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(x, Mapping) or hasattr(x, "columns"):
        import pandas as pd

        table = pd.DataFrame(x).rename(columns=str)
        missing = [name for name in names if name not in table]
        if missing and tuple(names) != default_names(len(names)):
            raise ValueError(
                f"x has no column {missing[0]!r}. {suggest(missing[0], table, 'columns')}"
            )
        x = table if missing else table[list(names)]
    try:
        x, y = np.array(x, float, order="C"), np.array(y, float, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"x and y must be tables of numbers, one row per run: {error}") from None
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or x.shape[1] != len(names):
        raise ValueError(
            f"x has shape {x.shape}, but there are {len(names)} marginal(s). Give one row per run "
            "and one column per marginal."
        )
    if y.ndim not in (1, 2) or len(y) != len(x):
        raise ValueError(
            f"y has shape {y.shape}, but x has {len(x)} rows. Give y the shape ({len(x)},) or "
            f"({len(x)}, outputs)."
        )
    return x, y[:, None] if y.ndim == 1 else y


def _merge_repeats(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    if len(np.unique(x[:, 0])) == len(x):
        return x, y, 0
    distinct, groups, counts = np.unique(x, axis=0, return_inverse=True, return_counts=True)
    sums = np.zeros((len(distinct), y.shape[1]))
    np.add.at(sums, groups, y)
    return distinct, sums / counts[:, None], len(x) - len(distinct)


def _refuse_distant(z: np.ndarray, inputs: Inputs) -> None:
    """An unbounded marginal has no edge to cross, but can still be in other units than its runs."""
    mean, sd = inputs.recurrences[:, 0, :1], inputs.recurrences[:, 1, 1:2]
    distances = np.median(np.abs(z - mean) / sd, axis=1)
    if distances.max() > _FAR:
        raise ValueError(
            f"The runs of {inputs.names[distances.argmax()]!r} lie far outside its marginal: half "
            f"are over {distances.max():.3g} standard deviations from its mean. Check the units "
            "and the order of the marginals."
        )


def _dependence(z: np.ndarray, names: Sequence[str]) -> list[str]:
    correlations = np.abs(np.triu(np.atleast_2d(np.corrcoef(z)), 1))
    i, j = np.unravel_index(correlations.argmax(), correlations.shape)
    if correlations[i, j] < np.clip(7 / np.sqrt(z.shape[1]), 0.3, 0.9999):
        return []
    return [
        f"The inputs {names[i]!r} and {names[j]!r} are correlated in the runs "
        f"({correlations[i, j]:.2f}). The surrogate holds only near such runs, and its moments "
        "and Sobol indices assume independent inputs. For those, vary the inputs independently."
    ]
