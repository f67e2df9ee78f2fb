"""Operators that read at given indices. The kernels check those that the host does not know."""

import math

import numpy as np

from ortcore.plugin import Declined, Tensor, View, common_factor
from ortcore_cuda.kernels import MAX_RANK, DType, kernel_axes, source
from ortcore_cuda.planning.trace import Trace, pack_width

_MAX_PACK = 16


def _bits(dtype: DType) -> DType:
    """Elements are only moved, so one kernel serves all types of a size."""
    return np.dtype(f"u{dtype.itemsize}")


def _fault(trace: Trace, indices: Tensor) -> int:
    """The flag's address, or 0 for indices that the host has checked."""
    return 0 if isinstance(indices, np.ndarray) else trace.fault()


def gather(
    trace: Trace, out: View, x: Tensor, indices: Tensor, axis: int, depth: int, *, batched: bool
) -> None:
    if depth > MAX_RANK:
        raise Declined("the kernel cannot check these indices")
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + depth :])
    data = trace.packed(x)
    width = common_factor(inner, pack_width(_MAX_PACK, data))
    trace.for_each(
        source("gather", T=_bits(x.dtype), Index=indices.dtype, WIDTH=width),
        out=out,
        data=data,
        indices=trace.packed(indices),
        fault=_fault(trace, indices),
        items=out.size // width,
        picks=out.size // (outer * inner),
        inner_items=inner // width,
        batched=batched,
        depth=depth,
        limits=x.shape[axis : axis + depth],
    )


def gather_elements(trace: Trace, out: View, x: View, indices: Tensor, axis: int) -> None:
    steps = [0 if at == axis else stride for at, stride in enumerate(x.strides)]
    merged, (strides,) = kernel_axes(indices.shape, steps)
    trace.for_each(
        source("gather_elements", T=_bits(x.dtype), Index=indices.dtype),
        out=out,
        data=x,
        indices=trace.packed(indices),
        fault=_fault(trace, indices),
        items=out.size,
        limit=x.shape[axis],
        step=x.strides[axis],
        rank=len(merged),
        sizes=merged,
        strides=strides,
    )
