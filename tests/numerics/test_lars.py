import numpy as np
import pytest

from pymc_multilevel.numerics.lars import lars_order, nested_fits


def textbook_order(x, y, steps):
    """Least-angle regression as in section 2 of Efron et al. (2004), solving afresh each step."""
    residual = y.copy()
    active = [np.abs(x.T @ y).argmax()]
    while len(active) < steps:
        c = x.T @ residual
        signed = x[:, active] * np.sign(c[active])
        direction = signed @ np.linalg.solve(signed.T @ signed, np.ones(len(active)))
        a, level = x.T @ direction, np.abs(c).max()
        with np.errstate(all="ignore"):
            lengths = np.array([(level - c) / (1 - a), (level + c) / (1 + a)])
        lengths[:, active] = np.inf
        lengths = np.where(lengths > 0, lengths, np.inf).min(axis=0)
        residual -= lengths.min() * direction
        active.append(lengths.argmin())
    return active


@pytest.mark.parametrize("seed", range(5))
def test_the_path_is_the_textbook_one(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(40, 90)) + rng.normal(size=(40, 1)), rng.normal(size=40)
    assert lars_order(x.T @ x, x.T @ y, 30).tolist() == textbook_order(x, y, 30)


def test_dependent_regressors_are_passed_over():
    rng = np.random.default_rng(0)
    x, y = np.tile(rng.normal(size=(20, 4)), 2), rng.normal(size=20)
    assert sorted(lars_order(x.T @ x, x.T @ y, 8) % 4) == [0, 1, 2, 3]
    assert len(nested_fits(x.T.copy(), y).errors) == 4


def test_errors_equal_those_of_leaving_each_run_out():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(15, 6)), rng.normal(size=15)
    fits = nested_fits(x.T.copy(), y)
    for k in range(1, 7):
        a = x[:, :k]
        missed = [
            y[i] - a[i] @ np.linalg.lstsq(np.delete(a, i, 0), np.delete(y, i))[0] for i in range(15)
        ]
        correction = 15 / (15 - k) * (1 + np.trace(np.linalg.inv(a.T @ a)))
        assert fits.errors[k - 1] == pytest.approx(correction * np.mean(np.square(missed)))
        np.testing.assert_allclose(fits.coefficients(k), np.linalg.lstsq(a, y)[0])
