"""Convolution, through cuDNN where it can and a plain kernel where it cannot."""

import functools

import numpy as np

from ortcore.plugin import Array, Declined
from ortcore_cuda.kernels import HALVES, source
from ortcore_cuda.native import cudnn
from ortcore_cuda.native.cudnn_api import Convolution
from ortcore_cuda.operators.elementwise import add, check_same_type, relu
from ortcore_cuda.operators.movement import padded
from ortcore_cuda.operators.table import FLOATS, register
from ortcore_cuda.operators.windows import (
    MAX_AXES,
    as_image,
    at_least,
    fits_cudnn,
    spatial_shape,
    window_arguments,
)
from ortcore_cuda.planning.expressions import Tensor
from ortcore_cuda.planning.launches import library_launch
from ortcore_cuda.planning.trace import Trace
from ortcore_cuda.planning.views import Ints, View
from ortcore_numpy.sliding import Window, slide


@register("Conv", types=FLOATS)
def conv(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    rectify: bool = False,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    """`residual` and `rectify` stand for an Add and a Relu that follow the node."""
    check_same_type(x, w, bias, residual)
    image = spatial_shape(x)
    if w.ndim != x.ndim or group < 1 or x.shape[1] != w.shape[1] * group or w.shape[0] % group:
        raise ValueError(f"weights of shape {w.shape} in {group} groups do not fit shape {x.shape}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape {list(kernel_shape)} is not that of the weights, {w.shape}")
    if bias is not None and bias.shape != w.shape[:1]:
        raise ValueError(f"the bias must have shape [{w.shape[0]}], not {list(bias.shape)}")
    if len(image) > MAX_AXES:
        raise Declined(f"the kernels take at most {MAX_AXES} spatial axes")
    window = slide(image, w.shape[2:], strides, dilations, pads, auto_pad)
    shape = (x.shape[0], w.shape[0], *window.output)

    can_fuse = rectify and bias is not None and (residual is None or residual.shape == shape)
    tuned = _tuned(trace, x, w, window, group, (bias, residual) if can_fuse else None)
    if tuned and tuned[1]:
        return tuned[0]
    y: Tensor = tuned[0] if tuned else _plain(trace, x, w, window, group)
    if bias is not None:
        y = add(trace, y, trace.reshaped(bias, bias.size, *[1] * len(image)))
    if residual is not None:
        y = add(trace, y, residual)
    return relu(trace, y) if rectify else y


def _channels_last(weights: Array) -> Array:
    return np.moveaxis(weights, 1, -1)


def _tuned(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    window: Window,
    group: int,
    epilogue: tuple[Tensor | None, Tensor | None] | None,
) -> tuple[View, bool] | None:
    """The result, and whether the bias and residual of `epilogue` and a ReLU are in it."""
    library, options = trace.gpu.cudnn, trace.gpu.options
    # Tensor cores read channels last, so for them any other layout costs two conversions.
    last = (options.prefer_nhwc or x.dtype in HALVES) and x.ndim == 4
    out = trace.empty((x.shape[0], w.shape[0], *window.output), x.dtype, channels_last=last)
    if library is None or not fits_cudnn(x, w, out):
        return None
    pads = window.before
    if window.before != window.after:
        x = padded(trace, x, [(0, 0), (0, 0), *zip(window.before, window.after)], last)
        pads = (0,) * len(pads)
    problem = Convolution(
        *(x.dtype, last, as_image(x.shape), as_image(w.shape), as_image(out.shape)),
        *(at_least(2, pads, 0), at_least(2, window.strides, 1), at_least(2, window.dilations, 1)),
        *(group, options.use_tf32),
    )
    routine = library.convolution(problem, trace.gpu.memory.stream.ptr, fuse=epilogue is not None)
    if routine is None:
        return None

    laid_out = functools.partial(trace.packed, channels_last=last, alignment=cudnn.ALIGNMENT)
    if last and trace.is_weight(w):
        filters = trace.weight(w, arrange=_channels_last)
    else:
        filters = laid_out(w)
    bias, residual = epilogue if epilogue and routine.is_fused else (None, None)
    reads = [
        laid_out(x),
        filters,
        None if bias is None else laid_out(bias, channels_last=False),
        None if residual is None else laid_out(residual),
    ]
    bind = functools.partial(library.bind_convolution, routine)
    trace.launches.append(library_launch(bind, [out, trace.scratch(routine.workspace)], reads))
    return out, routine.is_fused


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
