"""TopK and Unique."""

import math

import numpy as np

from ortcore.plugin import Array, checked_axis
from ortcore_numpy.arrays import namespace, scalar, widened
from ortcore_numpy.table import register

# Selecting before sorting pays once a row is this many times longer than the result.
_SELECT_FIRST_RATIO = 16


def _smallest(keys: Array, k: int) -> Array:
    """Where the k smallest keys of the last axis are, in order. Ties go by position, NaN last."""
    xp = namespace(keys)
    if keys.size and 0 < k * _SELECT_FIRST_RATIO <= keys.shape[-1]:
        bound = xp.partition(keys, k - 1)[..., k - 1 : k]
        if (bound == bound).all():
            found = _positions_within(keys, bound, k)
            order = xp.take_along_axis(keys, found, -1).argsort(kind="stable")
            return xp.take_along_axis(found, order, -1)
    return keys.argsort(kind="stable")[..., :k]


def _positions_within(keys: Array, bound: Array, k: int) -> Array:
    """The positions of the keys below each row's bound, and of enough equal ones to make k."""
    xp = namespace(keys)
    chosen = keys <= bound
    if xp.count_nonzero(chosen) > k * bound.size:
        below, ties = keys < bound, keys == bound
        chosen = below | (ties & (ties.cumsum(-1) <= k - below.sum(-1, keepdims=True)))
    return (xp.flatnonzero(chosen) % keys.shape[-1]).reshape(*keys.shape[:-1], k)


@register("TopK")
def top_k(
    x: Array,
    given: Array | None = None,
    *,
    axis: int = -1,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Array, Array]:
    k = k if given is None else scalar(given, "K")
    axis = checked_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, but the axis has {x.shape[axis]} elements")
    keys = widened(x).swapaxes(axis, -1)
    if largest:
        # The complement reverses the order of integers and, unlike negation, cannot overflow.
        keys = -keys if keys.dtype.kind == "f" else ~keys
    indices = _smallest(keys, k).swapaxes(axis, -1).astype(np.int64, order="C")
    return namespace(x).take_along_axis(x, indices, axis), indices


def _slice_ranks(x: Array, axis: int) -> Array:
    """A number for each slice along `axis`, equal and ordered as the slices are."""
    xp = namespace(x)
    width = math.prod(x.shape[:axis] + x.shape[axis + 1 :])
    if width == 0:
        return xp.zeros(x.shape[axis], np.int64)
    ranks = xp.unique(xp.moveaxis(x, axis, 0).ravel(), return_inverse=True)[1]
    return xp.unique(ranks.reshape(-1, width), return_inverse=True, axis=0)[1].ravel()


@register("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    xp = namespace(x)
    if axis is None:
        x, axis = x.ravel(), 0
    axis = checked_axis(axis, x.ndim)
    keys = widened(x) if x.ndim == 1 else _slice_ranks(widened(x), axis)
    _, first, inverse, counts = xp.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    if not sorted:
        order = first.argsort()
        first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
    return x.take(first, axis), *(y.astype(np.int64) for y in (first, inverse, counts))
