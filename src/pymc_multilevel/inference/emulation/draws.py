"""Draws on the flat vector, and how long the chains must be for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import arviz as az
import numpy as np

from ...numerics.nuts import Statistics


@dataclass
class Draws:
    """Points (chains, draws, unknowns), and arrays (chains, draws) by name."""

    points: np.ndarray
    statistics: dict[str, np.ndarray]
    #: For each site, true outputs (chains, draws, outputs) with NaN for the emulated ones.
    given: list[np.ndarray] | None = None

    @property
    def flat(self) -> np.ndarray:
        return self.points.reshape(-1, self.points.shape[-1])

    def map(self, function: Callable[..., np.ndarray], *others: "Draws") -> "Draws":
        """Apply a function to each array, together with its counterparts in other draws."""
        every = (self, *others)
        statistics = {k: function(*[d.statistics[k] for d in every]) for k in self.statistics}
        given = self.given and [
            function(*a) for a in zip(*[d.given or [] for d in every], strict=True)
        ]
        return Draws(function(*[d.points for d in every]), statistics, given)

    @staticmethod
    def join(parts: Sequence["Draws"]) -> "Draws":
        return parts[0].map(lambda *arrays: np.concatenate(arrays, axis=1), *parts[1:])

    def take(self, picks: np.ndarray) -> "Draws":
        """The draws at positions (chains, count), or (count,) for all chains alike."""
        return self.map(lambda x: x[np.arange(len(x))[:, None], picks])

    def suffice(self, share: float) -> bool:
        """Whether the chains agree, and each effective sample size is this share of the draws."""
        size, ratio = self.mixing
        return size >= share * len(self.flat) and (ratio < 1.02 or len(self.flat) < 2000)

    @cached_property
    def mixing(self) -> tuple[float, float]:
        """The smallest effective sample size and the largest R-hat."""
        centred = self.points - self.points.mean(axis=(0, 1))
        memory = np.einsum("cdk,cdk->k", centred[:, 1:], centred[:, :-1])
        memory /= np.einsum("cdk,cdk->k", centred, centred) + 1e-300
        # The estimates are slow, so they go to the unknowns that look worst.
        worst = [self.points[..., k] for k in np.argsort(memory)[-12:]]
        halves = [x if len(x) > 1 else x[:, : x.size // 2 * 2].reshape(2, -1) for x in worst]
        sizes, ratios = [float(az.ess(x)) for x in worst], [float(az.rhat(x)) for x in halves]
        return min(sizes), float(np.nan_to_num(ratios, nan=np.inf).max())


def named_statistics(rows: np.ndarray) -> dict[str, np.ndarray]:
    names = (*Statistics._fields, "step_size", "lp")
    types = {"diverging": bool, "n_steps": int}
    return {name: rows[..., i].astype(types.get(name, float)) for i, name in enumerate(names)}


def until_mixed(more: Callable[[int], Draws], draws: int, share: float) -> Draws:
    """Lengthen and thin the chains until their effective size is a share of what is kept."""
    found = kept = more(draws)
    while (length := found.points.shape[1]) < 24 * draws and not kept.suffice(share):
        size, wanted = kept.mixing[0], share * len(kept.flat)
        longer = int(length * np.clip(1.2 * wanted / max(size, 1.0), 1.25, 3))
        found = Draws.join([found, more(longer - length)])
        kept = found.take(np.arange(draws) * longer // draws)
    return kept
