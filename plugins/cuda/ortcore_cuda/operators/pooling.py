"""Pooling, through cuDNN where it can and a plain kernel where it cannot."""

import functools

import onnx_ir as ir

from ortcore.plugin import Declined
from ortcore_cuda.kernels import source
from ortcore_cuda.native import cudnn
from ortcore_cuda.native.cudnn_api import C, Pooling
from ortcore_cuda.operators.reductions import reduce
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


def _why_not_values_only(node: ir.Node) -> str | None:
    return "MaxPool's indices have no GPU kernel" if any(v.name for v in node.outputs[1:]) else None


@register("MaxPool", "AveragePool", types=FLOATS, check=_why_not_values_only)
def pool(
    trace: Trace,
    x: Tensor,
    *,
    node: ir.Node,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Tensor:
    window = slide(spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if len(window.image) > MAX_AXES:
        raise Declined(f"the kernels take at most {MAX_AXES} spatial axes")
    mode = C.CUDNN_POOLING_MAX
    if node.op_type == "AveragePool":
        mode = C.CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING
        mode = C.CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING if count_include_pad else mode
    x = trace.view(x)
    if tuned := _tuned(trace, x, window, mode):
        return tuned
    # As in the NumPy plugin, all that a dilated window reaches beyond the image is padding.
    after = window.reach if max(window.dilations) > 1 else window.after
    out = trace.empty((*x.shape[:2], *window.output), x.dtype)
    trace.for_each(
        source("pool", T=x.dtype, AVERAGE=mode != C.CUDNN_POOLING_MAX),
        out=out,
        items=out.size,
        channels=x.shape[1],
        counts_padding=count_include_pad,
        after=at_least(MAX_AXES, after, 0),
        **window_arguments(x, window),
    )
    return out


def _is_regular(window: Window) -> bool:
    """Whether even padding and rounding down give this window, as cuDNN needs."""
    axes = zip(window.image, window.kernel, window.strides, window.before, window.output)
    return (
        window.before == window.after
        and set(window.dilations) == {1}
        and all(pad < k and n == (size + 2 * pad - k) // step + 1 for size, k, step, pad, n in axes)
    )


def _tuned(trace: Trace, x: View, window: Window, mode: int) -> View | None:
    library = trace.gpu.cudnn
    last = x.ndim == 4 and x.is_channels_last and not x.is_packed
    out = trace.empty((*x.shape[:2], *window.output), x.dtype, channels_last=last)
    if library is None or not _is_regular(window) or not fits_cudnn(x, out):
        return None
    problem = Pooling(
        *(x.dtype, last, as_image(x.shape), as_image(out.shape), mode),
        *(
            at_least(2, window.kernel, 1),
            at_least(2, window.before, 0),
            at_least(2, window.strides, 1),
        ),
    )
    description = library.pooling(problem)
    if description is None:
        return None
    x = trace.packed(x, channels_last=last, alignment=cudnn.ALIGNMENT)
    bind = functools.partial(library.bind_pooling, problem, description)
    trace.launches.append(library_launch(bind, [out], [x]))
    return out


@register("GlobalAveragePool", types=FLOATS)
def global_average_pool(trace: Trace, x: Tensor) -> Tensor:
    return reduce(trace, x, tuple(range(2, x.ndim)), "Sum", is_mean=True)


@register("GlobalMaxPool", types=FLOATS)
def global_max_pool(trace: Trace, x: Tensor) -> Tensor:
    return reduce(trace, x, tuple(range(2, x.ndim)), "Max")
