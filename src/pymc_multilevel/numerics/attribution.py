"""Sharing the variance of a result among correlated parameters, by regression on their draws."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

_ORDERS = 100


def shapley_shares(groups: Sequence[np.ndarray], y: np.ndarray) -> np.ndarray:
    """The share of the variance of y (draws,) that each group (draws, elements) explains.

    It is the gain in adjusted R² on adding the group, averaged over the orders of adding them, so
    correlated parameters split what they explain together. Single parameters enter as quartics.

    Examples
    --------
    >>> a, b = np.random.default_rng(1).normal(size=(2, 4000, 1))
    >>> shapley_shares([a, b], (a + 2 * b)[:, 0]).round(1)
    array([0.2, 0.8])
    """
    blocks = [_terms(x) for x in groups]
    sizes, y = np.array([x.shape[1] for x in blocks], int), y - y.mean()
    if not blocks or not y.any() or 2 * sizes.sum() > len(y):
        return np.zeros(len(blocks))
    columns = np.column_stack([*blocks, y])
    columns /= np.linalg.norm(columns, axis=0).clip(1e-300)
    gram = columns.T @ columns + 1e-10 * np.eye(columns.shape[1])
    owners, rng = np.repeat(range(len(blocks)), sizes), np.random.default_rng(0)
    shares = np.zeros(len(blocks))
    for _ in range(_ORDERS):
        places = rng.permutation(len(blocks))
        for own in places, -places:
            order = np.argsort(own[owners], kind="stable")
            rows = np.append(order, len(owners))
            gains = np.linalg.cholesky(gram[np.ix_(rows, rows)])[-1, :-1] ** 2
            left = (1 - gains.cumsum()) * (len(y) - 1) / (len(y) - 2 - np.arange(len(gains)))
            shares += np.bincount(owners[order], -np.diff(left, prepend=1), len(blocks))
    shares = shares.clip(0) / (2 * _ORDERS)
    return shares / max(shares.sum(), 1)


def _terms(x: np.ndarray) -> np.ndarray:
    if x.shape[1] == 1:
        # Normal scores tame the powers of a parameter with a long tail.
        scores = ndtri((rankdata(x[:, 0]) - 0.5) / len(x))[:, None]
        x = np.column_stack([x, scores ** np.arange(1, 5)])
    return x - x.mean(axis=0)
