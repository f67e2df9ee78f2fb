"""Operators that depend on positions along an axis: extremes' places, running totals, and masks."""

import math

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.contract.types import Array
from ortcore.kit.operands import as_scalar, check_positive, check_shape
from ortcore.kit.shapes import checked_axis
from ortcore.kit.tracing.composed.table import (
    INT32,
    INT64,
    ComposingTrace,
    positions_along,
    register,
)
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.table import FLOATS, NUMBERS
from ortcore.kit.tracing.shape_arithmetic import array_of
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import View

_ONE_AXIS_SINCE, _ONE_HOT_FROM_END_SINCE = 13, 11


def _place_of(trace: Trace, x: View, axis: int, extreme: str, *, is_last: bool = False) -> View:
    """Where the "Max" or "Min" of each line is, as int32. NaN counts as either."""
    best, places = (
        trace.reduce(x, (axis,), extreme),
        positions_along(trace, axis, x.shape[axis], x.ndim),
    )
    never = np.array(-1 if is_last else 2**31 - 1, INT32)
    formula = "pick(({0} == {1}) | ({0} != {0}), {2}, {3})"
    candidates = trace.apply(formula, x, best, places, never, dtype=INT32)
    return trace.reduce(candidates, (axis,), "Max" if is_last else "Min")


@register("ArgMax", "ArgMin", types=NUMBERS)
def arg_extreme(
    trace: Trace,
    x: Tensor,
    *,
    node: ir.Node,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    if not x.shape[axis]:
        raise Declined(f"axis {axis} is empty")
    extreme = node.op_type.removeprefix("Arg")
    y = _place_of(trace, trace.view(x), axis, extreme, is_last=bool(select_last_index))
    return trace.converted(y if keepdims else y.squeeze([axis]), INT64)


@register("Hardmax", types=FLOATS)
def hardmax(trace: Trace, x: Tensor, *, axis: int, version: int) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    end = axis + 1 if version >= _ONE_AXIS_SINCE else x.ndim
    sizes = [math.prod(part) for part in (x.shape[:axis], x.shape[axis:end], x.shape[end:])]
    best = _place_of(trace, trace.reshaped(x, *sizes), 1, "Max")
    y = trace.apply("{0} == {1}", best, positions_along(trace, 1, sizes[1], 3), dtype=x.dtype)
    return trace.reshaped(y, *x.shape)


@register("CumSum", "CumProd", types=NUMBERS)
def running_total(
    trace: ComposingTrace,
    x: Tensor,
    axis: Array,
    *,
    node: ir.Node,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    at, out = checked_axis(as_scalar(axis, "axis").item(), x.ndim), trace.empty(x.shape, x.dtype)
    sizes = math.prod(x.shape[:at]), x.shape[at], math.prod(x.shape[at + 1 :])
    views = out.reshape(sizes), trace.reshaped(x, *sizes)
    if out.size:
        y, lines = (view[:, ::-1] if reverse else view for view in views)
        combine = "Sum" if node.op_type == "CumSum" else "Product"
        trace.scan(y, lines, combine, is_exclusive=bool(exclusive))
    return out


def _by_diagonal(trace: Trace, shape: tuple[int, ...], offset: int) -> list[Tensor]:
    """Each element's column and row, and the diagonal, for the last two axes."""
    rows, columns = shape[-2:]
    diagonal = array_of([max(min(offset, 2**31 - 1), 1 - 2**31)], (), INT32)
    return [positions_along(trace, 1, columns, 2), positions_along(trace, 0, rows, 2), diagonal]


@register("Trilu")
def trilu(trace: Trace, x: Tensor, k: Array | None = None, *, upper: int = 1) -> Tensor:
    if x.ndim < 2:
        raise Declined(f"the input must have rank 2 or more, not {x.ndim}")
    offset = 0 if k is None else as_scalar(k, "k").item()
    formula = "pick({1} - {2} >= {3}, {0}, W(0))" if upper else "pick({1} - {2} <= {3}, {0}, W(0))"
    return trace.apply(formula, x, *_by_diagonal(trace, x.shape, offset))


@register("EyeLike")
def eye_like(trace: Trace, x: Tensor, *, node: ir.Node, dtype: int = 0, k: int = 0) -> Tensor:
    check_shape("the input", x, "rows", "columns")
    result = node.outputs[0].dtype
    assert result is not None
    return trace.apply("{0} - {1} == {2}", *_by_diagonal(trace, x.shape, k), dtype=result.numpy())


@register("OneHot")
def one_hot(
    trace: Trace, indices: Tensor, depth: Array, values: Tensor, *, version: int, axis: int = -1
) -> Tensor:
    count, axis = int(as_scalar(depth, "depth").item()), checked_axis(axis, indices.ndim + 1)
    check_positive(depth=count)
    check_shape("values", values, 2)
    chosen = trace.reshaped(indices, *indices.shape[:axis], 1, *indices.shape[axis:])
    places = trace.converted(chosen, INT64)
    if version >= _ONE_HOT_FROM_END_SINCE and indices.dtype.kind != "u":
        places = trace.apply("pick({0} < 0, {0} + {1}, {0})", places, count)
    off, on = (trace.view(values)[at : at + 1, ...] for at in range(2))
    classes = positions_along(trace, axis, count, chosen.ndim)
    return trace.apply("pick({2} == {3}, {1}, {0})", off, on, places, classes)
