"""Space-filling designs, strictly inside the unit cube so that quantiles stay finite."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

Seed = int | np.random.Generator | None
_BITS = 30


def sobol(points: int, variables: int, rng: Seed = None, skip: int = 0) -> np.ndarray:
    """Scrambled Sobol points of shape (points, variables); powers of two are best balanced.

    With the same integer seed, ``skip`` continues an earlier design of that size.

    Examples
    --------
    >>> np.sort((4 * sobol(4, 1, rng=1)).astype(int).ravel())
    array([0, 1, 2, 3])
    """
    engine = qmc.Sobol(variables, bits=_BITS, rng=rng)
    sequence = engine.random_base2(max(skip + points - 1, 0).bit_length())
    return sequence[skip : skip + points] + 0.5 ** (_BITS + 1)


def normal_sobol(points: int, variables: int, rng: Seed = None, skip: int = 0) -> np.ndarray:
    """`sobol` for independent standard normal variables."""
    return ndtri(sobol(points, variables, rng, skip))


def latin_hypercube(points: int, variables: int, rng: Seed = None) -> np.ndarray:
    """Points of shape (points, variables), one in each of ``points`` slices of every axis."""
    return qmc.LatinHypercube(variables, rng=rng).random(points).clip(1e-16, 1 - 1e-16)


def growing_design(name: str, variables: int, rng: Seed = None) -> Callable[[int], np.ndarray]:
    """A function that returns the next so many points of a ``"sobol"`` or ``"lhs"`` design."""
    if name not in ("sobol", "lhs"):
        raise ValueError(f"design must be 'sobol' or 'lhs', not {name!r}.")
    generator = np.random.default_rng(rng)
    scramble, drawn = int(generator.integers(2**63)), 0

    def extend(points: int) -> np.ndarray:
        nonlocal drawn
        if name == "lhs":
            return latin_hypercube(points, variables, generator)
        drawn += points
        return sobol(points, variables, scramble, skip=drawn - points)

    return extend
