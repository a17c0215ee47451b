"""Sets of multi-indices: the degree of each term of an expansion in each variable."""

import numpy as np

MAX_ENTRIES = 50_000_000


class TooManyTerms(ValueError):
    """An index set would not fit in a reasonable amount of memory."""


def total_degree(
    variables: int, degree: int, q: float = 1.0, max_terms: int | None = None
) -> np.ndarray:
    """All multi-indices with a q-norm of at most ``degree``, of shape (terms, variables).

    ``q = 1`` is the total degree; a smaller ``q`` (hyperbolic truncation) drops the high
    interactions. Terms are sorted by norm, so each set starts with that of the degree below.

    Examples
    --------
    >>> total_degree(2, 2).tolist()
    [[0, 0], [1, 0], [0, 1], [2, 0], [1, 1], [0, 2]]
    >>> len(total_degree(2, 2, q=0.5))
    5
    """
    if variables < 1 or degree < 0 or not 0 < q <= 1:
        raise ValueError(
            f"Expected variables >= 1, degree >= 0 and 0 < q <= 1, not {variables}, {degree}, {q}."
        )
    limit = MAX_ENTRIES // variables if max_terms is None else max_terms
    costs = np.arange(degree + 1.0) ** q
    indices, spent = np.zeros((1, 0), np.int16), np.zeros(1)
    for _ in range(variables):
        power, row = np.nonzero(spent <= costs[-1] * (1 + 1e-12) - costs[:, None])
        if len(row) > limit:
            raise TooManyTerms(
                f"Degree {degree} in {variables} variables has more than {limit:,} terms. "
                "Lower the degree or q."
            )
        indices = np.column_stack([indices[row], power.astype(np.int16)])
        spent = spent[row] + costs[power]
    return indices[np.argsort(spent.round(9), kind="stable")]


def contains(indices: np.ndarray, degree: int, q: float) -> np.ndarray:
    """Which of ``indices`` belong to ``total_degree(..., degree, q)``."""
    return (indices.astype(float) ** q).sum(axis=1) <= degree**q * (1 + 1e-12)


def distinct(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct multi-indices, and where each of ``indices`` is among them.

    They are sorted so that the constant comes first.
    """
    rows = np.ascontiguousarray(indices, np.int16)
    keys = rows.view(f"V{2 * rows.shape[1]}").ravel()  # far faster than unique(axis=0)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], inverse


def successors(indices: np.ndarray) -> np.ndarray:
    """Every multi-index that is one or two degrees above one of ``indices`` in one variable.

    The second degree steps over the gaps that odd and even functions leave.
    """
    unit = np.eye(indices.shape[1], dtype=np.int16)
    return (indices[:, None] + np.vstack([unit, 2 * unit])).reshape(-1, len(unit))
