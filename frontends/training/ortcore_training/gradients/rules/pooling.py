"""Pools over windows."""

import math
from typing import Any

from ortcore_training.gradients.rules.indexing import scatter_flat
from ortcore_training.gradients.table import Call, gradient_rule
from ortcore_training.gradients.tensor import Extent, Tensor, arange
from ortcore_training.gradients.windows import Windows


def _ones(like: Tensor, sizes: list[Extent]) -> Tensor:
    return like.graph.tensor(1, like).op("Expand", sizes)


def _spread(windows: Windows, dy: Tensor, x: Tensor) -> Tensor:
    """Add each window's gradient to all its pixels.

    One axis at a time, since a window may be far larger than the image, as EfficientNet's is.
    """
    batch, channels, *counts = dy.sizes()
    if not isinstance(channels, int):
        return _spread(windows, dy.reshape([batch * channels, 1, *counts]), x).reshape_like(x)
    for axis, (size, stride) in enumerate(zip(windows.window.kernel, windows.window.strides)):
        if size == windows.window.spans[axis] <= stride:
            dy = _copied_to_pixels(windows, dy, axis)
        else:
            line = windows.along(axis, dy.sizes()[2:])
            dy = line.spread(dy, _ones(dy, [channels, 1, *line.window.kernel]), channels)
    return dy


def _copied_to_pixels(windows: Windows, dy: Tensor, axis: int) -> Tensor:
    """For windows that do not overlap. A pixel in none of them reads a zero after the last."""
    size, stride = windows.window.kernel[axis], windows.window.strides[axis]
    places = arange(dy.graph, windows.image[axis]) + windows.before[axis]
    owners, count = places // stride, windows.counts[axis]
    owners = (places - owners * stride < size).where(owners.op("Min", count), count)
    return dy.op("Pad", [0, 1], None, [2 + axis]).op("Gather", owners, axis=2 + axis)


def _pixel_counts(windows: Windows, ones: Tensor) -> Tensor:
    for axis in range(len(windows.image)):
        line = windows.along(axis, ones.sizes()[2:])
        ones = line.convolve(ones, _ones(ones, [1, 1, *line.window.kernel]))
    return ones


@gradient_rule("AveragePool")
def average_pool(call: Call, dy: Tensor, x: Tensor, **given: Any) -> Tensor:
    kernel = given["kernel_shape"]
    windows = Windows.sliding(x, dy.sizes()[2:], kernel, given)
    is_padded = any(given.get("pads", ())) or "SAME" in given["auto_pad"]
    if not given["ceil_mode"] and (given["count_include_pad"] or not is_padded):
        return _spread(windows, dy / math.prod(kernel), x)
    # The pool of ones shows what each window is divided by.
    ones = _ones(x, [1, 1, *windows.image])
    pixels = _pixel_counts(windows, ones)
    return _spread(windows, dy * (call.again(ones) / pixels.op("Max", 1)), x)


@gradient_rule("LpPool")
def lp_pool(call: Call, dy: Tensor, x: Tensor, *, p: int, **given: Any) -> Tensor:
    windows = Windows.sliding(x, dy.sizes()[2:], given["kernel_shape"], given)
    shares = _spread(windows, dy * call.y.equals(0).where(1, call.y).op("Pow", 1 - p), x)
    return shares * x.op("Sign") * x.op("Abs").op("Pow", p - 1)


@gradient_rule("MaxPool")
def max_pool(call: Call, dy: Tensor, x: Tensor, *, storage_order: int, **given: Any) -> Tensor:
    _, positions = call.graph.ops("MaxPool", 2, x, **given)
    return scatter_flat(dy, positions, x)
