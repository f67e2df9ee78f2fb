"""Elementwise operators of several operands."""

import functools
import math
import operator
from collections.abc import Callable

import onnx_ir as ir

from ortcore.plugin import constant, element_type, tensor_dtype
from ortcore_openvino.building.checks import assume_finite, forbid, require
from ortcore_openvino.building.numbers import arithmetic, exact, keeping_nan
from ortcore_openvino.building.shapes import drawn_from, take
from ortcore_openvino.building.tensor import (
    BOOL,
    EXACT_RANGE,
    FLOAT,
    INT,
    Tensor,
    elementwise,
    equal,
    maximum,
    minimum,
    op,
    type_range,
    where,
)
from ortcore_openvino.lowerings.matmul import add_bias
from ortcore_openvino.table import FLOATS, INTEGERS, NUMBERS, SIGNED, TENSORS, lowers, only

_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_MAX_INTEGER_POWER = 4
_MAX_SHIFT = 23


@lowers(*_ARITHMETIC, since=7, types=NUMBERS)
def add_subtract_multiply(a: Tensor, b: Tensor, *, node: ir.Node) -> Tensor:
    if a.is_float and node.op_type == "Add":
        return _add(a, b)
    return arithmetic(_ARITHMETIC[node.op_type], a, b)


def _add(a: Tensor, b: Tensor) -> Tensor:
    return add_bias(b, a) if a.is_constant else add_bias(a, b)


@lowers("Div", since=7, types=NUMBERS)
def division(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_float else _quotient(exact(a), _divisor(b))


def _divisor(b: Tensor) -> Tensor:
    b = exact(b)
    if b.bounds[0] > 0 or (b.data is not None and b.data.all()):
        return b
    zero = equal(b, 0)
    forbid(zero, "integer division by zero")
    return drawn_from(where(zero, 1, b), b, b.constant(1))


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    result = a / b
    largest = max(map(abs, a.bounds))
    return result.between(0 if min(a.bounds[0], b.bounds[0]) >= 0 else -largest, largest)


@lowers("Mod", types=INTEGERS, check=only(fmod=(0, 1)))
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    a, b = exact(a), _divisor(b)
    result = a - _quotient(a, b) * b
    if not fmod and min(a.bounds[0], b.bounds[0]) < 0:
        opposed = ((result < 0) & (b > 0)) | ((result > 0) & (b < 0))
        result = where(opposed, result + b, result)
    largest = max(map(abs, b.bounds)) - 1
    return result.between(0 if (a if fmod else b).bounds[0] >= 0 else -largest, largest)


def _check_power(node: ir.Node) -> str | None:
    exponent = constant(node.inputs[1])
    if tensor_dtype(node.inputs[0]) in FLOATS or (
        exponent is not None and not exponent.ndim and exponent in range(1, _MAX_INTEGER_POWER + 1)
    ):
        return None
    return "OpenVINO computes powers of integers in float32"


@lowers("Pow", since=7, types={0: NUMBERS, 1: NUMBERS}, check=_check_power)
def power(a: Tensor, b: Tensor) -> Tensor:
    if b.data is not None and not b.rank and b.data in range(1, _MAX_INTEGER_POWER + 1):
        return functools.reduce(functools.partial(arithmetic, operator.mul), [a] * int(b.data))
    exponent = float(b.data.item()) if b.data is not None and not b.rank else None
    if exponent == -1:
        return 1 / a
    if exponent not in (0.5, -0.5):
        return elementwise("Power", a, exact(b).to(FLOAT))
    # The square root is much faster, and differs only at minus zero and minus infinity.
    root = op("Sqrt", a + 0)  # The sum turns -0 into 0.
    if not assume_finite(a):
        root = where(equal(a, -math.inf), math.inf, root)
    return root if exponent > 0 else 1 / root


@lowers("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", since=7, types=TENSORS)
def compare(a: Tensor, b: Tensor, *, node: ir.Node) -> Tensor:
    return exact(a).combine(node.op_type, exact(b))


@lowers("And", "Or", "Xor", since=7)
def logical(a: Tensor, b: Tensor, *, node: ir.Node) -> Tensor:
    return a.combine(node.op_type, b)


@lowers("BitwiseAnd", "BitwiseOr", "BitwiseXor", types=INTEGERS)
def bitwise(a: Tensor, b: Tensor, *, node: ir.Node) -> Tensor:
    a, b = a.to(INT), b.to(INT)
    result = elementwise(node.op_type, a, b)
    bits = min(max(bound.bit_length() for bound in (*a.bounds, *b.bounds)), 31)
    return result.between(0 if min(a.bounds[0], b.bounds[0]) >= 0 else -(2**bits), 2**bits - 1)


@lowers("BitwiseNot", types=SIGNED | {ir.DataType.UINT8, ir.DataType.UINT16})
def bitwise_not(x: Tensor, *, node: ir.Node) -> Tensor:
    dtype = element_type(node.outputs[0])
    ones = type_range(dtype)[1] if dtype.kind == "u" else -1
    result = elementwise("BitwiseXor", x.to(INT), ones)
    return result.between(ones - x.bounds[1], ones - x.bounds[0])


@lowers("BitShift", types=INTEGERS, check=only(direction=("LEFT", "RIGHT")))
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    x, amount = exact(x), amount.to(INT)
    require(x, (0, EXACT_RANGE[1]), "OpenVINO is not used to shift negative numbers")
    require(amount, (0, _MAX_SHIFT), f"a shift is not between 0 and {_MAX_SHIFT}")
    factor = take(x.constant([2**n for n in range(_MAX_SHIFT + 1)]), amount)
    if direction == "LEFT":
        return arithmetic(operator.mul, x, factor)
    return _quotient(x, drawn_from(maximum(factor, 1), factor))


def extreme(
    build: Callable[[Tensor, Tensor], Tensor],
    pick: Callable[[int, int], int],
    a: Tensor,
    b: Tensor,
) -> Tensor:
    """The greater or the lesser of two tensors: `build` and `pick` say which."""
    if a.is_float:
        return keeping_nan(build(a, b), a, b)
    a, b = exact(a), exact(b)
    result = build(a, b)
    return result.between(pick(a.bounds[0], b.bounds[0]), pick(a.bounds[1], b.bounds[1]))


@lowers("Max", since=6, types=NUMBERS)
def greatest(*operands: Tensor) -> Tensor:
    return functools.reduce(functools.partial(extreme, maximum, max), operands)


@lowers("Min", since=6, types=NUMBERS)
def least(*operands: Tensor) -> Tensor:
    return functools.reduce(functools.partial(extreme, minimum, min), operands)


@lowers("Sum", since=6, types=FLOATS)
def total(*operands: Tensor) -> Tensor:
    return functools.reduce(_add, operands)


@lowers("Mean", since=6, types=FLOATS)
def mean(*operands: Tensor) -> Tensor:
    return total(*operands) / len(operands)


@lowers("Where", types={1: TENSORS})
def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == BOOL:
        return (condition & a) | (~condition & b)
    a, b = exact(a), exact(b)
    return drawn_from(where(condition, a, b), a, b)
