"""asin, acos and atan.

Each is an odd polynomial near zero. Above a half, asin(x) = pi / 2 - 2 asin(sqrt((1 - x) / 2)), and
above one, atan(x) = pi / 2 - atan(1 / x).

Largest errors measured, in ulp: asin 2.2, acos 1.3, atan 1.6.
"""

import math

from ortcore_native.functions import coefficients
from ortcore_native.functions.constants import half_pi
from ortcore_native.functions.floats import fraction_bits, odd_series, pieces
from ortcore_native.language import Value, copysign, sqrt, where


def _complement(angle: Value) -> Value:
    high, low = pieces(half_pi(), *[fraction_bits(angle) + 1] * 2)
    return high - angle + low


def _folded_asin(x: Value) -> tuple[Value, Value]:
    """Whether |x| is above a half; and then acos(|x|) / 2, or else asin(x)."""
    is_far = abs(x) > 0.5
    folded = where(is_far, sqrt(0.5 - 0.5 * abs(x)), x)
    return is_far, odd_series(folded, coefficients.ASIN[x.dtype])


def asin(x: Value) -> Value:
    is_far, angle = _folded_asin(x)
    return where(abs(x) > 1, math.nan, copysign(where(is_far, _complement(2 * angle), angle), x))


def acos(x: Value) -> Value:
    is_far, angle = _folded_asin(x)
    far = 2 * where(x < 0, _complement(angle), angle)
    return where(abs(x) > 1, math.nan, where(is_far, far, _complement(angle)))


def atan(x: Value) -> Value:
    size = abs(x)
    angle = odd_series(where(size > 1, 1 / size, size), coefficients.ATAN[x.dtype])
    return copysign(where(size > 1, _complement(angle), angle), x)
