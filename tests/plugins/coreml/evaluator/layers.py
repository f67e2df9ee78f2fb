"""Products, convolutions, pools, normalisations and sampling."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.plugins.coreml.evaluator.rules import F, axis_of, broadcast, need, operation, wide


def _channels(vector, x):
    need(vector.shape == x.shape[1:2], "a parameter must have one entry for each channel")
    return wide(vector).reshape(-1, *[1] * (x.ndim - 2))


@operation(x=F, y=F, same="x y")
def matmul(x, y, *, transpose_x=False, transpose_y=False):
    need(min(x.ndim, y.ndim) >= 2, "vectors are not known here")
    a, b = (wide(m).mT if flip else wide(m) for m, flip in ((x, transpose_x), (y, transpose_y)))
    need(a.shape[-1] == b.shape[-2], "the inner sizes differ")
    broadcast(a[..., 0, 0], b[..., 0, 0])
    return (a @ b).astype(x.dtype)


@operation(x=F, weight=F, bias=F, same="weight bias")
def linear(x, *, weight, bias):
    need(1 <= x.ndim <= 3, "the rank must be 1 to 3")
    need(weight.shape == (*bias.shape, x.shape[-1]), "the weights do not fit")
    product = wide(x).reshape(-1, x.shape[-1]) @ wide(weight).T + bias
    return product.reshape(*x.shape[:-1], -1).astype(x.dtype)


def _pads(x, spans, strides, pad_type, pad):
    need(3 <= x.ndim <= 5 and len(spans) == len(strides) == x.ndim - 2, "1 to 3 spatial axes")
    if pad_type == "custom":
        need(len(pad) == 2 * len(spans) and min(pad) >= 0, "each axis needs two pads")
        return np.reshape(pad, (-1, 2)).tolist()
    need(pad_type in ("valid", "same", "same_lower") and not any(pad), "pads need `custom`")
    if pad_type == "valid":
        return [(0, 0)] * len(spans)
    axes = zip(x.shape[2:], spans, strides)
    totals = [max((-(-size // step) - 1) * step + span - size, 0) for size, span, step in axes]
    return [(t // 2, t - t // 2)[:: 1 if pad_type == "same" else -1] for t in totals]


def _windows(x, kernel, strides, dilations, pad_type, pad, value):
    """Of shape [batch, channels, *places, *kernel]."""
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    pairs = [(0, 0), (0, 0), *_pads(x, spans, strides, pad_type, pad)]
    padded = np.pad(wide(x), pairs, constant_values=value)
    need(np.all(np.less_equal(spans, padded.shape[2:])), "the window is larger than the input")
    view = sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    return view[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


@operation(x=F, weight=F, bias=F, same="weight bias")
def conv(x, weight, *, strides, pad_type, dilations, groups, pad=(), bias=None):
    need(x.shape[1] == weight.shape[1] * groups and len(weight) % groups == 0, "a channel misfit")
    windows = _windows(x, weight.shape[2:], strides, dilations, pad_type, pad, 0)
    # Not `tensordot`, which takes NaN times a lone weight of 0 for 0.
    rows = np.moveaxis(windows, 1, x.ndim - 1).reshape(-1, groups, weight[0].size).swapaxes(0, 1)
    products = rows @ wide(weight).reshape(groups, -1, weight[0].size).mT
    places = (len(x), *windows.shape[2 : x.ndim])
    result = np.moveaxis(products.swapaxes(0, 1).reshape(*places, -1), -1, 1)
    return (result if bias is None else result + _channels(bias, result)).astype(x.dtype)


@operation(x=F, weight=F)
def conv_transpose(x, *, weight, strides, pad_type, dilations, groups, pad=()):
    need(pad_type == "valid" and not any(pad), "only valid padding is known here")
    need(3 <= x.ndim <= 5 and len(weight) == x.shape[1], "the weights do not fit")
    reach = (np.array(x.shape[2:]) - 1) * strides + 1
    sizes = reach + (np.array(weight.shape[2:]) - 1) * dilations
    result = np.zeros((len(x), weight.shape[1] * groups, *sizes), np.float32)
    for tap in np.ndindex(weight.shape[2:]):
        starts = np.multiply(tap, dilations)
        parts = zip(np.split(wide(x), groups, 1), np.split(wide(weight)[:, :, *tap], groups))
        terms = [np.einsum("ni...,io->no...", *pair) for pair in parts]
        result[:, :, *map(slice, starts, starts + reach, strides)] += np.concatenate(terms, 1)
    return result.astype(x.dtype)


def _pooled(reduce, x, value, kernel_sizes, strides, pad_type, pad=(), ceil_mode=False):
    need(not ceil_mode, "ceil_mode is not known here")
    windows = _windows(x, kernel_sizes, strides, [1] * len(strides), pad_type, pad, value)
    return reduce(windows, tuple(range(x.ndim, windows.ndim)))


@operation(x=F)
def max_pool(x, *, kernel_sizes, strides, pad_type, pad=(), ceil_mode=False):
    window = kernel_sizes, strides, pad_type, pad, ceil_mode
    return _pooled(np.fmax.reduce, x, -np.inf, *window).astype(x.dtype)


@operation(x=F)
def avg_pool(
    x, *, kernel_sizes, strides, pad_type, exclude_padding_from_average, pad=(), ceil_mode=False
):
    window = kernel_sizes, strides, pad_type, pad, ceil_mode
    counts = _pooled(np.sum, np.ones_like(x), int(not exclude_padding_from_average), *window)
    need(counts.all(), "a window holds only padding")
    return (_pooled(np.sum, x, 0, *window) / counts).astype(x.dtype)


def _standardised(x, axes, epsilon):
    centred = wide(x) - wide(x).mean(axes, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon)


@operation(x=F, gamma=F, beta=F, epsilon=F, same="gamma beta epsilon")
def layer_norm(x, *, axes, epsilon, gamma=None, beta=None):
    axes = tuple(sorted(axis_of(axis, x.ndim) for axis in axes))
    result = _standardised(x, axes, epsilon)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    for apply, parameter in ((np.multiply, gamma), (np.add, beta)):
        if parameter is not None:
            need(parameter.shape == tuple(x.shape[axis] for axis in axes), "a parameter's shape")
            result = apply(result, np.expand_dims(parameter, others))
    return result.astype(x.dtype)


@operation(x=F, gamma=F, beta=F, epsilon=F, same="gamma beta epsilon")
def instance_norm(x, *, gamma, beta, epsilon):
    need(3 <= x.ndim <= 4, "the rank must be 3 or 4")
    result = _standardised(x, tuple(range(2, x.ndim)), epsilon)
    return (result * _channels(gamma, x) + _channels(beta, x)).astype(x.dtype)


@operation(x=F, mean=F, variance=F, gamma=F, beta=F, epsilon=F, same="mean variance gamma beta")
def batch_norm(x, *, mean, variance, gamma, beta, epsilon):
    need(3 <= x.ndim <= 5, "the rank must be 3 to 5")
    result = (x - _channels(mean, x)) / np.sqrt(_channels(variance, x) + epsilon)
    return (result * _channels(gamma, x) + _channels(beta, x)).astype(x.dtype)


@operation(x=F)
def local_response_norm(x, *, size, alpha, beta, k):
    need(3 <= x.ndim <= 4 and size % 2, "the rank must be 3 or 4, and the window centred")
    near = (wide(x)[:, max(c - size // 2, 0) : c + size // 2 + 1] for c in range(x.shape[1]))
    sums = np.stack([(channels**2).sum(1) for channels in near], 1)
    return (x / (k + alpha / size * sums) ** beta).astype(x.dtype)


@operation(x=F)
def upsample_nearest_neighbor(x, *, scale_factor_height, scale_factor_width):
    need(x.ndim >= 3 and scale_factor_height % 1 == scale_factor_width % 1 == 0, "whole factors")
    return x.repeat(scale_factor_height, -2).repeat(scale_factor_width, -1)


@operation(x=F, coordinates=F, padding_value=F, same="x padding_value")
def resample(
    x, coordinates, *, sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners
):
    need(x.ndim == coordinates.ndim == 4 and coordinates.shape[-1] == 2, "it samples images")
    need((sampling_mode, coordinates_mode) == ("bilinear", "normalized_minus_one_to_one"), "a mode")
    sizes, unit = np.array(x.shape[:1:-1]), (coordinates.astype(np.float64) + 1) / 2
    places = unit * (sizes - 1) if align_corners else unit * sizes - 0.5
    margin = int(np.abs(places).max()) + 2
    mode = {"border": "edge", "reflection": "reflect"}.get(padding_mode, padding_mode)
    value = {"constant_values": padding_value} if mode == "constant" else {}
    padded = np.pad(wide(x), [(0, 0)] * 2 + [(margin, margin)] * 2, mode, **value)
    result, batch = 0, np.arange(len(x))[:, None, None]
    for corner in np.ndindex(2, 2):
        at = np.floor(places).astype(int) + corner
        weight = (1 - np.abs(places - at)).prod(-1, keepdims=True)
        result += weight * padded[batch, :, at[..., 1] + margin, at[..., 0] + margin]
    return np.moveaxis(result, -1, 1).astype(x.dtype)
