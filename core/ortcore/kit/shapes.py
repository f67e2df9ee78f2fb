"""ONNX's rules for axes, slices, pads and broadcasting, on plain numbers."""

from collections.abc import Iterable, Sequence

from ortcore.kit.lowering import Unsupported


class InvalidOperand(Unsupported, ValueError):
    """Breaks an operator's rules. A translator refuses the node, and a kernel fails the call."""


def checked_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidOperand(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def checked_axes(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front. None stands for all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple([checked_axis(axis, rank) for axis in axes])
    if len(set(found)) != len(found):
        raise InvalidOperand(f"axes {list(axes)} name an axis twice")
    return found


def reduced_axes(axes: Iterable[int], rank: int, noop_with_empty_axes: int) -> tuple[int, ...]:
    """The axes that a Reduce operator folds, in order. It may name an axis twice."""
    chosen = sorted({checked_axis(axis, rank) for axis in axes})
    return tuple(chosen if chosen or noop_with_empty_axes else range(rank))


def axis_slices(
    shape: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> dict[int, slice]:
    """The Python slice that Slice takes of each axis that it names."""
    axes = checked_axes(range(len(starts)) if axes is None else axes, len(shape))
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise InvalidOperand("starts, ends, axes and steps must have the same length")
    if 0 in steps:
        raise InvalidOperand("a step cannot be 0")
    # Going backwards from before the first element, Python takes nothing and ONNX starts at it.
    bounds = zip(axes, starts, ends, steps)
    return {axis: slice(max(start, -shape[axis]), end, step) for axis, start, end, step in bounds}


def pad_widths(pads: Sequence[int], axes: Sequence[int] | None, rank: int) -> list[tuple[int, int]]:
    """What Pad adds before and after each axis."""
    axes = checked_axes(axes, rank)
    if len(pads) != 2 * len(axes):
        raise InvalidOperand(f"pads has {len(pads)} values for {len(axes)} axes")
    by_axis = dict(zip(axes, zip(pads, pads[len(axes) :])))
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """As NumPy's `broadcast_shapes`, whose sizes must be plain integers."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size < 0 or (size != result[axis] and 1 not in (size, result[axis])):
                raise InvalidOperand(f"shapes {[*map(list, shapes)]} cannot be broadcast together")
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)
