"""Reshaping, slicing and joining tensors, keeping the bounds of their integers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_openvino.building.checks import forbid
from ortcore_openvino.building.tensor import INT, INT_RANGE, Operand, Tensor, equal, op, ops

END = INT_RANGE[1]


def broadcasts_to(x: Tensor, sizes: Sequence[int | None]) -> bool:
    """Whether `x` is known to broadcast to these sizes without making any larger."""
    pairs = zip(x.dims[::-1], sizes[::-1])
    return all(own == 1 or (own is not None and own == size) for own, size in pairs)


def drawn_from(result: Tensor, *sources: Tensor) -> Tensor:
    """Note that every element of `result` is an element of one of `sources`."""
    if not result.is_float:
        lows, highs = zip(*(source.bounds for source in sources))
        result.bounds = min(lows), max(highs)
    return result


def rearranged(name: str, x: Tensor, *operands: Operand, **attributes: Any) -> Tensor:
    """A node whose output has all the elements of `x` and no others."""
    result = drawn_from(op(name, x, *operands, **attributes), x)
    result.source = x.source
    return result


def shape_of(x: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """The sizes of `axes`, or of all, as a vector."""
    chosen = list(range(x.rank) if axes is None else axes)
    sizes = [x.dims[x.axis(axis)] for axis in chosen]
    if None not in sizes:
        return x.constant(sizes, INT)
    result = op("ShapeOf", x, output_type="i32")
    if chosen != list(range(x.rank)):
        result = op("Gather", result, [axis % x.rank for axis in chosen], 0)
    result.bounds, result.from_shapes = (0, END), True
    return result


def size_of(x: Tensor, axis: int) -> Tensor:
    """The size of one axis, as a scalar."""
    return reshape(shape_of(x, [axis]), [])


def vector(*parts: Tensor | int) -> Tensor:
    """Numbers and integer vectors, joined. At least one is a tensor."""
    like = next(part for part in parts if isinstance(part, Tensor))
    return concat([p if isinstance(p, Tensor) else like.constant([p], INT) for p in parts], 0)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.data is None or part.data.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if all(part.data is not None for part in parts):
        return parts[0].constant(np.concatenate([part.known() for part in parts], axis))
    first = parts[0]
    rest = [
        other for other in range(axis + 1, first.rank) if None in {p.dims[other] for p in parts}
    ]
    if rest and all(1 in {part.dims[outer] for part in parts} for outer in range(axis)):
        parts = [first, *(_sized_like(first, part, axis) for part in parts[1:])]
    return drawn_from(op("Concat", *parts, axis=axis), *parts)


def _sized_like(first: Tensor, part: Tensor, axis: int) -> Tensor:
    """OpenVINO may have the parts written into the result before it compares their shapes."""
    after = range(axis + 1, first.rank)
    sizes = shape_of(first, after)
    forbid(~equal(sizes, shape_of(part, after)), "the shapes do not fit together")
    target = vector(shape_of(part, range(axis + 1)), sizes)
    return drawn_from(op("Broadcast", part, target, mode="NUMPY"), part)


def reshape(x: Tensor, shape: Tensor | Sequence[int], *, zero_copies: bool = False) -> Tensor:
    if x.data is not None and not isinstance(shape, Tensor) and not zero_copies:
        try:
            return Tensor(x.state, data=x.data.reshape(shape))
        except ValueError:
            raise Unsupported(f"an operand of shape {list(x.dims)} does not fit") from None
    return rearranged("Reshape", x, shape, special_zero=zero_copies)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    if x.data is not None:
        return Tensor(x.state, data=np.expand_dims(x.data, axes))
    return rearranged("Unsqueeze", x, axes) if axes else x


def squeeze(x: Tensor, *axes: int) -> Tensor:
    """Reshape, unlike OpenVINO's Squeeze, fails if one of `axes` is not of size 1."""
    if not axes:
        return x
    if all(x.dims[axis] == 1 for axis in axes):
        return rearranged("Squeeze", x, axes, opset=13)
    dropped = {x.axis(axis) for axis in axes}
    return reshape(x, shape_of(x, [axis for axis in range(x.rank) if axis not in dropped]))


def transpose(x: Tensor, *order: int) -> Tensor:
    return x if order == tuple(range(x.rank)) else rearranged("Transpose", x, order)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(x.axis(destination), order.pop(source))
    return transpose(x, *order)


def broadcast(x: Tensor, shape: Tensor | Sequence[int]) -> Tensor:
    """Both ways, as ONNX's Expand does."""
    # OpenVINO may drop the node, and show a constant to the arithmetic that follows.
    source = x.hidden if x.is_float else x
    return drawn_from(op("Broadcast", source, shape, mode="BIDIRECTIONAL"), x)


def part(
    x: Tensor, axis: int, start: Tensor | int, stop: Tensor | int = END, step: int = 1
) -> Tensor:
    """`x[start:stop:step]` along one axis. A bound that is a tensor has shape [1]."""
    limits = [bound if isinstance(bound, Tensor) else [bound] for bound in (start, stop)]
    return drawn_from(op("Slice", x, *limits, [step], [x.axis(axis)]), x)


def split(x: Tensor, axis: int, sizes: Tensor | Sequence[int]) -> list[Tensor]:
    return [drawn_from(piece, x) for piece in ops("VariadicSplit", x, x.axis(axis), sizes)]


def take(x: Tensor, indices: Operand, axis: int = 0) -> Tensor:
    """Gather, for indices that are known to be in range."""
    return drawn_from(op("Gather", x, indices, x.axis(axis)), x)


def entry(numbers: Tensor, index: int) -> Tensor:
    """One element of a vector: a constant, if the vector is one."""
    return take(numbers, index) if numbers.data is None else numbers.constant(numbers.data[index])


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2 and so on along one axis of `x`."""
    if (size := x.dims[axis]) is not None and size <= 2**16:
        return x.constant(np.arange(size), INT)
    return count_to(size_of(x, axis))


def count_to(stop: Tensor) -> Tensor:
    return op("Range", 0, stop, 1, output_type="i32").between(0, max(stop.bounds[1] - 1, 0))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank`."""
    return reshape(x, [-1 if position == axis else 1 for position in range(rank)])
