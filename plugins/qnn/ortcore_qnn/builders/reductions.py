"""Reductions, running sums and rankings."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported, element_type, is_read
from ortcore_qnn.builders.matmul import matmul
from ortcore_qnn.builders.table import builder, integers
from ortcore_qnn.interface import FLOAT16_MAX, LARGEST_RESULT
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, INT, Operand, constant

_MAX_RANKED = 16
_LONGEST_FLOAT_SUM = 1024


@builder("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
@builder("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduction(
    net: Net,
    x: Operand,
    given: Operand | None = None,
    *,
    node: ir.Node,
    keepdims: int,
    axes: tuple[int, ...] = (),
    noop_with_empty_axes: int = 0,
) -> Operand:
    chosen = integers(given, "axes", axes) or (() if noop_with_empty_axes else range(x.rank))
    kind, keep = node.op_type.removeprefix("Reduce"), bool(keepdims)
    if kind in ("Mean", "Max", "Min"):
        return a.reduce(net, kind, x, chosen, keep)
    if kind == "LogSumExp":
        top = a.reduce(net, "Max", x, chosen)
        total = a.add(net, a.log_sum_exp(net, a.subtract(net, x, top), chosen), top)
        return a.reduce(net, "Sum", total, chosen, keep)
    if kind == "L2":
        if x.dtype != FLOAT:
            raise Unsupported("QNN has roots only of floats", "type")
        squares, unit = a.scaled_squares(net, x, chosen)
        norm = a.multiply(net, a.square_root(net, a.reduce(net, "Sum", squares, chosen)), unit)
        return a.reduce(net, "Sum", norm, chosen, keep)
    if kind == "L1":
        x = a.elementwise(net, "Abs", x)
    elif kind == "SumSquare":
        x = a.multiply(net, x, x)
    total = a.wrapped(net, a.reduce(net, "Sum", x, chosen, keep), element_type(node.outputs[0]))
    return a.log(net, total) if kind == "LogSum" else total


@builder("ArgMax", "ArgMin")
def arg_extreme(
    net: Net, x: Operand, *, node: ir.Node, axis: int, keepdims: int, select_last_index: int = 0
) -> Operand:
    axis = x.axis(axis)
    last = x.shape[axis] - 1
    _require_rankable(net, x)
    x = a.cast(net, x, FLOAT)
    if select_last_index:
        x = a.sliced(net, x, {axis: range(last, -1, -1)})
    y = a.arg_extreme(net, node.op_type.capitalize(), x, axis)
    if select_last_index:
        y = a.elementwise(net, "Subtract", last, y)
    return y if keepdims else net.reshape(y, y.shape[:axis] + y.shape[axis + 1 :])


@builder("TopK")
def top_k(
    net: Net,
    x: Operand,
    given: Operand | None = None,
    *,
    node: ir.Node,
    axis: int,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> list[Operand]:
    (k,), axis = integers(given, "k", [k]), x.axis(axis)
    _require_rankable(net, x)
    shape = a.resized(x.shape, axis, k)
    results, order = [(shape, None), (shape, INT)], a.axis_last(x, axis)
    values, indices = net.op_with_results("TopK", [x], results, order, k=k, largest=bool(largest))
    if is_read(node.outputs[1]):
        indices = _ranked(net, a.cast(net, x, FLOAT), axis, k, bool(largest))
    return [values, indices]


def _ranked(net: Net, x: Operand, axis: int, count: int, largest: bool) -> Operand:
    """Indices one at a time, because the library's TopK does not put the first of a tie first."""
    if count > _MAX_RANKED:
        raise Unsupported(f"QNN orders ties its own way, so only {_MAX_RANKED} indices are ranked")
    net.require(x, -LARGEST_RESULT, LARGEST_RESULT, "ranks values that overflow float16")
    kind, taken = ("Argmax", a.LOWEST) if largest else ("Argmin", constant(FLOAT16_MAX))
    found = []
    for _ in range(count):
        found.append(a.arg_extreme(net, kind, x, axis))
        x = a.select(net, a.compare(net, "Equal", found[-1], a.positions(net, x, axis)), taken, x)
    return a.concat(net, found, axis)


def _require_rankable(net: Net, x: Operand) -> None:
    if x.dtype == INT:
        net.require(x, -a.EXACT_IN_FLOAT16, a.EXACT_IN_FLOAT16, "ranks large integers")
    elif x.masked:
        net.require_unmasked(x)


@builder("CumSum")
def cumulative_sum(
    net: Net, x: Operand, given: Operand, *, exclusive: int, reverse: int
) -> Operand:
    axis = x.axis(net.reshape(given, ()).known("the axis").item())
    size = x.shape[axis]
    if size == 1:
        return a.multiply(net, x, 0) if exclusive else x
    if x.dtype != INT:
        return _sums_by_matrix(net, x, axis, exclusive, reverse)
    net.require(x, -(a.EXACT_IN_FLOAT32 // size), a.EXACT_IN_FLOAT32 // size, a.OVERFLOWS)
    turned = {axis: range(size)[:: -1 if reverse else 1]}
    x = a.sliced(net, x, turned)
    if exclusive:
        zeros = constant(np.zeros(a.resized(x.shape, axis, 1), x.dtype))
        x = a.concat(net, [zeros, a.sliced(net, x, {axis: range(size - 1)})], axis)
    params: dict[str, Any] = {"axis": x.position(axis), "exclusive": False, "reverse": False}
    return a.sliced(net, net.op("CumulativeSum", [x], x.shape, x.order, **params), turned)


def _sums_by_matrix(net: Net, x: Operand, axis: int, exclusive: int, reverse: int) -> Operand:
    """The library's running sum is kept in float16, so that adding ones stops at 4096."""
    if (size := x.shape[axis]) > _LONGEST_FLOAT_SUM:
        raise Unsupported(f"QNN sums at most {_LONGEST_FLOAT_SUM} floats in a row exactly", "shape")
    counted = np.tri(size, k=-1 if exclusive else 0, dtype=FLOAT)
    rows = x.transposed(*(order := a.axis_last(x, axis)))
    sums = matmul(net, net.reshape(rows, (-1, size)), constant(counted if reverse else counted.T))
    return net.reshape(sums, rows.shape).transposed(*map(order.index, range(x.rank)))
