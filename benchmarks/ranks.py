"""Simulation-based calibration (Talts et al. 2018): is the truth's rank among the draws uniform?

A trial draws the unknowns from their priors, simulates data, fits them, and returns a pair
``(truth, draws)`` for each quantity. Its draws must be close to independent.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

Trial = Callable[[np.random.Generator], Mapping[str, tuple[float, np.ndarray]]]

#: The chance that a calibrated method is called miscalibrated, over all quantities of one study.
LEVEL = 0.01


@dataclass(frozen=True)
class Ranks:
    """The truths' ranks, as fractions that are uniform on (0, 1) under calibration."""

    fractions: dict[str, np.ndarray]
    #: Data sets for which the method raised its refusal instead of answering.
    refused: int

    @property
    def p_values(self) -> dict[str, float]:
        """By quantity, the least of three tests: of shape, of bias and of width (Bonferroni)."""
        found = {}
        for name, fractions in self.fractions.items():
            scores, count = stats.norm.ppf(fractions), len(fractions)
            shape = stats.kstest(fractions, "uniform").pvalue
            bias = 2 * stats.norm.sf(abs(scores.sum()) / np.sqrt(count))
            below = stats.chi2.cdf(scores @ scores, count)
            found[name] = min(1.0, 3 * min(shape, bias, 2 * min(below, 1 - below)))
        return found

    @property
    def p_value(self) -> float:
        return min(1.0, len(self.fractions) * min(self.p_values.values()))

    @property
    def calibrated(self) -> bool:
        return self.p_value > LEVEL

    def row(self, label: str) -> str:
        """One line of a Markdown table: data sets, refused, coverage of 90% intervals, p-value."""
        covered = [np.mean(abs(f - 0.5) < 0.45) for f in self.fractions.values()]
        count = len(next(iter(self.fractions.values())))
        return (
            f"| {label} | {count} | {self.refused} | {min(covered):.2f} to {max(covered):.2f} "
            f"| {self.p_value:.2g} | {'yes' if self.calibrated else 'no'} |"
        )


def rank(
    trial: Trial, count: int, seed: int = 0, refusals: tuple[type[Exception], ...] = ()
) -> Ranks:
    """Run ``count`` trials, each with its own generator, and collect the ranks."""
    fractions: dict[str, list[float]] = {}
    refused = 0
    for rng in np.random.default_rng(seed).spawn(count):
        try:
            quantities = trial(rng)
        except refusals:
            refused += 1
            continue
        for name, (truth, draws) in quantities.items():
            below = np.sum(np.ravel(draws) < truth)
            fractions.setdefault(name, []).append((below + rng.random()) / (np.size(draws) + 1))
    return Ranks({name: np.array(values) for name, values in fractions.items()}, refused)
