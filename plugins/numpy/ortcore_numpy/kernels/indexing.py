"""Operators that read elements at given indices, or find the indices of elements."""

import math

import numpy as np

from ortcore.plugin import Array, along, check_indices, checked_axis
from ortcore_numpy.arrays import from_front, namespace, scalar, widened
from ortcore_numpy.table import register


@register("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = checked_axis(axis, x.ndim)
    check_indices(indices, x.shape[axis])
    # `take` is the faster, but first copies the whole of a tensor that is not contiguous.
    return x.take(indices, axis) if x.flags.c_contiguous else x[along(axis, indices)]


def element_coordinates(shape: tuple[int, ...], indices: Array, axis: int) -> list[Array]:
    """For each axis of `shape`, the coordinates that GatherElements and its inverse address."""
    axis = checked_axis(axis, len(shape))
    if indices.ndim != len(shape) or any(
        indices.shape[other] > size for other, size in enumerate(shape) if other != axis
    ):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {shape}")
    xp = namespace(indices)
    coordinates = list(xp.ix_(*map(xp.arange, indices.shape)))
    coordinates[axis] = from_front(indices, shape[axis])
    return coordinates


def tuple_offsets(shape: tuple[int, ...], indices: Array) -> Array:
    """The row-major position in `shape` of each index tuple along the last axis of `indices`."""
    offsets = namespace(indices).zeros(indices.shape[:-1], np.int64)
    for axis, size in enumerate(shape):
        offsets = offsets * size + from_front(indices[..., axis], size)
    return offsets


@register("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[tuple(element_coordinates(x.shape, indices, axis))]


@register("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if not 0 <= batch_dims < min(x.ndim, indices.ndim):
        raise ValueError(f"batch_dims {batch_dims} must be below both inputs' ranks")
    batch, end = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    if indices.shape[:batch_dims] != batch or end > x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    indexed = x.shape[batch_dims:end]
    starts = namespace(x).arange(math.prod(batch)) * math.prod(indexed)
    starts = starts.reshape((*batch, *[1] * (indices.ndim - 1 - batch_dims)))
    slices = x.reshape(math.prod(x.shape[:end]), *x.shape[end:])
    return slices[starts + tuple_offsets(indexed, indices), ...]


@register("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise ValueError(f"the condition must have rank 1, not {condition.ndim}")
    (chosen,) = condition.nonzero()
    return gather(x.ravel(), chosen) if axis is None else gather(x, chosen, axis=axis)


@register("NonZero")
def non_zero(x: Array) -> Array:
    is_set = x != "" if x.dtype == object else widened(x) != 0
    if x.ndim == 0:
        return np.empty((0, int(is_set)), np.int64)
    return namespace(x).stack(is_set.nonzero()).astype(np.int64, copy=False)


@register("OneHot")
def one_hot(
    indices: Array, depth: Array, values: Array, *, axis: int = -1, version: int = 28
) -> Array:
    xp = namespace(indices)
    count = int(scalar(depth, "depth"))
    if count < 1:
        raise ValueError(f"depth must be positive, not {count}")
    if values.shape != (2,):
        raise ValueError(f"values must be [off, on], but has shape {values.shape}")
    axis = checked_axis(axis, indices.ndim + 1)
    chosen = xp.expand_dims(indices.astype(np.int64), axis)
    if version >= 11 and indices.dtype.kind != "u":
        chosen = chosen + count * (chosen < 0)
    classes = xp.arange(count).reshape(count, *[1] * (indices.ndim - axis))
    return values.take((chosen == classes).astype(np.intp))
