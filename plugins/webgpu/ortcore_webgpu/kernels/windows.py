"""Convolution, pooling, and summing columns into an image."""

import math
from dataclasses import replace
from typing import Any

from ortcore.plugin import Declined, Tensor, View, Window
from ortcore_webgpu.kernels.matmul import tiled
from ortcore_webgpu.planning.dispatches import Dispatch, groups_for
from ortcore_webgpu.planning.trace import Trace
from ortcore_webgpu.shaders.storage import KINDS, DType

_AXES = 3
# With fewer filters in a group, most of a tile's rows would be empty.
_FILTERS_FOR_TILES, _FILTERS_FOR_LARGE_TILES = 8, 48


def _geometry(window: Window, x: View | None = None) -> dict[str, Any]:
    """The parameters that library/window.wgsl reads."""
    if (added := _AXES - len(window.image)) < 0:
        raise Declined(f"the kernels take at most {_AXES} spatial axes")
    window = window.with_rank(_AXES)
    return {
        "image_strides": (*[0] * added, *x.strides[2:]) if x else (),
        "x_strides": x.strides[:2] if x else (),
        "image": window.image,
        "output": window.output,
        "kernel": window.kernel,
        "steps": window.strides,
        "dilations": window.dilations,
        "before": window.before,
        # No shader reads this. As a parameter, it is checked to fit their integers.
        "reach": window.reach(window.output),
    }


def convolve(trace: Trace, x: Tensor, w: Tensor, window: Window, group: int) -> View:
    out = trace.empty((x.shape[0], w.shape[0], *window.output), x.dtype)
    kernel = _in_tiles if w.shape[0] // group >= _FILTERS_FOR_TILES else _directly
    for y, images in trace.pieces([out, trace.view(x)], [0]) if out.size else ():
        trace.launch(kernel(trace, y, images, w, window, group))
    return out


def _in_tiles(trace: Trace, out: View, x: View, w: Tensor, window: Window, group: int) -> Dispatch:
    batch, filters, channels = x.shape[0], w.shape[0] // group, w.shape[1]
    depth, pixels = math.prod(w.shape[1:]), math.prod(window.output)
    left = trace.reshaped(w, group, filters, depth).broadcast_to((batch, group, filters, depth))
    y, is_large = out.reshape(batch, group, filters, pixels), filters >= _FILTERS_FOR_LARGE_TILES
    if max(*window.kernel, *window.strides) == 1 and not any(window.before + window.after):
        return tiled(y, left, trace.reshaped(x, batch, group, channels, pixels), is_large=is_large)
    # The shader finds the pixels itself. A stride of 0 has neighbouring threads take neighbours.
    strides = x.strides[0], x.strides[1] * channels, x.strides[1], 0
    patches = replace(x, shape=(batch, group, depth, pixels), strides=strides)
    dispatch = tiled(y, left, patches, is_large=is_large)
    return replace(
        dispatch,
        files=("matrices", "patches", "tiled"),
        reads={**dispatch.reads, "right": x},
        parameters={**dispatch.parameters, **_geometry(window, x)},
        constants={**dispatch.constants, "KERNEL": window.with_rank(_AXES).kernel},
    )


def _directly(trace: Trace, out: View, x: View, w: Tensor, window: Window, group: int) -> Dispatch:
    sizes = {"filters": w.shape[0], "group_filters": w.shape[0] // group, "channels": w.shape[1]}
    return Dispatch(
        ("convolve",),
        groups_for(out.size),
        {"x": x, "weights": trace.packed(w)},
        {"out": out},
        {"items": out.size, **sizes, **_geometry(window, x)},
        (f"alias Sum = {KINDS[out.dtype]};",),
        {"KERNEL": window.with_rank(_AXES).kernel},
        emits=True,
    )


def pool(
    trace: Trace, x: View, window: Window, *, is_average: bool, counted: tuple[int, ...] | None
) -> View:
    out, after = trace.empty((*x.shape[:2], *window.output), x.dtype), counted or window.after
    padding = {"counts_padding": counted is not None, "after": (0, 0, *after)[-_AXES:]}
    for y, images in trace.pieces([out, x], [0]):
        parameters = {
            "items": y.size,
            "channels": x.shape[1],
            **padding,
            **_geometry(window, images),
        }
        trace.launch(
            Dispatch(
                ("pool",),
                groups_for(y.size),
                {"x": images},
                {"out": y},
                parameters,
                constants={"AVERAGE": is_average},
                emits=True,
            )
        )
    return out


def fold(trace: Trace, columns: View, window: Window, dtype: DType) -> View:
    out = trace.empty((*columns.shape[:2], *window.image), dtype)
    for y, part in trace.pieces([out, columns], [0, 1]):
        parameters = {"items": y.size, **_geometry(window)}
        reads, groups = {"columns": part}, groups_for(y.size)
        trace.launch(Dispatch(("fold",), groups, reads, {"out": y}, parameters, emits=True))
    return out
