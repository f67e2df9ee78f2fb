"""Operators that only give elements another arrangement. They take a NumPy array or a `View`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.contract.types import Array
from ortcore.kit.operands import Integers, along, integers, optional_integers
from ortcore.kit.registry import KernelRegistry
from ortcore.kit.shapes import axis_slices, checked_axes, checked_axis, reduced_axes

# The last opset that the kit's kernels were written against.
NEWEST_OPSET = 29

view_kernels = KernelRegistry(newest={"": NEWEST_OPSET})
register = view_kernels.register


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


@register("Slice", since=10)
def slice_(
    x: Array,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Array:
    optional = optional_integers(axes), optional_integers(steps)
    slices = axis_slices(x.shape, integers(starts), integers(ends), *optional)
    return x[tuple([slices.get(axis, slice(None)) for axis in range(x.ndim)])]


@register("Slice", until=9)
def slice_1(x: Array, *, starts: Integers, ends: Integers, axes: Integers | None = None) -> Array:
    return slice_(x, starts, ends, axes)


def split_by_sizes(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"cannot split a dimension of {x.shape[axis]} into sizes {list(sizes)}")
    edges = itertools.accumulate(sizes, initial=0)
    return [x[along(axis, slice(start, end))] for start, end in itertools.pairwise(edges)]


@register("Split", since=2)
def split_(
    x: Array,
    sizes: Integers | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Integers = (),
    n_outputs: int,
) -> tuple[Array, ...]:
    axis = checked_axis(axis, x.ndim)
    length = x.shape[axis]
    if sizes is not None and num_outputs is not None:
        raise ValueError("give either split or num_outputs, not both")
    parts = integers(split if sizes is None else sizes)
    if num_outputs is not None:
        if num_outputs != n_outputs:
            raise ValueError(f"num_outputs is {num_outputs}, but the node has {n_outputs} outputs")
        chunk = -(-length // num_outputs)
        parts = [min(chunk, max(length - i * chunk, 0)) for i in range(num_outputs)]
    elif not parts:
        parts = [length // n_outputs] * n_outputs
    if len(parts) != n_outputs:
        raise ValueError(f"{len(parts)} parts do not match the node's {n_outputs} outputs")
    return tuple(split_by_sizes(x, parts, axis))
