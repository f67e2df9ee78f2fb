"""Reading and writing by index. Every index is checked, and made non-negative."""

from collections.abc import Sequence

import numpy as np

from ortcore_coreml.builders.table import NUMBERS, builder, refuse_if
from ortcore_coreml.mil import guards, nans, shapes
from ortcore_coreml.mil.tensor import BOOL, INT, Tensor, op


def _as_number(x: Tensor) -> Tensor:
    return x.to(INT) if x.dtype == BOOL else x


@builder("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if x.entries and x.rank and indices.data is not None and indices.rank <= 1:
        places = guards.index(indices, len(x.entries)).settings("its indices")
        picked = [x.entries[place] for place in places]
        return shapes.vector(picked) if indices.rank else shapes.scalar(picked[0])
    axis = x.axis(axis)
    return shapes.gather(x, guards.index(indices, shapes.size_of(x, axis)), axis)


@builder("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """ONNX lets the other axes of the indices be shorter than the data's, and MIL does not."""
    axis = x.axis(axis)
    refuse_if(x.rank != indices.rank, "its indices are not of its data's rank")
    others = [other for other in range(x.rank) if other != axis]
    if cut := [i for i in others if indices.shape[i] is None or indices.shape[i] != x.shape[i]]:
        x = shapes.sliced(x, {i: (0, shapes.size_of(indices, i), 1) for i in cut})
    indices = guards.index(indices, shapes.size_of(x, axis))
    return op("gather_along_axis", x=_as_number(x), indices=indices, axis=axis).to(x.dtype)


def _coordinates(indices: Tensor, x: Tensor, first: int) -> Tensor:
    """Checked tuples of indices into the axes of `x` from `first` on."""
    last = indices.axis(-1)
    count = indices.fixed(last)
    refuse_if(first + count > x.rank, "its indices have more entries than its data has axes")
    columns = (
        [indices] if count == 1 else [shapes.take(indices, last, i, i + 1) for i in range(count)]
    )
    sizes = shapes.sizes_of(x, range(first, first + count))
    return shapes.concat(list(map(guards.index, columns, sizes)), last)


@builder("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    is_single = indices.rank == batch_dims + 1
    # With one more axis, the result is never a scalar.
    rows = shapes.unsqueeze(_coordinates(indices, x, batch_dims), [batch_dims] * is_single)
    result = op("gather_nd", x=_as_number(x), indices=rows, batch_dims=batch_dims)
    return shapes.squeeze(result, [batch_dims] * is_single).to(x.dtype)


def _scatter_mode(x: Tensor, reduction: str) -> str:
    refuse_if(reduction not in ("none", "add", "mul", "max", "min"), "its reduction is unknown")
    refuse_if(reduction in ("add", "mul") and not x.is_float, "its integers could overflow")
    return "update" if reduction == "none" else reduction


@builder("ScatterND", types=NUMBERS)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction in ("max", "min"):
        for operand in filter(nans.possible_in, (x, updates)):
            guards.forbid(operand.differs(operand), "Core ML may drop NaN from an extreme")
    added: Sequence[int] = [0] * (indices.rank == 1)
    result = op(
        "scatter_nd",
        data=x,
        indices=shapes.unsqueeze(_coordinates(indices, x, 0), added),
        updates=shapes.unsqueeze(updates, added),
        mode=_scatter_mode(x, reduction),
    )
    return shapes.covering(result, [x, updates])


@builder("OneHot", since=11, types={0: NUMBERS})
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    refuse_if(indices.is_float, "Core ML is not used for indices that are floats")
    (given,) = shapes.reshape(depth, [1]).settings("its depth")
    refuse_if(not 1 <= given <= shapes.LONGEST_AXIS, f"its depth is {given}")
    count, (axis,) = int(given), shapes.new_axes(indices, [axis])
    indices = shapes.unsqueeze(indices, [axis])
    classes = shapes.along(indices.like(np.arange(count)), axis, indices.rank)
    is_hot = indices.equals(classes) | indices.equals(classes - count)
    return shapes.where(is_hot, shapes.take(values, 0, 1, 2), shapes.take(values, 0, 0, 1))
