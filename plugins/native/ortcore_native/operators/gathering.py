"""Operators that read elements at given indices, or find the indices of elements."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_native.kernels import indexing, packing
from ortcore_native.language import BOOL, F32, I64, Value
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.sources import grouped, per_task
from ortcore_native.lowering.table import ANY, MOVABLE, lowers
from ortcore_native.lowering.tensors import Known, Tensor, View, packed_strides
from ortcore_native.operators.casts import cast
from ortcore_native.operators.generators import counted
from ortcore_native.operators.reductions import reduced

# What an index costs, counted as elements that are copied.
_INDEX_COST = 4
# Below this, halving a table saves too little to pay for the pass that widens its rows.
_LARGE_TABLE = 2**20


def as_bits(x: View) -> View:
    """So that one kernel moves every type of a size, and changes no NaN."""
    return replace(x, dtype=np.dtype(f"u{x.dtype.itemsize}"))


def counting(p: Program, count: Dim, trailing: int = 0) -> Tensor:
    """0, 1, 2 and so on as int64, before `trailing` axes of size 1."""
    return p.reshape(counted(p, 0, count), [count, *[1] * trailing])


def _take(
    p: Program,
    x: Tensor,
    first: int,
    end: int,
    indices: Tensor,
    listed: Sequence[Dim],
    *,
    is_batched: bool,
) -> Tensor:
    """Index the axes from `first` up to `end` by tuples, which are laid out in the shape `listed`.

    If `is_batched`, each position on the axes before `first` has tuples of its own.
    """
    (batches, _, width), count = grouped(x.shape, first, end), math.prod(listed)
    shape = (batches, *x.shape[first:end], width)
    table = p.view(x).reshaped(shape)
    if table is None or not (width == 1 or table.strides[-1] == 1):
        table = p.packed(x).restrided(shape, packed_strides(shape))
    tuples = p.packed(indices)
    result = p.new((*x.shape[:first], *listed, *x.shape[end:]), x.dtype)
    items = per_task(width + _INDEX_COST)
    p.launch(
        indexing.take_rows,
        as_bits(table),
        tuples,
        as_bits(result),
        list(zip(table.shape, table.strides))[1:-1],
        [table.strides[0], count * (end - first) if is_batched else 0],
        [batches, count, width],
        items,
        tasks=sizes.ceil_div(batches * count, items),
        work=batches * count * (width + _INDEX_COST) * x.dtype.itemsize,
        is_single=width == 1,
    )
    return result


def _narrowed(p: Program, x: Tensor) -> Tensor:
    """A large embedding in 16 bits, if those hold it exactly."""
    table = x.constant
    if table is None or p.is_trial or (x.dtype, x.rank) != (F32, 2) or table.size < _LARGE_TABLE:
        return x
    if (dtype := packing.narrowest(table)) == F32:
        return x
    p.fused["tables of float32 weights held in 16 bits, exactly"] += 1
    flat = p.weights([table], "narrowed", dtype, lambda: packing.narrowed(table, dtype))
    return flat.restrided(x.shape, packed_strides(x.shape))


@lowers("Gather", types=MOVABLE)
def gather(p: Program, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    length = x.shape[axis]
    if indices.size != 1 or not (isinstance(indices, Known) or indices.constant is not None):
        rows = _take(p, _narrowed(p, x), axis, axis + 1, indices, indices.shape, is_batched=False)
        return cast(p, rows, x.dtype)
    (index,) = p.integers(indices)
    position = p.natural(index + length * sizes.less(index, 0), "an index is out of range")
    p.require(sizes.less(position, length), "an index is out of range")
    chosen = p.view(x).sliced(axis, position, 1)
    shape, strides = list(chosen.shape), list(chosen.strides)
    shape[axis : axis + 1], strides[axis : axis + 1] = indices.shape, [0] * indices.rank
    return chosen.restrided(shape, strides)


def tuple_length(indices: Tensor, most: int) -> int:
    """How many axes each tuple of GatherND or ScatterND indexes."""
    if not indices.rank:
        raise ValueError("its indices are a scalar")
    length = indices.shape[-1]
    if not isinstance(length, int):
        raise Unsupported("the length of its index tuples is not known", "shape")
    if length > most:
        raise ValueError("its index tuples are longer than the data's rank")
    return length


@lowers("GatherND", types=ANY)
def gather_nd(p: Program, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ValueError(f"batch_dims {batch_dims} must be below both inputs' ranks")
    end = batch_dims + tuple_length(indices, x.rank - batch_dims)
    for a, b in zip(x.shape[:batch_dims], indices.shape):
        p.same(a, b, "its inputs' batch sizes differ")
    return _take(p, x, batch_dims, end, indices, indices.shape[batch_dims:-1], is_batched=True)


def element_layout(p: Program, x: View, indices: View, axis: int) -> list[Sequence[Dim]]:
    """How GatherElements and ScatterElements address `x`. See `indexing._element_places`."""
    if indices.rank != x.rank:
        raise ValueError("its indices and its data differ in rank")
    for other, (wanted, size) in enumerate(zip(indices.shape, x.shape)):
        if other != axis:
            p.require(sizes.less(wanted, size + 1), "its indices are larger than its data")
    strides = [0 if other == axis else stride for other, stride in enumerate(x.strides)]
    return [indices.shape, indices.strides, strides, [x.shape[axis], x.strides[axis]]]


@lowers("GatherElements", types=ANY)
def gather_elements(p: Program, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    table, places = p.view(x), p.view(indices)
    layout = element_layout(p, table, places, x.axis(axis))
    result, rows = p.new(indices.shape, x.dtype), per_task(indices.shape[-1] * _INDEX_COST)
    p.launch(
        indexing.take_elements,
        as_bits(table),
        as_bits(result),
        places,
        layout,
        rows,
        tasks=sizes.ceil_div(math.prod(indices.shape[:-1]), rows) * sizes.less(0, indices.size),
        work=16 * indices.size,
    )
    return result


def _nonzero_positions(p: Program, x: Tensor) -> Tensor:
    """In row-major order."""
    flat = p.packed(p.reshape(x, [x.size]))
    (total,) = p.integers(reduced(p, cast(p, cast(p, flat, BOOL), I64), [0]))
    count = p.natural(total, "a count is negative")
    result = p.new([count], I64)
    fault = "its input changed while it was read"
    p.launch(indexing.nonzero_positions, flat, x.size, result, count, tasks=1, work=0, fault=fault)
    return result


def _coordinate(position: Value, stride: Value, size: Value) -> Value:
    return position // stride % size


@lowers("NonZero", types=ANY)
def non_zero(p: Program, x: Tensor) -> Tensor:
    positions = _nonzero_positions(p, x)
    if x.rank == 1:
        return p.reshape(positions, [1, positions.size])
    divisors = [
        Known.of([sizes.maximum(n, 1) for n in numbers], I64)
        for numbers in (packed_strides(x.shape), x.shape)
    ]
    return p.map(_coordinate, positions, *(p.reshape(y, [x.rank, 1]) for y in divisors))


@lowers("Compress", types=ANY)
def compress(p: Program, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1:
        raise ValueError("its condition is not a vector")
    data = p.reshape(x, [x.size]) if axis is None else x
    return gather(p, data, _nonzero_positions(p, condition), axis=axis or 0)
