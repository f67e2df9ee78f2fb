"""Operators that read a tensor's shape or give its elements another one."""

import math

import numpy as np

from ortcore.plugin import Array, Value, checked_axes, reduced_axes
from ortcore_numpy.arrays import Integers, integers, namespace
from ortcore_numpy.table import register


@register("Identity")
def identity(x: Value) -> Value:
    return x


@register("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@register("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@register("Reshape", since=5)
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = integers(shape)
    if 0 in sizes and not allowzero:
        if 0 in sizes[x.ndim :]:
            raise ValueError(f"shape {sizes} copies a dimension that shape {x.shape} lacks")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes and min(sizes) < -1:
        raise ValueError(f"shape {sizes} has a size below -1")
    return x.reshape(sizes)


@register("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register("Squeeze")
def squeeze(x: Array, given: Array | None = None, *, axes: Integers = ()) -> Array:
    """The axes are an attribute in older versions, and later an input."""
    if given is None and not len(axes):
        return x.squeeze()
    named = integers(axes if given is None else given)
    return x.squeeze(reduced_axes(named, x.ndim, noop_with_empty_axes=True))


@register("Unsqueeze")
def unsqueeze(x: Array, given: Array | None = None, *, axes: Integers = ()) -> Array:
    added = integers(axes if given is None else given)
    sizes = list(x.shape)
    for axis in sorted(checked_axes(added, x.ndim + len(added))):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@register("Transpose")
def transpose(x: Array, *, perm: Integers | None = None) -> Array:
    if perm is None:
        return x.T
    if sorted(perm) != list(range(x.ndim)):
        raise ValueError(f"perm {list(perm)} is not a permutation of {x.ndim} axes")
    return x.transpose(perm)


@register("Expand")
def expand(x: Array, shape: Array) -> Array:
    sizes = np.broadcast_shapes(x.shape, tuple(integers(shape)))
    # A copy, since BLAS cannot read a repeated axis and callers may write to outputs.
    return x if sizes == x.shape else namespace(x).broadcast_to(x, sizes).copy()
