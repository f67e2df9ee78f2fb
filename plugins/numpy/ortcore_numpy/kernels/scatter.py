"""Operators that write updates into a copy of a tensor."""

import math

import numpy as np

from ortcore.plugin import Array, check_choice, checked_axis
from ortcore_numpy.arrays import check_same_type, namespace, widened
from ortcore_numpy.kernels.indexing import element_coordinates, tuple_offsets
from ortcore_numpy.table import register

_UFUNCS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_FIRST_VERSION = {"none": 1, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}


def _scatter(table: Array, rows: Array, updates: Array, reduction: str, version: int) -> Array:
    """A copy of a matrix, with each row of `updates` combined into the row that `rows` names."""
    check_choice("reduction", reduction, *[r for r, v in _FIRST_VERSION.items() if v <= version])
    check_same_type(table, updates)
    if reduction == "none":
        y = table.copy()
        y[rows] = updates
        return y
    if reduction == "mean":
        return _mean(table, rows, updates).astype(table.dtype, copy=False)
    y = _combined(_UFUNCS[reduction], widened(table), rows, widened(updates))
    return y.astype(table.dtype, copy=False)


def _combined(ufunc: str, table: Array, rows: Array, updates: Array) -> Array:
    xp = namespace(table)
    y, width = table.flatten(), table.shape[1]
    # `at` is many times faster on one dimension.
    positions = rows[:, None] * width + xp.arange(width)
    getattr(xp, ufunc).at(y, positions.ravel(), updates.ravel())
    return y.reshape(table.shape)


def _mean(table: Array, rows: Array, updates: Array) -> Array:
    """Of each row and its updates. Integers round down, and no sum overflows."""
    if table.dtype.kind in "bOc":
        raise ValueError(f"the mean of {table.dtype} values is not defined")
    xp = namespace(table)
    wide = {"i": np.int64, "u": np.uint64}.get(table.dtype.kind, np.float64)
    table, updates = table.astype(wide), updates.astype(wide)
    counts = xp.ones((len(table), 1), wide)
    counts = _combined("add", counts, rows, xp.ones((len(rows), 1), wide))
    if wide is np.float64:
        mean = _combined("add", table, rows, updates) / counts
        shares = _combined("add", table / counts, rows, updates / counts[rows])
        return xp.where(xp.isfinite(mean), mean, shares)
    remainders = _combined("add", table % counts, rows, updates % counts[rows])
    return _combined("add", table // counts, rows, updates // counts[rows]) + remainders // counts


@register("Scatter", "ScatterElements")
def scatter_elements(
    x: Array,
    indices: Array,
    updates: Array,
    *,
    axis: int = 0,
    reduction: str = "none",
    version: int = 29,
) -> Array:
    if indices.shape != updates.shape:
        raise ValueError(f"indices have shape {indices.shape} and updates {updates.shape}")
    offsets = namespace(x).zeros(indices.shape, np.int64)
    for size, coordinates in zip(x.shape, element_coordinates(x.shape, indices, axis), strict=True):
        offsets = offsets * size + coordinates
    y = _scatter(x.reshape(-1, 1), offsets.ravel(), updates.reshape(-1, 1), reduction, version)
    return y.reshape(x.shape)


@register("ScatterND")
def scatter_nd(
    x: Array, indices: Array, updates: Array, *, reduction: str = "none", version: int = 29
) -> Array:
    if indices.ndim == 0 or indices.shape[-1] > x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    indexed, trailing = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    if updates.shape != (expected := indices.shape[:-1] + trailing):
        raise ValueError(f"updates must have shape {expected}, not {updates.shape}")
    rows, width = tuple_offsets(indexed, indices).ravel(), math.prod(trailing)
    table = x.reshape(math.prod(indexed), width)
    y = _scatter(table, rows, updates.reshape(len(rows), width), reduction, version)
    return y.reshape(x.shape)


@register("TensorScatter")
def tensor_scatter(
    cache: Array,
    update: Array,
    write_indices: Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Array:
    check_choice("mode", mode, "linear", "circular")
    check_same_type(cache, update)
    xp = namespace(cache)
    axis = checked_axis(axis, cache.ndim)
    if axis == 0:
        raise ValueError("axis cannot be the batch axis")
    batch, capacity = cache.shape[0], cache.shape[axis]
    length = min(update.shape[axis], capacity) if update.ndim == cache.ndim else 0
    if update.shape != (*cache.shape[:axis], length, *cache.shape[axis + 1 :]):
        raise ValueError(f"an update of shape {update.shape} does not fit a cache of {cache.shape}")
    starts = xp.zeros(batch, np.int64) if write_indices is None else write_indices
    if starts.shape != (batch,):
        raise ValueError(f"write_indices has shape {starts.shape} for a batch of {batch}")
    if mode == "linear" and ((starts < 0) | (starts > capacity - length)).any():
        raise IndexError(f"write_indices must lie between 0 and {capacity - length}")
    positions = (starts[:, None] % capacity + xp.arange(length)) % capacity
    y = cache.copy()
    y.swapaxes(1, axis)[xp.arange(batch)[:, None], positions] = update.swapaxes(1, axis)
    return y
