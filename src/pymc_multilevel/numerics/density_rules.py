"""How the density of a simulator's output is approximated."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from .designs import normal_sobol


@dataclass(frozen=True)
class Rule:
    """The settings of one approximation. Random inputs are numbered by their normal scores."""

    #: ``"roots"`` or ``"kde"``.
    method: str
    #: The number of Sobol points, and their scramble.
    points: int = 1
    seed: int = 0
    #: Whether the density is that of the outputs' logarithms, changed back afterwards.
    log: bool = False

    #: Roots: the scores that are solved for, one per output, and the nodes along each.
    solve: tuple[int, ...] = ()
    nodes: int = 1
    #: Roots: turn the lines to the direction in which the output changes most.
    steepest: bool = False
    #: Roots: of the other scores, the one to turn to the steepest direction that remains.
    lead: int | None = None
    #: Roots: interpolate in a bounded input itself, not in its score.
    bounded: bool = False

    #: KDE: the kernel's sd for each output, or else a factor on the normal reference rule.
    bandwidth: tuple[float, ...] | None = None
    narrowing: float = 1.0
    #: KDE: draw new random points at each evaluation.
    fresh: bool = False

    #: The measured error of a log-likelihood; NaN if the settings were given.
    error: float = np.nan

    @property
    def runs(self) -> int:
        """The runs that one set of conditions needs, besides a few for the steepest direction."""
        return self.points * self.nodes ** len(self.solve)

    def design(self, variables: int) -> tuple[np.ndarray, np.ndarray]:
        """Normal scores of shape (points, variables), and their log-weights.

        The points are spread wider than the normal distribution and weighted back. That reaches
        further into the tails, and flattens the integrand at the faces of the unit cube.
        With a ``lead``, only the first coordinate, which is the lead's, is spread.
        """
        if variables == 0:
            return np.empty((1, 0)), np.zeros(1)
        shares = np.full(variables, 1 / variables) if self.lead is None else np.eye(variables)[0]
        spread = 1 + 0.5 * shares
        scores = normal_sobol(self.points, variables, self.seed)
        log_weights = -(scores**2) @ (spread**2 - 1) / 2
        return spread * scores, log_weights - logsumexp(log_weights)

    def finer(self, seed: int) -> "Rule":
        """An independent rule with four times the points, and more nodes or half the bandwidth."""
        rule = replace(self, points=4 * self.points, seed=seed, fresh=False, error=np.nan)
        if self.method == "roots":
            return replace(rule, nodes=self.nodes + max(self.nodes // 2, 2))
        halved = self.bandwidth and tuple(h / 2 for h in self.bandwidth)
        return replace(rule, bandwidth=halved, narrowing=self.narrowing / 2)

    def describe(self, names: list[str]) -> str:
        """The rule in words, given the name of each score."""
        logs = ", on logs" if self.log else ""
        if self.method == "kde":
            given = self.bandwidth and ", ".join(f"{h:g}" for h in self.bandwidth)
            width = given or f"{self.narrowing:g} of the normal reference rule"
            kind = "fresh" if self.fresh else "Sobol"
            return f"KDE of {self.points} {kind} points, bandwidth {width}{logs}"
        along = " and ".join(names[i] for i in self.solve)
        along = "the steepest direction" if self.steepest else along
        lines = f"{self.points} Sobol points x " if len(names) > len(self.solve) else ""
        return f"roots along {along}, {lines}{self.nodes ** len(self.solve)} nodes{logs}"
