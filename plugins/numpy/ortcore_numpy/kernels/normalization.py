"""Normalization. Statistics are kept in at least float32, whatever `stash_type` allows."""

import math

import numpy as np

from ortcore.plugin import Array, numpy_dtype
from ortcore_numpy.arrays import checked_axis, namespace, widened
from ortcore_numpy.sliding import Ints
from ortcore_numpy.table import register


def _mean(x: Array, axes: Ints) -> Array:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Array, axes: Ints) -> tuple[Array, Array, Array]:
    """The deviations from the mean (a new array), the mean and the variance."""
    mean = _mean(x, axes)
    deviations = x - mean
    return deviations, mean, _mean(deviations * deviations, axes)


def _trailing_axes(x: Array, axis: int) -> Ints:
    return tuple(range(checked_axis(axis, x.ndim), x.ndim))


@register("LayerNormalization", since=17)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    """The result, the mean and the inverse standard deviation."""
    y, mean, variance = _moments(widened(x), _trailing_axes(x, axis))
    inverse = 1 / namespace(x).sqrt(variance + epsilon)
    y *= inverse
    y *= widened(scale)
    if bias is not None:
        y += widened(bias)
    stash = numpy_dtype(stash_type)
    return y.astype(x.dtype, copy=False), mean.astype(stash), inverse.astype(stash)


@register("BatchNormalization", since=7)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Array:
    s, b, m, v = (
        widened(p).reshape(-1, *[1] * (x.ndim - 2)) for p in (scale, bias, mean, variance)
    )
    y = widened(x) - m
    y *= s / np.sqrt(v + epsilon)
    y += b
    return y.astype(x.dtype, copy=False)
