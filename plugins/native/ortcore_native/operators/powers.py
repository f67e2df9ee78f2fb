"""Pow. The exponents that models mostly use are products, quotients and roots."""

import math

from ortcore_native import functions
from ortcore_native.kernels.elementwise import Checked
from ortcore_native.language import F64, U64, Builder, Value, rint, sqrt, where
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import NUMBERS
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.casts import converted
from ortcore_native.operators.elementwise import lowers_elementwise

_COMMON = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0)


def _root(x: Value) -> Value:
    # Unlike a square root, a power is positive at -0 and at -inf.
    return where(x == -math.inf, math.inf, sqrt(x + 0))


def _common_power(x: Value, *, exponent: float) -> Value:
    if exponent == -2:
        # A square might overflow, or lose bits as a subnormal.
        return 1 / x / x
    if exponent < 0:
        return 1 / _common_power(x, exponent=-exponent)
    if exponent == 0.5:
        return _root(x)
    if exponent <= 1:
        return x if exponent else x.like(1)
    square = x * x
    return square if exponent == 2 else square * (x if exponent == 3 else square)


def _float_power(x: Value, y: Value) -> Value:
    return functions.power(x, y if y.dtype.kind == "f" else y.to(F64))


def _wrapped_power(x: Value, y: Value) -> Value:
    """By squaring, for an unsigned `y`."""
    k = Builder.of(x)
    result, square, left = k.variable(x.like(1)), k.variable(x), k.variable(y)
    with k.loop() as loop:
        loop.end_if(~(left.value != 0).any())
        result.value = where(left.value & 1 == 0, result.value, result.value * square.value)
        square.value *= square.value
        left.value >>= 1
    return result.value


def _integer_power(x: Value, y: Value) -> Checked:
    """A negative power truncates to zero, unless the base is 1 or -1."""
    exact = _wrapped_power(x, where(y < 0, y & 1, y).to(U64))
    return Checked(where((y < 0) & (abs(x) != 1), 0, exact), (y < 0) & (x == 0))


def _real_power_of_integer(x: Value, y: Value) -> Value:
    """Exact for a small whole exponent, where float64 would round."""
    is_whole = (rint(y) == y) & (y >= 0) & (y < 64)
    exact = _wrapped_power(x, where(is_whole, y, 0).to(U64))
    return where(is_whole, exact, converted(functions.power(x.to(F64), y), to=x.dtype))


@lowers_elementwise("Pow", since=7, types={0: NUMBERS, 1: NUMBERS})
def power(p: Program, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return p.map(_integer_power, x, y, fault="it raises an integer zero to a negative power")
    if x.dtype.kind in "iu":
        return p.map(_real_power_of_integer, x, y)
    is_uniform = y.constant is not None and y.size == 1 and y.rank <= x.rank
    if is_uniform and (exponent := float(y.constant.item())) in _COMMON:  # type: ignore[union-attr]
        return p.map(_common_power, x, exponent=exponent)
    return p.map(_float_power, x, y)
