"""Slicing and padding."""

from collections.abc import Sequence

import numpy as np

from ortcore.plugin import pad_widths
from ortcore_coreml.builders.table import builder, refuse_if
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.shapes import LONGEST_AXIS, Size
from ortcore_coreml.mil.tensor import INT, Tensor, ints, op

Cut = tuple[Size | None, Size | None, int]

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": None}


@builder("Slice", until=9)
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return slice_(x, ints(starts), ints(ends), ints(axes) if axes else None)


@builder("Slice", since=10)
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    first, last = shapes.entries_of(starts), shapes.entries_of(ends)
    chosen = axes.settings("its axes") if axes else range(len(first))
    strides = steps.settings("its steps") if steps else [1] * len(first)
    refuse_if(0 in strides, "one of its steps is zero")
    refuse_if(len({*map(len, (first, last, chosen, strides))}) > 1, "its operands differ in length")
    cuts = {
        x.axis(axis): _cut(x, x.axis(axis), start, end, max(-LONGEST_AXIS, min(step, LONGEST_AXIS)))
        for axis, start, end, step in zip(chosen, first, last, strides, strict=True)
    }
    if x.entries and x.rank and not any(isinstance(b, Tensor) for b in cuts.get(0, ())):
        return shapes.vector(x.entries[slice(*cuts.get(0, (None,)))])
    return shapes.sliced(x, cuts)


def _cut(x: Tensor, axis: int, start: Size, end: Size, step: int) -> Cut:
    """Bounds within the axis: MIL does not say what it makes of others."""
    refuse_if((x.shape[axis] or 0) > LONGEST_AXIS, "Core ML is not used to slice so long an axis")
    if step < 0 or (x.shape[axis] and isinstance(start, int) and isinstance(end, int)):
        length = x.fixed(axis)
        start, end = shapes.vector([start, end]).settings("the bounds of a backward slice")
        # Python has an empty slice where ONNX has the first element.
        picked = range(length)[max(start, -length) : end : step]
        refuse_if(not picked, "Core ML has no empty tensors")
        stop = picked[-1] + (1 if step > 0 else -1)
        return picked[0], stop if stop >= 0 else None, step
    is_whole = isinstance(end, int) and end >= LONGEST_AXIS
    size = shapes.size_of(x, axis)
    return _clamped(start, size), None if is_whole else _clamped(end, size), step


def _clamped(bound: Size, size: Size) -> Size | None:
    if isinstance(bound, int):
        if bound == 0 or bound <= -LONGEST_AXIS:
            return 0
        bound = ints([min(bound, LONGEST_AXIS)])
    if bound.bounds[0] < 0:
        bound = (bound + (bound < 0).to(INT) * size).apply("maximum", 0)
    return bound.apply("minimum", size)


@builder("Pad", since=2, until=10)
def pad_by_attributes(x: Tensor, *, pads: Sequence[int], mode: str, value: float) -> Tensor:
    return pad(x, ints(pads), x.like(value), mode=mode)


@builder("Pad", since=11)
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str
) -> Tensor:
    given = pads.settings("its pads")
    amounts = pad_widths(given, axes.settings("its axes") if axes else None, x.rank)
    if mode == "constant":
        has_value = value is not None and 0 not in value.shape
        return pad_with(x, amounts, shapes.reshape(value, []) if value and has_value else x.like(0))
    refuse_if(mode not in _PAD_MODES, f"the mode {mode!r} is unknown")
    refuse_if(min(given, default=0) < 0, f"runtimes differ on negative pads in {mode} mode")
    return _pad_from_within(x, amounts, mode)


def pad_with(x: Tensor, amounts: Sequence[tuple[int, int]], value: Tensor) -> Tensor:
    """Negative amounts crop."""
    cuts: dict[int, Cut] = {
        axis: (max(-before, 0), after if after < 0 else None, 1)
        for axis, (before, after) in enumerate(amounts)
        if min(before, after) < 0
    }
    for axis, (before, after) in enumerate(amounts):
        # A call that crops a whole axis away is found by its empty result, unless it pads too.
        length = x.fixed(axis) if before * after < 0 else x.shape[axis]
        is_gone = length and length + min(before, 0) + min(after, 0) < 1
        refuse_if(is_gone, "it crops a whole axis away")
    x = shapes.sliced(x, cuts) if cuts else x
    flat = [max(amount, 0) for pair in amounts for amount in pair]
    if any(flat) and x.is_float and value.data is not None:
        return op("pad", x=x, pad=flat, mode="constant", constant_val=value)
    for axis, pair in enumerate(amounts):
        head, tail = ([_border(x, axis, n, value)] if n > 0 else [] for n in pair)
        x = shapes.concat([*head, x, *tail], axis)
    return x


def _border(x: Tensor, axis: int, width: int, value: Tensor) -> Tensor:
    sizes = shapes.sizes_of(x)
    sizes[axis] = width
    return shapes.expand(value, sizes)


def _pad_from_within(x: Tensor, amounts: Sequence[tuple[int, int]], mode: str) -> Tensor:
    """Core ML reflects and replicates only floats, on the last two axes, and only once."""
    padded = [axis for axis, pair in enumerate(amounts) if any(pair)]
    if not padded:
        return x
    is_narrow = all(max(amounts[axis]) < (x.shape[axis] or LONGEST_AXIS) for axis in padded)
    if _PAD_MODES[mode] and x.is_float and x.rank > 2 and padded[0] >= x.rank - 2 and is_narrow:
        flat = [amount for pair in amounts for amount in pair]
        return op("pad", x=x, pad=flat, mode=_PAD_MODES[mode])
    for axis in padded:
        indices = np.pad(np.arange(x.fixed(axis)), amounts[axis], mode)  # type: ignore[call-overload]
        x = shapes.gather(x, ints(indices), axis)
    return x
