"""Normalization. Statistics are kept in at least float32, whatever `stash_type` allows."""

import math

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Array,
    check_broadcasts,
    check_choice,
    check_positive,
    check_shape,
    checked_axes,
    checked_axis,
    numpy_dtype,
)
from ortcore_numpy.arrays import namespace, real_valued, widened
from ortcore_numpy.sliding import Ints, channel_count, per_channel
from ortcore_numpy.table import register

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE, ir.DataType.BFLOAT16)


def _stashed(x: Array, stash_type: int) -> Array:
    check_choice("stash_type", stash_type, *map(int, _FLOATS))
    return x.astype(np.float64, copy=False) if stash_type == ir.DataType.DOUBLE else widened(x)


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
    check_broadcasts("Scale", scale, x.shape)
    y, mean, variance = _moments(_stashed(x, stash_type), _trailing_axes(x, axis))
    inverse = 1 / namespace(x).sqrt(variance + epsilon)
    y *= inverse
    y *= widened(scale)
    if bias is not None:
        check_broadcasts("B", bias, x.shape)
        y += widened(bias)
    stash = numpy_dtype(stash_type)
    return y.astype(x.dtype, copy=False), mean.astype(stash), inverse.astype(stash)


@register("RMSNormalization", since=23)
def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    check_broadcasts("scale", scale, x.shape)
    x = _stashed(x, stash_type)
    y = x / namespace(x).sqrt(_mean(x * x, _trailing_axes(x, axis)) + epsilon)
    y *= widened(scale)
    return y.astype(scale.dtype, copy=False)


@register("GroupNormalization", since=21)
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    if num_groups < 1 or channel_count(x) % num_groups:
        raise ValueError(f"num_groups={num_groups} does not divide the channels of {list(x.shape)}")
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    y, _, variance = _moments(_stashed(groups, stash_type), (2,))
    y /= namespace(x).sqrt(variance + epsilon)
    y = y.reshape(x.shape)
    y *= per_channel(widened(scale), x, "scale")
    y += per_channel(widened(bias), x, "bias")
    return y.astype(x.dtype, copy=False)


@register("GroupNormalization", since=18, until=20)
def group_normalization_18(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float
) -> Array:
    """This version has a scale and a bias for each group, not for each channel."""
    check_positive(num_groups=num_groups)
    check_shape("scale", scale, num_groups)
    check_shape("bias", bias, num_groups)
    scale, bias = (values.repeat(channel_count(x) // num_groups) for values in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@register("InstanceNormalization", since=6)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return group_normalization(x, scale, bias, num_groups=max(channel_count(x), 1), epsilon=epsilon)


@register("BatchNormalization", since=14)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    n_outputs: int = 1,
) -> tuple[Array, ...]:
    """The result; in training also the running mean and variance, then the batch's."""
    if n_outputs > 1 and not training_mode:
        raise ValueError("the running mean and variance are outputs only with training_mode=1")
    values = widened(x[:, None] if x.ndim == 1 else x)
    channel_count(values)
    given = {"scale": scale, "B": bias, "input_mean": mean, "input_var": variance}
    s, b, m, v = (per_channel(widened(p), values, name) for name, p in given.items())
    statistics = []
    if training_mode:
        y, batch_mean, batch_variance = _moments(values, (0, *range(2, values.ndim)))
        running = [
            old * momentum + new * (1 - momentum)
            for old, new in ((m, batch_mean), (v, batch_variance))
        ]
        statistics = [a.ravel().astype(mean.dtype) for a in (*running, batch_mean, batch_variance)]
        v = batch_variance
    else:
        y = values - m
    y *= s / namespace(x).sqrt(v + epsilon)
    y += b
    return y.reshape(x.shape).astype(x.dtype, copy=False), *statistics


@register("BatchNormalization", since=7, until=13)
def batch_normalization_7(
    x: Array, *parameters: Array, epsilon: float, momentum: float, n_outputs: int, spatial: int = 1
) -> tuple[Array, ...]:
    """These versions train if they have more than one output."""
    values = x
    if not spatial:  # Every feature is a channel of its own.
        values = x.reshape(len(x), math.prod(x.shape[1:]))
        parameters = tuple(parameter.ravel() for parameter in parameters)
    y, *statistics = batch_normalization(
        values, *parameters, epsilon=epsilon, momentum=momentum, training_mode=n_outputs > 1
    )
    return y.reshape(x.shape), *(s if spatial else s.reshape(x.shape[1:]) for s in statistics)


@register("MeanVarianceNormalization", since=9)
@real_valued
def mean_variance_normalization(
    x: Array, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    deviations, _, variance = _moments(x, checked_axes(axes or range(x.ndim), x.ndim))
    return deviations / (namespace(x).sqrt(variance) + epsilon)


@register("LpNormalization")
@real_valued
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    xp = namespace(x)
    check_choice("p", p, 1, 2)
    total = (abs(x) if p == 1 else x * x).sum(checked_axis(axis, x.ndim), keepdims=True)
    return x / xp.where(total == 0, np.inf, total if p == 1 else xp.sqrt(total))


@register("LRN")
@real_valued
def lrn(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    check_positive(size=size)
    channels = channel_count(x)
    squares = x * x
    sums = squares.copy()
    for shift in range(1, min(size // 2 + 1, channels)):
        sums[:, :-shift] += squares[:, shift:]
        if shift <= (size - 1) // 2:
            sums[:, shift:] += squares[:, :-shift]
    return x / (bias + alpha / size * sums) ** beta
