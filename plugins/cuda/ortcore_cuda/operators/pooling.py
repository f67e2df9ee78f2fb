"""Pooling."""

from typing import Any

import onnx_ir as ir

from ortcore_cuda.kernels import source
from ortcore_cuda.operators.convolution import MAX_AXES, check_rank, window_arguments
from ortcore_cuda.operators.reductions import reduce
from ortcore_cuda.operators.table import FLOATS, register
from ortcore_cuda.planning.expressions import Tensor
from ortcore_cuda.planning.trace import Trace
from ortcore_numpy.sliding import slide, spatial_shape


def _why_not_values_only(node: ir.Node) -> str | None:
    return "MaxPool's indices have no GPU kernel" if any(v.name for v in node.outputs[1:]) else None


@register("MaxPool", "AveragePool", types=FLOATS, check=_why_not_values_only)
def pool(
    trace: Trace,
    x: Tensor,
    *,
    node: ir.Node,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **geometry: Any,
) -> Tensor:
    window = slide(spatial_shape(x), **geometry)
    check_rank(window)
    x = trace.view(x)
    last = x.is_channels_last and not x.is_packed
    # As in the NumPy plugin, all that a dilated window reaches beyond the image is padding.
    after = window.reach(window.output) if max(window.dilations) > 1 else window.after
    out = trace.empty((*x.shape[:2], *window.output), x.dtype, channels_last=last)
    trace.for_each(
        source("pool", T=x.dtype, AVERAGE=node.op_type == "AveragePool"),
        out=out,
        items=out.size,
        channels=x.shape[1],
        channels_last=last,
        counts_padding=count_include_pad,
        after=(*[0] * (MAX_AXES - len(after)), *after),
        **window_arguments(x, window),
    )
    return out


@register("GlobalAveragePool", types=FLOATS)
def global_average_pool(trace: Trace, x: Tensor) -> Tensor:
    return reduce(trace, x, tuple(range(2, x.ndim)), "Sum", is_mean=True)


@register("GlobalMaxPool", types=FLOATS)
def global_max_pool(trace: Trace, x: Tensor) -> Tensor:
    return reduce(trace, x, tuple(range(2, x.ndim)), "Max")
