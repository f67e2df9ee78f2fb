"""Linear quantization: for a whole tensor, along an axis, or in blocks."""

from typing import Any

import numpy as np

from ortcore.plugin import Array, check_pair, extremes, parameter_axis, quantized_type
from ortcore_numpy.arrays import NARROW_FLOATS, is_integer, namespace, widened
from ortcore_numpy.kernels.casts import convert, element_type
from ortcore_numpy.sliding import Ints
from ortcore_numpy.table import register


def _aligned(parameter: Array, shape: Ints, axis: int, block_size: int) -> Array:
    """A scale or zero point, in a form that broadcasts to a tensor of `shape`."""
    if (at := parameter_axis(parameter.shape, shape, axis, block_size)) is None:
        return parameter.reshape(())
    if block_size:
        return parameter.take(namespace(parameter).arange(shape[at]) // block_size, at)
    return parameter.reshape(shape[at], *[1] * (len(shape) - at - 1))


def _quotient(x: Array, scale: Array, precision: np.dtype[Any]) -> Array:
    """`x / scale` in the given precision, as float32 or float64."""
    if is_integer(precision):
        return x.astype(np.float64) / scale
    if precision.itemsize == 1:  # A power of two, by which float32 divides exactly.
        precision = np.dtype(np.float32)
    ratio = widened(convert(x, precision)) / widened(convert(scale, precision))
    return widened(ratio.astype(precision)) if precision in NARROW_FLOATS else ratio


@register("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    xp, dtype = namespace(x), quantized_type(zero_point, output_dtype)
    divisor = _aligned(scale, x.shape, axis, block_size)
    y = xp.asarray(_quotient(x, divisor, element_type(precision) if precision else scale.dtype))
    if is_integer(dtype):
        xp.rint(y, out=y)
    if zero_point is not None:
        check_pair(scale, zero_point)
        y += _aligned(zero_point, x.shape, axis, block_size).astype(y.dtype)
    if is_integer(dtype):
        lowest, highest = extremes(dtype)
        # NaN becomes the lowest value, where a cast would depend on the processor.
        xp.minimum(xp.fmax(y, lowest, out=y), highest, out=y)
    return convert(y, dtype, saturate=bool(saturate))


@register("DequantizeLinear")
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    y = x.astype(np.float32)
    if zero_point is not None:
        check_pair(scale, zero_point)
        y -= _aligned(zero_point, x.shape, axis, block_size).astype(np.float32)
    y *= _aligned(widened(scale), x.shape, axis, block_size)
    return y.astype(dtype, copy=False)


@register("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    xp = namespace(x)
    values = x if x.size else xp.zeros(1, x.dtype)
    low, high = values.min(), values.max()
    if xp is not np or np.isnan(low):
        # As in ONNX Runtime, NaN is no part of the range. Speech models count on that for 0 / 0.
        numbers = xp.where(xp.isnan(values), np.float32(0), values)
        low, high = numbers.min(), numbers.max()
    low, high = xp.minimum(low, 0), xp.maximum(high, 0)
    scale = xp.where(high == low, np.float32(1), (high - low) / np.float32(255))
    zero_point = quantize_linear(xp.asarray(-low), scale)
    return quantize_linear(x, scale, zero_point), scale, zero_point
