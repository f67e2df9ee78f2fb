"""Operators that write updates into a copy of a tensor."""

import math
from collections.abc import Callable, Sequence

from ortcore.plugin import Unsupported
from ortcore_native.kernels import indexing
from ortcore_native.kernels.elementwise import Checked
from ortcore_native.kernels.folds import Combine, greatest, least, plus, times
from ortcore_native.language import BOOL, I64, Value, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import ANY, lowers
from ortcore_native.lowering.tensors import Constant, Known, Tensor, View
from ortcore_native.operators.casts import cast
from ortcore_native.operators.gathering import as_bits, counting, element_layout, tuple_length
from ortcore_native.operators.reductions import widened

# Each reduction, and the version that first has it.
_REDUCTIONS: dict[str, tuple[Combine | None, int]] = {
    "none": (None, 1),
    "add": (plus, 16),
    "mul": (times, 16),
    "max": (greatest, 18),
    "min": (least, 18),
}


def _combination(reduction: str, version: int, x: Tensor) -> Combine | None:
    combine, since = _REDUCTIONS.get(reduction, (None, math.inf))
    if version < since:
        raise Unsupported(f"its reduction is {reduction!r}")
    return greatest if combine is plus and x.dtype == BOOL else combine


def _updated(
    p: Program,
    x: Tensor,
    updates: Tensor,
    combine: Combine | None,
    launch: Callable[[View, View], None],
) -> Tensor:
    """A copy of `x`, after `launch(updates, copy)`. A 16-bit float is rounded once, at the end."""
    if updates.dtype != x.dtype:
        raise ValueError("its updates and its data differ in type")
    data, updates = (widened(p, y) if combine else y for y in (x, updates))
    result = p.new(x.shape, data.dtype)
    p.copy(data, result)
    launch(*(y if combine else as_bits(y) for y in (p.packed(updates), result)))
    return cast(p, result, x.dtype)


def _require_shape(p: Program, updates: Tensor, shape: Sequence[Dim]) -> None:
    if updates.rank != len(shape):
        raise ValueError("its updates have the wrong rank")
    for size, wanted in zip(updates.shape, shape):
        p.same(size, wanted, "its updates have the wrong shape")


@lowers("Scatter", "ScatterElements", types=ANY)
def scatter_elements(
    p: Program,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    version: int,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    combine = _combination(reduction, version, x)
    _require_shape(p, updates, indices.shape)

    def launch(source: View, target: View) -> None:
        places = p.view(indices)
        layout = element_layout(p, target, places, x.axis(axis))
        p.launch(
            indexing.put_elements,
            source,
            target,
            places,
            layout,
            math.prod(indices.shape[:-1]),
            # So that updates of the same element apply in order.
            tasks=sizes.less(0, indices.size),
            work=0,
            combine=combine,
        )

    return _updated(p, x, updates, combine, launch)


@lowers("ScatterND", types=ANY)
def scatter_nd(
    p: Program,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    version: int = 1,
    reduction: str = "none",
) -> Tensor:
    combine, depth = _combination(reduction, version, x), tuple_length(indices, x.rank)
    _require_shape(p, updates, indices.shape[:-1] + x.shape[depth:])

    def launch(source: View, target: View) -> None:
        p.launch(
            indexing.put_rows,
            source,
            p.packed(indices),
            target,
            list(zip(target.shape, target.strides))[:depth],
            [math.prod(indices.shape[:-1]), math.prod(x.shape[depth:])],
            tasks=1,
            work=0,
            combine=combine,
        )

    return _updated(p, x, updates, combine, launch)


def _cache_row(
    matrix: Value, start: Value, step: Value, capacity: Value, length: Value, *, is_circular: bool
) -> Value | Checked:
    if not is_circular:
        return Checked(matrix * capacity + start + step, (start < 0) | (start > capacity - length))
    first = start % capacity
    return matrix * capacity + (where(first < 0, first + capacity, first) + step) % capacity


@lowers("TensorScatter", types=ANY)
def tensor_scatter(
    p: Program,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = cache.axis(axis)
    if not axis or update.rank != cache.rank or mode not in ("linear", "circular"):
        raise ValueError("its axis, its mode or its update's rank is invalid")
    (batch, *between), capacity, length = cache.shape[:axis], cache.shape[axis], update.shape[axis]
    _require_shape(p, update, (batch, *between, length, *cache.shape[axis + 1 :]))
    p.require(sizes.less(length, capacity + 1), "its update is longer than its cache")
    if starts is not None and starts.rank != 1:
        raise ValueError("write_indices is not a vector")
    heads, width = math.prod(between), math.prod(cache.shape[axis + 1 :])
    rows = p.map(
        _cache_row,
        p.reshape(counting(p, batch * heads), [batch, heads, 1]),
        Constant.of(0, I64) if starts is None else p.reshape(starts, [batch, 1, 1]),
        counting(p, length),
        Known.of(capacity, I64),
        Known.of(length, I64),
        fault="a write index is out of range",
        is_circular=mode == "circular",
    )
    count = batch * heads * length
    table = p.reshape(cache, [batch * heads * capacity, width])
    result = scatter_nd(p, table, p.reshape(rows, [count, 1]), p.reshape(update, [count, width]))
    return p.reshape(result, cache.shape)
