"""Principal components of a simulator's outputs."""

import numpy as np


def principal_components(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Factor centred outputs (runs, outputs) as ``scores.T @ loadings``, largest first.

    Each row of ``scores`` (components, runs) has unit variance, so the sum of squares of a row
    of ``loadings`` (components, outputs) is the variance of that component.

    Examples
    --------
    >>> scores, loadings = principal_components(np.array([[1.0, 2.0], [-1.0, -2.0]]))
    >>> loadings[0].round(12)
    array([1., 2.])
    """
    left, singular, right = np.linalg.svd(centred, full_matrices=False)
    # The signs of singular vectors are arbitrary; fix them so that fits are reproducible.
    signs = np.sign(right[np.arange(len(right)), np.abs(right).argmax(axis=1)])
    root = np.sqrt(len(centred))
    scores = np.ascontiguousarray((root * signs * left).T)
    return scores, (signs * singular / root)[:, None] * right
