"""Gathers and scatters."""

from typing import Any

import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_training.gradients.table import Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Extent, Tensor, arange


def count(x: Tensor) -> Tensor:
    return x.op("Size").unsqueeze(0)


def scatter_add(updates: Tensor, indices: Tensor, axis: int, size: Extent) -> Tensor:
    """The adjoint of gathering a vector of `indices` along an `axis` of that `size`.

    It uses ScatterElements, since the threads of ONNX Runtime's ScatterND race on repeated indices.
    """
    axis, sizes = axis % updates.rank, updates.sizes()
    places = indices.unsqueeze(*(n for n in range(updates.rank) if n != axis))
    sizes[axis], updates = size, updates.widened()
    places = places.expand_like(updates)
    return updates.zeros(sizes).op("ScatterElements", places, updates, axis=axis, reduction="add")


def scatter_flat(dy: Tensor, positions: Tensor, x: Tensor) -> Tensor:
    """Add each element of `dy` at its position in `x`, flattened."""
    flat = scatter_add(dy.reshape([count(dy)]), positions.reshape([count(dy)]), 0, count(x))
    return flat.reshape(x.shape())


def by_numbering(call: Call, dy: Tensor, x: Tensor, *others: Tensor | None) -> Tensor:
    """For an operator that only copies elements of `x`: on their numbers, it shows where to."""
    numbers = arange(x.graph, count(x)).reshape(x.shape())
    return scatter_flat(dy, call.again(numbers, *others), x)


@gradient_rule("GatherND", "Compress")
def gather_nd(call: Call, dy: Tensor, x: Tensor, indices: Tensor, **_: Any) -> Tensor:
    return by_numbering(call, dy, x, indices)


@gradient_rule("Gather")
def gather(call: Call, dy: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if x.dims is None:
        return by_numbering(call, dy, x, indices)
    sizes = x.sizes()
    sizes[axis] = count(indices)
    return scatter_add(dy.reshape(sizes), indices.reshape([sizes[axis]]), axis, x.size(axis))


@gradient_rule("GatherElements")
def gather_elements(call: Call, dy: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    dy = dy.widened()
    return dy.zeros(x.shape()).op("ScatterElements", indices, dy, axis=axis, reduction="add")


@gradient_rule("TopK")
def top_k(call: Call, dy: Tensor, x: Tensor, k: Tensor, *, axis: int, **_: Any) -> Tensor:
    indices = call.output(1, "indices", ir.DataType.INT64)
    return x.zeros_like().op("ScatterElements", indices, dy, axis=axis)


@gradient_rule("ScatterElements", "ScatterND")
def scatter(
    call: Call,
    dy: Tensor,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    reduction: str,
    axis: int | None = None,
) -> Tensors:
    def taken(y: Tensor) -> Tensor:
        return y.op(call.node.op_type.replace("Scatter", "Gather"), indices, axis=axis)

    if reduction == "add":
        return dy, None, taken(dy)
    if reduction == "none":
        return call.again(dy, indices, updates.zeros_like()), None, taken(dy)
    if reduction not in ("max", "min"):
        raise Unsupported(f"its reduction is {reduction!r}")
    # Equal extremes share the gradient.
    is_kept, has_won = x.equals(call.y), updates.equals(taken(call.y))
    dy = dy.widened()
    share = dy / call.again(is_kept.cast_like(dy), indices, has_won.cast_like(dy), reduction="add")
    return is_kept.where(share), None, has_won.where(taken(share))
