"""Quantizing, dequantizing, and integer products."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import numpy_dtype
from ortcore_openvino.lowerings.convolution import CHECK_CONVOLUTION, convolution
from ortcore_openvino.lowerings.products import product
from ortcore_openvino.lowerings.reductions import extreme
from ortcore_openvino.network import shapes
from ortcore_openvino.network.numbers import forbid_large, whole
from ortcore_openvino.network.tensor import (
    FLOAT,
    Tensor,
    Unsupported,
    equal,
    maximum,
    minimum,
    op,
    type_range,
    where,
)
from ortcore_openvino.table import BYTES, FLOATS, MICROSOFT, NIBBLES, all_of, lowers, only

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
    return shapes.along(shapes.reshape(parameter, shapes.shape_of(x, [axis])), axis, x.rank)


def centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """Quantized values as floats, less their zero point."""
    floats = op("Convert", x, destination_type="f32")
    if zero_point is None or (zero_point.data is not None and not zero_point.data.any()):
        return floats
    return floats - zero_point.to(FLOAT)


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
    zero_point = zero_point and aligned(zero_point, x, axis, block_size)
    return centred(x, zero_point) * aligned(scale, x, axis, block_size)


def saturate(x: Tensor, zero_point: Tensor | None, dtype: np.dtype[Any]) -> Tensor:
    """Round, add the zero point and clamp, as every quantizing operator ends."""
    if not x.checks.is_finite(x):
        x.checks.forbid(op("IsNaN", x), "NaN has no quantized value")
    x = op("Round", x, mode="half_to_even")
    x = x + zero_point.to(FLOAT) if zero_point else x
    low, high = type_range(dtype)
    x = op("Clamp", x, min=float(low), max=float(high))
    return x.to(dtype) if dtype.itemsize == 1 else whole(x, (low, high))


def output_type(node: ir.Node) -> np.dtype[Any]:
    return numpy_dtype(node.outputs[0].dtype or _T.UINT8)


def _check_quantized_type(node: ir.Node) -> str | None:
    target = node.outputs[0].dtype
    return None if target in _QUANTIZED else f"OpenVINO does not quantize exactly to {target}"


_CHECK_QUANTIZE = all_of(_check_quantized_type, only(precision=(0, 1)))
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
    return saturate(x / aligned(scale, x, axis, block_size), zero_point, output_type(node))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = minimum(extreme("Min", x, range(x.rank), False), 0)
    spread = maximum(extreme("Max", x, range(x.rank), False), 0) - low
    scale = where(equal(spread, 0), 1, spread / 255)
    zero_point = saturate(-low / scale, None, np.dtype(np.uint8))
    return saturate(x / scale, zero_point, np.dtype(np.uint8)), scale, zero_point


def _per_row(parameter: Tensor | None) -> Tensor | None:
    """A vector of parameters for a product's first operand runs down its rows."""
    if parameter is None or parameter.rank != 1:
        return parameter
    return shapes.reshape(parameter, [] if parameter.dims == (1,) else [-1, 1])


def _summed_exactly(sums: Tensor) -> Tensor:
    """Integer products are summed in float32, which is exact until the sums grow large."""
    forbid_large(sums * 2)
    return sums


@lowers("MatMulInteger", types={0: BYTES, 1: BYTES})
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return whole(_summed_exactly(product(centred(a, _per_row(a_zero)), centred(b, b_zero))))


def _integer_convolution(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, attributes: dict[str, Any]
) -> Tensor:
    x, w = (
        centred(x, x_zero and shapes.reshape(x_zero, [])),
        centred(w, w_zero and aligned(w_zero, w, 0)),
    )
    return convolution(x, w, **attributes)


@lowers("ConvInteger", types={0: BYTES, 1: BYTES}, check=CHECK_CONVOLUTION)
def convolution_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **given: Any
) -> Tensor:
    return whole(_summed_exactly(_integer_convolution(x, w, x_zero, w_zero, given)))


@lowers("QLinearMatMul", types={0: BYTES, 1: {_T.FLOAT}, 3: BYTES}, check=_check_quantized_type)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    node: ir.Node,
) -> Tensor:
    sums = product(centred(a, _per_row(a_zero)), centred(b, b_zero))
    factor = (_per_row(a_scale) or a_scale) * b_scale / y_scale
    return saturate(sums * factor, y_zero, output_type(node))


@lowers("QLinearConv", types={0: BYTES, 3: BYTES}, check=CHECK_CONVOLUTION)
def qlinear_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    node: ir.Node,
    **given: Any,
) -> Tensor:
    sums = _integer_convolution(x, w, x_zero, w_zero, given)
    sums = sums + aligned(bias, sums, 1).to(FLOAT) if bias else sums
    factor = aligned(w_scale, sums, 1) * shapes.reshape(x_scale, []) / shapes.reshape(y_scale, [])
    return saturate(sums * factor, shapes.reshape(y_zero, []), output_type(node))
