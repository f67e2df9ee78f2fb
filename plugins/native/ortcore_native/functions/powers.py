"""pow, with the special values of C's.

It is exp(y log |x|) with more bits than the result: in float64 for float32, and in pairs of floats
for float64.

Largest errors measured, in ulp: 0.5 in float32, 1.3 in float64.
"""

import math

from ortcore_native.functions.exponentials import exp, scaled_exp
from ortcore_native.functions.floats import bits_of, exact_product
from ortcore_native.functions.logarithms import log, long_log
from ortcore_native.language import F32, F64, Value, rint, where


def power(x: Value, y: Value) -> Value:
    """The result has the type of `x`. `y` may be a float of either type."""
    size, wide = abs(x), y.to(F64)
    magnitude = _short_power(size, wide) if x.dtype == F32 else _long_power(size, wide)
    is_whole = rint(y) == y
    is_odd = is_whole & (rint(y * 0.5) != y * 0.5)
    magnitude = where((size == 1) & (abs(y) == math.inf), 1, magnitude)
    signed = where(is_odd & (bits_of(x) < 0), -magnitude, magnitude)
    has_no_root = (x < 0) & (x > -math.inf) & ~is_whole
    return where((x == 1) | (y == 0), 1, where(has_no_root, math.nan, signed))


def _short_power(x: Value, y: Value) -> Value:
    return exp(y * log(x.to(F64))).to(F32)


def _long_power(x: Value, y: Value) -> Value:
    high, low = long_log(x)
    high = where(x == 0, -math.inf, where(x < math.inf, high, x))
    product, loss = exact_product(y, high)
    # Beyond these bounds the result is zero, one or infinite, and the tail may be anything.
    has_tail = (abs(product) < 1000) & (abs(y) < 2.0**70)
    return scaled_exp(product, 0, where(has_tail, loss + y * low, 0))
