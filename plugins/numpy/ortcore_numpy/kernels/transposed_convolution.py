"""ConvTranspose and Col2Im, which sum overlapping patches back into an image."""

import math
from typing import Any

from ortcore.plugin import Array, check_shape, conv_kernel, integers, transposed_window
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.kernels.convolution import biased
from ortcore_numpy.overlaps import blocks, is_mostly_padding
from ortcore_numpy.sliding import ArrayWindow, Ints, slide
from ortcore_numpy.table import register
from ortcore_numpy.weights import register_with_weights


@register_with_weights("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> Array:
    kernel = conv_kernel(x, w, group, kernel_shape, transposed=True)
    window = transposed_window(ArrayWindow, x.shape[2:], kernel, **geometry)
    y = _transposed_conv(widened(x), widened(w), window, group)
    return biased(y, b).astype(x.dtype, copy=False)


def _transposed_conv(x: Array, w: Array, window: ArrayWindow, group: int) -> Array:
    """The transpose of the convolution that slides `window` with the filters `w`."""
    if is_mostly_padding(window):
        return _transposed_conv_within_image(x, w, window, group)
    filters = w.reshape(group, len(w) // group, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = filters @ x.reshape(len(x), group, len(w) // group, math.prod(window.output))
    taps = math.prod(window.kernel)
    return window.folded(columns.reshape(len(x), group * w.shape[1], taps, *window.output))


def _transposed_conv_within_image(x: Array, w: Array, window: ArrayWindow, group: int) -> Array:
    xp = namespace(x)
    w = w.reshape(group, len(w) // group, *w.shape[1:])
    x = x.reshape(len(x), *w.shape[:2], *window.output)
    y = xp.zeros((len(x), group, w.shape[2], *window.image), x.dtype)
    for block in blocks(window):
        taps, points, pixels = block.letters
        operands = w[:, :, :, *block.tap], x[:, :, :, *block.output]
        y[:, :, :, *block.pixel] += xp.einsum(
            f"gcm{taps},ngc{points}->ngm{pixels}", *operands, optimize=True
        )
    return y.reshape(len(x), group * w.shape[2], *window.image)


@register("Col2Im", since=18)
def col2im(x: Array, image_shape: Array, block_shape: Array, **geometry: Any) -> Array:
    image, block = tuple(integers(image_shape)), tuple(integers(block_shape))
    if not image or min(image) < 0:
        raise ValueError(f"image_shape {list(image)} is not the shape of an image")
    window = slide(image, block, **geometry)
    check_shape("input", x, "N", "C * block size", math.prod(window.output))
    channels, rest = divmod(x.shape[1], math.prod(block))
    if rest:
        raise ValueError(f"the input's {x.shape[1]} rows are not whole blocks of {list(block)}")
    if x.dtype == object:
        raise ValueError("strings cannot be summed into an image")
    columns = widened(x).reshape(len(x), channels, math.prod(block), *window.output)
    fold = _fold_within_image if is_mostly_padding(window) else ArrayWindow.folded
    return fold(window, columns).astype(x.dtype, copy=False)


def _fold_within_image(window: ArrayWindow, columns: Array) -> Array:
    columns = columns.reshape(*columns.shape[:2], *window.kernel, *window.output)
    y = namespace(columns).zeros((*columns.shape[:2], *window.image), columns.dtype)
    for block in blocks(window, by_tap=True):
        y[:, :, *block.pixel] += columns[:, :, *block.tap, *block.output]
    return y
