"""Convolution, through cuDNN where it can and a plain kernel where it cannot."""

import functools
from typing import Any

import numpy as np

from ortcore.plugin import Array, Declined, Tensor, View, Window
from ortcore_cuda.kernels import HALVES, source
from ortcore_cuda.native import cudnn
from ortcore_cuda.native.cudnn_api import Convolution
from ortcore_cuda.planning.launches import MAX_LIBRARY_BATCH, library_launch, pieces
from ortcore_cuda.planning.trace import Trace

# The spatial axes of window.cuh.
MAX_AXES = 3
# cuDNN takes sizes, and indexes, with 32 bits.
_MAX_SIZE = 2**31 - 1


def convolve(trace: Trace, x: Tensor, w: Tensor, window: Window, group: int) -> View:
    check_rank(window)
    return _by_cudnn(trace, x, w, window, group) or _by_own_kernel(trace, x, w, window, group)


def check_rank(window: Window) -> None:
    if len(window.image) > MAX_AXES:
        raise Declined(f"the kernels take at most {MAX_AXES} spatial axes")


def window_arguments(x: View, window: Window) -> dict[str, Any]:
    """The fields that window.cuh reads."""
    window, added = window.with_rank(MAX_AXES), MAX_AXES - len(window.image)
    return {
        "x": x,
        "x_strides": (*x.strides[:2], *[0] * added, *x.strides[2:]),
        "image": window.image,
        "kernel": window.kernel,
        "output": window.output,
        "steps": window.strides,
        "dilations": window.dilations,
        "before": window.before,
    }


def _channels_last(weights: Array) -> Array:
    return np.moveaxis(weights, 1, -1)


def _by_cudnn(trace: Trace, x: Tensor, w: Tensor, window: Window, group: int) -> View | None:
    library, options = trace.gpu.cudnn, trace.gpu.options
    # Tensor cores read channels last, so for them any other layout costs two conversions.
    last = (options.prefer_nhwc or x.dtype in HALVES) and x.ndim == 4
    out = trace.empty((x.shape[0], w.shape[0], *window.output), x.dtype, channels_last=last)
    if library is None or not (x.size and w.size and out.size):
        return None
    if window.before != window.after:
        x = trace.padded(x, [(0, 0), (0, 0), *window.pads], channels_last=last)
        window = window.unpadded()
    # cuDNN needs two spatial axes, so a sequence becomes an image of one row.
    window, row = window.with_rank(2), (1,) * (4 - x.ndim)
    steps = tuple(map(int, window.before)), window.strides, window.dilations
    if max(x.size, w.size, out.size, *map(max, steps)) > _MAX_SIZE:
        return None

    laid_out = functools.partial(trace.packed, channels_last=last, alignment=cudnn.ALIGNMENT)
    images = laid_out(x)
    if last and trace.is_weight(w):
        filters = trace.weight(w, arrange=_channels_last)
    else:
        filters = laid_out(w)
    launches = []
    for batch in pieces(x.shape[0], MAX_LIBRARY_BATCH):
        part, y = images[batch, ...], out[batch, ...]
        shapes = ((*t.shape[:2], *row, *t.shape[2:]) for t in (part, w, y))
        # cuDNN's descriptors are for one length.
        x_shape, w_shape, y_shape = (tuple(map(int, shape)) for shape in shapes)
        problem = Convolution(
            x.dtype, last, x_shape, w_shape, y_shape, *steps, group, options.use_tf32
        )
        routine = library.convolution(problem, trace.gpu.memory.stream.ptr)
        if routine is None:
            return None
        bind = functools.partial(library.bind, routine)
        scratch = trace.scratch(routine.workspace)
        launches.append(library_launch(bind, [y, scratch], [part, filters]))
    trace.launches += launches
    return out


def _by_own_kernel(trace: Trace, x: Tensor, w: Tensor, window: Window, group: int) -> View:
    out = trace.empty((x.shape[0], w.shape[0], *window.output), x.dtype)
    trace.for_each(
        source("convolve", T=x.dtype),
        out=out,
        weights=trace.packed(w),
        items=out.size,
        filters=w.shape[0],
        group_filters=w.shape[0] // group,
        group_channels=w.shape[1],
        **window_arguments(trace.view(x), window),
    )
    return out
