"""Pooling over sliding windows and over whole images."""

import functools
import math
from typing import Any

import numpy as np

from ortcore.plugin import (
    Array,
    Window,
    along,
    check_choice,
    check_in_range,
    check_shape,
    integers,
    spatial_shape,
)
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.overlaps import is_mostly_padding, runs
from ortcore_numpy.sliding import ArrayWindow, Ints, channel_count, slide
from ortcore_numpy.table import register

_LONG_KERNEL = 16
# Past this many taps, sorting finds the maxima's positions sooner than trying each tap.
_MAX_TAPS_TRIED = 64


def _pool(x: Array, window: ArrayWindow, combine: Any, fill: Any = 0) -> Array:
    """Fold each window with a ufunc, one axis at a time: k + k steps instead of k * k."""
    if is_mostly_padding(window):
        return _pool_within_image(x, window, combine, fill)
    y = window.padded(x, fill)
    for axis, size in enumerate(window.kernel):
        if size > _LONG_KERNEL and size > window.output[axis] > 0:
            y = _pool_each_window(y, window, axis, combine)
            continue
        leading = (slice(None),) * (2 + axis)
        first, *rest = (y[*leading, window.tap(axis, position)] for position in range(size))
        y = combine(first, rest[0]) if rest else first
        for tap in rest[1:]:
            combine(y, tap, out=y)
    return y


def _pool_each_window(x: Array, window: ArrayWindow, axis: int, combine: Any) -> Array:
    """Along an axis with few, long windows, one reduction beats a step for each tap."""
    xp, stride, dilation = namespace(x), window.strides[axis], window.dilations[axis]
    extent = window.spans[axis]
    windows = xp.lib.stride_tricks.sliding_window_view(x, extent, 2 + axis)[..., ::dilation]
    windows = windows[along(2 + axis, slice(0, window.output[axis] * stride, stride))]
    return windows.sum(-1) if combine is xp.add else windows.max(-1)


def _pool_within_image(x: Array, window: ArrayWindow, combine: Any, fill: Any) -> Array:
    xp = namespace(x)
    # The axes that shrink go first, so that no step is larger than both the image and the result.
    for axis in sorted(range(x.ndim - 2), key=lambda a: window.output[a] > window.image[a]):
        at = 2 + axis
        y = xp.full((*x.shape[:at], window.output[axis], *x.shape[at + 1 :]), fill, x.dtype)
        for _, output, pixel in runs(window, axis):
            part = x[along(at, pixel if isinstance(pixel, slice) else slice(pixel, pixel + 1))]
            target = y[along(at, output)]
            if isinstance(output, slice):
                combine(target, part, out=target)
            else:
                target[...] = part.sum(at) if combine is xp.add else part.max(at)
        x = y
    return x


@register("MaxPool")
def max_pool(
    x: Array, *, storage_order: int = 0, n_outputs: int = 1, **geometry: Any
) -> Array | tuple[Array, Array]:
    window = slide(spatial_shape(x), **geometry)
    values, lowest = widened(x), np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    y = _pool(values, window, namespace(x).maximum, lowest)
    if n_outputs == 1:
        return y.astype(x.dtype, copy=False)
    return y.astype(x.dtype, copy=False), _positions_of(y, values, window, storage_order)


def _positions_of(maxima: Array, x: Array, window: ArrayWindow, storage_order: int) -> Array:
    """Where each window first holds its maximum, as an index into the flattened input."""
    check_choice("storage_order", storage_order, 0, 1)
    xp = namespace(x)
    area = math.prod(window.image)
    numbers = xp.arange(area, dtype=np.int64)
    numbers = numbers.reshape(window.image, order="F" if storage_order else "C")
    if not area:
        found = xp.full(maxima.shape, -1, np.int64)
    elif is_mostly_padding(window) or math.prod(window.kernel) > _MAX_TAPS_TRIED:
        found = _by_sorting(x, numbers, window)
    else:
        found = xp.full(maxima.shape, -1, np.int64)
        padded, numbers = window.padded(x), window.padded(numbers, -1)
        for tap in reversed(list(window.taps())):
            holds_maximum = (padded[tap] == maxima) | xp.isnan(padded[tap])
            found = xp.where(holds_maximum & (numbers[tap] >= 0), numbers[tap], found)
    planes = xp.arange(math.prod(maxima.shape[:2]), dtype=np.int64)
    return found + area * planes.reshape(*maxima.shape[:2], *[1] * len(window.image))


