"""log and log1p.

With x = 2**n (1 + f) and s = f / (2 + f), log(1 + f) is 2 atanh(s), an odd polynomial in s.

Largest errors measured, in ulp: log 1.2, log1p 1.5.
"""

import math
from fractions import Fraction

from ortcore_native.functions import coefficients
from ortcore_native.functions.exponentials import ln2_pieces
from ortcore_native.functions.floats import (
    bits_of,
    exact_product,
    exact_sum,
    exponent_bias,
    fraction_bits,
    pieces,
    polynomial,
    rarely,
)
from ortcore_native.language import I32, Value, fma, where


def _is_subnormal(x: Value) -> Value:
    return x < 2.0 ** (1 - exponent_bias(x))


def _split_normal(x: Value) -> tuple[Value, Value]:
    """n and f, with 1 + f between the roots of a half and of two."""
    bits, width = bits_of(x), fraction_bits(x)
    n = bits - bits_of(x.like(math.sqrt(0.5))) >> width
    return n.to(I32).to(x.dtype), (bits - (n << width)).bits_as(x.dtype) - 1


def _split(x: Value) -> tuple[Value, Value]:
    is_small = _is_subnormal(x)
    n, f = _split_normal(where(is_small, x * 2.0**64, x))
    return where(is_small, n - 64, n), f


def _joined(n: Value, f: Value) -> Value:
    s = f / (2 + f)
    square = s * s
    # 2 s equals f - s f, in which the rounding of s counts for less.
    series = fma(s, fma(square, polynomial(square, coefficients.LOG[f.dtype]), -f), f)
    high, low = ln2_pieces(f)
    return fma(n, high, fma(n, low, series))


def log(x: Value) -> Value:
    def unusual() -> Value:
        extreme = where(x == 0, -math.inf, where(x < 0, math.nan, x))
        return where((x > 0) & (x < math.inf), _joined(*_split(x)), extreme)

    return rarely(_is_subnormal(x) | ~(x < math.inf), unusual, _joined(*_split_normal(x)))


def log1p(x: Value) -> Value:
    total = 1 + x
    plain = log(total)
    corrected = plain + (x - (total - 1)) / total
    return where(total == 1, x, where(abs(plain) < math.inf, corrected, plain))


def long_log(x: Value) -> tuple[Value, Value]:
    """Of a positive, finite float64: two floats whose sum has about 64 right bits."""
    n, f = _split(x)
    divisor, divisor_low = exact_sum(f, 2)
    s = f / divisor
    back, back_low = exact_product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    factor, factor_low = pieces(Fraction(2, 3), 53, 53)
    second, second_low = exact_product(cube, x.like(factor))
    second_low += cube * factor_low + (cube_low + square_low * s) * factor
    rest = cube * square * polynomial(square, coefficients.LONG_LOG[x.dtype])
    # The slope of 2 atanh(s) carries the low part of s.
    small = second_low + 2 * s_low / (1 - square) + rest
    high, low = ln2_pieces(x)
    series, first_loss = exact_sum(2 * s, second)
    total, second_loss = exact_sum(n * high, series)
    return exact_sum(total, first_loss + second_loss + n * low + small)
