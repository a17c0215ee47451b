"""A fitted polynomial chaos expansion on plain arrays: its values, gradients and moments."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numba
import numpy as np

from .marginals import apply_warps, warp_slope
from .polynomials import tabulate, tabulate_slopes

_BLOCK = 64  # points evaluated together: enough to vectorise, few enough to stay in cache


@dataclass(frozen=True, eq=False)
class Expansion:
    """``y = offset + basis(warp(x)) @ coefficients @ loadings``, with read-only arrays."""

    warps: np.ndarray  # (inputs, 5): rows of `marginals.Warp`
    recurrences: np.ndarray  # (inputs, 2, degree + 1)
    indices: np.ndarray  # (terms, inputs), the constant first
    coefficients: np.ndarray  # (terms, components)
    loadings: np.ndarray  # (components, outputs)
    offset: np.ndarray  # (outputs,)

    def __post_init__(self) -> None:
        for field in fields(self):
            dtype = np.int64 if field.name == "indices" else float
            object.__setattr__(self, field.name, read_only(getattr(self, field.name), dtype))
        # The kernels do not check their indices.
        tabulated = (self.indices >= 0) & (self.indices < self.recurrences.shape[2])
        if not tabulated.all() or self.warps.shape[1] != 5 or self.recurrences.shape[1] != 2:
            raise ValueError("The terms of the expansion do not match its polynomials.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The arguments of `evaluate` and `pull_back` that follow the points."""
        tree, nodes = _product_tree(self.indices, self.recurrences.shape[2])
        terms, components = np.nonzero(self.coefficients)
        entries = read_only([nodes[terms], components], np.int64)
        weights = read_only(self.coefficients[terms, components])
        return self.warps, self.recurrences, tree, entries, weights, self.loadings, self.offset

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        """Derivatives (points, outputs, inputs) at ``x`` (points, inputs)."""
        components = len(self.loadings)
        identity = np.eye(components)
        slopes = pull_back(
            np.repeat(x, components, axis=0),
            np.tile(identity, (len(x), 1)),
            *self.arrays[:-2],
            read_only(identity),
            self.offset,
        )
        return self.loadings.T @ slopes.reshape(len(x), components, x.shape[1])

    @property
    def mean(self) -> np.ndarray:
        """The mean of each output."""
        return self.offset + self.coefficients[0] @ self.loadings

    def partial_variances(self) -> tuple[np.ndarray, np.ndarray]:
        """The sets of inputs that interact (sets, inputs) and their variances (sets, outputs)."""
        sets, owner = np.unique(self.indices[1:] > 0, axis=0, return_inverse=True)
        variances = np.zeros((len(sets), len(self.offset)))
        for k, coefficients in zip(owner.ravel(), self.coefficients[1:], strict=True):
            variances[k] += (coefficients @ self.loadings) ** 2
        return sets, variances


def read_only(values: Any, dtype: Any = float) -> np.ndarray:
    """A copy that cannot be written to."""
    array = np.array(values, dtype, order="C")
    array.flags.writeable = False
    return array


def _product_tree(indices: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Write each term as an earlier product times one polynomial, at one multiplication a term.

    Returns the parent and the row of the table for each node after the root, and each term's node.
    """
    known: dict[tuple[int, int], int] = {}
    nodes = [0] * len(indices)
    terms, variables = np.nonzero(indices)
    rows = variables * width + indices[terms, variables]
    for term, row in zip(terms.tolist(), rows.tolist(), strict=True):
        nodes[term] = known.setdefault((nodes[term], row), len(known) + 1)
    return read_only(np.reshape(list(known), (-1, 2)), np.int64), np.array(nodes)


@numba.njit(cache=True)
def _products(table: np.ndarray, tree: np.ndarray) -> np.ndarray:
    products = np.empty((len(tree) + 1, table.shape[1]))
    products[0] = 1.0
    for node in range(len(tree)):
        parent, row = tree[node, 0], tree[node, 1]
        for i in range(table.shape[1]):
            products[node + 1, i] = products[parent, i] * table[row, i]
    return products


@numba.njit(cache=True)
def evaluate(
    x: np.ndarray,
    warps: np.ndarray,
    recurrences: np.ndarray,
    tree: np.ndarray,
    entries: np.ndarray,
    weights: np.ndarray,
    loadings: np.ndarray,
    offset: np.ndarray,
) -> tuple[np.ndarray, bool]:
    """Outputs (points, outputs), NaN outside the support, and whether any point is outside."""
    y, outside = np.empty((len(x), len(offset))), False
    for start in range(0, len(x), _BLOCK):
        z = apply_warps(x[start : start + _BLOCK], warps)
        size = z.shape[1]
        products = _products(tabulate(z, recurrences).reshape(-1, size), tree)
        scores = np.zeros((len(loadings), size))
        for entry in range(len(weights)):
            node, component, weight = entries[0, entry], entries[1, entry], weights[entry]
            for i in range(size):
                scores[component, i] += weight * products[node, i]
        block = scores.T @ loadings
        for i in range(size):
            poison = 0.0  # NaN if any input is, even one that no term uses
            for j in range(len(z)):
                poison += 0.0 * z[j, i]
            outside |= np.isnan(poison)
            for k in range(len(offset)):
                y[start + i, k] = block[i, k] + offset[k] + poison
    return y, outside


@numba.njit(cache=True)
def pull_back(
    x: np.ndarray,
    cotangents: np.ndarray,
    warps: np.ndarray,
    recurrences: np.ndarray,
    tree: np.ndarray,
    entries: np.ndarray,
    weights: np.ndarray,
    loadings: np.ndarray,
    offset: np.ndarray,
) -> np.ndarray:
    """The gradient (points, inputs) of ``sum(cotangents * y)``, by a reverse sweep of the tree."""
    gradient, width = np.empty(x.shape), recurrences.shape[2]
    for start in range(0, len(x), _BLOCK):
        z = apply_warps(x[start : start + _BLOCK], warps)
        size, table = z.shape[1], tabulate(z, recurrences)
        slopes, values = tabulate_slopes(z, recurrences, table), table.reshape(-1, size)
        products = _products(values, tree)
        by_component = loadings @ cotangents[start : start + _BLOCK].T
        by_node, by_row = np.zeros(products.shape), np.zeros(values.shape)
        for entry in range(len(weights)):
            node, component, weight = entries[0, entry], entries[1, entry], weights[entry]
            for i in range(size):
                by_node[node, i] += weight * by_component[component, i]
        for node in range(len(tree) - 1, -1, -1):
            parent, row = tree[node, 0], tree[node, 1]
            for i in range(size):
                by_node[parent, i] += by_node[node + 1, i] * values[row, i]
                by_row[row, i] += by_node[node + 1, i] * products[parent, i]
        for j in range(len(z)):
            warp = warps[j]
            for i in range(size):
                total = 0.0 * z[j, i]
                for k in range(1, width):
                    total += by_row[j * width + k, i] * slopes[j, k, i]
                gradient[start + i, j] = total * warp_slope(x[start + i, j], warp)
    return gradient
