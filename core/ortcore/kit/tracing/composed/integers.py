"""Matrix multiplication and convolution of 8-bit integers, exactly, in int32."""

from typing import Any

import onnx_ir as ir

from ortcore.kit.operands import check_broadcasts, check_shape
from ortcore.kit.tracing.composed.table import INT32, register
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.matmul import matmul
from ortcore.kit.tracing.operators.windows import conv
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Ints

_BYTES = dict.fromkeys((0, 1), (ir.DataType.INT8, ir.DataType.UINT8))


def _centred(trace: Trace, x: Tensor, zero_point: Tensor | None, shape: Ints = ()) -> Tensor:
    """A zero point has one element, or broadcasts to `shape`."""
    if zero_point is None:
        return trace.converted(x, INT32)
    zero_point = trace.scalar(zero_point) if zero_point.size == 1 else zero_point
    check_broadcasts("a zero point", zero_point, shape)
    return trace.apply("{0} - {1}", x, zero_point, dtype=INT32)


@register("MatMulInteger", since=10, types=_BYTES)
def matmul_integer(
    trace: Trace, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if a_zero is not None and a_zero.ndim == 1:  # A vector runs down the rows.
        a_zero = trace.reshaped(a_zero, a_zero.size, 1)
    left = _centred(trace, a, a_zero, (*a.shape[:-1], 1))
    return matmul(trace, left, _centred(trace, b, b_zero, (*b.shape[:-2], 1, *b.shape[1:][-1:])))


@register("ConvInteger", since=10, types=_BYTES)
def conv_integer(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **given: Any,
) -> Tensor:
    by_filter = *w.shape[:1], *[1] * (w.ndim - 1)
    if w_zero is not None and w_zero.size != 1:
        check_shape("w_zero_point", w_zero, *w.shape[:1])
        w_zero = trace.reshaped(w_zero, *by_filter)
    return conv(trace, _centred(trace, x, x_zero), _centred(trace, w, w_zero, by_filter), **given)
