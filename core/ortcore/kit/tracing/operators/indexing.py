"""Operators that read at given indices. The kernels check those that the host does not know."""

from collections.abc import Sequence

import numpy as np

from ortcore.contract.errors import Declined
from ortcore.kit.operands import along, check_indices
from ortcore.kit.shapes import checked_axis
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.table import register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Ints


def _check_known(indices: Tensor, limits: Sequence[int]) -> None:
    if isinstance(indices, np.ndarray):
        for column, limit in zip(indices.reshape(-1, len(limits)).T, limits):
            check_indices(column, limit)


def _gather(
    trace: Trace, x: Tensor, indices: Tensor, axis: int, depth: int, shape: Ints, batched: bool
) -> Tensor:
    out = trace.empty(shape, x.dtype)
    if indices.size and not out.size and not isinstance(indices, np.ndarray):
        raise Declined("the kernel cannot check these indices")
    _check_known(indices, x.shape[axis : axis + depth])
    if out.size:
        trace.gather(out, x, indices, axis, depth, batched=batched)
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
    _check_known(indices, [x.shape[axis]])
    out = trace.empty(indices.shape, x.dtype)
    if out.size:
        trace.gather_elements(out, trace.view(x), indices, axis)
    return out
