"""Arithmetic on tensors that broadcast together. Integers wrap around."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from ortcore_native import functions
from ortcore_native.kernels.elementwise import Checked
from ortcore_native.kernels.folds import greatest, least
from ortcore_native.language import F32, F64, Value, computed_in, copysign, trunc, where
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOATS, INTEGERS, NUMBERS
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.casts import cast
from ortcore_native.operators.elementwise import (
    check_choice,
    lower_as_maps,
    lowers_elementwise,
    of_one_type,
)

_BY_ZERO = "it divides an integer by zero"


def add(a: Value, b: Value) -> Value:
    return a + b


def subtract(a: Value, b: Value) -> Value:
    return a - b


def multiply(a: Value, b: Value) -> Value:
    return a * b


def divide(a: Value, b: Value) -> Value:
    return a / b


def _quotient(a: Value, b: Value) -> Checked:
    """Rounded toward zero."""
    # Dividing the lowest integer by -1 would trap, as dividing by zero would.
    negates = b == -1 if b.dtype.kind == "i" else b != b
    divisor = where((b == 0) | negates, 1, b)
    if a.dtype.itemsize == 8:
        whole = a // divisor
    else:
        # Only floats divide as vectors, and these have the bits to be exact.
        real = F64 if a.dtype.itemsize == 4 else F32
        whole = trunc(a.to(real) / divisor.to(real)).to(a.dtype, in_range=True)
    return Checked(where(negates, -a, whole), b == 0)


def _with_divisor_sign(rest: Value, divisor: Value) -> Value:
    return where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


def _integer_remainder(a: Value, b: Value, *, fmod: int) -> Checked:
    whole, is_invalid = _quotient(a, b)
    rest = a - whole * b
    return Checked(rest if fmod else _with_divisor_sign(rest, b), is_invalid)


def _float_remainder(a: Value, b: Value, *, fmod: int) -> Value:
    rest = functions.fmod(a, b)
    return rest if fmod else copysign(_with_divisor_sign(rest, b), b)


lower_as_maps({"Add": add, "Sub": subtract, "Mul": multiply}, NUMBERS, since=7)
lower_as_maps({"Div": divide}, FLOATS, since=7)
lower_as_maps({"Div": _quotient}, INTEGERS, since=7, fault=_BY_ZERO)


@lowers_elementwise("Mod", types=NUMBERS)
def remainder(p: Program, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    check_choice("fmod", fmod, 0, 1)
    if a.dtype.kind in "iu":
        return p.map(_integer_remainder, *of_one_type(a, b), fault=_BY_ZERO, fmod=fmod)
    return p.map(_float_remainder, *of_one_type(a, b), fmod=fmod)


def _folded(p: Program, function: Callable[[Value, Value], Value], *inputs: Tensor) -> Tensor:
    """From the left. 16-bit floats are left as float32."""
    first, *rest = of_one_type(*inputs)
    step = functools.partial(p.map, function, dtype=computed_in(first.dtype))
    return functools.reduce(step, rest, first)


@lowers_elementwise("Max", "Min", "Sum", since=6, types=NUMBERS)
def variadic(p: Program, *inputs: Tensor, node: ir.Node) -> Tensor:
    function = {"Max": greatest, "Min": least, "Sum": add}[node.op_type]
    return cast(p, _folded(p, function, *inputs), inputs[0].dtype)


@lowers_elementwise("Mean", since=6, types=FLOATS)
def mean(p: Program, *inputs: Tensor) -> Tensor:
    total = cast(p, _folded(p, add, *inputs), computed_in(inputs[0].dtype))
    return p.map(divide, total, len(inputs), dtype=inputs[0].dtype)
