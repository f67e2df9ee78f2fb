"""Reductions, positions of extremes, and running sums."""

import math
import operator
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortcore.plugin import reduced_axes
from ortcore_coreml.builders.arithmetic import checked
from ortcore_coreml.builders.table import FLOATS, builder
from ortcore_coreml.builders.unary import absolute, log
from ortcore_coreml.mil import guards, nans, shapes
from ortcore_coreml.mil.tensor import BOOL, INT, INT_RANGE, SINGLE, Bounds, Tensor, op


def bounds_of_sum(x: Tensor, axes: Sequence[int]) -> Bounds:
    count = math.prod(x.shape[axis] or shapes.LONGEST_AXIS for axis in axes)
    return min(x.bounds[0], x.bounds[0] * count), max(x.bounds[1], x.bounds[1] * count)


def _guard_sum(x: Tensor, axes: Sequence[int]) -> Bounds:
    """Checks the sum of absolute values for overflow, since terms could cancel in the true sum."""
    low, high = bounds_of_sum(x, axes)
    if not x.is_float and (low < INT_RANGE[0] or high > INT_RANGE[1]):
        guards.forbid_large(shapes.reduce("sum", op("abs", x=x.to(SINGLE)), axes))
    return low, high


def _sum(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return guards.bounded(shapes.reduce("sum", x, axes, keep=keep), _guard_sum(x, axes))


def _product(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    low = 0 if x.bounds[0] >= 0 else -(2**63)
    return guards.exactly(lambda y: shapes.reduce("prod", y, axes, keep=keep), (low, 2**63), x)


def _log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    top = shapes.reduce("max", x, axes)
    top = shapes.where(op("abs", x=top) < np.inf, top, 0)
    result = log(shapes.reduce("sum", op("exp", x=x - top), axes)) + top
    return result if keep else shapes.squeeze(result, axes)


@builder("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceSumSquare")
@builder("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", types=FLOATS)
def reduction(
    x: Tensor,
    given: Tensor | None = None,
    *,
    node: ir.Node,
    keepdims: int,
    axes: Sequence[int] = (),
    noop_with_empty_axes: int = 0,
) -> Tensor:
    named = given.settings("its axes") if given else axes
    chosen = reduced_axes(named, x.rank, noop_with_empty_axes)
    keep = bool(keepdims)
    match node.op_type.removeprefix("Reduce"):
        case "Sum":
            return _sum(x, chosen, keep)
        case "Prod":
            return _product(x, chosen, keep)
        case "L1":
            return _sum(absolute(x), chosen, keep)
        case "SumSquare":
            return _sum(checked(operator.mul, x, x), chosen, keep)
        case "L2":
            return op("sqrt", x=_sum(x * x, chosen, keep))
        case "LogSum":
            return log(_sum(x, chosen, keep))
        case "LogSumExp":
            return _log_sum_exp(x, chosen, keep)
        case "Mean":
            return shapes.reduce("mean", x, chosen, keep=keep)
        case name:
            number = x.to(INT) if x.dtype == BOOL else x
            return nans.extreme(name.lower(), number, chosen, keep=keep).to(x.dtype)


def position_of(extreme: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """The first or last "max" or "min". MIL's `reduce_argmax` may return any of a tie."""
    size = shapes.size_of(x, axis)
    is_extreme = x.equals(nans.extreme(extreme, x, [axis]))
    if x.is_float:
        is_extreme = is_extreme | x.differs(x)
    positions = shapes.along(shapes.iota(size), axis, x.rank)
    if last:
        found = shapes.reduce("max", is_extreme.to(INT) * positions, [axis])
    else:
        beyond = (~is_extreme).to(INT) * shapes.scalar(size)
        found = shapes.reduce("min", beyond + positions, [axis])
    return found.within(0, shapes.bounds_of(size)[1] - 1)


@builder("ArgMax", "ArgMin")
def arg_extreme(
    x: Tensor, *, node: ir.Node, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    axis = x.axis(axis)
    found = position_of(node.op_type[3:].lower(), x, axis, last=bool(select_last_index))
    return found if keepdims else shapes.squeeze(found, [axis])


@builder("CumSum")
def running_sum(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    along = x.axis(shapes.reshape(axis, []).weights("the axis").item())
    low, high = _guard_sum(x, [along])
    result = op("cumsum", x=x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))
    return guards.bounded(result, (min(low, 0), max(high, 0)))
