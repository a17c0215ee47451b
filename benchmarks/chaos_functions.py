"""Standard test functions for surrogates, each with its marginals, runs and degree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats


class Problem(NamedTuple):
    function: Callable
    marginals: list
    runs: int
    degree: int

    def sample(self, runs, rng):
        x = np.column_stack([m.rvs(runs, random_state=rng) for m in self.marginals])
        return x, self.function(*x.T)


def uniform(*bounds):
    return [stats.uniform(low, high - low) for low, high in bounds]


def ishigami(a, b, c):
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def borehole(rw, r, Tu, Hu, Tl, Hl, L, Kw):
    log = np.log(r / rw)
    return 2 * np.pi * Tu * (Hu - Hl) / (log * (1 + 2 * L * Tu / (log * rw**2 * Kw) + Tu / Tl))


def g_function(*x):
    a = [1, 2, 5, 10, 20, 50, 100, 500]
    return np.prod([(abs(4 * u - 2) + c) / (1 + c) for u, c in zip(x, a, strict=True)], axis=0)


def friedman(a, b, c, d, e, *inert):
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def oscillator(m, c1, c2, r, F, t):
    frequency = np.sqrt((c1 + c2) / m)
    return 3 * r - abs(2 * F / (m * frequency**2) * np.sin(frequency * t / 2))


def wing_weight(Sw, Wfw, A, sweep, q, taper, tc, Nz, Wdg, Wp):
    cos = np.cos(np.radians(sweep))
    shape = (A / cos**2) ** 0.6 * taper**0.04 * (100 * tc / cos) ** -0.3
    return 0.036 * Sw**0.758 * Wfw**0.0035 * q**0.006 * shape * (Nz * Wdg) ** 0.49 + Sw * Wp


BOREHOLE = uniform(
    (0.05, 0.15), (100, 50_000), (63_070, 115_600), (990, 1110),
    (63.1, 116), (700, 820), (1120, 1680), (9855, 12_045),
)  # fmt: skip
WING = uniform(
    (150, 200), (220, 300), (6, 10), (-10, 10), (16, 45),
    (0.5, 1), (0.08, 0.18), (2.5, 6), (1700, 2500), (0.025, 0.08),
)  # fmt: skip
OSCILLATOR = [
    stats.norm(*moments)
    for moments in [(1, 0.05), (1, 0.1), (0.1, 0.01), (0.5, 0.05), (1, 0.2), (1, 0.2)]
]
PROBLEMS = {
    "ishigami": Problem(ishigami, uniform(*[(-np.pi, np.pi)] * 3), 200, 10),
    "borehole": Problem(borehole, BOREHOLE, 500, 5),
    "g-function": Problem(g_function, uniform(*[(0, 1)] * 8), 300, 4),
    "friedman": Problem(friedman, uniform(*[(0, 1)] * 7), 150, 5),
    "oscillator": Problem(oscillator, OSCILLATOR, 100, 4),
    "wing weight": Problem(wing_weight, WING, 150, 3),
}
