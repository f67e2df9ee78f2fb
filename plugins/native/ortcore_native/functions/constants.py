"""Pi and ln 2 to many more bits than a float has, from series in integers."""

import functools
from fractions import Fraction

# Reducing the largest float64 by pi takes about 1,250 bits.
_BITS = 1400


def _series(denominator: int, sign: int) -> Fraction:
    """atan(1 / denominator) for a sign of -1, and atanh for 1."""
    total, power, n = 0, (1 << _BITS) // denominator, 0
    while power:
        total += sign**n * (power // (2 * n + 1))
        power, n = power // denominator**2, n + 1
    return Fraction(total, 1 << _BITS)


@functools.cache
def half_pi() -> Fraction:
    return 8 * _series(5, -1) - 2 * _series(239, -1)


@functools.cache
def ln2() -> Fraction:
    return 2 * _series(3, 1)
