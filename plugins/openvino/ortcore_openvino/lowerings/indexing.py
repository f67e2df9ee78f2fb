"""Gathering, scattering and searching. Every index is checked, since OpenVINO checks none."""

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import assume_finite, forbid
from ortcore_openvino.building.numbers import checked_index, exact
from ortcore_openvino.building.shapes import drawn_from, shape_of
from ortcore_openvino.building.tensor import (
    BOOL,
    FLOAT,
    INT,
    Tensor,
    elementwise,
    equal,
    is_nan,
    op,
    ops,
    where,
)
from ortcore_openvino.table import FLOATS, INTEGERS, NUMBERS, TENSORS, all_of, lowers, only, ranks


@lowers("Gather", types=TENSORS)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return shapes.take(x, checked_index(indices, x, x.axis(axis), safe=False), axis)


def _fitted(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """ONNX lets the indices be shorter than the data along other axes, and OpenVINO does not."""
    if indices.rank != x.rank:
        raise Unsupported("the data and the indices differ in rank")
    others = [
        other
        for other in range(x.rank)
        if other != axis and (x.dims[other] is None or x.dims[other] != indices.dims[other])
    ]
    if not others:
        return x
    starts, steps = [0] * len(others), [1] * len(others)
    return drawn_from(op("Slice", x, starts, shape_of(indices, others), steps, others), x)


@lowers("GatherElements", types=TENSORS)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = x.axis(axis)
    safe = checked_index(indices, x, axis)
    return drawn_from(op("GatherElements", _fitted(x, indices, axis), safe, axis=axis), x)


def _checked_tuples(indices: Tensor, x: Tensor, first_axis: int) -> Tensor:
    """As `checked_index`, where the last axis of `indices` runs over several axes of `x`."""
    depth = indices.dims[-1]
    if not depth:
        raise Unsupported("the length of an index is not a known positive number")
    sizes, indices = shape_of(x, range(first_axis, first_axis + depth)), indices.to(INT)
    if indices.bounds[0] < 0:
        indices = where(indices < 0, indices + sizes, indices)
    bad = (indices < 0) | (indices >= sizes)
    forbid(bad, "an index is out of range")
    return where(bad, 0, indices)


@lowers("GatherND", types=TENSORS)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    safe = _checked_tuples(indices, x, batch_dims)
    return drawn_from(op("GatherND", x, safe, batch_dims=batch_dims), x)


_SCATTER_REDUCTIONS = {"none": "none", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _check_scatter(node: ir.Node) -> str | None:
    reduction = node.attributes.get_string("reduction", "none")
    if reduction != "none" and node.outputs[0].dtype != ir.DataType.FLOAT:
        return "OpenVINO's scatter reduces only float32 exactly"
    return only(reduction=tuple(_SCATTER_REDUCTIONS))(node)


def _scattered(result: Tensor, x: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction in ("max", "min"):
        for operand in (x, updates):
            forbid(is_nan(operand), "OpenVINO's scatter would lose NaN")
    return drawn_from(result, x, updates)


@lowers("ScatterElements", "Scatter", types=NUMBERS, check=_check_scatter)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    axis = x.axis(axis)
    others = [other for other in range(x.rank) if other != axis]
    # The kernel would write outside `x` if the indices were longer along another axis.
    indices = shapes.reshape(indices, shapes.vector(*_lengths_within(indices, x, others)))
    safe, mode = checked_index(indices, x, axis), _SCATTER_REDUCTIONS[reduction]
    result = op("ScatterElementsUpdate", x, safe, updates, axis, reduction=mode, use_init_val=True)
    return _scattered(result, x, updates, reduction)


def _lengths_within(indices: Tensor, x: Tensor, limited: list[int]) -> list[Tensor]:
    lengths = []
    for axis in range(indices.rank):
        own, limit = shape_of(indices, [axis]), shape_of(x, [axis])
        if axis in limited and (own.data is None or limit.data is None or own.data > limit.data):
            own = elementwise("Minimum", own, limit)
        lengths.append(own)
    return lengths


@lowers("ScatterND", types=TENSORS, check=_check_scatter)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    safe, mode = _checked_tuples(indices, x, 0), _SCATTER_REDUCTIONS[reduction]
    if x.dtype == BOOL:
        x, updates = x.to(INT), updates.to(INT)
    result = op("ScatterNDUpdate", x, safe, updates, reduction=mode)
    return _scattered(result, x, updates, reduction)


@lowers("NonZero", types=TENSORS, check=ranks(1))
def non_zero(x: Tensor) -> Tensor:
    mask = x if x.dtype == BOOL else elementwise("NotEqual", x, 0)
    result = op("NonZero", mask, output_type="i32")
    result.bounds = 0, max(shapes.END if size is None else size for size in x.dims)
    result.from_shapes = False
    return result


@lowers("Compress", types=TENSORS, check=ranks(1, 1, position=1))
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    chosen = shapes.reshape(non_zero(condition), [-1])
    return gather(shapes.reshape(x, [-1]) if axis is None else x, chosen, axis=axis or 0)


@lowers("OneHot", since=11, types={0: INTEGERS, 1: NUMBERS, 2: NUMBERS}, constants=(1,))
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    (classes,), axis = depth.integers(), indices.axis(axis, 1)
    if not 0 < classes < 2**24:
        raise Unsupported(f"the depth is {classes}")
    indices, values = exact(indices), exact(shapes.reshape(values, [2]))
    chosen = shapes.unsqueeze(where(indices < 0, indices + classes, indices), axis)
    hot = equal(chosen, shapes.along(indices.constant(np.arange(classes)), axis, chosen.rank))
    return drawn_from(where(hot, shapes.take(values, 1), shapes.take(values, 0)), values)


def first_extreme(x: Tensor, axis: int, *, largest: bool, last: bool = False) -> Tensor:
    """The position of the extreme along `axis`, which is kept. NaN wins, as in NumPy."""
    x = exact(x).to(FLOAT)
    if not x.dims[axis]:
        forbid(equal(shapes.size_of(x, axis), 0), "the axis is empty")
    places = shapes.along(exact(shapes.positions(x, axis)), axis, x.rank).to(FLOAT)
    best = op("ReduceMax" if largest else "ReduceMin", x, [axis], keep_dims=True)
    found = equal(x, best)
    if not assume_finite(x):
        nan = is_nan(x)
        # The reduction starts from the largest float, so a row of infinities matches nothing.
        found = found | ~op("ReduceLogicalOr", found, [axis], keep_dims=True)
        found = nan | (found & ~op("ReduceLogicalOr", nan, [axis], keep_dims=True))
    ranked = where(found, places, -1 if last else 2**24)
    result = op("ReduceMax" if last else "ReduceMin", ranked, [axis], keep_dims=True).to(INT)
    return result.between(0, (x.dims[axis] or 2**24) - 1)


@lowers("ArgMax", "ArgMin", types=NUMBERS, check=ranks(1))
def arg_extreme(
    x: Tensor, *, axis: int, keepdims: int, node: ir.Node, select_last_index: int = 0
) -> Tensor:
    axis, largest = x.axis(axis), node.op_type == "ArgMax"
    result = first_extreme(x, axis, largest=largest, last=bool(select_last_index))
    return result if keepdims else shapes.squeeze(result, axis)


@lowers("Hardmax", since=13, types=FLOATS, check=ranks(1))
def hardmax(x: Tensor, *, axis: int) -> Tensor:
    axis = x.axis(axis)
    places = shapes.along(shapes.positions(x, axis), axis, x.rank)
    return equal(places, first_extreme(x, axis, largest=True))


@lowers("TopK", since=10, types=NUMBERS, check=all_of(ranks(1), only(sorted=(1,))))
def top_k(
    x: Tensor, k: Tensor, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    axis, x = x.axis(axis), exact(x)
    count, length = shapes.reshape(k, []), shapes.size_of(x, axis)
    if count.data is None or length.data is None or not 0 < count.data <= length.data:
        bad = (count < 1) | (count > length)
        forbid(bad, "k is out of range")
        count = where(bad, 1, count)
    if not assume_finite(x):
        forbid(is_nan(x), "OpenVINO's TopK does not order NaN")
    values, indices = ops(
        *("TopK", x, count),
        axis=axis,
        mode="max" if largest else "min",
        sort="value",
        index_element_type="i32",
        stable=True,
    )
    indices.bounds = 0, (x.dims[axis] or shapes.END) - 1
    return drawn_from(values, x), indices
