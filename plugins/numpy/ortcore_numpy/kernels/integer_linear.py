"""Matrix multiplication and convolution of quantized tensors, exact in floating point."""

from typing import Any, NamedTuple

import numpy as np

from ortcore.plugin import Array, along, as_scalar, check_broadcasts, check_shape, extremes
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.kernels.convolution import conv
from ortcore_numpy.kernels.matmul import magnitude, matmul
from ortcore_numpy.sliding import per_channel
from ortcore_numpy.weights import register_with_weights

# float32 holds every integer up to here.
_EXACT = 2**24
_EIGHT_BIT_SPAN = 255


class Centred(NamedTuple):
    """Eight-bit integers less their zero point, as float32, and the largest in size."""

    values: Array
    bound: int


def centred(x: Array, zero_point: Array | None = None) -> Centred:
    values = x.astype(np.float32)
    if zero_point is not None:
        values -= zero_point.astype(np.float32)
    return Centred(values, magnitude(values) if x.dtype.kind in "iu" else 0)


def integer_matmul(a: Centred, b: Centred) -> Array:
    """`a @ b` as int32, in runs along the inner axis too short for float32 to round."""
    run = _EXACT // max(a.bound * b.bound, 1)
    inner = a.values.shape[-1:]
    if not inner or inner[0] <= run or b.values.shape[-2:][:1] != inner:
        return matmul(a.values, b.values).astype(np.int32)
    b_inner = max(b.values.ndim - 2, 0)
    first, *rest = (
        matmul(a.values[..., part], b.values[along(b_inner, part)]).astype(np.int32)
        for part in (slice(start, start + run) for start in range(0, inner[0], run))
    )
    for partial in rest:
        first += partial
    return first


def requantize(total: Array, multiplier: Array, zero_point: Array) -> Array:
    """`total * multiplier + zero_point`, rounded and saturated to the zero point's type."""
    xp = namespace(total)
    y = total.astype(np.float32) * multiplier
    if zero_point.dtype.kind in "iu":
        y = xp.rint(y)
    y = y + zero_point.astype(np.float32)
    return xp.clip(y, *map(float, extremes(zero_point.dtype))).astype(zero_point.dtype)


def _per_row(parameter: Array, a: Array, name: str) -> Array:
    """A scale or zero point of the left operand, where a vector runs down the rows."""
    if parameter.size == 1:
        return parameter.reshape(())
    parameter = parameter[:, None] if parameter.ndim == 1 else parameter
    check_broadcasts(name, parameter, (*a.shape[:-1], 1))
    return parameter


def _per_column(parameter: Array, b: Array, name: str) -> Array:
    if parameter.size == 1:
        return parameter.reshape(())
    check_broadcasts(name, parameter, (*b.shape[:-2], 1, *b.shape[1:][-1:]))
    return parameter


def _centred_rows(a: Array, zero_point: Array | None) -> Centred:
    return centred(a, None if zero_point is None else _per_row(zero_point, a, "a_zero_point"))


def _centred_columns(b: Array, zero_point: Array | None) -> Centred:
    return centred(b, None if zero_point is None else _per_column(zero_point, b, "b_zero_point"))


@register_with_weights("MatMulInteger", _centred_columns, at=(1, 3), since=10)
def matmul_integer(
    a: Array, b: Centred, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return integer_matmul(_centred_rows(a, a_zero), b)


@register_with_weights("QLinearMatMul", _centred_columns, at=(3, 5), since=10)
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Centred,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    left = _centred_rows(a, a_zero)
    is_integer = a.dtype.kind in "iu" and b_zero.dtype.kind in "iu"
    total = integer_matmul(left, b) if is_integer else matmul(left.values, b.values)
    scale = widened(_per_row(a_scale, a, "a_scale"))
    scale = scale * widened(_per_column(b_scale, b.values, "b_scale"))
    if scale.ndim > 1 and min(a.ndim, b.values.ndim) == 1:
        scale = scale.squeeze(-2 if a.ndim == 1 else -1)  # as MatMul drops that axis
    scale = scale / widened(as_scalar(y_scale, "y_scale"))
    return requantize(total, scale, as_scalar(y_zero, "y_zero_point"))


def _per_filter(parameter: Array, w: Array, name: str) -> Array:
    """A scale or zero point of the filters, with an axis of one for each of their other axes."""
    if parameter.size != 1:
        check_shape(name, parameter, len(w))
    return parameter.reshape(parameter.size, *[1] * (w.ndim - 1))


def _centred_filters(w: Array, zero_point: Array | None) -> Array:
    """As float32 if no sum of their products with eight-bit integers can round in it."""
    values = w.astype(np.float64)
    if zero_point is not None:
        values -= _per_filter(zero_point, w, "w_zero_point")
    largest_sum = magnitude(abs(values).sum(tuple(range(1, w.ndim)))) * _EIGHT_BIT_SPAN
    return values.astype(np.float32) if largest_sum <= _EXACT else values


@register_with_weights("ConvInteger", _centred_filters, at=(1, 3), since=10)
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **attributes: Any
) -> Array:
    values = x.astype(w.dtype)
    if x_zero is not None:
        values -= as_scalar(x_zero, "x_zero_point")
    y = conv(values, w, **attributes)
    # Sums wrap round in 32 bits, which a cast from floating point would not do.
    return (y if y.dtype == np.float32 else y.astype(np.int64)).astype(np.int32)


@register_with_weights("QLinearConv", _centred_filters, at=(3, 5), since=10)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    total = conv_integer(x, w, x_zero, **attributes)
    if bias is not None:
        total += per_channel(bias, total, "B")
    scale = as_scalar(x_scale, "x_scale") * _per_filter(w_scale, w, "w_scale")[..., 0]
    scale = scale / as_scalar(y_scale, "y_scale")
    return requantize(total, scale, as_scalar(y_zero, "y_zero_point"))
