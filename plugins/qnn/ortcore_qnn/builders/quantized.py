"""Quantizing, dequantizing, and the operators that do both around a MatMul or a Conv."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, describe, element_type
from ortcore_qnn.builders.convolution import conv
from ortcore_qnn.builders.matmul import matmul
from ortcore_qnn.builders.table import MICROSOFT, builder
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Encoding, Net
from ortcore_qnn.lowering.operand import FLOAT, Operand, constant, storage_type
from ortcore_qnn.lowering.quantization import as_real, dequantized, encoding_of, quant_of, quantized


def _encoding(scale: Operand, zero_point: Operand | None, node: ir.Node) -> Encoding:
    points = None if zero_point is None else zero_point.known("a zero point")
    return encoding_of(scale.known("a scale"), points, element_type(node.outputs[0]))


@builder("QuantizeLinear")
@builder("QuantizeLinear", domain=MICROSOFT)
def quantize(
    net: Net,
    x: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    *,
    node: ir.Node,
    **how: Any,
) -> Operand:
    encoding = _encoding(scale, zero_point, node)
    if x.masked:
        net.require_unmasked(x)
    return quantized(net, a.cast(net, x, FLOAT), encoding)


@builder("DequantizeLinear")
@builder("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    net: Net,
    x: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    *,
    node: ir.Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Operand:
    if storage_type(element_type(node.outputs[0])) != FLOAT:
        raise Unsupported("QNN dequantizes only to float32 and float16", "type")
    return _real(net, x, scale, zero_point, element_type(node.inputs[0]), axis, block_size)


def _real(
    net: Net,
    x: Operand,
    scale: Operand,
    zero_point: Operand | None,
    dtype: np.dtype[Any],
    axis: int,
    block_size: int = 0,
) -> Operand:
    zero_point = zero_point or constant(np.zeros(scale.shape, int))
    scales, points = scale.data, zero_point.data
    per_axis = x.axis(axis) if scale.size > 1 else None
    if scales is not None and points is not None:
        if not block_size and (scales > 0).all():
            real = as_real(net, x, dtype, quant_of(scales, points, per_axis))
            if real is not None:
                return real
        if (data := x.data) is not None:
            spread = [_spread(v, data.shape, per_axis, block_size) for v in (points, scales)]
            return constant((data.astype(FLOAT) - spread[0]) * spread[1])
    if x.quant or block_size:
        raise Unsupported("QNN dequantizes with one constant scale, or one for each channel")
    scale, zero_point = (
        net.reshape(v, ()) if per_axis is None else a.along(net, v, per_axis, x.rank)
        for v in (scale, zero_point)
    )
    net.require(
        scale, a.SMALLEST_NORMAL, np.inf, "has a scale too small for float16", absolute=True
    )
    return a.multiply(net, a.cast(net, a.subtract(net, x, zero_point), FLOAT), scale)


def _spread(values: Array, shape: tuple[int, ...], axis: int | None, block_size: int) -> Array:
    """Scales or zero points, made to broadcast over a weight."""
    values = values.astype(FLOAT)
    if axis is None:
        return values.reshape(())
    if block_size:
        return values.take(np.arange(shape[axis]) // block_size, axis)
    return values.reshape(a.resized((1,) * len(shape), axis, -1))


def _qlinear(
    net: Net,
    operands: tuple[Operand, ...],
    node: ir.Node,
    axis: int,
    compute: Callable[..., Operand],
) -> Operand:
    """`operands` are two tensors and the result, each with its scale and zero point."""
    encoding = _encoding(operands[6], operands[7], node)
    if operands[1].size > 1:
        raise Unsupported("QNN quantizes activations per tensor")
    x = _real(net, operands[0], operands[1], operands[2], element_type(node.inputs[0]), axis)
    w = _real(net, operands[3], operands[4], operands[5], element_type(node.inputs[3]), axis)
    try:
        with net.attempt(describe(node), encoding):
            return compute(x, w)
    except Unsupported:
        return quantized(net, compute(dequantized(net, x), dequantized(net, w)), encoding)


@builder("QLinearMatMul")
def qlinear_matmul(net: Net, *operands: Operand, node: ir.Node) -> Operand:
    return _qlinear(net, operands, node, -1, lambda x, w: matmul(net, x, w))


@builder("QLinearConv")
def qlinear_conv(net: Net, *operands: Operand, node: ir.Node, **given: Any) -> Operand:
    bias = None
    if len(operands) > 8:
        scales = operands[1].known("a scale") * operands[4].known("a scale")
        bias = constant(operands[8].known("the bias") * scales.ravel(), FLOAT)
    return _qlinear(net, operands, node, 0, lambda x, w: conv(net, x, w, bias, node=node, **given))
