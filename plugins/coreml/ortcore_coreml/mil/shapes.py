"""Reshaping, slicing and joining tensors, where any size may be known only in a run."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from ortcore.plugin import Unsupported, checked_axes
from ortcore_coreml.mil.tensor import BOOL, INT, Operand, Tensor, ints, op

# A number, or a tensor of shape [1].
Size: TypeAlias = int | Tensor

# Calls with a longer dynamic axis, or a larger tensor, are declined.
LONGEST_AXIS = 2**24
MAX_ELEMENTS = 2**31 - 1
_MAX_ENTRIES = 16


def size_of(x: Tensor, axis: int) -> Size:
    if (size := x.shape[x.axis(axis)]) is not None:
        return size
    return take(op("shape", x=x), 0, x.axis(axis), x.axis(axis) + 1).within(1, LONGEST_AXIS)


def sizes_of(x: Tensor, axes: Iterable[int] | None = None) -> list[Size]:
    return [size_of(x, axis) for axis in (range(x.rank) if axes is None else axes)]


def product(sizes: Sequence[Size]) -> Size:
    """The product of some sizes of one tensor, which therefore cannot overflow."""
    known = math.prod(size for size in sizes if isinstance(size, int))
    unknown = [size for size in sizes if isinstance(size, Tensor)]
    if not unknown:
        return known
    total = unknown[0] if known == 1 else unknown[0] * known
    for size in unknown[1:]:
        total = total * size
    return total.within(1, MAX_ELEMENTS)


def bounds_of(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size.bounds


def vector(sizes: Sequence[Size]) -> Tensor:
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) == len(sizes):
        return ints(known)
    result = concat([ints([size]) if isinstance(size, int) else size for size in sizes], 0)
    result.entries = list(sizes)
    return result


def entries_of(x: Tensor) -> list[Size]:
    """The entries of a short vector of integers, as numbers wherever they are known."""
    if x.data is not None:
        return x.data.ravel().tolist()
    if x.entries and x.rank:
        return list(x.entries)
    if x.rank != 1:
        raise Unsupported("one of its operands is not a vector", "shape")
    return [x] if x.shape == (1,) else [take(x, 0, i, i + 1) for i in range(x.fixed(0))]


def is_short(x: Tensor) -> bool:
    return x.dtype == INT and x.rank == 1 and 0 < (x.shape[0] or 0) <= _MAX_ENTRIES


def scalar(size: Size) -> Tensor:
    if isinstance(size, int):
        return ints(size)
    result = reshape(size, [])
    result.entries = [size]
    return result


def _rearranged(x: Tensor, result: Tensor) -> Tensor:
    result.source = x.source
    return result


def reshape(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """One size may be -1."""
    known = tuple(size for size in sizes if isinstance(size, int))
    if len(known) == len(sizes):
        if known == x.shape:
            return x
        if x.data is not None:
            count, volume = x.data.size, abs(math.prod(known))
            fits = volume and count % volume == 0 if -1 in known else count == volume
            if not fits or known.count(-1) > 1:
                raise Unsupported(f"shape {list(x.shape)} cannot become {list(known)}", "shape")
            return x.like(x.data.reshape(known))
    if not sizes:
        if any(x.fixed(axis) != 1 for axis in range(x.rank)):
            raise Unsupported("one of its operands is not a scalar", "shape")
        return squeeze(reshape(x, [1]), [0])
    if len(known) == len(sizes) - 1 and -1 not in known:
        # Core ML plans better for a target that is constant.
        sizes = [size if isinstance(size, int) else -1 for size in sizes]
    if not x.rank:
        return unsqueeze(x, range(len(sizes)))
    result = op("reshape", x=x, shape=vector(sizes))
    result.shape = tuple(
        size if isinstance(size, int) and size > 0 else found
        for size, found in zip(sizes, result.shape)
    )
    return _rearranged(x, result)


def unsqueeze(x: Tensor, axes: Iterable[int]) -> Tensor:
    if not (chosen := sorted(axes)):
        return x
    if x.data is not None:
        return x.like(np.expand_dims(x.data, chosen))
    return _rearranged(x, op("expand_dims", x=x, axes=chosen))


def new_axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    """The places of axes that are to be added, counted from the start of the result."""
    return list(checked_axes(axes, x.rank + len(axes)))


def squeeze(x: Tensor, axes: Iterable[int]) -> Tensor:
    if not (chosen := sorted(axes)):
        return x
    if not all(isinstance(x.var.shape[axis], int | np.integer) for axis in chosen):
        # MIL squeezes only what it knows to be 1.
        x = op("reshape", x=x, shape=vector(_with_ones(x, chosen)))
    return _rearranged(x, op("squeeze", x=x, axes=chosen))


def _with_ones(x: Tensor, axes: Sequence[int]) -> list[Size]:
    return [1 if axis in axes else size_of(x, axis) for axis in range(x.rank)]


def with_rank(x: Tensor, rank: int) -> Tensor:
    return unsqueeze(x, range(rank - x.rank))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along `axis` of a tensor of that rank."""
    return unsqueeze(x, range(1, rank - axis)) if x.rank else x


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A vector with an entry for each channel of `x`, shaped to broadcast."""
    if x.rank < 2 or vector.rank != 1 or vector.fixed(0) != x.fixed(1):
        raise Unsupported("a parameter does not have one entry for each channel", "shape")
    return along(vector, 1, x.rank)


def check_fits(x: Tensor, *operands: Tensor | None) -> None:
    """Where ONNX broadcasts only one way, the operands must not make `x` any larger."""
    for operand in filter(None, operands):
        axes = [axis for axis in range(-operand.rank, 0) if operand.shape[axis] != 1]
        if operand.rank > x.rank or any(operand.fixed(i) not in (1, x.fixed(i)) for i in axes):
            raise Unsupported("one of its operands does not broadcast to its data", "shape")


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(x.rank)):
        return x
    if x.data is not None:
        return x.like(x.data.transpose(order))
    result = op("transpose", x=x, perm=list(order))
    result.shape = tuple(x.shape[axis] for axis in order)
    return _rearranged(x, result)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return covering(op("concat", values=list(parts), axis=axis), parts)


def covering(result: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Note that each element of `result` is one of those of `parts`."""
    return result.within(min(p.bounds[0] for p in parts), max(p.bounds[1] for p in parts))


