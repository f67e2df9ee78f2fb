"""Pad. OpenVINO's kernel does not check its amounts, so they are checked before it runs."""

from collections.abc import Sequence

import numpy as np

from ortcore.plugin import Unsupported, checked_axes
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import forbid, require
from ortcore_openvino.building.numbers import exact
from ortcore_openvino.building.tensor import INT, Operand, Tensor, equal, maximum, minimum, op
from ortcore_openvino.table import NUMBERS, all_of, lowers, only, ranks

_CHECK = all_of(only(mode=("constant", "reflect", "edge", "wrap")), ranks(1))
_TOO_MUCH = "the padding does not fit the tensor"


@lowers("Pad", since=2, until=10, types=NUMBERS, check=_CHECK)
def pad_by_attributes(x: Tensor, *, mode: str, pads: Sequence[int], value: float) -> Tensor:
    return pad(x, x.constant(pads, np.int64), x.constant(value), mode=mode)


@lowers("Pad", since=11, types=NUMBERS, constants=(3,), check=_CHECK)
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> Tensor:
    before, after = _amounts(x, exact(pads), axes)
    padded = [
        axis
        for axis in range(x.rank)
        if any(side.data is None or side.data[axis] for side in (before, after))
    ]
    if pads.bounds[0] < 0:
        if mode != "constant":
            require(pads, (0, shapes.END), "negative padding needs the constant mode")
        else:
            x = _crop(x, before, after)
        before, after = _at_least_zero(before), _at_least_zero(after)
    if mode != "constant":
        for axis in padded:
            first, last = shapes.entry(before, axis), shapes.entry(after, axis)
            x = _pad_from_within(x, axis, first, last, mode)
        return x
    x = exact(x)
    fill = shapes.reshape(exact(value), []) if value and value.dims != (0,) else x.constant(0)
    return padded_with(x, before, after, fill)


def padded_with(x: Tensor, before: Operand, after: Operand, fill: Tensor) -> Tensor:
    """OpenVINO merges padding with zeros into the next window, where it may mean something else."""
    return shapes.drawn_from(op("Pad", x, before, after, fill.hidden, pad_mode="constant"), x, fill)


def _amounts(x: Tensor, pads: Tensor, axes: Tensor | None) -> list[Tensor]:
    """The amounts before and after, each with an entry for every axis."""
    chosen = checked_axes(axes.integers() if axes else None, x.rank)
    count = len(chosen)
    if pads.dims not in ((2 * count,), (None,)):
        raise Unsupported("Pad needs two amounts for each axis")
    if pads.dims == (None,):
        pads = shapes.reshape(pads, [2 * count])
    extended = shapes.vector(pads, 0)
    sides = [
        [chosen.index(axis) + offset if axis in chosen else 2 * count for axis in range(x.rank)]
        for offset in (0, count)
    ]
    if extended.data is not None:
        return [x.constant(extended.data[side], INT) for side in sides]
    return [shapes.take(extended, side) for side in sides]


def _at_least_zero(side: Tensor) -> Tensor:
    return maximum(side, 0) if side.data is None else side.constant(np.maximum(side.data, 0))


def _crop(x: Tensor, before: Tensor, after: Tensor) -> Tensor:
    start, stop = maximum(-before, 0), shapes.shape_of(x) + minimum(after, 0)
    forbid(stop < start, _TOO_MUCH)
    return shapes.drawn_from(op("Slice", x, start, stop, [1] * x.rank, range(x.rank)), x)


def _pad_from_within(x: Tensor, axis: int, before: Tensor, after: Tensor, mode: str) -> Tensor:
    """As a gather, which is right for any amount and safe for any size."""
    size = x.dims[axis]
    if size and before.data is not None and after.data is not None:
        amounts = int(before.data), int(after.data)
        indices = np.pad(np.arange(size), amounts, mode)  # type: ignore[call-overload]
        return shapes.take(x, x.constant(indices, INT), axis)
    length = exact(shapes.size_of(x, axis))
    if not size:
        forbid(equal(length, 0) & (before + after > 0), _TOO_MUCH)
    places = shapes.count_to(length + before + after) - before
    if mode == "edge":
        return shapes.take(x, minimum(maximum(places, 0), length - 1), axis)
    period = maximum(length if mode == "wrap" else length * 2 - 2, 1)
    places = places + period * (before / period + 1)
    places = places - places / period * period
    return shapes.take(x, places if mode == "wrap" else minimum(places, period - places), axis)
