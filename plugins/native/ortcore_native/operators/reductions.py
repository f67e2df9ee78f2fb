"""Reductions over axes, and running results along one."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from ortcore.plugin import reduced_axes
from ortcore_native.functions import exp, log, log1p
from ortcore_native.kernels import folds
from ortcore_native.kernels.folds import TASK_COLUMNS, Combine, greatest, least, plus, times
from ortcore_native.language import F64, I64, U64, Value, computed_in, sqrt, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.sources import grouped, per_task, source_of
from ortcore_native.lowering.table import ANY, FLOATS, NUMBERS, lowers
from ortcore_native.lowering.tensors import Known, Shape, Tensor, View
from ortcore_native.operators.axes import axis_flags, without_flagged
from ortcore_native.operators.casts import cast

# A longer row or column is folded in pieces, which threads share. Changing these changes results.
_ROW_PIECE, _COLUMN_PIECE = 2**15, 2**9

Axes: TypeAlias = Collection[int]
Reduction: TypeAlias = Callable[[Program, Tensor, Axes], Tensor]


def widened(p: Program, x: Tensor) -> Tensor:
    return cast(p, x, computed_in(x.dtype))


def reduced(p: Program, x: Tensor, axes: Axes, combine: Combine = plus) -> Tensor:
    """`x` with `axes`, counted from the front, folded to size 1. A 16-bit float gives float32.

    `combine` is `plus`, `times`, `greatest` or `least` of `kernels.folds`. A lazy formula is
    evaluated as it is read.
    """
    if x.is_channels_last and sorted(axes) == list(range(2, x.rank)):
        folded = _folded_run(p, p.view(x).channels_to_end(), 1, x.rank - 1, combine)
        return p.reshape(folded, (*x.shape[:2], *[1] * len(axes)))
    if x.is_channels_last and list(axes) == [1]:
        folded = _folded_run(p, p.view(x).channels_to_end(), x.rank - 1, x.rank, combine)
        return p.reshape(folded, (x.shape[0], 1, *x.shape[2:]))
    for last in sorted(axes, reverse=True):
        if last + 1 not in axes:
            first = next(axis for axis in range(last, -1, -1) if axis - 1 not in axes)
            x = _folded_run(p, x, first, last + 1, combine)
    return widened(p, x)


def _folded_run(p: Program, x: Tensor, first: int, end: int, combine: Combine) -> View:
    outer, length, inner = grouped(x.shape, first, end)
    result = p.new((*x.shape[:first], *[1] * (end - first), *x.shape[end:]), computed_in(x.dtype))
    piece = _ROW_PIECE if inner == 1 else _COLUMN_PIECE
    pieces = sizes.maximum(sizes.ceil_div(length, piece), 1)
    is_split = sizes.less(1, pieces)
    partial = result if is_split == 0 else p.new((outer * is_split, pieces, inner), result.dtype)

    def launch(x: Tensor, first: int, end: int, pieces: Dim, piece: Dim) -> None:
        source, shape = source_of(p, x, first, end), grouped(x.shape, first, end)
        count = per_task(shape[1] * inner)
        choices: dict[str, Any] = {"short": folds.short_lanes(shape[1])} if inner == 1 else {}
        p.launch(
            folds.fold_rows if inner == 1 else folds.fold_columns,
            source.operands,
            shape,
            [count, pieces, piece],
            result,
            partial,
            tasks=sizes.ceil_div(shape[0], count) * pieces * sizes.ceil_div(inner, TASK_COLUMNS),
            work=x.size * (2 * len(source.operands) + len(source.expression)) + 16 * result.size,
            scratch=0 if inner == 1 else TASK_COLUMNS * 8,
            expression=source.expression,
            walks=source.walks,
            combine=combine,
            **choices,
        )

    launch(x, first, end, pieces, piece)
    if partial is not result:
        launch(partial, 1, 2, 1, pieces)
    return result


def _count(x: Tensor, axes: Axes) -> Dim:
    return math.prod(x.shape[axis] for axis in axes)


def _per_item(total: Value, count: Value) -> Value:
    return total / count.to(total.dtype)


def mean(p: Program, x: Tensor, axes: Axes) -> Tensor:
    """As `reduced`, for floats."""
    return p.map(_per_item, reduced(p, x, axes), Known.of(_count(x, axes), I64))


def _quotient(x: Value, count: Value) -> Value:
    return x // count.to(x.dtype)


def _remainder(x: Value, count: Value) -> Value:
    return x % count.to(x.dtype)


def _truncated_mean(quotients: Value, remainders: Value, count: Value) -> Value:
    whole, rest = quotients + _quotient(remainders, count), _remainder(remainders, count)
    is_high, is_low = (whole > 0) & (rest < 0), (whole < 0) & (rest > 0)
    return whole - is_high.to(whole.dtype) + is_low.to(whole.dtype)


def _mean(p: Program, x: Tensor, axes: Axes) -> Tensor:
    if x.dtype.kind not in "iu":
        return mean(p, x, axes)
    # Quotients and remainders are summed apart, so that nothing overflows.
    wide = cast(p, p.view(x), U64 if x.dtype.kind == "u" else I64)
    count = Known.of(sizes.maximum(_count(x, axes), 1), I64)
    parts = [reduced(p, p.map(part, wide, count), axes) for part in (_quotient, _remainder)]
    return p.map(_truncated_mean, *parts, count)


def _real(p: Program, x: Tensor) -> Tensor:
    return cast(p, x, F64) if x.dtype.kind in "iu" else widened(p, x)


def _magnitude(x: Value) -> Value:
    return abs(x)


def _square(x: Value) -> Value:
    return x * x


def l1_norm(p: Program, x: Tensor, axes: Axes) -> Tensor:
    return reduced(p, p.map(_magnitude, x), axes)


def sum_of_squares(p: Program, x: Tensor, axes: Axes) -> Tensor:
    return reduced(p, p.map(_square, x, dtype=computed_in(x.dtype)), axes)


def l2_norm(p: Program, x: Tensor, axes: Axes) -> Tensor:
    return p.map(sqrt, sum_of_squares(p, _real(p, x), axes))


def _finite_or_zero(x: Value) -> Value:
    return where(abs(x) < math.inf, x, 0)


def _shifted_power(x: Value, peak: Value) -> Value:
    return exp(x - _finite_or_zero(peak))


def _shifted_log(total: Value, peak: Value) -> Value:
    return log(total) + _finite_or_zero(peak)


def _log_sum_exp(p: Program, x: Tensor, axes: Axes) -> Tensor:
    x = _real(p, p.view(x))
    peak = reduced(p, x, axes, greatest)
    return p.map(_shifted_log, reduced(p, p.map(_shifted_power, x, peak), axes), peak)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": reduced,
    "ReduceProd": lambda p, x, axes: reduced(p, x, axes, times),
    "ReduceMax": lambda p, x, axes: reduced(p, x, axes, greatest),
    "ReduceMin": lambda p, x, axes: reduced(p, x, axes, least),
    "ReduceMean": _mean,
    "ReduceL1": l1_norm,
    "ReduceL2": l2_norm,
    "ReduceSumSquare": sum_of_squares,
    "ReduceLogSum": lambda p, x, axes: p.map(log, reduced(p, _real(p, x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
_OF_BOOLEANS = "ReduceMax", "ReduceMin"


@lowers(*_OF_BOOLEANS, types=ANY)
@lowers(*(name for name in _REDUCTIONS if name not in _OF_BOOLEANS), types=NUMBERS)
def lower_reduction(
    p: Program,
    x: Tensor,
    given: Tensor | None = None,
    *,
    node: ir.Node,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    reduction, named = _REDUCTIONS[node.op_type], axes if given is None else p.integers(given)
    fixed = [axis for axis in named if isinstance(axis, int)]
    if len(fixed) == len(named):
        chosen = reduced_axes(fixed, x.rank, noop_with_empty_axes)
        flags: list[Dim] = [int(axis in chosen) for axis in range(x.rank)]
        result, count = reduction(p, x, chosen), len(chosen)
    else:
        flags = axis_flags(p, named, x.rank)
        result, count = reduction(p, _flagged_last(p, x, flags), [1]), len(named)
    kept = _only(x.shape, [1 - flag for flag in flags])
    shape = kept if keepdims else without_flagged(x.shape, flags, count)
    return p.reshape(cast(p, result, x.dtype), shape)


def _only(shape: Shape, flags: Sequence[Dim]) -> list[Dim]:
    """The flagged sizes, and 1 for the others."""
    return [sizes.select(flag, size, 1) for flag, size in zip(flags, shape)]


def _flagged_last(p: Program, x: Tensor, flags: Sequence[Dim]) -> Tensor:
    """A matrix whose rows run over the flagged axes."""
    view = p.view(x)
    kept = _only(x.shape, [1 - flag for flag in flags])
    folded = _only(x.shape, flags)
    moved = view.restrided([*kept, *folded], view.strides * 2)
    return p.reshape(moved, [math.prod(kept), math.prod(folded)])


@lowers("GlobalAveragePool", "GlobalMaxPool", types=FLOATS)
def global_pool(p: Program, x: Tensor, *, node: ir.Node) -> Tensor:
    if x.rank < 2:
        raise ValueError("its input has no channels")
    reduction = _REDUCTIONS["ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"]
    return cast(p, reduction(p, x, range(2, x.rank)), x.dtype)


def _running(
    p: Program,
    x: Tensor,
    shape: Shape,
    combine: Combine,
    neutral: float,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    """Along the middle one of the three axes in `shape`."""
    outer, length, inner = shape
    result, count = p.new(x.shape, computed_in(x.dtype)), per_task(length * inner)
    p.launch(
        folds.running,
        p.packed(x),
        result,
        shape,
        count,
        tasks=sizes.ceil_div(outer, count) * sizes.ceil_div(inner, TASK_COLUMNS),
        work=8 * x.size,
        scratch=TASK_COLUMNS * result.dtype.itemsize,
        combine=combine,
        neutral=neutral,
        lanes=1 if inner == 1 else p.target.lanes,
        is_exclusive=bool(exclusive),
        is_reversed=bool(reverse),
    )
    return cast(p, result, x.dtype)


@lowers("CumSum", "CumProd", types=NUMBERS)
def cumulative(
    p: Program, x: Tensor, axis: Tensor, *, node: ir.Node, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    flags = axis_flags(p, p.integers(p.reshape(axis, ())), x.rank)
    before = [sum(flags[position + 1 :]) for position in range(x.rank)]
    after = [sum(flags[:position]) for position in range(x.rank)]
    shape = tuple(math.prod(_only(x.shape, run)) for run in (before, flags, after))
    combine = plus if node.op_type == "CumSum" else times
    return _running(p, x, shape, combine, folds.identity(combine, x.dtype), exclusive, reverse)


def _log_add_exp(a: Value, b: Value) -> Value:
    # Equal infinities have no difference.
    return greatest(a, b) + log1p(exp(where(a == b, 0, -abs(a - b))))


@lowers("LogCumSumExp", types=FLOATS)
def log_cum_sum_exp(p: Program, x: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    return _running(p, x, grouped(x.shape, axis, axis + 1), _log_add_exp, -math.inf)
