"""Pools over windows."""

import math
from typing import Any

from ortcore_training.gradients.rules.indexing import scatter_flat
from ortcore_training.gradients.table import Call, gradient_rule
from ortcore_training.gradients.tensor import Extent, Tensor
from ortcore_training.gradients.windows import Windows


def _ones(like: Tensor, sizes: list[Extent]) -> Tensor:
    return like.graph.tensor(1, like).op("Expand", sizes)


def _spread(windows: Windows, dy: Tensor, x: Tensor) -> Tensor:
    """Add each window's gradient to all its pixels."""
    batch, channels, *counts = dy.sizes()
    if isinstance(channels, int):
        return windows.spread(dy, _ones(dy, [channels, 1, *windows.window.kernel]), channels)
    planes = dy.reshape([batch * channels, 1, *counts])
    return _spread(windows, planes, x).reshape_like(x)


@gradient_rule("AveragePool")
def average_pool(call: Call, dy: Tensor, x: Tensor, **given: Any) -> Tensor:
    kernel = given["kernel_shape"]
    windows = Windows.sliding(x, dy.sizes()[2:], kernel, given)
    is_padded = any(given.get("pads", ())) or "SAME" in given["auto_pad"]
    if not given["ceil_mode"] and (given["count_include_pad"] or not is_padded):
        return _spread(windows, dy / math.prod(kernel), x)
    # The pool of ones shows what each window is divided by.
    ones = _ones(x, [1, 1, *windows.image])
    pixels = windows.convolve(ones, _ones(x, [1, 1, *kernel]))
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
