"""Conversions between element types. Each rounds once."""

from dataclasses import replace

import onnx_ir as ir

from ortcore.plugin import Unsupported, numpy_dtype
from ortcore_native.language import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    U32,
    DType,
    Value,
    computed_in,
    where,
)
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import ANY, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.elementwise import check_choice, lowers_elementwise


def named_type(number: int) -> DType:
    """The element type that an attribute names."""
    if number not in ANY:
        raise Unsupported(f"element type {number} is not one that it computes with", "type")
    return numpy_dtype(number)


def _rounded_to_odd(x: Value) -> Value:
    """As float32, with the last bit set if any was lost, so that rounding again is harmless."""
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        # The same for the bits that float64 would lose.
        shortened = where(x & 2047 == 0, x, x & -2048 | 2048)
        x = where(abs(x.to(F64)) < 2.0**53, x, shortened)
    exact = x.to(F64)
    near = exact.to(F32)
    is_high, is_low = abs(near.to(F64)) > abs(exact), abs(near.to(F64)) < abs(exact)
    return (near.bits_as(U32) - is_high.to(U32) | (is_high | is_low).to(U32)).bits_as(F32)


def _whole_number(x: Value, dtype: DType) -> Value:
    """A float's whole part, which wraps around as the signed integer that CPUs convert to does."""
    if dtype.kind == "i" or dtype.itemsize < 4:
        return x.to(I64 if dtype == I64 else I32).to(dtype)
    if dtype == U32:
        return x.to(I64).to(dtype)
    return where(x < 2.0**63, x.to(I64).to(dtype), x.to(dtype))


def converted(x: Value, *, to: DType) -> Value:
    """A 16-bit float is left as a float32 that rounds to the right one."""
    if to in (F16, BF16) and x.dtype != F32 and x.dtype.itemsize >= 4:
        return _rounded_to_odd(x)
    if x.dtype.kind == "f" and to.kind in "iu":
        return _whole_number(x, to)
    return x.to(computed_in(to))


def cast(p: Program, x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else p.map(converted, x, dtype=dtype, to=dtype)


# `saturate` and `round_mode` concern 8-bit floats alone.
@lowers_elementwise("Cast", since=6, types=ANY)
def lower_cast(
    p: Program, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    check_choice("round_mode", round_mode, "up", "down", "nearest")
    return cast(p, x, named_type(to))


@lowers_elementwise("CastLike", types=ANY)
def cast_like(
    p: Program, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return lower_cast(p, x, to=ir.DataType.from_numpy(like.dtype), round_mode=round_mode)


@lowers("BitCast", types=ANY)
def bit_cast(p: Program, x: Tensor, *, to: int) -> Tensor:
    dtype = named_type(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} do not have the same number of bits")
    # A boolean must be 0 or 1.
    return cast(p, x, BOOL) if dtype == BOOL else replace(p.view(x), dtype=dtype)