def _by_sorting(x: Array, numbers: Array, window: ArrayWindow) -> Array:
    """The number of each window's first maximum, from a max pool of the pixels' ranks."""
    xp, planes = namespace(x), x.shape[:2]
    # Sorted from the back, the first of equal values ranks highest. NaN ranks above numbers.
    order = xp.argsort(x.reshape(*planes, numbers.size)[..., ::-1], axis=-1, kind="stable")
    ranks = xp.argsort(order, axis=-1)[..., ::-1].reshape(x.shape)
    best = _pool(ranks, window, xp.maximum, -1)
    pixels = xp.take_along_axis(order, best.reshape(*planes, math.prod(window.output)), -1)
    return xp.where(best < 0, -1, numbers.ravel()[::-1][pixels].reshape(best.shape))


@register("MaxUnpool", since=9)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Ints,
    **geometry: Any,
) -> Array:
    check_shape("I", indices, *x.shape)
    window = Window.of(spatial_shape(x), kernel_shape, **geometry)
    axes = zip(window.reach(x.shape[2:]), window.pads)
    shape = x.shape[:2] + tuple(size - sum(pads) for size, pads in axes)
    if output_shape is not None:
        shape = tuple(integers(output_shape))
    if len(shape) != x.ndim or shape[:2] != x.shape[:2] or min(shape) < 0:
        raise ValueError(f"cannot unpool shape {list(x.shape)} into {list(shape)}")
    y = namespace(x).zeros(math.prod(shape), x.dtype)
    check_in_range("I", indices, y.size)
    y[indices] = x
    return y.reshape(shape)


@register("AveragePool", since=7)
def average_pool(x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Array:
    xp = namespace(x)
    window = slide(spatial_shape(x), **geometry)
    sums = _pool(widened(x), window, xp.add)
    counts = xp.asarray(_window_sizes(window, count_include_pad), sums.dtype)
    return (sums / counts).astype(x.dtype, copy=False)


@functools.lru_cache(maxsize=64)
def _window_sizes(window: ArrayWindow, include_pad: int) -> Array:
    """How many elements each window averages.

    The standard does not say whether what ceil_mode reaches past the padding is padding too. Its
    one case, which is dilated, counts it. PyTorch, whose average pools are never dilated, does
    not, nor does ONNX Runtime, and trained models rely on that.
    """
    if include_pad and max(window.dilations) > 1:
        return np.array(math.prod(map(float, window.kernel)))
    counts = np.ones(())
    for axis, size in enumerate(window.image):
        start, stop = window.before[axis], window.before[axis] + size
        if include_pad:
            start, stop = 0, stop + window.after[axis]
        exact = np.int64 if max(stop, window.reach(window.output)[axis]) < 2**62 else object
        starts = np.arange(window.output[axis], dtype=exact) * window.strides[axis]
        first, last = (
            (-((starts - bound) // window.dilations[axis])).clip(0, window.kernel[axis])
            for bound in (start, stop)
        )
        counts = np.multiply.outer(counts, (last - first).astype(np.float64))
    return counts


def _powers(x: Array, p: int) -> Array:
    if p < 1:
        raise ValueError(f"p must be at least 1, not {p}")
    return abs(widened(x)) ** p


@register("LpPool", since=2)
def lp_pool(x: Array, *, p: int = 2, **geometry: Any) -> Array:
    window = slide(spatial_shape(x), **geometry)
    sums = _pool(_powers(x, p), window, namespace(x).add)
    return (sums ** (1 / p)).astype(x.dtype, copy=False)


def _spatial_axes(x: Array) -> Ints:
    channel_count(x)
    return tuple(range(2, x.ndim))


@register("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    sums = widened(x).sum(_spatial_axes(x), keepdims=True)
    return (sums / math.prod(x.shape[2:])).astype(x.dtype, copy=False)


@register("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    if 0 in x.shape[2:]:
        return namespace(x).full(x.shape[:2] + (1,) * (x.ndim - 2), -np.inf, x.dtype)
    return widened(x).max(_spatial_axes(x), keepdims=True).astype(x.dtype, copy=False)


@register("GlobalLpPool", since=2)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    sums = _powers(x, p).sum(_spatial_axes(x), keepdims=True)
    return (sums ** (1 / p)).astype(x.dtype, copy=False)
