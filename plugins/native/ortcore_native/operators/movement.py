"""Operators that change only how a tensor is seen, and Concat."""

import functools
import math
from collections.abc import Sequence

import onnx_ir as ir

from ortcore.plugin import Unsupported, attributes, rank
from ortcore_native.language import I64
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Reshaped, Turned
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.table import ANY, CACHES, MOVABLE, lowers
from ortcore_native.lowering.tensors import Known, Tensor, View
from ortcore_native.operators.axes import axis_flags, with_flagged, without_flagged

# Bounds of a Slice that stand for "to the end", since no axis is this long.
_ENDLESS = 2**62


def product(shape: Sequence[Dim]) -> Dim:
    return math.prod(shape)


def constant_axes(
    listed: Sequence[int] | None, operand: Tensor | None, rank: int
) -> list[int] | None:
    """Axes from an attribute or from an input, counted from the front. None if neither is given."""
    if operand is not None:
        if operand.constant is None:
            raise Unsupported("its axes are not constant", "shape")
        listed = operand.constant.ravel().tolist()
    if listed is None:
        return None
    if not all(-rank <= axis < rank for axis in listed):
        raise ValueError(f"axes {list(listed)} are out of range for rank {rank}")
    axes = [axis % rank for axis in listed]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axes {list(listed)} repeat")
    return axes


@lowers("Identity", types=MOVABLE)
def identity(p: Program, x: Tensor) -> Tensor:
    return x


