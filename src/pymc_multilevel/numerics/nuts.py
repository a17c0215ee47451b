"""One transition of the multinomial No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017).

It is here because the emulated sampler puts jumps and corrections between transitions, and changes
its coordinates with the mode, which PyMC's and nutpie's samplers do not allow.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

MAX_DEPTH = 8

#: At a position: the log-density, its gradient, and whatever the caller wants back.
Reading = tuple[float, np.ndarray, Any]


class Statistics(NamedTuple):
    acceptance_rate: float
    diverging: bool
    n_steps: int
    energy: float


class _End(NamedTuple):
    position: np.ndarray
    momentum: np.ndarray
    force: np.ndarray


class _Tree(NamedTuple):
    near: _End
    far: _End
    momenta: np.ndarray
    log_weight: float
    chosen: tuple[Any, float]


def transition(
    read: Callable[[np.ndarray], Reading],
    position: np.ndarray,
    momentum: np.ndarray,
    step: float,
    rng: np.random.Generator,
) -> tuple[Any, Statistics]:
    """Move with a fresh standard normal momentum; return what was read at the chosen position."""
    logp, force, payload = read(position)
    energy = momentum @ momentum / 2 - logp
    steps, accepted, diverging = 0, 0.0, False

    def grow(end: _End, depth: int, step: float) -> _Tree | None:
        nonlocal steps, accepted, diverging
        if depth:
            first = grow(end, depth - 1, step)
            second = first and grow(first.far, depth - 1, step)
            if not (first and second):
                return None
            tree, turned = _join(first, second, False, rng)
            return None if turned else tree
        halfway = end.momentum + step / 2 * end.force
        position = end.position + step * halfway
        logp, force, payload = read(position)
        end = _End(position, halfway + step / 2 * force, force)
        here = end.momentum.dot(end.momentum) / 2 - logp
        steps += 1
        if not here - energy < 1000:
            diverging = math.isfinite(here)  # and not the edge of the support
            return None
        accepted += math.exp(min(energy - here, 0.0))
        return _Tree(end, end, end.momentum, energy - here, (payload, here))

    start = _End(position, momentum, force)
    tree = _Tree(start, start, momentum, 0.0, (payload, energy))
    for depth in range(MAX_DEPTH):
        if rng.random() < 0.5:
            tree, step = tree._replace(near=tree.far, far=tree.near), -step
        if not (more := grow(tree.far, depth, step)):
            break
        tree, turned = _join(tree, more, True, rng)
        if turned:
            break
    return tree.chosen[0], Statistics(accepted / steps, diverging, steps, tree.chosen[1])


def _join(old: _Tree, new: _Tree, favour_new: bool, rng: np.random.Generator) -> tuple[_Tree, bool]:
    gap = new.log_weight - old.log_weight
    log_weight = max(old.log_weight, new.log_weight) + math.log1p(math.exp(-abs(gap)))
    chance = math.exp(min(gap, 0.0) if favour_new else new.log_weight - log_weight)
    momenta = old.momenta + new.momenta
    turned = _turned(momenta, old.near, new.far) or (
        old.near is not old.far  # a turn can hide in the seam between two halves
        and (
            _turned(old.momenta + new.near.momentum, old.near, new.near)
            or _turned(new.momenta + old.far.momentum, old.far, new.far)
        )
    )
    chosen = new.chosen if rng.random() < chance else old.chosen
    return _Tree(old.near, new.far, momenta, log_weight, chosen), turned


def _turned(momenta: np.ndarray, one: _End, other: _End) -> bool:
    return bool(momenta @ one.momentum <= 0 or momenta @ other.momentum <= 0)
