"""Softmax and LogSoftmax."""

import math
from typing import Any

import onnx_ir as ir

from ortcore_native.functions import exp_of_nonpositive
from ortcore_native.kernels import softmax as kernels
from ortcore_native.kernels.folds import LANES, greatest, short_lanes
from ortcore_native.language import Value, computed_in
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sources import per_task
from ortcore_native.lowering.table import FLOATS, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.arithmetic import divide
from ortcore_native.operators.reductions import reduced, widened

_SHORT_ROW = 40


def softmax(p: Program, x: Tensor, *, is_log: bool = False) -> Tensor:
    """Along the last axis."""
    matrix, result = p.rows(x), p.new(x.shape, x.dtype)
    rows, columns = matrix.shape
    is_short = isinstance(columns, int) and 0 < columns <= _SHORT_ROW
    # Three arrays of a short task's elements fit the first cache.
    count = per_task(columns * 4)
    elements = 3 * (count * columns + LANES) if is_short else 0
    choices: dict[str, Any] = {"short": short_lanes(columns)} if is_short else {}
    p.launch(
        kernels.short_rows if is_short else kernels.long_rows,
        matrix,
        matrix.strides[0],
        result,
        matrix.shape,
        count,
        tasks=sizes.ceil_div(rows, count) * sizes.less(0, columns),
        work=rows * (columns + LANES) * 10,
        scratch=elements * computed_in(x.dtype).itemsize,
        is_log=is_log,
        **choices,
    )
    return result


def _power(x: Value, peak: Value) -> Value:
    return exp_of_nonpositive(x - peak)


def _log_share(x: Value, peak: Value, log_sum: Value) -> Value:
    return x - peak - log_sum


def softmax_along(p: Program, x: Tensor, axis: int, *, is_log: bool = False) -> Tensor:
    """`axis` counts from the front."""
    if math.prod(x.shape[axis + 1 :]) == 1:
        return p.reshape(softmax(p, p.reshape(x, x.shape[: axis + 1]), is_log=is_log), x.shape)
    wide = widened(p, p.view(x))
    peak = reduced(p, wide, [axis], greatest)
    powers = p.view(p.map(_power, wide, peak))
    if not is_log:
        return p.map(divide, powers, reduced(p, powers, [axis]), dtype=x.dtype)
    parts = (p.map(part, powers) for part in (kernels.ones_only, kernels.without_ones))
    log_sum = p.map(kernels.log_of_sum, *(reduced(p, part, [axis]) for part in parts))
    return p.map(_log_share, wide, peak, log_sum, dtype=x.dtype)


def from_axis_on(p: Program, x: Tensor, axis: int) -> Tensor:
    """`x` with `axis` and all those after it as one."""
    axis = x.axis(axis)
    return p.reshape(x, [*x.shape[:axis], math.prod(x.shape[axis:])])


def softmax_of_version(
    p: Program, x: Tensor, axis: int, version: int, *, is_log: bool = False
) -> Tensor:
    if version >= 13:
        return softmax_along(p, x, x.axis(axis), is_log=is_log)
    return p.reshape(softmax(p, from_axis_on(p, x, axis), is_log=is_log), x.shape)


@lowers("Softmax", "LogSoftmax", types=FLOATS)
def lower_softmax(p: Program, x: Tensor, *, axis: int, node: ir.Node, version: int) -> Tensor:
    return softmax_of_version(p, x, axis, version, is_log=node.op_type == "LogSoftmax")
