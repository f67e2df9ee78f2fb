"""sin, cos and tan.

With x = n pi / 2 + r, each follows from polynomials for sin(r) and cos(r). A moderate x is reduced
by pieces of pi / 2, and a huge one by the bits of 2 / pi that matter at its exponent.

Largest errors measured, in ulp: sin and cos 1.8, tan 2.7.
"""

import math
from itertools import pairwise

from ortcore_native.functions import coefficients
from ortcore_native.functions.constants import half_pi
from ortcore_native.functions.floats import (
    bits_of,
    exact_product,
    exact_sum,
    nearest_multiple,
    odd_series,
    pieces,
    polynomial,
)
from ortcore_native.language import F32, F64, I64, U64, Builder, Value, fma, maximum, where

_MODERATE = {F32: 2.0**17, F64: 2.0**20}
# The 64-bit words of 2 / pi that the largest float needs, after one of zeros.
_WORDS = 19


def _reduced_moderate(x: Value) -> tuple[Value, Value]:
    n, quadrant = nearest_multiple(x, float(half_pi()))
    if x.dtype == F32:
        for piece in pieces(half_pi(), 24, 24, 24):
            x = fma(n, -piece, x)
        return x, quadrant
    # Products of n with the short pieces are exact, even without FMA.
    first, second, third, last = pieces(half_pi(), 33, 33, 33, 53)
    r, one_loss = exact_sum(x - n * first, n * -second)
    r, other_loss = exact_sum(r, n * -third)
    return r + (one_loss + other_loss - n * last), quadrant


def _high_product(a: Value, b: Value) -> Value:
    """The upper word of the product of two uint64 scalars."""
    wide = ", ".join(a.code.assign(f"zext {factor} to i128") for factor in (a, b))
    upper = a.code.assign(f"lshr i128 {a.code.assign(f'mul i128 {wide}')}, 64")
    return a.derived(f"trunc i128 {upper} to i64")


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """x / (pi / 2) modulo 4, as two words with 126 bits after the point. x is a positive scalar."""
    k, bits = Builder.of(x), x.bits_as(U64)
    digits = int(2 ** (64 * _WORDS) / half_pi())
    table = k.constant([digits >> 64 * n & 2**64 - 1 for n in range(_WORDS, -1, -1)], U64)
    # Earlier bits of 2 / pi add only whole turns.
    start = maximum((bits >> 52).to(I64) - (1075 - 62), 0)
    words = [table.lane((start >> 6) + n) for n in range(4)]
    first, second, third = (a.intrinsic("fshl", b, start.to(U64)) for a, b in pairwise(words))
    significand = bits & 2**52 - 1 | 2**52
    carried = _high_product(significand, third)
    low = significand * second + carried
    high = significand * first + _high_product(significand, second) + (low < carried).to(U64)
    return high, low


def _reduced_huge(x: Value) -> tuple[Value, Value]:
    """Of a float64 scalar."""
    high, low = _quarter_turns(abs(x))
    quadrant = high + 2**61 >> 62
    whole = (high - (quadrant << 62)).to(I64)
    leading = whole.to(F64)
    part, loss = exact_sum(leading, (low >> 11).to(F64) * 2.0**-53)
    loss += (whole - leading.to(I64, in_range=True)).to(F64) + (low & 2047).to(F64) * 2.0**-64
    unit, unit_low = pieces(half_pi() / 2**62, 53, 53)
    r, r_low = exact_product(part, x.like(unit))
    r += r_low + part * unit_low + loss * unit
    r = where(abs(x) < math.inf, where(x < 0, -r, r), math.nan)
    return r, where(x < 0, -quadrant, quadrant)


def _reduced(x: Value) -> tuple[Value, Value]:
    """r, and an integer whose low bits are n."""
    k = Builder.of(x)
    usual = _reduced_moderate(x)
    is_huge = abs(x) > _MODERATE[x.dtype]
    results = [k.variable(value) for value in usual]
    with k.when(is_huge.any()):
        for lane in k.range(x.lanes):
            is_replaced = is_huge & (k.constant(range(x.lanes)) == lane)
            for result, found in zip(results, _reduced_huge(x.lane(lane).to(F64))):
                result.value = where(is_replaced, found.to(result.value.dtype), result.value)
    return results[0].value, results[1].value


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    cosine = polynomial(r * r, (1, *coefficients.COS[r.dtype]))
    return odd_series(r, coefficients.SIN[r.dtype]), cosine


def _turned_sine(r: Value, quadrant: Value) -> Value:
    sine, cosine = _sine_and_cosine(r)
    sign = quadrant >> 1 << 8 * r.dtype.itemsize - 1
    return (bits_of(where(quadrant & 1 == 0, sine, cosine)) ^ sign).bits_as(r.dtype)


def sin(x: Value) -> Value:
    return where(x == 0, x, _turned_sine(*_reduced(x)))


def cos(x: Value) -> Value:
    r, quadrant = _reduced(x)
    return _turned_sine(r, quadrant + 1)


def tan(x: Value) -> Value:
    if x.dtype == F32:
        # Its short polynomials would leave the quotient no margin.
        return tan(x.to(F64)).to(F32)
    r, quadrant = _reduced(x)
    sine, cosine = _sine_and_cosine(r)
    is_even = quadrant & 1 == 0
    return where(x == 0, x, where(is_even, sine, -cosine) / where(is_even, cosine, sine))
