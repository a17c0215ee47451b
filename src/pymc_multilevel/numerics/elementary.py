"""exp and log in plain arithmetic, so that the compiler can vectorise the loops that call them."""

import math

import numba
import numpy as np

_ONE, _ROOT_HALF = np.array([1.0, math.sqrt(0.5)]).view(np.int64).tolist()


@numba.njit(cache=True, inline="always")
def exp(x: float) -> float:
    """exp(x) for x <= 0, to 1e-13 of exp(0)."""
    x = max(x, -60.0) / 256
    high = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    value = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * high)))
    for _ in range(8):
        value *= value
    return value


@numba.njit(cache=True, inline="always")
def log(x: float) -> float:
    """log(x) for finite x above 1e-307, to rounding."""
    bits = np.float64(x).view(np.int64)
    exponent = ((bits + (_ONE - _ROOT_HALF)) >> 52) - 1023
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    r = ratio * ratio
    high = 1 / 11 + r * (1 / 13 + r * (1 / 15 + r * (1 / 17 + r * (1 / 19))))
    series = 1 + r * (1 / 3 + r * (1 / 5 + r * (1 / 7 + r * (1 / 9 + r * high))))
    return float(2 * ratio * series + np.int32(exponent) * math.log(2))
