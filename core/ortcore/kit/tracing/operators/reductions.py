"""Reductions over axes, and softmax."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import onnx_ir as ir

from ortcore.contract.types import Array
from ortcore.kit.operands import integers
from ortcore.kit.shapes import checked_axis, reduced_axes
from ortcore.kit.tracing.expressions import Tensor, wide
from ortcore.kit.tracing.operators.table import FLOATS, NUMBERS, register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Ints

Reduction: TypeAlias = Callable[[Trace, Tensor, Ints], Tensor]


def _plain(trace: Trace, x: Tensor, axes: Ints, **how: Any) -> Tensor:
    return trace.reduce(x, axes, **how)


def _register(op_type: str, reduction: Reduction, types: Collection[ir.DataType]) -> None:
    """The axes are an attribute in older versions, and later an input."""

    @register(op_type, types=types)
    def operator(
        trace: Trace,
        x: Tensor,
        given: Array | None = None,
        *,
        axes: Ints = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        named = axes if given is None else integers(given)
        chosen = reduced_axes(named, x.ndim, noop_with_empty_axes)
        y = trace.converted(reduction(trace, x, chosen), x.dtype)
        return y if keepdims else trace.view(y).squeeze(chosen)


def _sum_of(term: str, finish: str, trace: Trace, x: Tensor, axes: Ints) -> Tensor:
    terms = trace.apply(term, x, dtype=wide(x.dtype))
    return trace.apply(finish, trace.reduce(terms, axes, "Sum"), dtype=x.dtype)


def _log_sum_exp(trace: Trace, x: Tensor, axes: Ints) -> Tensor:
    peak = trace.reduce(x, axes, "Max", dtype=wide(x.dtype))
    shift = trace.view(trace.apply("pick(fabs({0}) < infinity(), {0}, W(0))", peak))
    total = trace.reduce(trace.apply("exp({1} - {0})", shift, x), axes, "Sum")
    return trace.apply("log({0}) + {1}", total, shift, dtype=x.dtype)


for _op_type, _combine in {"Sum": "Sum", "Prod": "Product", "Max": "Max", "Min": "Min"}.items():
    _register(
        f"Reduce{_op_type}",
        functools.partial(_plain, combine=_combine),
        (*NUMBERS, ir.DataType.BOOL),
    )
_register("ReduceMean", functools.partial(_plain, combine="Sum", is_mean=True), FLOATS)
_register("ReduceL1", functools.partial(_sum_of, "pick({0} < 0, W(-{0}), {0})", "{0}"), NUMBERS)
_register("ReduceSumSquare", functools.partial(_sum_of, "{0} * {0}", "{0}"), NUMBERS)
_register("ReduceL2", functools.partial(_sum_of, "{0} * {0}", "sqrt({0})"), FLOATS)
_register("ReduceLogSum", functools.partial(_sum_of, "{0}", "log({0})"), FLOATS)
_register("ReduceLogSumExp", _log_sum_exp, FLOATS)


@register("Softmax", "LogSoftmax", types=FLOATS)
def softmax_operator(trace: Trace, x: Tensor, *, axis: int, node: ir.Node, version: int) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    last = axis if version >= 13 else x.ndim - 1
    return trace.softmax(x, axis, last, logarithm=node.op_type == "LogSoftmax")
