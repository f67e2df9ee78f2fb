"""Convolution, through cuDNN where it can and a plain kernel where it cannot."""

import functools

import numpy as np

from ortcore.plugin import Array, Declined, View
from ortcore_cuda.kernels import HALVES, Ints, source
from ortcore_cuda.native import cudnn
from ortcore_cuda.native.cudnn_api import Convolution
from ortcore_cuda.operators.elementwise import add, check_same_type
from ortcore_cuda.operators.movement import padded
from ortcore_cuda.operators.table import FLOATS, register
from ortcore_cuda.operators.windows import (
    MAX_AXES,
    as_image,
    at_least,
    spatial_shape,
    window_arguments,
)
from ortcore_cuda.planning.expressions import Tensor
from ortcore_cuda.planning.launches import MAX_LIBRARY_BATCH, library_launch, pieces
from ortcore_cuda.planning.trace import Trace
from ortcore_numpy.sliding import Window, slide

# cuDNN takes sizes, and indexes, with 32 bits.
_MAX_SIZE = 2**31 - 1


@register("Conv", types=FLOATS)
def conv(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    check_same_type(x, w, bias)
    image = spatial_shape(x)
    if w.ndim != x.ndim or group < 1 or x.shape[1] != w.shape[1] * group or w.shape[0] % group:
        raise Declined(f"weights of shape {w.shape} in {group} groups do not fit shape {x.shape}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise Declined(f"kernel_shape {list(kernel_shape)} is not that of the weights, {w.shape}")
    if bias is not None and bias.shape != w.shape[:1]:
        raise Declined(f"the bias must have shape [{w.shape[0]}], not {list(bias.shape)}")
    if len(image) > MAX_AXES:
        raise Declined(f"the kernels take at most {MAX_AXES} spatial axes")
    window = slide(image, w.shape[2:], strides, dilations, pads, auto_pad)
    y = _tuned(trace, x, w, window, group) or _plain(trace, x, w, window, group)
    return y if bias is None else add(trace, y, trace.reshaped(bias, bias.size, *[1] * len(image)))


def _channels_last(weights: Array) -> Array:
    return np.moveaxis(weights, 1, -1)


def _tuned(trace: Trace, x: Tensor, w: Tensor, window: Window, group: int) -> View | None:
    library, options = trace.gpu.cudnn, trace.gpu.options
    # Tensor cores read channels last, so for them any other layout costs two conversions.
    last = (options.prefer_nhwc or x.dtype in HALVES) and x.ndim == 4
    out = trace.empty((x.shape[0], w.shape[0], *window.output), x.dtype, channels_last=last)
    if library is None or not (x.size and w.size and out.size):
        return None
    pads = window.before
    if window.before != window.after:
        x = padded(trace, x, [(0, 0), (0, 0), *zip(window.before, window.after)], last)
        pads = (0,) * len(pads)
    if max(x.size, w.size, out.size, *pads, *window.strides, *window.dilations) > _MAX_SIZE:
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
        problem = Convolution(
            *(x.dtype, last, as_image(part.shape), as_image(w.shape), as_image(y.shape)),
            at_least(2, pads, 0),
            *(at_least(2, window.strides, 1), at_least(2, window.dilations, 1)),
            *(group, options.use_tf32),
        )
        routine = library.convolution(problem, trace.gpu.memory.stream.ptr)
        if routine is None:
            return None
        bind = functools.partial(library.bind, routine)
        scratch = trace.scratch(routine.workspace)
        launches.append(library_launch(bind, [y, scratch], [part, filters]))
    trace.launches += launches
    return out


def _plain(trace: Trace, x: Tensor, w: Tensor, window: Window, group: int) -> View:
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
