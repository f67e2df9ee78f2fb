"""Pools over one to three axes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Window
from ortcore_coreml.builders.convolution import padding
from ortcore_coreml.builders.normalization import magnitude, root
from ortcore_coreml.builders.slicing import pad_with
from ortcore_coreml.builders.table import FLOATS, builder, refuse_if
from ortcore_coreml.mil import nans, shapes
from ortcore_coreml.mil.tensor import Dynamic, Tensor, op


def _window(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str, ceil_mode: int = 0, **geometry: Any
) -> tuple[Window, list[int]]:
    """The window, and the padding that `ceil_mode` adds. MIL's own needs symmetric pads."""
    window = Window.of(x.shape[2:], kernel_shape, auto_pad, **geometry)
    refuse_if(max(window.dilations) > 1, "Core ML's pools have no dilations")
    extra = []
    axes = zip(window.kernel, window.strides, window.before, window.after)
    for axis, (size, step, before, after) in enumerate(axes, 2):
        refuse_if(max(before, after) >= size, "one of its windows would hold only padding")
        if not ceil_mode or step == 1 or auto_pad.startswith("SAME"):
            extra.append(0)
            continue
        refuse_if(auto_pad == "VALID", "runtimes differ on ceil_mode with auto_pad VALID")
        end = before + x.fixed(axis)
        last_start = -(-(end + after - size) // step) * step
        extra.append(last_start + size - end - after if last_start < end else 0)
    return window, extra


def _pool(name: str, x: Tensor, window: Window, extra: Sequence[int], **more: bool) -> Tensor:
    window = replace(window, after=tuple(a + b for a, b in zip(window.after, extra)))
    return op(
        name, x=x, kernel_sizes=window.kernel, strides=window.strides, **padding(window), **more
    )


@builder("MaxPool", types=FLOATS)
def max_pool(x: Tensor, *, storage_order: int = 0, **attributes: Any) -> Tensor:
    window, extra = _window(x, **attributes)
    greatest = functools.partial(_pool, "max_pool", window=window, extra=extra)
    return nans.pooled(greatest(x), x, greatest)


@builder("AveragePool", types=FLOATS)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    window, extra = _window(x, **attributes)
    if count_include_pad and any(extra):
        # The pads count, but what ceil_mode adds does not.
        if window.mode != "explicit":
            raise Dynamic("its padding depends on the input's size")
        x = pad_with(x, [(0, 0), (0, 0), *window.pads], x.like(0))
        window, count_include_pad = window.unpadded(), 0
    return _pool("avg_pool", x, window, extra, exclude_padding_from_average=not count_include_pad)


@builder("LpPool", since=2, types=FLOATS)
def lp_pool(x: Tensor, *, p: int, **attributes: Any) -> Tensor:
    window, extra = _window(x, **attributes)
    mean = _pool("avg_pool", magnitude(x, p), window, extra, exclude_padding_from_average=False)
    return root(mean * math.prod(window.kernel), p)


def _spatial_axes(x: Tensor) -> range:
    refuse_if(x.rank < 2, "its input has no axis of channels")
    return range(2, x.rank)


@builder("GlobalAveragePool", "GlobalMaxPool", types=FLOATS)
def global_pool(x: Tensor, *, node: ir.Node) -> Tensor:
    if node.op_type == "GlobalMaxPool":
        return nans.extreme("max", x, _spatial_axes(x))
    return shapes.reduce("mean", x, _spatial_axes(x))


@builder("GlobalLpPool", since=2, types=FLOATS)
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return root(shapes.reduce("sum", magnitude(x, p), _spatial_axes(x)), p)
