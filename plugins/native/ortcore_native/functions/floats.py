"""What the elementary functions share: a float's fields, polynomials, exact sums and products."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from ortcore_native.language import F32, I32, I64, Builder, Operand, Value, fma, where


def fraction_bits(x: Value) -> int:
    return 23 if x.dtype == F32 else 52


def exponent_bias(x: Value) -> int:
    return 127 if x.dtype == F32 else 1023


def bits_of(x: Value) -> Value:
    return x.bits_as(I32 if x.dtype == F32 else I64)


def nearest_multiple(x: Value, step: float, offset: int = 0) -> tuple[Value, Value]:
    """The whole n nearest to x / step, and an integer whose low bits are n + offset."""
    # The last place of a float of this size is worth one.
    rounder = 1.5 * 2.0 ** fraction_bits(x) + offset
    shifted = fma(x, 1 / step, rounder)
    return shifted - rounder, bits_of(shifted)


def with_exponent(field: Value, like: Value) -> Value:
    """The power of two whose exponent field is the low bits of `field`."""
    return (field << fraction_bits(like)).bits_as(like.dtype)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start at the lowest power."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def odd_series(x: Value, coefficients: Sequence[float]) -> Value:
    """x + x**3 * P(x**2). It may lose the sign of a zero."""
    square = x * x
    return fma(x * square, polynomial(square, coefficients), x)


def pieces(number: Fraction, *widths: int) -> list[float]:
    """Floats with so many significant bits each, whose sum approaches `number`."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        found.append(float(round(number / unit) * unit))
        number -= Fraction(found[-1])
    return found


def exact_sum(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """Of float64 numbers far from overflow: the rounded product, and what the rounding lost."""
    product = a * b
    if a.code.target.has_fma:
        return product, fma(a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Value) -> tuple[Value, Value]:
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def rarely(condition: Value, compute: Callable[[], Value], usual: Value) -> Value:
    """`where(condition, compute(), usual)`, at no cost unless some lane needs it."""
    k = Builder.of(usual)
    result, is_needed = k.variable(usual), condition.any()
    with k.when(is_needed.intrinsic("expect", is_needed.like(False))):
        result.value = where(condition, compute(), usual)
    return result.value
