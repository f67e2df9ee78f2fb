"""Quantizing and dequantizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, numpy_dtype
from ortcore_openvino import sdk
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import assume_finite, bounded, forbid
from ortcore_openvino.building.numbers import whole
from ortcore_openvino.building.tensor import (
    FLOAT,
    Tensor,
    equal,
    fusible,
    is_nan,
    maximum,
    minimum,
    op,
    type_range,
    where,
)
from ortcore_openvino.lowerings.reductions import extreme
from ortcore_openvino.table import (
    BYTES,
    FLOATS,
    MICROSOFT,
    NIBBLES,
    all_of,
    lowers,
    only,
    result_in,
)

_T = ir.DataType
_QUANTIZED = BYTES | {_T.INT16, _T.UINT16}


def aligned(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if all(size == 1 for size in parameter.dims) and not block_size:
        return shapes.reshape(parameter, [])
    axis = x.axis(axis)
    if block_size:
        return shapes.take(parameter, shapes.positions(x, axis) / block_size, axis)
    if parameter.rank != 1:
        raise Unsupported("a scale has more than one axis and no block size")
    if parameter.dims[0] is None or parameter.dims[0] != x.dims[axis]:
        parameter = shapes.broadcast(parameter, shapes.shape_of(x, [axis]))
    return shapes.along(parameter, axis, x.rank)


def nibbles(like: Tensor, packed: Array, shape: Sequence[int], *, signed: bool = False) -> Tensor:
    """A 4-bit constant that shares `packed`, in which each byte's low half comes first."""
    ov = sdk.openvino()
    flat = sdk.shareable(packed).reshape(-1)
    like.state.keep_alive.append(flat)
    tensor = ov.Tensor(flat, ov.Shape(shape), ov.Type.i4 if signed else ov.Type.u4)
    result = Tensor(like.state, ov.op.Constant(tensor, shared_memory=True).output(0))
    result.dtype, result.is_constant = np.dtype(np.int8 if signed else np.uint8), True
    return result


def centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """Quantized values as floats, less their zero point."""
    data = x.data
    is_narrow = data is not None and data.dtype.name in ("int4", "uint4")
    if data is not None and is_narrow and data.size and not data.size % 2:
        halves = data.view(np.uint8).reshape(-1, 2) & 15
        packed = halves[:, 0] | halves[:, 1] << 4
        x = nibbles(x, packed, data.shape, signed=data.dtype.name == "int4")
    floats = op("Convert", x, destination_type="f32")
    if zero_point is None or (zero_point.data is not None and not zero_point.data.any()):
        return floats
    return floats - _parameter(zero_point.to(FLOAT))


def _parameter(x: Tensor) -> Tensor:
    """OpenVINO must see a scale or a zero point to use its integer kernels."""
    return fusible(x) if x.state.choices.static_int8 else x


def rescaled(x: Tensor, zero_point: Tensor | None, scale: Tensor) -> Tensor:
    """The real values. The parameters broadcast against `x`."""
    return centred(x, zero_point) * _parameter(scale)


@lowers("DequantizeLinear", types={0: _QUANTIZED | NIBBLES | {_T.INT32}, 1: FLOATS})
@lowers("DequantizeLinear", domain=MICROSOFT, types={0: _QUANTIZED | {_T.INT32}, 1: FLOATS})
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if block_size and x.data is not None and not x.data.shape[axis] % block_size:
        # With an axis for the blocks, OpenVINO leaves the weights compressed.
        axis, shape = x.axis(axis), x.data.shape
        blocks = shapes.reshape(x, [*shape[:axis], -1, block_size, *shape[axis + 1 :]])
        zero_point = zero_point and shapes.unsqueeze(zero_point, axis + 1)
        reals = centred(blocks, zero_point) * shapes.unsqueeze(scale, axis + 1)
        return shapes.reshape(reals, shape)
    zero_point = zero_point and aligned(zero_point, x, axis, block_size)
    return rescaled(x, zero_point, aligned(scale, x, axis, block_size))


def saturate(x: Tensor, zero_point: Tensor | None, dtype: np.dtype[Any]) -> Tensor:
    """Round, add the zero point and clamp, as every quantizing operator ends."""
    _forbid_nan(x)
    x = op("Round", x, mode="half_to_even")
    x = x + zero_point.to(FLOAT) if zero_point else x
    low, high = type_range(dtype)
    x = bounded(op("Clamp", x, min=float(low), max=float(high)), high - low)
    return x.to(dtype) if dtype.itemsize == 1 else whole(x, (low, high))


def _forbid_nan(x: Tensor) -> None:
    if not assume_finite(x):
        forbid(is_nan(x), "NaN has no quantized value")


def quantized(x: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: np.dtype[Any]) -> Tensor:
    """The parameters broadcast against `x`."""
    zero = zero_point.data if zero_point else np.zeros(())
    is_plain = scale.data is not None and zero is not None and not scale.rank and scale.data > 0
    if not (x.state.choices.static_int8 and dtype.itemsize == 1 and is_plain and x.rank > 1):
        return saturate(x / scale, zero_point, dtype)
    # The form in which OpenVINO fuses quantization into integer kernels.
    _forbid_nan(x)
    ends = [float(end) for end in type_range(dtype)]
    reals = [(end - float(np.asarray(zero).item())) * float(scale.known()) for end in ends]
    return op("FakeQuantize", x, *reals, *ends, levels=256, auto_broadcast="numpy").to(dtype)


def output_type(node: ir.Node) -> np.dtype[Any]:
    return numpy_dtype(node.outputs[0].dtype or _T.UINT8)


_CHECK_QUANTIZE = all_of(result_in(_QUANTIZED), only(precision=(0, 1)))
_FROM_FLOAT = {0: {_T.FLOAT}, 1: {_T.FLOAT}}


@lowers("QuantizeLinear", types=_FROM_FLOAT, check=_CHECK_QUANTIZE)
@lowers("QuantizeLinear", domain=MICROSOFT, types=_FROM_FLOAT, check=_CHECK_QUANTIZE)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    node: ir.Node,
    axis: int = 1,
    block_size: int = 0,
    **_: Any,
) -> Tensor:
    zero_point = zero_point and aligned(zero_point, x, axis, block_size)
    return quantized(x, aligned(scale, x, axis, block_size), zero_point, output_type(node))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = minimum(extreme("Min", x, range(x.rank), False), 0)
    spread = maximum(extreme("Max", x, range(x.rank), False), 0) - low
    scale = where(equal(spread, 0), 1, spread / 255)
    zero_point = saturate(-low / scale, None, np.dtype(np.uint8))
    # Checking the zero point for NaN has covered this quotient too.
    steps = bounded(x / scale, 2**9, x)
    return saturate(steps, zero_point, np.dtype(np.uint8)), scale, zero_point
