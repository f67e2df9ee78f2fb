"""QuantizeLinear and DequantizeLinear as properties of tensors, which is how QNN has them."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported, input_at, numpy_dtype, only_reader, tensor_dtype
from ortcore.plugin import constant as constant_data
from ortcore_qnn.binding.spec import Quant, Tensor
from ortcore_qnn.interface import FLOAT16_MAX, LARGEST_RESULT
from ortcore_qnn.lowering.algebra import clamp, elementwise, multiply
from ortcore_qnn.lowering.net import Encoding, Net
from ortcore_qnn.lowering.operand import FLOAT, INT, Operand, constant

ACTIVATION_TYPES = tuple(map(np.dtype, ("uint8", "uint16", "int8", "int16")))


def is_quantize(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "QuantizeLinear" and _is_standard(node)


def is_dequantize(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "DequantizeLinear" and _is_standard(node)


def _is_standard(node: ir.Node) -> bool:
    return node.domain in ("", "com.microsoft")


def quant_of(scale: Array, zero_point: Array | None, axis: int | None = None) -> Quant:
    if scale.ndim > 1 or (scale.size > 1 and axis is None):
        raise Unsupported("QNN quantizes activations per tensor, and weights per tensor or channel")
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise Unsupported("a quantization scale is not a positive number")
    if zero_point is not None and zero_point.size != scale.size:
        raise Unsupported("the scale and the zero point differ in size")
    points = np.zeros(scale.size, int) if zero_point is None else zero_point.ravel().astype(int)
    scales = scale.ravel().astype(float).tolist()
    return Quant(tuple(scales), tuple(points.tolist()), axis if scale.size > 1 else None)


def encoding_of(scale: Array, zero_point: Array | None, dtype: np.dtype[Any]) -> Encoding:
    if dtype not in ACTIVATION_TYPES:
        raise Unsupported(f"QNN has no quantized {dtype} activations", "type")
    return Encoding(dtype, quant_of(scale, zero_point))


def result_encoding(value: ir.Value) -> Encoding | None:
    """How `value` is quantized, if nothing else is done with it.

    Clamping and quantizing commute, so a Relu or Clip may come between.
    """
    reader = only_reader(value)
    if reader is None or reader.inputs[0] is not value:
        return None
    if not reader.domain and reader.op_type in ("Relu", "Clip"):
        return result_encoding(reader.outputs[0])
    if not is_quantize(reader):
        return None
    point = input_at(reader, 2)
    scale, zero_point = constant_data(reader.inputs[1]), constant_data(point)
    dtype = tensor_dtype(reader.outputs[0])
    if scale is None or dtype is None or (point is not None and zero_point is None):
        return None
    try:
        return encoding_of(scale, zero_point, numpy_dtype(dtype))
    except Unsupported:
        return None


def as_real(net: Net, stored: Operand, dtype: np.dtype[Any], quant: Quant) -> Operand | None:
    """The real numbers that integers stand for, if that takes no operator."""
    tensor = stored.tensor
    if tensor.quant:
        if tensor.quant != quant:
            raise Unsupported("its input was quantized with another scale or zero point")
        return stored
    if (data := stored.data) is not None:
        if dtype not in (*ACTIVATION_TYPES, INT):
            return None
        return Operand.of(Tensor(dtype, data.shape, quant, data.astype(dtype, copy=False)))
    if tensor in net.inputs and quant.axis is None and dtype in ACTIVATION_TYPES:
        return net.encoded_input(stored, Encoding(dtype, quant))
    return None


def dequantized(net: Net, x: Operand) -> Operand:
    if not x.quant:
        return x
    if (data := x.data) is not None:
        return constant(data)
    maker, step = net.maker(x.tensor), x.quant.scales[0]
    if maker and maker.type == "Quantize" and x.tensor.dtype.itemsize == 1 and 2**-14 < step < 256:
        # The library would drop the pair, and so the rounding. 16-bit steps are too fine to show.
        steps = multiply(net, replace(x, tensor=maker.inputs[0]), 1 / step)
        return multiply(net, elementwise(net, "Round", steps), step)
    return net.recoded("Dequantize", x, FLOAT, None)


def quantized(net: Net, x: Operand, encoding: Encoding) -> Operand:
    if (x.tensor.dtype, x.quant) == encoding:
        return x
    if net.host_quantizes and x.tensor in net.inputs and not x.quant:
        return net.encoded_input(x, encoding)
    if x.quant and not x.is_constant:
        try:
            return net.recoded("Convert", x, *encoding)
        except Unsupported:
            pass  # Not every pair of types has a conversion.
    x = dequantized(net, x)
    if not x.is_constant:
        # The library drops a Quantize that a Dequantize follows, and after most operators but
        # this one it rounds down.
        codes = np.iinfo(encoding.dtype)
        ends = encoding.quant.decode(np.array([codes.min, codes.max]))
        if np.abs(ends).max() > LARGEST_RESULT:
            net.require(x, -LARGEST_RESULT, LARGEST_RESULT, "meets a value that overflows float16")
        x = clamp(net, x, *np.clip(ends, -FLOAT16_MAX, FLOAT16_MAX).tolist())
    return net.recoded("Quantize", x, *encoding)


def stored_as(values: Array, dtype: np.dtype[Any], quant: Quant) -> Operand:
    """A quantized constant, from real values that its steps hit."""
    return Operand.of(Tensor(dtype, values.shape, quant, quant.encode(values, dtype)))


def fractions(values: Array, like: Operand) -> Operand:
    """A constant of zeros and one positive value, quantized if `like` is."""
    quant = Quant((values.max().item() / 255,), (0,))
    return stored_as(values, np.dtype(np.uint8), quant) if like.quant else constant(values)


def bias_tensor(net: Net, bias: Operand, x: Tensor, weights: Tensor) -> Tensor:
    """With quantized operands, the bias is in the units of their products."""
    if not (x.quant and weights.quant):
        return net.tensor(bias)
    scales = np.float32(x.quant.scales[0]) * np.array(weights.quant.scales, FLOAT)
    steps = np.rint(bias.known("a quantized bias").astype(np.float64) / scales)
    if not np.abs(steps).max() < 2**31:
        raise Unsupported("the quantized bias does not fit 32 bits", "range")
    return Tensor(INT, steps.shape, quant_of(scales, None, 0), steps.astype(INT))
