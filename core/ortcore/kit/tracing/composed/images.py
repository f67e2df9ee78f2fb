"""Resize, ConvTranspose, Col2Im, Lp pooling, and moving blocks between depth and space."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.contract.types import Array
from ortcore.graph.nodes import attributes
from ortcore.kit.operands import check_choice, check_positive, check_shape, integers
from ortcore.kit.operator_rules import conv_kernel, spatial_shape, transposed_window
from ortcore.kit.resampling import Resampling, resampling_kernels
from ortcore.kit.tracing.composed.padding import take
from ortcore.kit.tracing.composed.table import ComposingTrace, composed_kernels, register
from ortcore.kit.tracing.expressions import Tensor, wide
from ortcore.kit.tracing.operators.elementwise import add, check_same_type
from ortcore.kit.tracing.operators.table import FLOATS
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Ints, View
from ortcore.kit.windows import Window


def _resampled(trace: ComposingTrace, x: Tensor, change: Resampling) -> Tensor:
    if 0 in change.shape:
        return trace.empty(change.shape, x.dtype)
    y = x
    for axis, (pixels, weights, _) in change.taps.items():
        if weights is None:
            y = take(trace, y, pixels[0], axis)
            continue
        before, after = y.shape[:axis], y.shape[axis + 1 :]
        lines = trace.reshaped(y, math.prod(before), y.shape[axis], math.prod(after))
        y = trace.resample(lines, pixels, weights, wide(x.dtype))
        y = y.reshape((*before, change.shape[axis], *after))
    for axis, taps in change.taps.items():
        if taps.outside.size:
            is_outside = np.isin(np.arange(change.shape[axis]), taps.outside)
            mask = is_outside.reshape(-1, *[1] * (x.ndim - 1 - axis))
            fill = np.array(change.extrapolation).astype(y.dtype)
            y = trace.apply("pick({2}, {1}, {0})", y, fill, mask)
    return trace.converted(y, x.dtype)


def _resizing(function: Callable[..., Resampling]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def operator(trace: ComposingTrace, x: Tensor, *operands: Any, **given: Any) -> Tensor:
        known = [None if operand is None else np.asarray(operand) for operand in operands]
        # No element is read, so a stand-in with plain sizes will do.
        like = np.broadcast_to(np.zeros((), x.dtype), tuple(map(int, x.shape)))
        return _resampled(trace, x, function(like, *known, **given))

    return operator


def _why_not_floats(node: ir.Node) -> str | None:
    if attributes(node).get("mode", "nearest") == "nearest" or node.outputs[0].dtype in FLOATS:
        return None
    return "interpolated integers need float64 to round as they should"


for _kernel in resampling_kernels:
    composed_kernels.add(
        dataclasses.replace(_kernel, function=_resizing(_kernel.function), check=_why_not_floats)
    )


@register("ConvTranspose", types=FLOATS)
def conv_transpose(
    trace: ComposingTrace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> Tensor:
    """Each pixel's products with every tap, summed into the image."""
    check_same_type(x, w, bias)
    kernel = conv_kernel(x, w, group, kernel_shape, transposed=True)
    window = transposed_window(Window, x.shape[2:], kernel, **geometry)
    batch, depth, filters = x.shape[0], x.shape[1] // group, w.shape[1] * group
    taps, points = math.prod(kernel), math.prod(x.shape[2:])
    rows = w.shape[1] * taps
    left = trace.reshaped(w, group, depth, rows).swap_last_axes()
    left = trace.reshaped(left.broadcast_to((batch, *left.shape)), batch * group, rows, depth)
    columns = trace.empty((batch, filters, taps * points), wide(x.dtype))
    trace.multiply_matrices(
        columns, left, trace.reshaped(x, batch * group, depth, points), 1.0, None
    )
    y: Tensor = trace.fold(columns, window, columns.dtype)
    if bias is not None:
        check_shape("B", bias, filters)
        row = trace.reshaped(bias, filters, *[1] * len(kernel))
        y = add(trace, y, trace.converted(row, y.dtype))
    return trace.converted(y, x.dtype)


@register("Col2Im", since=18, types=FLOATS)
def col2im(
    trace: ComposingTrace, x: Tensor, image_shape: Array, block_shape: Array, **geometry: Any
) -> Tensor:
    image, block = integers(image_shape), integers(block_shape)
    if min(image, default=-1) < 0:
        raise Declined(f"image_shape {image} is not the shape of an image")
    window = Window.of(image, block, **geometry).over(image)
    taps, points = math.prod(block), math.prod(window.output)
    check_shape("input", x, "N", "C * block size", points)
    if x.shape[1] % taps:
        raise Declined(f"the input's {x.shape[1]} rows are not whole blocks of {block}")
    columns = trace.packed(x).reshape(x.shape[0], x.shape[1] // taps, taps * points)
    return trace.fold(columns, window, x.dtype)


def _powers(trace: Trace, x: Tensor, p: float) -> View:
    check_positive(p=p)
    return trace.view(trace.apply("pow(fabs({0}), {1})", x, p, dtype=wide(x.dtype)))


@register("LpPool", since=2, types=FLOATS)
def lp_pool(
    trace: Trace, x: Tensor, *, kernel_shape: Ints, p: int = 2, ceil_mode: int = 0, **geometry: Any
) -> Tensor:
    image = spatial_shape(x)
    window = Window.of(image, kernel_shape, **geometry).over(image, ceil_mode)
    # With all padding counted, every mean is of the whole kernel.
    counted = window.reach(window.output)
    means = trace.pool(_powers(trace, x, p), window, is_average=True, counted=counted)
    return trace.apply("pow({0} * {1}, {2})", means, math.prod(kernel_shape), 1 / p, dtype=x.dtype)


@register("GlobalLpPool", since=2, types=FLOATS)
def global_lp_pool(trace: Trace, x: Tensor, *, p: int = 2) -> Tensor:
    spatial_shape(x)
    sums = trace.reduce(_powers(trace, x, p), tuple(range(2, x.ndim)), "Sum")
    return trace.apply("pow({0}, {1})", sums, 1 / p, dtype=x.dtype)


def _image_in_blocks(x: Tensor, blocksize: int, mode: str) -> Ints:
    check_choice("mode", mode, "DCR", "CRD")
    check_positive(blocksize=blocksize)
    check_shape("the input", x, "N", "C", "H", "W")
    return x.shape


@register("DepthToSpace")
def depth_to_space(trace: Trace, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, depth, h, w), b = _image_in_blocks(x, blocksize, mode), blocksize
    if depth % (b * b):
        raise Declined(f"{depth} channels do not divide into blocks of {b}x{b}")
    c = depth // (b * b)
    split, order = (
        ((b, b, c), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((c, b, b), (0, 1, 4, 2, 5, 3))
    )
    return trace.reshaped(trace.reshaped(x, n, *split, h, w).transpose(order), n, c, h * b, w * b)


@register("SpaceToDepth")
def space_to_depth(trace: Trace, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = _image_in_blocks(x, blocksize, mode), blocksize
    if h % b or w % b:
        raise Declined(f"an image of {h}x{w} does not divide into blocks of {b}x{b}")
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = trace.reshaped(x, n, c, h // b, b, w // b, b).transpose(order)
    return trace.reshaped(blocks, n, c * b * b, h // b, w // b)