@lowers("Shape", types=MOVABLE)
def shape_of(p: Program, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Known.of(list(x.shape[start:end]), I64)


@lowers("Size", types=MOVABLE)
def size_of(p: Program, x: Tensor) -> Tensor:
    return Known.of(x.size, I64)


@lowers("Reshape", since=5, types=MOVABLE)
def reshape(p: Program, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return p.reshape(x, resolved_shape(p, x, shape, allowzero))


def resolved_shape(p: Program, x: Tensor, shape: Tensor, allowzero: int) -> list[Dim]:
    """A Reshape's sizes, with those for 0 and -1 filled in."""
    wanted = p.integers(shape)
    for axis, size in enumerate(wanted):
        if allowzero:
            continue
        if axis >= x.rank:
            p.require(1 - sizes.equal(size, 0), "a size of 0 has no axis to copy")
        elif size == 0 or not sizes.at_most(0, size):
            wanted[axis] = sizes.select(sizes.equal(size, 0), x.shape[axis], size)
        elif size != x.shape[axis]:
            # A computed size is next to never meant to copy another, and is simpler left as it is.
            is_plain = sizes.either(sizes.less(0, size), sizes.equal(x.shape[axis], 0))
            p.require(is_plain, "a computed size is 0")
    missing = [sizes.equal(size, -1) for size in wanted]
    if -1 in wanted:
        missing = [int(size == -1) for size in wanted]
    reason = "its shape has a negative size"
    known = [p.natural(sizes.select(m, 1, size), reason) for m, size in zip(missing, wanted)]
    if all(m == 0 for m in missing):
        return known
    rest, count = product(known), sum(missing)
    p.require(sizes.less(count, 2), "its shape has -1 twice")
    p.require(sizes.either(sizes.less(0, rest), sizes.equal(count, 0)), "its -1 is ambiguous")
    exact = sizes.quotient(x.size, rest)
    inferred = x.size // rest if exact is None else exact
    return [sizes.select(m, inferred, size) for m, size in zip(missing, known)]


@lowers("Flatten", types=MOVABLE)
def flatten(p: Program, x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == x.rank else x.axis(axis)
    return p.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@lowers("Squeeze", types=MOVABLE)
def squeeze(
    p: Program, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] | None = None
) -> Tensor:
    if given is not None and given.constant is None:
        named = p.integers(given)
        flags = axis_flags(p, named, x.rank)
        for flag, size in zip(flags, x.shape):
            p.same(sizes.select(flag, size, 1), 1, "an axis to squeeze is not of size 1")
        return p.reshape(x, without_flagged(x.shape, flags, len(named)))
    chosen = constant_axes(axes, given, x.rank)
    if chosen is None:
        if any(isinstance(size, Size) for size in x.shape):
            raise Unsupported("without axes, its rank depends on the input's sizes", "shape")
        chosen = [axis for axis, size in enumerate(x.shape) if size == 1]
    for axis in chosen:
        p.same(x.shape[axis], 1, "an axis to squeeze is not of size 1")
    kept = [axis for axis in range(x.rank) if axis not in chosen]
    if isinstance(x, View) and not x.is_packed:
        return x.transposed(kept)
    return p.reshape(x, [x.shape[axis] for axis in kept])


@lowers("Unsqueeze", types=MOVABLE)
def unsqueeze(
    p: Program, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] | None = None
) -> Tensor:
    named = list(axes or ()) if given is None else p.integers(given)
    flags = axis_flags(p, named, x.rank + len(named))
    return p.reshape(x, with_flagged(x.shape, flags))


@lowers("Transpose", types=MOVABLE)
def transpose(p: Program, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = range(x.rank)[::-1] if perm is None else perm
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"perm {list(order)} does not fit rank {x.rank}")
    return transposed(p, x, order)


def transposed(p: Program, x: Tensor, order: Sequence[int]) -> Tensor:
    if isinstance(x, Turned) and x.stored is None and order[0] == 1:
        return x.source
    lazy = x.transposed(order) if isinstance(x, Reshaped) else None
    return lazy or p.view(x).transposed(order)


@lowers("Expand", since=8, types=ANY)
def expand(p: Program, x: Tensor, shape: Tensor) -> Tensor:
    wanted = tuple(p.natural(size, "its shape has a negative size") for size in p.integers(shape))
    result = p.broadcast(x.shape, wanted)
    return x if result == x.shape else p.view(x).broadcast_to(result)


@lowers("Slice", types=MOVABLE)
def sliced(
    p: Program,
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    along: Tensor | None = None,
    strides: Tensor | None = None,
    *,
    starts: Sequence[Dim] = (),
    ends: Sequence[Dim] = (),
    axes: Sequence[int] | None = None,
) -> Tensor:
    if first is not None and last is not None:
        starts, ends = p.integers(first), p.integers(last)
    steps = [1] * len(starts) if strides is None else p.integers(strides)
    if along is not None and along.constant is None:
        return _sliced_along_unknown_axes(p, x, starts, ends, p.integers(along), steps)
    chosen = constant_axes(axes, along, x.rank)
    chosen = [*map(x.axis, range(len(starts)))] if chosen is None else chosen
    view = p.view(x)
    for axis, start, end, step in zip(chosen, starts, ends, steps, strict=True):
        view = _slice_axis(p, view, axis, start, end, step)
    return view


def _sliced_along_unknown_axes(
    p: Program,
    x: Tensor,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[Dim],
    steps: Sequence[Dim],
) -> Tensor:
    view = p.view(x)
    matches = [
        [sizes.equal(named, axis) + sizes.equal(named, axis - x.rank) for named in axes]
        for axis in range(x.rank)
    ]
    p.same(sum(map(sum, matches)), len(axes), "an axis is out of range")
    for axis, found in enumerate(matches):
        p.require(sizes.less(sum(found), 2), "its axes repeat")
        bounds: list[Dim] = [0, x.shape[axis], 1]
        for is_it, *given in zip(found, starts, ends, steps, strict=True):
            bounds = [sizes.select(is_it, new, old) for new, old in zip(given, bounds)]
        view = _slice_axis(p, view, axis, *bounds)
    return view


def _slice_axis(p: Program, view: View, axis: int, start: Dim, end: Dim, step: Dim) -> View:
    length = view.shape[axis]
    p.require(1 - sizes.equal(step, 0), "a step is 0")
    backward = sizes.less(step, 0)

    def clamped(index: Dim, low: Dim) -> Dim:
        high = length - backward
        if isinstance(index, int) and abs(index) >= _ENDLESS:
            return high if index > 0 else sizes.minimum(low, high)
        index = index + length * sizes.less(index, 0)
        return sizes.minimum(sizes.maximum(index, low), high)

    start, end = clamped(start, 0), clamped(end, -backward)
    step = sizes.minimum(sizes.maximum(step, -_ENDLESS), _ENDLESS)
    span = sizes.maximum(sizes.select(backward, start - end, end - start), 0)
    count = sizes.ceil_div(span, sizes.select(backward, -step, step))
    # A step past the end is never taken, and would overflow a stride.
    is_small = isinstance(step, int) and abs(step) < 2**16
    return view.sliced(
        axis, start, count, step if is_small else sizes.sealed(step * sizes.less(1, count))
    )


@lowers("Split", since=2, types=ANY)
def split(
    p: Program,
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    axis: int,
    split: Sequence[Dim] | None = None,
    num_outputs: int | None = None,
    n_outputs: int,
) -> tuple[Tensor, ...]:
    axis, view = x.axis(axis), p.view(x)
    total = x.shape[axis]
    parts = split if lengths is None else p.integers(lengths)
    if not parts:
        each = sizes.ceil_div(total, n_outputs) if num_outputs else total // n_outputs
        parts = [each] * (n_outputs - 1) + [total - each * (n_outputs - 1) if num_outputs else each]
    if len(parts) != n_outputs or num_outputs not in (None, n_outputs):
        raise ValueError(f"it has {n_outputs} outputs for {num_outputs or len(parts)} parts")
    parts = [p.natural(part, "a part has a negative size") for part in parts]
    p.same(sum(parts), total, "its parts do not add up to the axis")
    return tuple(view.sliced(axis, sum(parts[:n]), part) for n, part in enumerate(parts))


@lowers("Concat", since=4, types=MOVABLE)
def concat(p: Program, *parts: Tensor, axis: int) -> Tensor:
    first = parts[0]
    axis = first.axis(axis)
    if any(part.rank != first.rank for part in parts):
        raise ValueError("its inputs' ranks differ")
    same = functools.partial(p.same, reason="its inputs' shapes differ")
    shape = tuple(
        sum(column) if position == axis else functools.reduce(same, column)
        for position, column in enumerate(zip(*(part.shape for part in parts)))
    )
    is_cache = isinstance(first, View) and first.buffer.axis is not None
    if not is_cache and any(part.is_channels_last for part in parts):
        result = p.new(shape, first.dtype, channels_last=True)
    else:
        result = p.grown(first, shape, axis)
    start: Dim = 0
    for position, part in enumerate(parts):
        place = result.sliced(axis, start, part.shape[axis])
        # Its own sizes, which are known to be equal, let the copy see that nothing is broadcast.
        place = place.restrided(part.shape, place.strides)
        p.copy(part, place, when=1 if position else 1 - p.in_place(first, result))
        start += part.shape[axis]
    return result


def _concat_cache(node: ir.Node) -> list[tuple[int, int, int]]:
    count = rank(node.inputs[0])
    return [(0, 0, attributes(node)["axis"] % count)] if count else []


CACHES["", "Concat"] = _concat_cache
