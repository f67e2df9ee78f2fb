"""Reductions over axes, and softmax."""

import math
from collections.abc import Collection

import numpy as np

from ortcore.plugin import Tensor, View, greatest, is_float, wide
from ortcore_cuda.kernels import WARP, DType, Ints, kernel_axes, source
from ortcore_cuda.planning import trace as tracing
from ortcore_cuda.planning.trace import Trace, blocks_for, threads_for_row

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
    parts = int(length // _MIN_PART)
    parts = parts and min(int(_BUSY_BLOCKS // max(out.size, 1)), parts)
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
    # The order of an integer's terms is of no account, so one launch suits all of a plan's lengths.
    typical = length if is_float(x.dtype) else greatest(length)
    # A thread for each result reads in step with its neighbours only if those lie side by side.
    has_many_columns = abs(strides[0]) != 1 and out.size >= _BUSY_BLOCKS * WARP
    cooperative = typical >= WARP and not has_many_columns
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
        threads_for_row(typical // (4 * parts)) if cooperative else tracing.BLOCK_THREADS,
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
