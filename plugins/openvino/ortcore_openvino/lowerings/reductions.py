"""Reductions and running sums."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortcore.plugin import checked_axes
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import assume_finite, forbid, unproven
from ortcore_openvino.building.numbers import exact, forbid_large, whole
from ortcore_openvino.building.tensor import BOOL, FLOAT, Tensor, barrier, equal, is_nan, op, where
from ortcore_openvino.lowerings.movement import given_axes
from ortcore_openvino.lowerings.unary import exp
from ortcore_openvino.table import FLOATS, NUMBERS, TENSORS, lowers, ranks

Reduction = Callable[[Tensor, list[int], bool], Tensor]

_SHORT = 1024


def reduce(name: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    axes = sorted(map(x.axis, axes))
    if name in ("Sum", "Mean") and axes and x.rank == 1 and (x.dims[0] or math.inf) > _SHORT:
        # OpenVINO adds a vector up in one running sum, which loses digits, and a row in several.
        # The barrier keeps it from undoing the reshape.
        total = reduce(name, barrier(shapes.reshape(x, [1, -1])), [1], keep=False)
        return total if keep else shapes.reshape(total, [])
    return op(f"Reduce{name}", x, axes, keep_dims=keep) if axes else x


def _may_be_empty(x: Tensor, axes: Sequence[int]) -> Tensor | None:
    """Whether there is nothing to reduce, or None if there always is something."""
    if all(x.dims[axis] for axis in axes):
        return None
    return op("ReduceLogicalOr", equal(shapes.shape_of(x, axes), 0), [0], keep_dims=False)


def _sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_float:
        return reduce("Sum", x, axes, keep)
    x = exact(x)
    floats = x.to(FLOAT)
    result = reduce("Sum", floats, axes, keep)
    forbid_large(result if x.bounds[0] >= 0 else reduce("Sum", op("Abs", floats), axes, keep))
    return whole(result, (0 if x.bounds[0] >= 0 else 1 - 2**24, 2**24 - 1))


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    result = reduce("Prod", exact(x).to(FLOAT), axes, keep)
    if x.is_float:
        return result
    forbid_large(result)
    return whole(result)


def mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if (empty := _may_be_empty(x, axes)) is not None:
        forbid(empty, "the mean of nothing is undefined")
    return reduce("Mean", x, axes, keep)


def extreme(name: str, x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    """`name` is "Max" or "Min"."""
    if x.dtype == BOOL:
        return reduce("LogicalOr" if name == "Max" else "LogicalAnd", x, axes, keep)
    x, empty = exact(x), _may_be_empty(x, axes)
    result = shapes.drawn_from(reduce(name, x, axes, keep), x)
    if not x.is_float:
        if empty is not None:
            forbid(empty, "OpenVINO has no value for the extreme of no integers")
        return result
    # The kernel skips NaN, and starts from the largest float where it should from infinity.
    start = -math.inf if name == "Max" else math.inf
    if not assume_finite(x):
        result = where(reduce("LogicalAnd", equal(x, start), axes, keep), start, result)
        result = where(reduce("LogicalOr", is_nan(x), axes, keep), math.nan, result)
    elif empty is not None:
        result = unproven(where(empty, start, result))
    return result


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    peak = reduce("Max", x, axes)
    peak = where(op("Abs", peak) < 3e38, peak, 0)
    result = op("Log", reduce("Sum", exp(x - peak), axes)) + peak
    return result if keep else shapes.squeeze(result, *axes)


def _of_sum(before: Callable[[Tensor], Tensor] | None, after: str | None) -> Reduction:
    def reduction(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        result = reduce("Sum", before(x) if before else x, axes, keep)
        return op(after, result) if after else result

    return reduction


def _register(op_type: str, types: frozenset[ir.DataType], reduction: Reduction) -> None:
    @lowers(op_type, types=types, constants=(1,))
    def lowering(
        x: Tensor,
        given: Tensor | None = None,
        *,
        keepdims: int,
        axes: Sequence[int] | None = None,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = given_axes(given, axes) or ([] if noop_with_empty_axes else range(x.rank))
        return reduction(x, list(checked_axes(chosen, x.rank)), bool(keepdims))


_register("ReduceSum", NUMBERS, _sum)
_register("ReduceProd", NUMBERS, _product)
_register("ReduceMean", FLOATS, mean)
_register("ReduceMax", TENSORS, lambda x, axes, keep: extreme("Max", x, axes, keep))
_register("ReduceMin", TENSORS, lambda x, axes, keep: extreme("Min", x, axes, keep))
_register("ReduceL1", FLOATS, _of_sum(lambda x: op("Abs", x), None))
_register("ReduceL2", FLOATS, _of_sum(lambda x: x * x, "Sqrt"))
_register("ReduceSumSquare", FLOATS, _of_sum(lambda x: x * x, None))
_register("ReduceLogSum", FLOATS, _of_sum(None, "Log"))
_register("ReduceLogSumExp", FLOATS, _log_sum_exp)


@lowers("GlobalAveragePool", types=FLOATS, check=ranks(3))
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, list(range(2, x.rank)), True)


@lowers("GlobalMaxPool", types=FLOATS, check=ranks(3))
def global_max_pool(x: Tensor) -> Tensor:
    return extreme("Max", x, range(2, x.rank), True)


@lowers("CumSum", types=NUMBERS, constants=(1,), check=ranks(1))
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (along,) = map(x.axis, axis.integers())
    floats = exact(x).to(FLOAT)
    result = op("CumSum", floats, along, exclusive=bool(exclusive), reverse=bool(reverse))
    if x.is_float:
        return result
    forbid_large(result)
    return whole(result, (0 if x.bounds[0] >= 0 else 1 - 2**24, 2**24 - 1))
