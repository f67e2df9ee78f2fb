"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

import functools

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported, element_type
from ortcore_native.kernels import quantization
from ortcore_native.language import F32, F64, I8, U8, DType, Value
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOAT32, FLOATS, MICROSOFT, NIBBLES, lowers
from ortcore_native.lowering.tensors import Constant, Shape, Tensor, packed_strides
from ortcore_native.operators.sliding import channels_last

_T = ir.DataType
BYTES = frozenset({_T.INT8, _T.UINT8})
SCALES = FLOATS - {_T.DOUBLE}
_CODES = BYTES | {_T.INT16, _T.UINT16}
_QUANTIZE_TYPES = {0: SCALES | {_T.INT32}, 1: SCALES | {_T.INT32}, 2: _CODES}
DEQUANTIZE_TYPES = {0: _CODES | NIBBLES | {_T.INT32}, 1: SCALES}
# The elements whose range one task finds.
_RANGE_PIECE = 8192


def in_bytes(p: Program, x: Tensor) -> Tensor:
    """A constant of 4-bit integers as one of 8-bit integers. Any other tensor is unchanged."""
    if x.constant is None or ir.DataType.from_numpy(x.dtype) not in NIBBLES:
        return x
    dtype = I8 if x.dtype.name == "int4" else U8
    widen = functools.partial(x.constant.astype, dtype, order="C")
    return p.weights([x.constant], "bytes", dtype, widen).restrided(
        x.shape, packed_strides(x.shape)
    )


def _aligned(p: Program, parameter: Tensor, shape: Shape, axis: int, block: int) -> Tensor:
    """A scale or zero point, in a form that broadcasts to `shape`."""
    if parameter.shape in ((), (1,)):
        return p.reshape(parameter, ())
    reason = "the shape of its scale or zero point does not match its input's"
    axis = Tensor(F32, shape).axis(axis)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if not block:
        p.require(parameter.rank == 1, reason)
        (length,) = parameter.shape
        p.require(sizes.either(sizes.equal(length, 1), sizes.equal(length, size)), reason)
        spread = p.view(parameter).broadcast_to((size,))
        return spread.restrided((size, *[1] * len(after)), (*spread.strides, *[0] * len(after)))
    blocks = sizes.ceil_div(size, block)
    p.require(parameter.rank == len(shape), reason)
    for have, wanted in zip(parameter.shape, (*before, blocks, *after)):
        p.same(have, wanted, reason)
    view, repeats = p.view(parameter), sizes.minimum(block, size)
    strides = *view.strides[: axis + 1], 0, *view.strides[axis + 1 :]
    repeated = view.restrided((*before, blocks, repeats, *after), strides)
    return p.view(p.reshape(repeated, (*before, blocks * repeats, *after))).sliced(axis, 0, size)


def aligned_parameters(
    p: Program, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, block: int
) -> list[Tensor]:
    """The scale and the zero point, in forms that broadcast to `x`."""
    if block < 0:
        raise ValueError(f"block_size cannot be negative, and is {block}")
    return [_aligned(p, given, x.shape, axis, block) for given in (scale, zero_point)]


def zero_point_or_zero(p: Program, zero_point: Tensor | None, dtype: DType) -> Tensor:
    if zero_point is None:
        return Constant.of(0, dtype)
    if (found := in_bytes(p, zero_point)).dtype != dtype:
        raise ValueError(f"its zero point has type {zero_point.dtype}, and its codes {dtype}")
    return found


def _scaled(sums: Value, left: Value, right: Value) -> Value:
    return sums.to(F32) * (left * right)


def _requantized(sums: Value, multiplier: Value, zero_point: Value) -> Value:
    return quantization.saturated(sums.to(F32) * multiplier, zero_point)


def _multiplier(left: Value, right: Value, scale: Value) -> Value:
    return left * right / scale


def rescaled(
    p: Program,
    sums: Tensor,
    left: Tensor,
    right: Tensor,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> Tensor:
    """Sums of products of codes with two scales: as float32, or given a `scale`, as codes."""
    if scale is None or zero_point is None:
        return p.map(_scaled, sums, left, right, dtype=F32)
    factors = left, right, p.reshape(scale, ())
    known = [x.constant.astype(F32) for x in factors if x.constant is not None]
    if len(known) == len(factors):
        with np.errstate(all="ignore"):
            multiplier: Tensor = Constant.of(known[0] * known[1] / known[2])
    else:
        multiplier = p.map(_multiplier, *factors, dtype=F32)
    return p.map(_requantized, sums, multiplier, p.reshape(zero_point, ()), dtype=zero_point.dtype)


@lowers("QuantizeLinear", types=_QUANTIZE_TYPES)
@lowers("QuantizeLinear", domain=MICROSOFT, types=_QUANTIZE_TYPES)
def quantize_linear(
    p: Program,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    node: ir.Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` is for 8-bit floats alone."""
    if node.outputs[0].dtype not in _CODES:
        raise Unsupported("its codes are not integers of 8 or 16 bits", "type")
    if precision and precision not in FLOATS:
        raise Unsupported("its precision is not a float of 16 bits or more", "attribute")
    codes = element_type(node.outputs[0])
    zeros = zero_point_or_zero(p, zero_point, codes)
    divided_in = np.dtype(ir.DataType(precision).numpy()) if precision else scale.dtype
    return p.map(
        quantization.quantized,
        x,
        *aligned_parameters(p, x, scale, zeros, axis, block_size),
        dtype=codes,
        precision=F64 if divided_in.kind == "i" else divided_in,
    )


@lowers("DequantizeLinear", types=DEQUANTIZE_TYPES)
@lowers("DequantizeLinear", domain=MICROSOFT, types=DEQUANTIZE_TYPES)
def dequantize_linear(
    p: Program,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    node: ir.Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if node.outputs[0].dtype not in SCALES:
        raise Unsupported("its result is not a float of 16 or 32 bits", "type")
    codes = in_bytes(p, x)
    zeros = zero_point_or_zero(p, zero_point, codes.dtype)
    parameters = aligned_parameters(p, codes, scale, zeros, axis, block_size)
    return p.map(quantization.dequantized, codes, *parameters, dtype=element_type(node.outputs[0]))


@lowers("DynamicQuantizeLinear", types=FLOAT32)
def dynamic_quantize_linear(p: Program, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = channels_last(p, x).channels_from_end() if x.is_channels_last else p.packed(x)
    pieces = sizes.ceil_div(x.size, _RANGE_PIECE)
    extremes, scale, zero_point = p.new((pieces, 2), F32), p.new((), F32), p.new((), U8)
    p.launch(quantization.ranges, x, x.size, _RANGE_PIECE, extremes, tasks=pieces, work=x.size * 4)
    p.launch(quantization.parameters, extremes, pieces, scale, zero_point, tasks=1, work=0)
    codes = p.map(quantization.quantized, x, scale, zero_point, dtype=U8, precision=F32)
    return codes, scale, zero_point
