"""Reductions over axes, and softmax."""

import functools
import math
from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, View, checked_axis, reduced_axes
from ortcore_cuda.kernels import WARP, DType, Ints, is_float, kernel_axes, source, wide
from ortcore_cuda.operators.elementwise import converted
from ortcore_cuda.operators.table import FLOATS, NUMBERS, register
from ortcore_cuda.planning import trace as tracing
from ortcore_cuda.planning.expressions import Tensor
from ortcore_cuda.planning.trace import Trace, blocks_for, threads_for_row
from ortcore_numpy.arrays import integers

Reduction: TypeAlias = Callable[[Trace, Tensor, Ints], Tensor]

# With fewer blocks than this a large GPU idles, so long reductions are cut into parts.
_BUSY_BLOCKS = 512
_MIN_PART = 8192


def reduce(
    trace: Trace,
    x: Tensor,
    axes: Ints,
    combine: str,
    *,
    is_mean: bool = False,
    dtype: DType | None = None,
) -> View:
    """`axes` reduced to size 1 by Sum, Product, Max or Min."""
    x = trace.view(x)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    out = trace.empty(shape, x.dtype if dtype is None else dtype)
    length = math.prod(x.shape[axis] for axis in axes)
    parts = min(_BUSY_BLOCKS // max(out.size, 1), length // _MIN_PART)
    if parts > 1:
        partial = trace.empty((out.size, parts), _total_type(x.dtype))
        _launch(trace, partial, x, axes, combine, parts, 1)
        x, axes = partial, (1,)
    _launch(trace, out, x, axes, combine, 1, length if is_mean else 1)
    return out


def _total_type(dtype: DType) -> DType:
    return wide(dtype) if is_float(dtype) else np.dtype("u8" if dtype.kind == "u" else "i8")


def _identity(combine: str, dtype: DType) -> str:
    if combine in ("Sum", "Product"):
        return str(int(combine == "Product"))
    if is_float(dtype):
        return "-infinity()" if combine == "Max" else "infinity()"
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return f"Total({(low if combine == 'Max' else high) % 2**64}ull)"


def _walk(x: View, axes: Collection[int]) -> tuple[list[int], list[int]]:
    sizes, (strides,) = kernel_axes([x.shape[a] for a in axes], [x.strides[a] for a in axes])
    return sizes, strides


def _launch(
    trace: Trace, out: View, x: View, axes: Ints, combine: str, parts: int, divisor: int
) -> None:
    kept_sizes, kept_strides = _walk(x, [axis for axis in range(x.ndim) if axis not in axes])
    sizes, strides = _walk(x, sorted(axes, key=lambda axis: -abs(x.strides[axis])))
    length = math.prod(sizes)
    # A thread for each result reads in step with its neighbours only if those lie side by side.
    has_many_columns = abs(strides[0]) != 1 and out.size >= _BUSY_BLOCKS * WARP
    cooperative = length >= WARP and not has_many_columns
    kernel = source(
        "reduce",
        T=x.dtype,
        Out=out.dtype,
        Total=_total_type(x.dtype),
        Combine=combine,
        IDENTITY=_identity(combine, x.dtype),
        COOPERATIVE=cooperative,
    )
    trace.launch(
        kernel,
        out.size if cooperative else blocks_for(out.size),
        threads_for_row(length // (4 * parts)) if cooperative else tracing.BLOCK_THREADS,
        out=out,
        x=x,
        results=out.size,
        parts=parts,
        length=length,
        divisor=divisor,
        kept_rank=len(kept_sizes),
        kept_sizes=kept_sizes,
        kept_strides=kept_strides,
        rank=len(sizes),
        sizes=sizes,
        strides=strides,
    )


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
        y = converted(trace, reduction(trace, x, chosen), x.dtype)
        return y if keepdims else trace.view(y).squeeze(chosen)


def _sum_of(term: str, finish: str, trace: Trace, x: Tensor, axes: Ints) -> Tensor:
    terms = trace.apply(term, x, dtype=wide(x.dtype))
    return trace.apply(finish, reduce(trace, terms, axes, "Sum"), dtype=x.dtype)


def _log_sum_exp(trace: Trace, x: Tensor, axes: Ints) -> Tensor:
    peak = reduce(trace, x, axes, "Max", dtype=wide(x.dtype))
    shift = trace.view(trace.apply("fabs({0}) < infinity() ? {0} : W(0)", peak))
    total = reduce(trace, trace.apply("exp({1} - {0})", shift, x), axes, "Sum")
    return trace.apply("log({0}) + {1}", total, shift, dtype=x.dtype)


for _op_type, _combine in {"Sum": "Sum", "Prod": "Product", "Max": "Max", "Min": "Min"}.items():
    _register(
        f"Reduce{_op_type}",
        functools.partial(reduce, combine=_combine),
        (*NUMBERS, ir.DataType.BOOL),
    )
_register("ReduceMean", functools.partial(reduce, combine="Sum", is_mean=True), FLOATS)
_register("ReduceL1", functools.partial(_sum_of, "{0} < 0 ? W(-{0}) : {0}", "{0}"), NUMBERS)
_register("ReduceSumSquare", functools.partial(_sum_of, "{0} * {0}", "{0}"), NUMBERS)
_register("ReduceL2", functools.partial(_sum_of, "{0} * {0}", "sqrt({0})"), FLOATS)
_register("ReduceLogSum", functools.partial(_sum_of, "{0}", "log({0})"), FLOATS)
_register("ReduceLogSumExp", _log_sum_exp, FLOATS)


def softmax(trace: Trace, x: Tensor, first: int, last: int, *, logarithm: bool = False) -> View:
    """Over the axes from `first` to `last`, taken as one."""
    width, inner = math.prod(x.shape[first : last + 1]), math.prod(x.shape[last + 1 :])
    out = trace.empty(x.shape, x.dtype)
    if out.size:
        kernel = source("softmax", T=x.dtype, LOGARITHM=logarithm)
        rows, threads = out.size // width, threads_for_row(width // 2)
        x = trace.packed(x)
        trace.launch(kernel, rows, threads, out=out, x=x, rows=rows, width=width, inner=inner)
    return out


@register("Softmax", "LogSoftmax", types=FLOATS)
def softmax_operator(trace: Trace, x: Tensor, *, axis: int, node: ir.Node, version: int) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    last = axis if version >= 13 else x.ndim - 1
    return softmax(trace, x, axis, last, logarithm=node.op_type == "LogSoftmax")
