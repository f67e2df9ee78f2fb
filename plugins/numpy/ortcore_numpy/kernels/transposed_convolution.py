"""ConvTranspose and Col2Im, which sum overlapping patches back into an image."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_numpy.arrays import check_choice, integers, namespace, widened
from ortcore_numpy.kernels.convolution import biased, kernel_of
from ortcore_numpy.operands import check_positive, check_shape
from ortcore_numpy.overlaps import blocks, is_mostly_padding
from ortcore_numpy.sliding import (
    AUTO_PADS,
    Ints,
    Window,
    per_axis,
    slide,
    spatial_shape,
    split_padding,
)
from ortcore_numpy.table import register
from ortcore_numpy.weights import once_if_constant


def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> Array:
    check_positive(group=group)
    points = spatial_shape(x)
    if x.ndim != w.ndim or x.shape[1] != len(w) or len(w) % group:
        raise ValueError(
            f"W has shape {list(w.shape)}, which does not fit X of shape {list(x.shape)} "
            f"with group={group}"
        )
    window = _transposed_window(points, kernel_of(w, kernel_shape), **geometry)
    y = _spread(widened(x), widened(w), window, group)
    return biased(y, b).astype(x.dtype, copy=False)


@register("ConvTranspose", factory=True)
def bind_conv_transpose(*, node: ir.Node, **attributes: Any) -> Callable[..., Array]:
    weights = once_if_constant(widened, node, 1)
    return lambda x, w, b=None: conv_transpose(x, weights(w), b, **attributes)


def _spread(x: Array, w: Array, window: Window, group: int) -> Array:
    """The transpose of the convolution that slides `window` with the filters `w`."""
    if is_mostly_padding(window):
        return _spread_within_image(x, w, window, group)
    filters = w.reshape(group, len(w) // group, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = filters @ x.reshape(len(x), group, len(w) // group, math.prod(window.output))
    taps = math.prod(window.kernel)
    return window.folded(columns.reshape(len(x), group * w.shape[1], taps, *window.output))


def _spread_within_image(x: Array, w: Array, window: Window, group: int) -> Array:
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


def _transposed_window(
    points: Ints,
    kernel: Ints,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Window:
    """The window that would slide over the result to give an output of shape `points`."""
    rank, auto_pad = len(points), auto_pad or "NOTSET"
    check_choice("auto_pad", auto_pad, *AUTO_PADS)
    kernel = per_axis("kernel_shape", kernel, rank, 1)
    strides = per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    extra = per_axis("output_padding", output_padding, rank, 0)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    if output_shape:
        # Some exporters put the batch and the channels in front.
        given = output_shape[2:] if len(output_shape) == rank + 2 else output_shape
        output_shape = per_axis("output_shape", given, rank, 0)
    axes = []
    for axis, (count, stride) in enumerate(zip(points, strides)):
        if extra[axis] >= max(stride, dilations[axis]):
            raise ValueError(f"output_padding {list(extra)} must be below the strides or dilations")
        full = (count - 1) * stride + (kernel[axis] - 1) * dilations[axis] + 1 + extra[axis]
        before, after = pads[axis], pads[rank + axis]
        size = full - before - after
        if output_shape:  # One that is larger than the full result extends its end.
            size = output_shape[axis]
            before, after = split_padding(max(full - size, 0), auto_pad)
        elif auto_pad.startswith("SAME"):
            size = count * stride
            before, after = split_padding(full - size, auto_pad)
        if size < 0:
            raise ValueError(f"pads {list(pads)} exceed the size {full} of spatial axis {axis}")
        axes.append((size, before, after))
    image, befores, afters = zip(*axes)
    return Window(image, kernel, strides, dilations, befores, afters, points)


@register("Col2Im", since=18)
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    image, block = tuple(integers(image_shape)), tuple(integers(block_shape))
    if not image or min(image) < 0:
        raise ValueError(f"image_shape {list(image)} is not the shape of an image")
    window = slide(image, block, strides, dilations, pads)
    check_shape("input", x, "N", "C * block size", math.prod(window.output))
    channels, rest = divmod(x.shape[1], math.prod(block))
    if rest:
        raise ValueError(f"the input's {x.shape[1]} rows are not whole blocks of {list(block)}")
    if x.dtype == object:
        raise ValueError("strings cannot be summed into an image")
    columns = widened(x).reshape(len(x), channels, math.prod(block), *window.output)
    fold = _fold_within_image if is_mostly_padding(window) else Window.folded
    return fold(window, columns).astype(x.dtype, copy=False)


def _fold_within_image(window: Window, columns: Array) -> Array:
    columns = columns.reshape(*columns.shape[:2], *window.kernel, *window.output)
    y = namespace(columns).zeros((*columns.shape[:2], *window.image), columns.dtype)
    for block in blocks(window, by_tap=True):
        y[:, :, *block.pixel] += columns[:, :, *block.tap, *block.output]
    return y
