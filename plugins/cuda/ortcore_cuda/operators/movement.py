"""Operators that rearrange or generate elements. Most only change a view, and launch nothing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Declined, NeedsCopy, View, checked_axis, input_at
from ortcore_cuda.operators.elementwise import check_same_type
from ortcore_cuda.operators.table import kernels, register
from ortcore_cuda.planning.expressions import Tensor
from ortcore_cuda.planning.trace import Trace
from ortcore_numpy.arrays import along, as_scalar, integers
from ortcore_numpy.kernels import kernels as numpy_kernels
from ortcore_numpy.kernels.generators import range_terms

# The NumPy plugin's kernels for these use only methods that a view has too.
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split")


def _on_views(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def operator(trace: Trace, x: Tensor, *operands: Array, **attributes: Any) -> Any:
        try:
            return function(trace.view(x), *operands, **attributes)
        except NeedsCopy:
            return function(trace.packed(x), *operands, **attributes)

    return operator


for _kernel in numpy_kernels:
    if not _kernel.domain and _kernel.op_type in _VIEWS:
        kernels.add(dataclasses.replace(_kernel, function=_on_views(_kernel.function)))
    elif not _kernel.domain and _kernel.op_type in ("Shape", "Size"):
        kernels.add(_kernel)  # They always run on the host.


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
    return trace.view(x).broadcast_to(np.broadcast_shapes(x.shape, tuple(integers(shape))))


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
    inputs = tuple(x for x in inputs if x.size) or inputs
    first = inputs[0]
    axis = checked_axis(axis, first.ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}) > 1:
        raise Declined(f"shapes {[x.shape for x in inputs]} differ in more than axis {axis}")
    length = sum(x.shape[axis] for x in inputs)
    out = trace.empty((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)
    start = 0
    for x in inputs:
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
    return arange(trace, start.reshape(()), delta.reshape(()), count)


def arange(trace: Trace, start: Array, step: Array, count: int) -> View:
    out = trace.empty((count,), start.dtype)
    # The kernel's item is the index only if no other expression is fused in, so it is written now.
    terms = trace.apply("{0} + W(item * WIDTH + lane) * {1}", start, step)
    trace.write(out, dataclasses.replace(terms, shape=out.shape))
    return out


def padded(trace: Trace, x: Tensor, widths: list[tuple[int, int]], channels_last: bool) -> View:
    """`x` with zeros before and after each axis."""
    shape = [before + size + after for size, (before, after) in zip(x.shape, widths)]
    out = trace.empty(shape, x.dtype, channels_last=channels_last)
    trace.write(out, np.zeros((), x.dtype))
    trace.write(out[tuple(slice(b, b + size) for size, (b, _) in zip(x.shape, widths))], x)
    return out
