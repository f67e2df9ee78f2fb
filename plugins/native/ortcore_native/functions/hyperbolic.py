"""The hyperbolic functions and their inverses.

With x = n ln(2) / 2 + r, tanh(x) follows from a polynomial for tanh(r) by the addition formula. The
others are forms of exp, expm1 and log1p that do not cancel.

Largest errors measured, in ulp: tanh 2.6, the others 2.4.
"""

from ortcore_native.functions import coefficients
from ortcore_native.functions.constants import ln2
from ortcore_native.functions.exponentials import expm1, scaled_exp
from ortcore_native.functions.floats import (
    exponent_bias,
    nearest_multiple,
    polynomial,
    rarely,
    with_exponent,
)
from ortcore_native.functions.logarithms import log1p
from ortcore_native.language import Value, copysign, fma, maximum, minimum, sqrt, where

# Beyond this, exp(-x) is lost beside exp(x).
_ONE_SIDED = 20.0
# Beyond this, one is lost beside x**2.
_LARGE = 2.0**28


def tanh(x: Value) -> Value:
    x, step = minimum(_ONE_SIDED, maximum(-_ONE_SIDED, x)), float(ln2() / 2)
    n, field = nearest_multiple(x, step, exponent_bias(x))
    # One float will do for the step, since tanh flattens faster than the error grows.
    r = fma(n, -step, x)
    near = r * polynomial(r * r, (1, *coefficients.TANH[x.dtype]))
    power = with_exponent(field, x)
    # Negating 1 - power keeps the sign of a zero, as power - 1 would not.
    above, below = power + 1, -(1 - power)
    return fma(near, above, below) / fma(near, below, above)


def sinh(x: Value) -> Value:
    size = abs(x)
    grown = expm1(size)
    usual = 0.5 * (grown + grown / (grown + 1))
    return copysign(rarely(size > _ONE_SIDED, lambda: scaled_exp(size, -1), usual), x)


def cosh(x: Value) -> Value:
    half = scaled_exp(abs(x), -1)
    return half + 0.25 / half


def _log_of_sum(x: Value, excess: Value) -> Value:
    """log(1 + excess), where that sum tends to 2 x and may have overflowed."""
    is_large = x > _LARGE
    return log1p(where(is_large, x, excess)) + where(is_large, float(ln2()) - 1 / x, 0)


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return copysign(_log_of_sum(size, size + square / (1 + sqrt(1 + square))), x)


def acosh(x: Value) -> Value:
    over = x - 1
    return where(x < 1, float("nan"), _log_of_sum(x, over + sqrt(fma(over, over, 2 * over))))


def atanh(x: Value) -> Value:
    size = abs(x)
    return where(size > 1, float("nan"), copysign(0.5 * log1p(2 * size / (1 - size)), x))
