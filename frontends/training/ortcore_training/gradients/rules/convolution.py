"""Convolutions, and Col2Im."""

import itertools
import math
from typing import Any

from ortcore.plugin import Unsupported, Window
from ortcore_training.gradients.table import Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Tensor, concat
from ortcore_training.gradients.windows import Windows, channels_last, kernel_of

# Up to so many taps of a depthwise filter get nodes of their own, which need no patches.
_MAX_UNROLLED = 64


def _filter_gradient(windows: Windows, x: Tensor, dy: Tensor, w: Tensor, group: int) -> Tensor:
    """One matrix multiplication over all windows of the batch.

    As a Conv it would have a kernel as large as the image, which is slower and must not be free.
    """
    outputs, inputs, *kernel = w.sizes()
    dy, taps = channels_last(dy), math.prod(windows.window.kernel)
    if (outputs, inputs) == (group, 1) and taps <= _MAX_UNROLLED:
        pixels, dy = windows.pixels(x).widened(), dy.widened()
        offsets = itertools.product(*map(range, windows.window.kernel))
        sums = [
            (windows.tap(pixels, tap) * dy).sum(range(dy.rank - 1), keepdims=False)
            for tap in offsets
        ]
        return concat([total.unsqueeze(1) for total in sums], 1).reshape_like(w)
    rows, patches = math.prod(dy.sizes()[:-1]), windows.patches(x)
    if group == 1:
        dw = dy.op("Flatten", axis=-1).op("Gemm", patches.op("Flatten", axis=2), transA=1)
    else:
        left = dy.reshape([rows, group, outputs // group]).transpose(1, 2, 0)
        right = patches.reshape([rows, taps, group, inputs]).transpose(2, 0, 1, 3)
        dw = left @ right.reshape([group, rows, inputs * taps])
    return dw.reshape([outputs, taps, inputs]).swap().reshape([outputs, inputs, *kernel])


def _bias_gradient(dy: Tensor) -> Tensor:
    return channels_last(dy).sum(range(dy.rank - 1), keepdims=False)


@gradient_rule("Conv")
def conv(
    call: Call, dy: Tensor, x: Tensor, w: Tensor, b: Tensor | None = None, **given: Any
) -> Tensors:
    windows = Windows.sliding(x, dy.sizes()[2:], kernel_of(w, given), given)
    dw = _filter_gradient(windows, x, dy, w, given["group"]) if call.needs(w) else None
    return windows.spread(dy, w, given["group"]), dw, _bias_gradient(dy)


@gradient_rule("ConvTranspose")
def conv_transpose(
    call: Call, dy: Tensor, x: Tensor, w: Tensor, b: Tensor | None = None, **given: Any
) -> Tensors:
    windows = Windows.transposed(x, dy, kernel_of(w, given), given)
    dw = _filter_gradient(windows, dy, x, w, given["group"]) if call.needs(w) else None
    return windows.convolve(dy, w, given["group"]), dw, _bias_gradient(dy)


@gradient_rule("Col2Im")
def columns_to_image(
    call: Call, dy: Tensor, x: Tensor, image: Tensor, block: Tensor, **given: Any
) -> Tensor:
    if block.constant is None:
        raise Unsupported("its block_shape is not constant", "shape")
    kernel = block.constant.tolist()
    window = Window.of([None] * len(kernel), kernel, **given)
    axes = zip(dy.sizes()[2:], window.pads, window.spans, window.strides)
    counts = [(size + (sum(pads) - span)) // stride + 1 for size, pads, span, stride in axes]
    patches = Windows.sliding(dy, counts, kernel, given).patches(dy)
    return patches.transpose(0, 3, 2, 1).reshape_like(x)
