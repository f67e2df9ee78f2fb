"""erf.

In float32 it is 2 u / (1 + u**2) for a ratio u of two short polynomials. That is flat at u = 1, so
the errors of u fade as erf nears one. In float64 it is an odd polynomial below one, and beyond that
1 - exp(-x**2) P(1 / (2 + x)).

Largest errors measured, in ulp: 3.7 in float32, 1.2 in float64.
"""

from ortcore_native.functions import coefficients
from ortcore_native.functions.exponentials import exp_of_nonpositive
from ortcore_native.functions.floats import polynomial
from ortcore_native.language import F32, Value, copysign, fma, minimum, where


def erf(x: Value) -> Value:
    return copysign(_of_float32(abs(x)) if x.dtype == F32 else _of_float64(abs(x)), x)


def _of_float32(x: Value) -> Value:
    x = minimum(4.0, x)
    square = x * x
    above, below = coefficients.ERF_RATIO
    top = fma(x, polynomial(square, above), x)
    twice_bottom = polynomial(square, [2 * c for c in below])
    # In this form the result cannot pass one.
    product, gap = top * twice_bottom, fma(twice_bottom, 0.5, -top)
    return product / fma(gap, gap, product)


def _of_float64(x: Value) -> Value:
    x = minimum(6.0, x)
    square = x * x
    near = fma(x, polynomial(square, coefficients.ERF[x.dtype]), x)
    factor = polynomial(1 / (2 + x) - 0.25, coefficients.ERFC[x.dtype])
    return where(x < 1, near, 1 - exp_of_nonpositive(-square) * factor)
