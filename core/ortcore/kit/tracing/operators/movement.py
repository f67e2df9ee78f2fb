"""Operators that rearrange or generate elements. Most only change a view, and launch nothing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.contract.types import Array
from ortcore.graph.nodes import input_at
from ortcore.kit.operands import along, as_scalar, integers
from ortcore.kit.operator_rules import range_terms
from ortcore.kit.shapes import broadcast_shape, checked_axis
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.table import register, traced_kernels
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.view_kernels import view_kernels
from ortcore.kit.views import NeedsCopy, View


def _on_views(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def operator(trace: Trace, x: Tensor, *operands: Array, **attributes: Any) -> Any:
        try:
            return function(trace.view(x), *operands, **attributes)
        except NeedsCopy:
            return function(trace.packed(x), *operands, **attributes)

    return operator


for _kernel in view_kernels:
    traced_kernels.add(dataclasses.replace(_kernel, function=_on_views(_kernel.function)))


@register("Identity")
def identity(trace: Trace, x: Tensor) -> Tensor:
    return x


def _why_not_inference(node: ir.Node) -> str | None:
    mode = input_at(node, 2)
    if mode is not None and (mode.const_value is None or mode.const_value.numpy().any()):
        return "Dropout may be in training mode"
    return None


@register("Dropout", since=10, check=_why_not_inference)
def dropout(
    trace: Trace,
    x: Tensor,
    *unused: Tensor | None,
    ratio: float = 0.5,
    seed: int = 0,
    n_outputs: int,
) -> tuple[Tensor, ...]:
    return (x, filled(trace, x.shape, np.array(True))) if n_outputs > 1 else (x,)


@register("Expand")
def expand(trace: Trace, x: Tensor, shape: Array) -> Tensor:
    return trace.view(x).broadcast_to(broadcast_shape(x.shape, integers(shape)))


@register("Tile", since=6)
def tile(trace: Trace, x: Tensor, repeats: Array) -> Tensor:
    counts = integers(repeats)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise Declined(f"repeats {counts} must give a count for each of {x.ndim} axes")
    spaced = trace.reshaped(x, *(n for size in x.shape for n in (1, size)))
    repeated = spaced.broadcast_to(tuple(n for pair in zip(counts, x.shape) for n in pair))
    return trace.reshaped(repeated, *(count * size for count, size in zip(counts, x.shape)))


@register("Concat", since=4)
def concat(trace: Trace, *inputs: Tensor, axis: int) -> Tensor:
    check_same_type(*inputs)
    # Exported models pass empty placeholders of any shape, which ONNX Runtime skips.
    past, inputs = inputs[0], tuple(x for x in inputs if x.size) or inputs
    first = inputs[0]
    axis = checked_axis(axis, first.ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}) > 1:
        raise Declined(f"shapes {[x.shape for x in inputs]} differ in more than axis {axis}")
    length = sum(x.shape[axis] for x in inputs)
    shape = *first.shape[:axis], length, *first.shape[axis + 1 :]
    out, has_past = trace.continued(past, shape, axis)
    start = 0
    for x in inputs:
        if x is not past or not has_past:
            trace.write(out[along(axis, slice(start, start + x.shape[axis]))], x)
        start += x.shape[axis]
    return out


def filled(trace: Trace, shape: tuple[int, ...], value: Array) -> View:
    """One element, repeated by strides of 0."""
    if min(shape, default=0) < 0:
        raise Declined(f"shape {list(shape)} has a negative size")
    return trace.copy(value.reshape(())).broadcast_to(shape)


@register("ConstantOfShape")
def constant_of_shape(trace: Trace, shape: Array, *, value: Array | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else as_scalar(value, "value")
    return filled(trace, tuple(integers(shape)), fill)


@register("Range")
def range_(
    trace: Trace, start: Array, limit: Array, delta: Array, *, stash_type: int = 1
) -> Tensor:
    _, _, count = range_terms(start, limit, delta)
    return trace.arange(start.reshape(()), delta.reshape(()), count)
