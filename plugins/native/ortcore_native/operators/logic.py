"""Comparisons, Where, and logic on booleans and on the bits of integers."""

import math

import onnx_ir as ir

from ortcore_native.language import BOOL, U64, Value, where
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import ANY, FLOATS, INTEGERS, NUMBERS
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.elementwise import (
    check_choice,
    lower_as_maps,
    lowers_elementwise,
    of_one_type,
)

_BOOLEANS = frozenset({ir.DataType.BOOL})


def equal(a: Value, b: Value) -> Value:
    return a == b


def _less(a: Value, b: Value) -> Value:
    return a < b


def _at_most(a: Value, b: Value) -> Value:
    return a <= b


def _greater(a: Value, b: Value) -> Value:
    return a > b


def _at_least(a: Value, b: Value) -> Value:
    return a >= b


def _both(a: Value, b: Value) -> Value:
    return a & b


def _either(a: Value, b: Value) -> Value:
    return a | b


def _just_one(a: Value, b: Value) -> Value:
    return a ^ b


def _inverted(x: Value) -> Value:
    return ~x


def _is_nan(x: Value) -> Value:
    return x != x


def _is_infinite(x: Value, *, negative: bool, positive: bool) -> Value:
    return (x == -math.inf) & negative | (x == math.inf) & positive


def _shifted(x: Value, amount: Value, *, is_left: bool) -> Value:
    """A negative amount, like one past the width, shifts every bit out."""
    last = 8 * x.dtype.itemsize - 1
    fits = amount.to(U64) <= last
    if not is_left and x.dtype.kind == "i":
        return x >> where(fits, amount, last)
    return where(fits, x << (amount & last) if is_left else x >> (amount & last), 0)


_ORDERS = {"Less": _less, "LessOrEqual": _at_most, "Greater": _greater, "GreaterOrEqual": _at_least}
_BITWISE = {"And": _both, "Or": _either, "Xor": _just_one}

lower_as_maps({"Equal": equal}, ANY, since=7, dtype=BOOL)
lower_as_maps(_ORDERS, NUMBERS, since=7, dtype=BOOL)
lower_as_maps({"IsNaN": _is_nan}, FLOATS, dtype=BOOL)
lower_as_maps(_BITWISE, _BOOLEANS, since=7)
lower_as_maps({"Not": _inverted}, _BOOLEANS)
lower_as_maps({f"Bitwise{name}": function for name, function in _BITWISE.items()}, INTEGERS)
lower_as_maps({"BitwiseNot": _inverted}, INTEGERS)


@lowers_elementwise("IsInf", types=FLOATS)
def is_inf(p: Program, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    negative, positive = bool(detect_negative), bool(detect_positive)
    return p.map(_is_infinite, x, dtype=BOOL, negative=negative, positive=positive)


@lowers_elementwise("BitShift", types=INTEGERS)
def bit_shift(p: Program, x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    check_choice("direction", direction, "LEFT", "RIGHT")
    return p.map(_shifted, *of_one_type(x, amount), is_left=direction == "LEFT")


@lowers_elementwise("Where", types={0: _BOOLEANS, 1: ANY})
def choose(p: Program, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return p.map(where, condition, *of_one_type(x, y), dtype=x.dtype)
