"""Choosing monomials one at a time, for outputs in which few inputs act together."""

import numpy as np


def greedy_terms(scores: np.ndarray, care: np.ndarray, y: np.ndarray, most: int) -> np.ndarray:
    """Monomials in the form of `Patch.terms`, each the one that lowers the residual most.

    A candidate is a chosen monomial times one score, or times its square, since an even or odd
    function gains nothing from the degree between. ``care`` weighs the points.
    """
    count, k = scores.shape
    terms, columns, places = [(0, 0)], [care], {(0,) * k: 0}
    basis, residual = np.empty((most + 2, count)), y * care[:, None]
    # Row c: a candidate's values. Beside it, how it is made and its length outside the basis.
    candidates = np.empty((2 * k * (most + 2), count))
    recipes: list[tuple[tuple[int, ...], int, int]] = []
    lengths, floors, offered = np.empty(len(candidates)), np.empty(len(candidates)), set(places)

    def admit(power: tuple[int, ...]) -> None:
        size, column = len(terms) - 1, columns[-1]
        for _ in range(2):
            column = column - basis[:size] @ column @ basis[:size]
        basis[size] = unit = column / (np.linalg.norm(column) + 1e-300)
        residual[:] -= np.outer(unit, unit @ residual)
        lengths[: len(recipes)] -= (candidates[: len(recipes)] @ unit) ** 2
        for axis, times in np.ndindex(k, 2):
            if (raised := _raised(power, axis, times + 1)) not in offered:
                c, values = len(recipes), columns[-1] * scores[:, axis] ** (times + 1)
                candidates[c], floors[c] = values, 1e-12 * (values @ values)
                lengths[c] = values @ values - np.sum((basis[: size + 1] @ values) ** 2)
                recipes.append((power, axis, times + 1))
                offered.add(raised)

    def extend(power: tuple[int, ...], axis: int, times: int) -> None:
        for _ in range(times):
            parent, power = places[power], _raised(power, axis, 1)
            if power not in places:
                places[power] = len(terms)
                terms.append((parent, axis))
                columns.append(columns[parent] * scores[:, axis])
                admit(power)

    admit(constant := (0,) * k)
    for axis in range(k):
        extend(constant, axis, 1)
    while len(terms) < most:
        c = len(recipes)
        outside = np.where(lengths[:c] > floors[:c], lengths[:c], np.inf)
        gains = ((candidates[:c] @ residual) ** 2).sum(axis=1) / outside
        # The best of many useless candidates explains about this much by chance.
        if not gains.max() > 6 * np.sum(residual**2) / (count - len(terms)) / residual.shape[1]:
            break
        floors[gains.argmax()] = np.inf
        extend(*recipes[gains.argmax()])
    return np.array(terms)


def _raised(power: tuple[int, ...], axis: int, by: int) -> tuple[int, ...]:
    return (*power[:axis], power[axis] + by, *power[axis + 1 :])
