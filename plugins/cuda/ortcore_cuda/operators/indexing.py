"""Operators that read at given indices. The kernels check those that the host does not know."""

import math
from collections.abc import Sequence

import numpy as np

from ortcore.plugin import Declined, checked_axis
from ortcore_cuda.kernels import MAX_RANK, DType, kernel_axes, source
from ortcore_cuda.operators.table import register
from ortcore_cuda.planning.expressions import Tensor
from ortcore_cuda.planning.trace import Trace, pack_width
from ortcore_numpy.arrays import along, check_indices


def _bits(dtype: DType) -> DType:
    """Elements are only moved, so one kernel serves all types of a size."""
    return np.dtype(f"u{dtype.itemsize}")


def _fault(trace: Trace, indices: Tensor, limits: Sequence[int]) -> int:
    """The flag's address, or 0 for indices that can be checked now."""
    if not isinstance(indices, np.ndarray):
        return trace.fault()
    for column, limit in zip(indices.reshape(-1, len(limits)).T, limits):
        check_indices(column, limit)
    return 0


def _gather(
    trace: Trace,
    x: Tensor,
    indices: Tensor,
    axis: int,
    depth: int,
    shape: tuple[int, ...],
    batched: bool,
) -> Tensor:
    limits = x.shape[axis : axis + depth]
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + depth :])
    out = trace.empty(shape, x.dtype)
    if depth > MAX_RANK or (indices.size and not out.size and not isinstance(indices, np.ndarray)):
        raise Declined("the kernel cannot check these indices")
    fault = _fault(trace, indices, limits)
    if out.size:
        data = trace.packed(x)
        width = pack_width(inner, data)
        trace.for_each(
            source("gather", T=_bits(x.dtype), Index=indices.dtype, WIDTH=width),
            out=out,
            data=data,
            indices=trace.packed(indices),
            fault=fault,
            items=out.size // width,
            picks=out.size // (outer * inner),
            inner_items=inner // width,
            batched=batched,
            depth=depth,
            limits=limits,
        )
    return out


@register("Gather")
def gather(trace: Trace, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, np.ndarray) and indices.size == 1:
        check_indices(indices, x.shape[axis])
        at = indices.item() % x.shape[axis]
        return trace.view(x)[along(axis, slice(at, at + 1))].reshape(shape)
    return _gather(trace, x, indices, axis, 1, shape, batched=False)


@register("GatherND")
def gather_nd(trace: Trace, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    is_batch = 0 <= batch_dims < indices.ndim and indices.shape[:batch_dims] == x.shape[:batch_dims]
    if not is_batch or not 1 <= indices.shape[-1] <= x.ndim - batch_dims:
        raise Declined(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    depth = indices.shape[-1]
    shape = (*indices.shape[:-1], *x.shape[batch_dims + depth :])
    return _gather(trace, x, indices, batch_dims, depth, shape, batched=True)


@register("GatherElements")
def gather_elements(trace: Trace, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    sizes = enumerate(zip(indices.shape, x.shape))
    if indices.ndim != x.ndim or any(at != axis and wanted > size for at, (wanted, size) in sizes):
        raise Declined(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    data, out = trace.view(x), trace.empty(indices.shape, x.dtype)
    steps = [0 if at == axis else stride for at, stride in enumerate(data.strides)]
    merged, (strides,) = kernel_axes(indices.shape, steps)
    trace.for_each(
        source("gather_elements", T=_bits(x.dtype), Index=indices.dtype),
        out=out,
        data=data,
        indices=trace.packed(indices),
        fault=_fault(trace, indices, [x.shape[axis]]),
        items=out.size,
        limit=x.shape[axis],
        step=data.strides[axis],
        rank=len(merged),
        sizes=merged,
        strides=strides,
    )
    return out
