"""Pooling."""

import onnx_ir as ir

from ortcore.plugin import Declined
from ortcore_cuda.kernels import Ints, source
from ortcore_cuda.operators.reductions import reduce
from ortcore_cuda.operators.table import FLOATS, register
from ortcore_cuda.operators.windows import (
    MAX_AXES,
    at_least,
    spatial_shape,
    window_arguments,
)
from ortcore_cuda.planning.expressions import Tensor
from ortcore_cuda.planning.trace import Trace
from ortcore_numpy.sliding import slide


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
    x = trace.view(x)
    last = x.is_channels_last and not x.is_packed
    # As in the NumPy plugin, all that a dilated window reaches beyond the image is padding.
    after = window.reach if max(window.dilations) > 1 else window.after
    out = trace.empty((*x.shape[:2], *window.output), x.dtype, channels_last=last)
    trace.for_each(
        source("pool", T=x.dtype, AVERAGE=node.op_type == "AveragePool"),
        out=out,
        items=out.size,
        channels=x.shape[1],
        channels_last=last,
        counts_padding=count_include_pad,
        after=at_least(MAX_AXES, after, 0),
        **window_arguments(x, window),
    )
    return out


@register("GlobalAveragePool", types=FLOATS)
def global_average_pool(trace: Trace, x: Tensor) -> Tensor:
    return reduce(trace, x, tuple(range(2, x.ndim)), "Sum", is_mean=True)


@register("GlobalMaxPool", types=FLOATS)
def global_max_pool(trace: Trace, x: Tensor) -> Tensor:
    return reduce(trace, x, tuple(range(2, x.ndim)), "Max")
