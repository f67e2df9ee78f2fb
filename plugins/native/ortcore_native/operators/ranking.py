"""ArgMax, ArgMin, Hardmax and TopK."""

from typing import Any

import onnx_ir as ir

from ortcore_native.kernels import ranking
from ortcore_native.kernels.folds import TASK_COLUMNS, short_lanes
from ortcore_native.language import BOOL, I64
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.sources import grouped, per_task
from ortcore_native.lowering.table import FLOATS, NUMBERS, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.casts import cast
from ortcore_native.operators.gathering import counting
from ortcore_native.operators.logic import equal
from ortcore_native.operators.softmax import from_axis_on


def extreme_position(
    p: Program, x: Tensor, axis: int, *, is_greatest: bool = True, is_last: bool = False
) -> Tensor:
    """The first or last position of the extreme along `axis`, which is left with size 1.

    NaN counts as the extreme. Where the axis is empty, the result is undefined.
    """
    outer, length, inner = grouped(x.shape, axis, axis + 1)
    result = p.new((*x.shape[:axis], 1, *x.shape[axis + 1 :]), I64)
    count = per_task(length * inner)
    tasks = sizes.ceil_div(outer, count) * sizes.ceil_div(inner, TASK_COLUMNS)
    choices: dict[str, Any] = {"is_greatest": is_greatest, "is_last": is_last}
    if inner == 1:
        choices["short"] = short_lanes(length)
        rows = p.rows(p.reshape(x, x.shape[: axis + 1]))
        arguments = [rows, rows.strides[0], result, [outer, length]]
    else:
        arguments = [p.packed(x), result, [outer, length, inner]]
    p.launch(
        ranking.extreme_in_rows if inner == 1 else ranking.extreme_in_columns,
        *arguments,
        count,
        tasks=tasks * sizes.less(0, length),
        work=6 * x.size,
        **choices,
    )
    return result


@lowers("ArgMax", "ArgMin", types=NUMBERS)
def lower_extreme_position(
    p: Program, x: Tensor, *, node: ir.Node, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    axis, is_greatest = x.axis(axis), node.op_type == "ArgMax"
    p.require(sizes.less(0, x.shape[axis]), "its axis is empty")
    found = extreme_position(p, x, axis, is_greatest=is_greatest, is_last=bool(select_last_index))
    return found if keepdims else p.reshape(found, x.shape[:axis] + x.shape[axis + 1 :])


@lowers("Hardmax", types=FLOATS)
def hardmax(p: Program, x: Tensor, *, axis: int, version: int) -> Tensor:
    scores, axis = x if version >= 13 else from_axis_on(p, x, axis), x.axis(axis)
    positions = counting(p, scores.shape[axis], scores.rank - axis - 1)
    is_best = p.map(equal, extreme_position(p, scores, axis), positions, dtype=BOOL)
    return p.reshape(cast(p, is_best, x.dtype), x.shape)


@lowers("TopK", types=NUMBERS)
def top_k(
    p: Program,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int,
    k: Dim = 0,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Tensor, ...]:
    (k,) = [k] if given is None else p.integers(given)
    order = list(range(x.rank))
    order[x.axis(axis)], order[-1] = order[-1], order[axis]
    moved = x if x.axis(axis) == x.rank - 1 else p.view(x).transposed(order)
    matrix, count = p.rows(moved), p.natural(k, "k is negative")
    rows, length = matrix.shape
    p.require(sizes.less(count, length + 1), "k is more than its axis holds")
    outputs = [p.new((*moved.shape[:-1], count), dtype) for dtype in (x.dtype, I64)]
    p.launch(
        ranking.top,
        matrix,
        matrix.strides[0],
        outputs,
        [rows, length, count],
        per_task(length),
        tasks=sizes.ceil_div(rows, per_task(length)) * sizes.less(0, count),
        work=rows * (4 * length + 200 * count),
        scratch=count * I64.itemsize,
        is_greatest=bool(largest),
    )
    return tuple(y if moved is x else y.transposed(order) for y in outputs)
