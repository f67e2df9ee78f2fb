"""Operators that the standard dropped, or took up later, and that old exports still have."""

from collections.abc import Sequence

import numpy as np

from ortcore.plugin import Array, check_shape, view_kernels
from ortcore_numpy.arrays import namespace, real_valued
from ortcore_numpy.kernels.activations import softplus
from ortcore_numpy.kernels.normalization import mean_variance_normalization
from ortcore_numpy.kernels.shapes import identity
from ortcore_numpy.sliding import per_channel
from ortcore_numpy.table import register

register("DynamicSlice")(next(k.function for k in view_kernels if k.op_type == "Slice"))
# Left in graphs that ONNX Runtime saved for a GPU. Here the core moves the data.
register("MemcpyFromHost", "MemcpyToHost")(identity)


@register("Affine")
@real_valued
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


@register("Scale")
@real_valued
def scale_(x: Array, *, scale: float = 1.0) -> Array:
    return scale * x


@register("ScaledTanh")
@real_valued
def scaled_tanh(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * namespace(x).tanh(beta * x)


@register("ParametricSoftplus")
@real_valued
def parametric_softplus(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * softplus(beta * x)


@register("ImageScaler")
@real_valued
def image_scaler(x: Array, *, bias: Sequence[float] = (), scale: float = 1.0) -> Array:
    check_shape("the input", x, "N", "C", "H", "W")
    offsets = per_channel(namespace(x).asarray(bias, x.dtype), x, "bias") if bias else 0
    return scale * x + offsets


@register("Crop")
def crop(x: Array, *, border: Sequence[int] = (), scale: Sequence[int] = ()) -> Array:
    """`scale`, the result's height and width, replaces the right and bottom borders."""
    check_shape("the input", x, "N", "C", "H", "W")
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ValueError("border needs 4 values, and scale 2 or none")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    y = x[:, :, top : top + height, left : left + width]
    if min(*border, height, width) < 0 or y.shape[2:] != (height, width):
        raise ValueError(f"border and scale do not fit an input of shape {list(x.shape)}")
    return y


@register("MeanVarianceNormalization", until=8)
def mean_variance_normalization_1(
    x: Array, *, across_channels: int = 0, normalize_variance: int = 1
) -> Array:
    check_shape("the input", x, "N", "C", "H", "W")
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    return (x - x.mean(axes, np.float64, keepdims=True)).astype(x.dtype)
