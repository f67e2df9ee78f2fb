"""Convolutions, as matrix multiplications of the weights by patches of the image."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ortcore.plugin import (
    Array,
    check_choice,
    check_positive,
    check_shape,
    conv_kernel,
    spatial_shape,
)
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.overlaps import blocks, is_mostly_padding
from ortcore_numpy.sampling import sample, taps_at
from ortcore_numpy.sliding import ArrayWindow, Ints, per_channel, slide
from ortcore_numpy.table import register
from ortcore_numpy.weights import register_with_weights

# Patches are copied out for this many elements at a time. That bounds the memory of a plain
# convolution, and keeps the many small matrices of a grouped one in the cache.
_BLOCK, _GROUPED_BLOCK = 2**21, 2**17


@register_with_weights("Conv")
def conv(x: Array, w: Array, b: Array | None = None, *, group: int = 1, **geometry: Any) -> Array:
    window = conv_window(x, w, group, **geometry)
    y = _correlate(widened(x), _grouped_filters(w, group), window)
    return biased(y, b).astype(x.dtype, copy=False)


def conv_window(
    x: Any, w: Any, group: int, kernel_shape: Ints | None = None, **geometry: Any
) -> ArrayWindow:
    """The window of a convolution of `x` by `w`, of which only the shapes are read."""
    return slide(spatial_shape(x), conv_kernel(x, w, group, kernel_shape), **geometry)


def biased(y: Array, b: Array | None) -> Array:
    """`y`, with a bias added to each channel in place."""
    if b is not None:
        y += per_channel(widened(b), y, "B")
    return y


def _grouped_filters(w: Array, group: int) -> Array:
    """The weights as [group, filters, depth]."""
    return widened(w).reshape(group, len(w) // group, math.prod(w.shape[1:]))


def _correlate(x: Array, filters: Array, window: ArrayWindow) -> Array:
    if is_mostly_padding(window):
        return _correlate_sparsely(x, filters, window)
    if filters.shape[1] > 1 or max(window.strides) > 1 or len(window.output) == 1:
        return _multiply_patches(window.padded(x), filters, window)
    # A depthwise convolution spends its time copying. With windows that run on through the padding
    # into the next row, each tap is one long copy; the surplus results are dropped afterwards.
    height, *others = window.output
    padded = replace(window, output=(height + 1, *others)).padded(x)
    y = _multiply_patches(padded, filters, replace(window, output=(height, *padded.shape[3:])))
    wanted: Any = (..., *map(slice, others))
    return namespace(x).ascontiguousarray(y[wanted])


def _correlate_sparsely(x: Array, filters: Array, window: ArrayWindow) -> Array:
    xp = namespace(x)
    y = _correlate_within_image(x, filters, window)
    if (unbounded := ~xp.isfinite(filters)).any():  # These make NaN of the padding's zeros.
        on_image = _correlate_within_image(xp.ones(x.shape), unbounded.astype(np.float64), window)
        y[on_image < per_channel(unbounded.sum(2).ravel(), y, "W")] = np.nan
    return y


def _correlate_within_image(x: Array, filters: Array, window: ArrayWindow) -> Array:
    xp, (group, count, _) = namespace(x), filters.shape
    x = x.reshape(len(x), group, x.shape[1] // group, *window.image)
    w = filters.reshape(group, count, x.shape[2], *window.kernel)
    y = xp.zeros((len(x), group, count, *window.output), x.dtype)
    for block in blocks(window):
        taps, outputs, pixels = block.letters
        operands = w[:, :, :, *block.tap], x[:, :, :, *block.pixel]
        y[:, :, :, *block.output] += xp.einsum(
            f"gmc{taps},ngc{pixels}->ngm{outputs}", *operands, optimize=True
        )
    return y.reshape(len(x), group * count, *window.output)


def _multiply_patches(padded: Array, filters: Array, window: ArrayWindow) -> Array:
    xp = namespace(padded)
    (batch, channels, *canvas), (group, count, depth) = padded.shape, filters.shape
    patches: Any = window.patches(padded.reshape(batch, group, channels // group, *canvas))
    height, width = window.output[0], math.prod(window.output[1:])
    y = xp.empty((batch, group, count, height * width), padded.dtype)
    other_axes = [slice(None)] * (len(window.output) - 1)
    room = (_BLOCK if group == 1 else _GROUPED_BLOCK) // max(depth * width, 1)
    for images, groups, rows in _blocks((batch, group, height), room):
        part = y[images, groups, :, rows.start * width : rows.stop * width]
        columns = patches[images, groups, ..., rows, *other_axes]
        columns = columns.reshape(*part.shape[:2], depth, part.shape[3])
        # A view whose rows overlap is not a matrix that BLAS can read.
        xp.matmul(filters[groups], xp.ascontiguousarray(columns), out=part)
    return y.reshape(batch, group * count, *window.output)


def _blocks(shape: Ints, room: int) -> Iterator[tuple[slice, ...]]:
    """Subscripts that tile `shape` with blocks of up to `room` entries, the last axes whole."""
    axes = []
    for size in reversed(shape):
        step = max(min(room, size), 1)
        axes.append([slice(start, start + step) for start in range(0, size, step)])
        room //= max(size, 1)
    return itertools.product(*reversed(axes))


@register("DeformConv", since=19)
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Any,
) -> Array:
    window, filters = conv_window(x, w, group, **geometry), _grouped_filters(w, group)
    batch, channels = x.shape[:2]
    if offset_group < 1 or channels % offset_group:
        raise ValueError(f"offset_group={offset_group} does not divide {channels} channels")
    taps, points, rank = math.prod(window.kernel), math.prod(window.output), len(window.kernel)
    check_shape("offset", offset, batch, offset_group * taps * rank, *window.output)
    planes = batch * offset_group
    positions = widened(offset).reshape(planes, taps, rank, points)
    positions = positions + _grid(window, namespace(x)).astype(positions.dtype)
    columns = sample(
        widened(x).reshape(planes, channels // offset_group, *window.image),
        [
            taps_at(positions[:, :, axis].reshape(planes, taps * points), size, "linear")
            for axis, size in enumerate(window.image)
        ],
    )
    if mask is not None:
        check_shape("mask", mask, batch, offset_group * taps, *window.output)
        columns *= widened(mask).reshape(planes, taps * points, 1)
    y = filters @ columns.swapaxes(1, 2).reshape(batch, group, filters.shape[2], points)
    return biased(y.reshape(batch, len(w), *window.output), b).astype(x.dtype, copy=False)


def _grid(window: ArrayWindow, xp: Any) -> Array:
    """The pixel that each tap of each window reads, as [taps, axes, points]."""
    rank = len(window.kernel)
    taps = xp.indices(window.kernel).reshape(rank, -1).T * xp.asarray(window.dilations)
    starts = xp.indices(window.output).reshape(rank, -1) * xp.asarray(window.strides)[:, None]
    return (taps - xp.asarray(window.before))[..., None] + starts


@register("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Array,
    w: Array,
    b: Array | None = None,
    past: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    xp = namespace(x)
    check_choice("activation", activation, "none", "silu", "swish")
    check_shape("input", x, "batch", "channels", "length")
    batch, channels, length = x.shape
    check_shape("weight", w, channels, 1, "k")
    check_positive(dilation=dilation, k=w.shape[2])
    history = (batch, channels, (w.shape[2] - 1) * dilation)
    past = xp.zeros(history, x.dtype) if past is None else past
    check_shape("past_state", past, *history)
    samples = xp.concatenate([past, x], 2)
    wide, filters = widened(samples), widened(w)
    z = filters[..., 0] * wide[..., :length]
    for tap in range(1, w.shape[2]):
        z += filters[..., tap] * wide[..., tap * dilation : tap * dilation + length]
    z = biased(z, b)
    if activation != "none":
        z /= 1 + xp.exp(-z)
    return z.astype(x.dtype, copy=False), samples[..., length:].copy()
