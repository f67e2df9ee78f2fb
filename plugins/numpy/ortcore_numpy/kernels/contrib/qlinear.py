"""Statically quantized operators: each dequantizes, computes in float32, and quantizes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore.plugin import Array, as_scalar, checked_axis
from ortcore_numpy.arrays import namespace
from ortcore_numpy.kernels.activations import leaky_relu, sigmoid
from ortcore_numpy.kernels.pooling import average_pool
from ortcore_numpy.kernels.quantization import dequantize_linear, quantize_linear
from ortcore_numpy.kernels.softmax import softmax
from ortcore_numpy.table import MICROSOFT, register

register("QuantizeLinear", domain=MICROSOFT)(quantize_linear)
register("DequantizeLinear", domain=MICROSOFT)(dequantize_linear)


def _real(x: Array, scale: Array, zero_point: Array | None) -> Array:
    return dequantize_linear(x, as_scalar(scale, "a scale"), zero_point)


def _like(x: Array, y: Array, scale: Array, zero_point: Array | None) -> Array:
    """`y` quantized to the type of `x`."""
    zero_point = namespace(x).zeros((), x.dtype) if zero_point is None else zero_point
    return quantize_linear(namespace(x).asarray(y), as_scalar(scale, "a scale"), zero_point)


def _binary(operation: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def kernel(
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
    ) -> Array:
        y = operation(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return _like(a, y, y_scale, y_zero)

    return kernel


register("QLinearAdd", domain=MICROSOFT)(_binary(lambda a, b: a + b))
register("QLinearMul", domain=MICROSOFT)(_binary(lambda a, b: a * b))


@register("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    x: Array, x_scale: Array, x_zero: Array | None, y_scale: Array, y_zero: Array | None = None
) -> Array:
    return _like(x, sigmoid(_real(x, x_scale, x_zero)), y_scale, y_zero)


@register("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    alpha: float = 0.01,
) -> Array:
    return _like(x, leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), y_scale, y_zero)


@register("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    axis: int = -1,
    opset: int,
) -> Array:
    """`opset` is that of the Softmax that it stands for. Before 13, later axes join `axis`."""
    axis, real = checked_axis(axis, x.ndim), _real(x, x_scale, x_zero)
    if opset < 13:
        real = real.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    return _like(x, softmax(real, axis=axis).reshape(x.shape), y_scale, y_zero)


@register("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Array:
    xp, channels = namespace(x), -1 if channels_last else 1
    means = average_pool(xp.moveaxis(_real(x, x_scale, x_zero), channels, 1), **attributes)
    return _like(x, xp.moveaxis(means, 1, channels), y_scale, y_zero)


@register("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    y_scale: Array,
    y_zero: Array,
    *,
    channels_last: int = 0,
) -> Array:
    if x.ndim < 3:
        raise ValueError(f"the input must have rank 3 or more, not {x.ndim}")
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    mean = _real(x, x_scale, x_zero).mean(axes, np.float64, keepdims=True)
    return _like(x, mean, y_scale, y_zero)


@register("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Array, y_zero: Array, *operands: Array, axis: int) -> Array:
    """Each tensor among the `operands` is followed by its scale and zero point."""
    tensors = list(map(_real, operands[::3], operands[1::3], operands[2::3]))
    joined = namespace(y_zero).concatenate(tensors, checked_axis(axis, tensors[0].ndim))
    return _like(y_zero, joined, y_scale, y_zero)


@register("QLinearWhere", domain=MICROSOFT)
def qlinear_where(condition: Array, *operands: Array) -> Array:
    """The two choices, each with its scale and zero point, and then those of the result."""
    y = namespace(condition).where(condition, _real(*operands[:3]), _real(*operands[3:6]))
    return _like(operands[0], y, *operands[6:])
