"""Reductions, running sums and rankings."""

import onnx_ir as ir

from ortcore_qnn.builders.table import builder, integers, type_of
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import INT, Operand, Unsupported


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
    if not x.size:
        raise Unsupported("QNN has no empty tensors", "shape")
    kind, keep = node.op_type.removeprefix("Reduce"), bool(keepdims)
    if kind in ("Mean", "Max", "Min"):
        return a.reduce(net, kind, x, chosen, keep)
    if kind == "LogSumExp":
        top = a.reduce(net, "Max", x, chosen)
        terms = a.elementwise(net, "Exp", a.subtract(net, x, top))
        total = a.add(net, a.log(net, a.reduce(net, "Sum", terms, chosen)), top)
        return a.reduce(net, "Sum", total, chosen, keep)
    if kind == "L1":
        x = a.elementwise(net, "Abs", x)
    elif kind in ("L2", "SumSquare"):
        x = a.multiply(net, x, x)
    total = a.wrapped(net, a.reduce(net, "Sum", x, chosen, keep), type_of(node.outputs[0]))
    return (
        a.square_root(net, total)
        if kind == "L2"
        else a.log(net, total)
        if kind == "LogSum"
        else total
    )


@builder("ArgMax", "ArgMin")
def arg_extreme(
    net: Net, x: Operand, *, node: ir.Node, axis: int, keepdims: int, select_last_index: int = 0
) -> Operand:
    axis = x.axis(axis)
    last = x.shape[axis] - 1
    _require_rankable(net, x)
    if select_last_index:
        x = a.sliced(net, x, {axis: range(last, -1, -1)})
    kind, shape = node.op_type.capitalize(), a.resized(x.shape, axis, 1)
    y = net.op(kind, [x], shape, x.order, INT, axis=x.position(axis), keep_dims=True)
    if select_last_index:
        y = a.elementwise(net, "Subtract", last, y)
    return y if keepdims else net.reshape(y, shape[:axis] + shape[axis + 1 :])


@builder("TopK")
def top_k(
    net: Net,
    x: Operand,
    given: Operand | None = None,
    *,
    axis: int,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> list[Operand]:
    (k,) = integers(given, "k", [k])
    _require_rankable(net, x)
    shape = a.resized(x.shape, x.axis(axis), k)
    results = [(shape, None), (shape, INT)]
    return net.op_with_results(
        "TopK", [x], results, a.axis_last(x, axis), k=k, largest=bool(largest)
    )


def _require_rankable(net: Net, x: Operand) -> None:
    if x.dtype == INT:
        net.require(x, -a.EXACT_IN_FLOAT16, a.EXACT_IN_FLOAT16, "ranks large integers")
    elif x.masked:
        net.require_unmasked(x)


@builder("CumSum")
def cumulative_sum(
    net: Net, x: Operand, given: Operand, *, exclusive: int, reverse: int
) -> Operand:
    (axis,) = integers(given, "the axis")
    if x.dtype == INT:
        largest = a.EXACT_IN_FLOAT32 // x.shape[x.axis(axis)]
        net.require(x, -largest, largest, a.OVERFLOWS)
    params = {"axis": x.position(axis), "exclusive": bool(exclusive), "reverse": bool(reverse)}
    return a.unary(net, "CumulativeSum", x, **params)
