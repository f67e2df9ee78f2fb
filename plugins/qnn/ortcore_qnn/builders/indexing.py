"""Operators that take indices. The NPU has no negative index, and never sees a bad one."""

from typing import Any

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_qnn.builders.table import builder
from ortcore_qnn.interface import INT32_MAX, LARGEST_RESULT
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import INT, Operand, constant

_OUT_OF_RANGE = "has an index out of range"
_REDUCTIONS = {"none": 0, "add": 1, "mul": 2, "max": 3}


def _safe(net: Net, indices: Operand, *sizes: int) -> Operand:
    """Indices within their axes. With several `sizes`, the last axis has an index for each."""
    target, net.target = net.target, None  # Indices are plain integers whatever the data is.
    if len(set(sizes)) == 1:
        net.require(indices, -sizes[0], sizes[0] - 1, _OUT_OF_RANGE)
    else:
        for column, size in enumerate(sizes):
            one = a.sliced(net, indices, {indices.rank - 1: range(column, column + 1)})
            net.require(one, -size, size - 1, _OUT_OF_RANGE)
    moduli = np.array(sizes if len(set(sizes)) > 1 else sizes[0])
    if (data := indices.data) is None:
        result = a.elementwise(net, "Mod", indices, constant(moduli))
    else:
        result = constant(data % moduli)
    net.target = target
    return result


def _safe_tuples(net: Net, indices: Operand, shape: tuple[int, ...]) -> Operand:
    """Along their last axis, `indices` name a place in the first axes of `shape`."""
    if not indices.rank or not 0 < indices.shape[-1] <= len(shape):
        raise Unsupported("the indices do not fit the data's shape", "shape")
    return _safe(net, indices, *shape[: indices.shape[-1]])


@builder("Gather")
def gather(net: Net, x: Operand, indices: Operand, *, axis: int) -> Operand:
    axis = x.axis(axis)
    y = a.gather(net, x, net.reshape(_safe(net, indices, x.shape[axis]), [-1]), axis)
    return net.reshape(y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@builder("GatherElements")
def gather_elements(net: Net, x: Operand, indices: Operand, *, axis: int) -> Operand:
    axis = x.axis(axis)
    _require_within(x, indices, axis)
    x = a.sliced(net, x, {i: range(size) for i, size in enumerate(indices.shape) if i != axis})
    safe = _safe(net, indices, x.shape[axis])
    return net.op("GatherElements", [x, safe], indices.shape, axis=axis)


def _require_within(x: Operand, indices: Operand, axis: int) -> None:
    others = zip(a.resized(indices.shape, axis, 0), x.shape)
    if indices.rank != x.rank or any(count > size for count, size in others):
        raise Unsupported("the indices do not fit the data's shape", "shape")


@builder("GatherND")
def gather_nd(net: Net, x: Operand, indices: Operand, *, batch_dims: int = 0) -> Operand:
    indices = _safe_tuples(net, indices, x.shape[batch_dims:])
    end = batch_dims + indices.shape[-1]
    shape = indices.shape[:-1] + x.shape[end:]
    if batch_dims or (data := indices.data) is None:
        return net.op("GatherNd", [x, indices], shape, batch_dims=batch_dims)
    # With constant indices, the library's own often fails to compile.
    rows = np.ravel(np.ravel_multi_index(tuple(data.reshape(-1, end).T), x.shape[:end]))
    return net.reshape(a.take(net, net.reshape(x, (-1, *x.shape[end:])), rows.tolist(), 0), shape)


def _scatter(net: Net, kind: str, inputs: list[Operand], name: str, **params: Any) -> Operand:
    x = inputs[0]
    if name not in _REDUCTIONS or (name != "none" and x.dtype == INT):
        raise Unsupported(f"QNN does not scatter {x.dtype} with the reduction {name!r}")
    y = net.op(kind, inputs, x.shape, reduction=_REDUCTIONS[name], **params)
    if name in ("add", "mul"):
        # A total that has overflowed stays so, even where the true one changes its sign.
        net.require(y, -LARGEST_RESULT, LARGEST_RESULT, "overflows float16")
    return y


@builder("ScatterElements", "Scatter")
def scatter_elements(
    net: Net, x: Operand, indices: Operand, updates: Operand, *, axis: int, reduction: str = "none"
) -> Operand:
    axis = x.axis(axis)
    _require_within(x, indices, axis)
    inputs = [x, _safe(net, indices, x.shape[axis]), updates]
    return _scatter(net, "ScatterElements", inputs, reduction, axis=axis)


@builder("ScatterND")
def scatter_nd(
    net: Net, x: Operand, indices: Operand, updates: Operand, *, reduction: str = "none"
) -> Operand:
    inputs = [x, _safe_tuples(net, indices, x.shape), updates]
    return _scatter(net, "ScatterNd", inputs, reduction)


@builder("OneHot", since=11)
def one_hot(net: Net, indices: Operand, depth: Operand, values: Operand, *, axis: int) -> Operand:
    """By comparison, because QNN's own takes neither negative indices nor computed values."""
    count, rank = net.reshape(depth, ()).known("the depth").item(), indices.rank + 1
    if not 1 <= count <= INT32_MAX or values.shape != (2,):
        raise Unsupported("it needs a positive depth, and two values")
    count = int(count)
    axis %= rank
    shape = (*indices.shape[:axis], 1, *indices.shape[axis:])
    indices = net.reshape(a.cast(net, indices, INT), shape)
    classes = (a.along(net, constant(np.arange(count) - shift), axis, rank) for shift in (0, count))
    hits = (a.compare(net, "Equal", indices, numbers) for numbers in classes)
    off, on = (a.sliced(net, values, {0: range(at, at + 1)}) for at in (0, 1))
    return a.select(net, a.elementwise(net, "Or", *hits), on, off)
