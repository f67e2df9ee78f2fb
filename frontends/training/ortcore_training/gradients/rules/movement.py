"""Operators that rearrange, cut, repeat or pad a tensor."""

from typing import Any

from ortcore.plugin import attributes, made_by
from ortcore_training.gradients.rules.indexing import by_numbering, scatter_add
from ortcore_training.gradients.table import Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Extent, Tensor, arange, concat


@gradient_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(call: Call, dy: Tensor, x: Tensor, *_: Tensor, **given: Any) -> Tensor:
    return dy.reshape_like(x)


@gradient_rule("Transpose")
def transpose(call: Call, dy: Tensor, x: Tensor, *, perm: tuple[int, ...] = ()) -> Tensor:
    product = made_by(dy.value, "Gemm")
    if product and len(product.inputs) == 2 and perm != (0, 1) and not dy.value.uses():
        # Multiplying the other way round saves copying a weight's gradient.
        given = attributes(product)
        a, b = (Tensor(call.graph, value) for value in product.inputs if value)
        turns = {"transA": 1 - given["transB"], "transB": 1 - given["transA"]}
        return b.op("Gemm", a, alpha=given["alpha"], **turns)
    return dy.transpose(*map(perm.index, range(len(perm)))) if perm else dy.op("Transpose")


@gradient_rule("Expand")
def expand(call: Call, dy: Tensor, x: Tensor, shape: Tensor) -> Tensor:
    return dy.sum_to(x)


@gradient_rule("Tile")
def tile(call: Call, dy: Tensor, x: Tensor, repeats: Tensor) -> Tensor:
    if x.dims is None:
        return by_numbering(call, dy, x, repeats)
    known = repeats.constant
    for axis in range(x.rank):
        if known is None or known[axis] != 1:
            sizes = dy.sizes()
            copies = repeats.slice(0, axis, axis + 1) if known is None else int(known[axis])
            sizes[axis : axis + 1] = copies, x.size(axis)
            dy = dy.reshape(sizes).sum([axis], keepdims=False)
    return dy


@gradient_rule("Concat")
def concatenate(call: Call, dy: Tensor, *parts: Tensor, axis: int) -> Tensors:
    return dy.split(axis, [part.size(axis) for part in parts])


@gradient_rule("Split", every_output=True)
def split(call: Call, dys: Tensors, x: Tensor, *_: Tensor, axis: int, **given: Any) -> Tensor:
    return concat([dy or y.zeros_like() for dy, y in zip(dys, call.outputs)], axis)


@gradient_rule("Trilu", "ReverseSequence")
def own_adjoint(call: Call, dy: Tensor, x: Tensor, *others: Tensor, **_: Any) -> Tensor:
    return call.again(dy, *others)


def _integers(operand: Tensor | None, default: list[int]) -> list[int] | None:
    if operand is None:
        return default
    return None if operand.constant is None else operand.constant.ravel().tolist()


def _first_index(starts: Tensor, n: int, size: Extent) -> Extent:
    """Where a Slice with a step of 1 starts, on an axis of that size."""
    known = None if starts.constant is None else int(starts.constant[n])
    if known is not None and (isinstance(size, int) or not known):
        return slice(known, None).indices(size if isinstance(size, int) else 0)[0]
    start = starts.slice(0, n, n + 1).cast_like(limit := starts.graph.tensor([size]))
    return (start < 0).where(start + limit, start).op("Max", 0).op("Min", limit)


@gradient_rule("Slice")
def sliced(
    call: Call,
    dy: Tensor,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    length = (starts.dims or [None])[0] or 0
    chosen, strides = _integers(axes, list(range(length))), _integers(steps, [1] * length)
    if x.dims is None or not length or chosen is None or strides is None:
        return by_numbering(call, dy, x, starts, ends, axes, steps)
    before: list[Extent] = [0] * x.rank
    after = before.copy()
    for n, (axis, stride) in enumerate(zip(chosen, strides)):
        size = x.size(axis)
        if stride == 1:
            before[axis] = _first_index(starts, n, size)
            after[axis] = size - before[axis] - call.y.size(axis)
        else:
            start, end = (b.slice(0, n, n + 1).cast_like(x.shape()) for b in (starts, ends))
            dy = scatter_add(dy, arange(x.graph, size).slice(0, start, end, stride), axis, size)
    return dy.op("Pad", before + after) if any(before + after) else dy


@gradient_rule("Pad")
def pad(
    call: Call,
    dy: Tensor,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> Tensors:
    if mode != "constant":
        return by_numbering(call, dy, x, pads, None, axes), None, None
    dx = dy.op("Pad", -pads if pads.constant is None else -pads.constant, None, axes)
    border = x.zeros_like().op("Pad", pads, 1, axes)
    return dx, None, value and (dy * border).op("ReduceSum").reshape_like(value)


def _blocks_to_depth(x: Tensor, block: int, mode: str) -> Tensor:
    batch, channels, height, width = x.sizes()
    x = x.reshape([batch, channels, height // block, block, width // block, block])
    x = x.transpose(0, 3, 5, 1, 2, 4) if mode == "DCR" else x.transpose(0, 1, 3, 5, 2, 4)
    return x.reshape([batch, channels * block**2, height // block, width // block])


@gradient_rule("DepthToSpace")
def depth_to_space(call: Call, dy: Tensor, x: Tensor, *, blocksize: int, mode: str) -> Tensor:
    return _blocks_to_depth(dy, blocksize, mode)


@gradient_rule("SpaceToDepth")
def space_to_depth(
    call: Call, dy: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR"
) -> Tensor:
    return dy.op("DepthToSpace", blocksize=blocksize, mode=mode)