def take(x: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    return sliced(x, {axis: (start, stop, 1)})


def sliced(x: Tensor, cuts: dict[int, tuple[Size | None, Size | None, int]]) -> Tensor:
    """As in Python, by axis. The bounds must be within the axis."""
    starts, stops, steps = zip(*(cuts.get(axis, (None, None, 1)) for axis in range(x.rank)))
    return op(
        "slice_by_index",
        x=x,
        begin=vector([0 if start is None else start for start in starts]),
        end=vector([0 if stop is None else stop for stop in stops]),
        stride=list(steps),
        begin_mask=[start is None for start in starts],
        end_mask=[stop is None for stop in stops],
    )


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The indices must be in range, and not negative."""
    if x.dtype == BOOL:
        return gather(x.to(INT), indices, axis).to(BOOL)
    if not indices.rank:
        return squeeze(gather(x, unsqueeze(indices, [0]), axis), [axis])
    return op("gather", x=x, indices=indices, axis=axis)


def expand(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Broadcast both ways, as ONNX's Expand does."""
    x = with_rank(x, len(sizes))
    wanted: list[Size] = [*[1] * (x.rank - len(sizes)), *sizes]
    # An axis that is longer than 1 already has its size.
    wanted = [size if have in (1, None) else 1 for size, have in zip(wanted, x.shape)]
    if all(size == 1 for size in wanted):
        return x
    if all(have == 1 or size == 1 for size, have in zip(wanted, x.shape)):
        return op("tile", x=x, reps=vector(wanted))
    return _times_ones(x, op("fill", shape=vector(wanted), value=_number(x).like(1)))


def _number(x: Tensor) -> Tensor:
    return ints(0) if x.dtype == BOOL else x


def _times_ones(x: Tensor, ones: Tensor) -> Tensor:
    return (x.to(ones.dtype) * ones).within(*x.bounds).to(x.dtype)


def where(condition: Tensor, a: Tensor, b: Operand) -> Tensor:
    b = a.like(b)
    if not _spans(condition, a, b):
        # coremltools types the result by `a` and `b` alone.
        ones = op("fill_like", ref_tensor=condition, value=_number(a).like(1))
        a, b = (_times_ones(a, ones), b) if _is_finite(a) else (a, _times_ones(b, ones))
    return covering(op("select", cond=condition, a=a, b=b), [a, b])


def _is_finite(x: Tensor) -> bool:
    return x.data is not None and bool(np.isfinite(x.data).all())


def _spans(condition: Tensor, *branches: Tensor) -> bool:
    """Whether the branches are sure to broadcast to at least the condition's shape."""
    shapes = [branch.var.shape for branch in branches]
    return all(
        any(len(shape) >= -axis and size in (1, shape[axis]) for shape in shapes)
        for axis, size in enumerate(condition.var.shape, -condition.rank)
    )


def iota(size: Size) -> Tensor:
    if isinstance(size, int):
        return ints(np.arange(size))
    return op("range_1d", start=ints(0), end=scalar(size), step=ints(1)).within(0, size.bounds[1])


def reduce(name: str, x: Tensor, axes: Iterable[int], *, keep: bool = True) -> Tensor:
    chosen = sorted(axes)
    return op(f"reduce_{name}", x=x, axes=chosen, keep_dims=keep) if chosen else x
