"""exp, expm1 and the sigmoid.

With x = n ln 2 + r, exp(x) is 2**n times a polynomial in r. The last multiplication alone rounds a
subnormal result.

Largest errors measured, in ulp: exp 2.0, expm1 1.9, sigmoid 3.5.
"""

from ortcore_native.functions import coefficients
from ortcore_native.functions.constants import ln2
from ortcore_native.functions.floats import (
    exponent_bias,
    fraction_bits,
    nearest_multiple,
    pieces,
    polynomial,
    with_exponent,
)
from ortcore_native.language import F32, Value, fma, maximum, minimum, where

# Beyond this, exp(-x) is lost beside one.
_SATURATED = 40.0


def ln2_pieces(x: Value) -> list[float]:
    """The first is so short that its product with any exponent is exact."""
    return pieces(ln2(), 15, 24) if x.dtype == F32 else pieces(ln2(), 41, 53)


def _reduced(x: Value, offset: int) -> tuple[Value, Value]:
    """r, and an integer whose low bits are n + offset."""
    n, field = nearest_multiple(x, float(ln2()), offset)
    high, low = ln2_pieces(x)
    return fma(n, -low, fma(n, -high, x)), field


def scaled_exp(x: Value, doublings: int, tail: Value | None = None) -> Value:
    """exp(x + tail) * 2**doublings, for a tiny tail and few doublings."""
    offset = 2 * exponent_bias(x) + doublings
    lowest, highest = -offset * float(ln2()), 1.5 * exponent_bias(x) * float(ln2())
    r, field = _reduced(minimum(highest, maximum(lowest, x)), offset)
    series = polynomial(r if tail is None else r + tail, (1, *coefficients.EXP[x.dtype]))
    # 2**n may not be a float, but its two halves are.
    half = field >> 1
    return series * with_exponent(half, x) * with_exponent(field - half, x)


def exp(x: Value) -> Value:
    return scaled_exp(x, 0)


def exp_of_nonpositive(x: Value) -> Value:
    """The same bits as `exp` in fewer steps, for NaN and from -inf to 0."""
    # The power of two is this much too large, to stay normal, and the polynomial as much too small.
    lift = fraction_bits(x) + 1
    offset = exponent_bias(x) + lift
    r, field = _reduced(maximum(-offset * float(ln2()), x), offset)
    lowered = [c * 2.0**-lift for c in (1, *coefficients.EXP[x.dtype])]
    return polynomial(r, lowered) * with_exponent(field, x)


def expm1(x: Value) -> Value:
    # Half of 2**n is a float even where the result is about to overflow.
    bias = exponent_bias(x)
    r, field = _reduced(minimum((bias + 1.25) * float(ln2()), maximum(-_SATURATED, x)), bias - 1)
    series = fma(r * r, polynomial(r, coefficients.EXPM1[x.dtype]), r)
    half = with_exponent(field, x)
    return where(abs(x) < 2.0**-60, x, fma(series, half, half - 0.5) * 2)


def sigmoid(x: Value) -> Value:
    # Both sides of 1 / (1 + exp(-x)) are scaled down, so that the divisor overflows only once the
    # result is zero.
    drop = fraction_bits(x) + 9
    lowest, one = -(exponent_bias(x) + drop + 1) * float(ln2()), 2.0**-drop
    r, field = _reduced(-minimum(_SATURATED, maximum(lowest, x)), exponent_bias(x) - drop)
    series = polynomial(r, (1, *coefficients.EXP[x.dtype]))
    return one / fma(series, with_exponent(field, x), one)
