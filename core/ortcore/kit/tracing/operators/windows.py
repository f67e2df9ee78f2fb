"""Convolution and pooling."""

from typing import Any

import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.kit.operator_rules import conv_kernel, spatial_shape
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.elementwise import add, check_same_type
from ortcore.kit.tracing.operators.table import FLOATS, register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Ints
from ortcore.kit.windows import Window


@register("Conv", types=FLOATS)
def conv(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> Tensor:
    check_same_type(x, w, bias)
    kernel = conv_kernel(x, w, group, kernel_shape)
    window = Window.of(x.shape[2:], kernel, **geometry).over(x.shape[2:])
    if bias is not None and bias.shape != w.shape[:1]:
        raise Declined(f"the bias must have shape [{w.shape[0]}], not {list(bias.shape)}")
    y = trace.convolve(x, w, window, group)
    return (
        y if bias is None else add(trace, y, trace.reshaped(bias, bias.size, *[1] * (x.ndim - 2)))
    )


def _why_not_values_only(node: ir.Node) -> str | None:
    return "MaxPool's indices have no GPU kernel" if any(v.name for v in node.outputs[1:]) else None


@register("MaxPool", "AveragePool", types=FLOATS, check=_why_not_values_only)
def pool(
    trace: Trace,
    x: Tensor,
    *,
    node: ir.Node,
    kernel_shape: Ints,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **geometry: Any,
) -> Tensor:
    image = spatial_shape(x)
    window = Window.of(image, kernel_shape, **geometry).over(image, ceil_mode)
    # As in the NumPy plugin, all that a dilated window reaches beyond the image is padding.
    after = window.reach(window.output) if max(window.dilations) > 1 else window.after
    counted = after if count_include_pad else None
    return trace.pool(trace.view(x), window, is_average=node.op_type != "MaxPool", counted=counted)


@register("GlobalAveragePool", types=FLOATS)
def global_average_pool(trace: Trace, x: Tensor) -> Tensor:
    return trace.reduce(x, tuple(range(2, x.ndim)), "Sum", is_mean=True)


@register("GlobalMaxPool", types=FLOATS)
def global_max_pool(trace: Trace, x: Tensor) -> Tensor:
    return trace.reduce(x, tuple(range(2, x.ndim)), "Max")
