"""Placing the products of a transposed convolution in a channels-last image, through an epilogue.

Where patches overlap, each result is one chain over those that cover it, in a fixed order.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ortcore_native.kernels.convolution import coordinates_of, is_within, positions, segments
from ortcore_native.kernels.matmul import TASK_COLUMNS, share
from ortcore_native.language import (
    I64,
    Builder,
    DType,
    Pointer,
    Routine,
    Span,
    Value,
    maximum,
    minimum,
    where,
)

# Channels are taken in the widest of these that fits. The narrowest also takes the rest.
_WIDTHS = 64, 32, 16


class Axis(NamedTuple):
    """One spatial axis. `step` is the input's, and `tap_step` lies between taps, in elements."""

    size: Value
    step: Value
    kernel: Value
    tap_step: Value
    stride: Value
    dilation: Value
    before: Value


def _covering(
    k: Builder, axes: Sequence[Axis], place: Sequence[Value], x: Pointer, is_dilated: bool
) -> Iterator[Pointer]:
    """The elements of the patches that fall on one pixel."""
    if not axes:
        yield x
        return
    axis = axes[0]
    at, reach = place[0] + axis.before, (axis.kernel - 1) * axis.dilation
    first = maximum(at - reach + axis.stride - 1, 0) // axis.stride
    end = where(at < 0, 0, minimum(at // axis.stride + 1, axis.size))
    for patch in k.range(first, end):
        distance = at - patch * axis.stride
        tap = distance // axis.dilation if is_dilated else distance
        with k.when(tap * axis.dilation == distance):
            inner = x + (patch * axis.step + tap * axis.tap_step)
            yield from _covering(k, axes[1:], place[1:], inner, is_dilated)


def overlap(
    k: Builder,
    patches: Pointer,
    batch_step: Value,
    axes: list[list[Value]],
    shape: list[Value],
    finish: Routine,
    *,
    is_dilated: bool,
) -> None:
    """Add patches, [N, spatial..., taps..., C], into an image of `shape`, [N, spatial..., C]."""
    spatial = [Axis(*axis) for axis in axes]

    *pixels, channels = shape
    rows, results = functools.reduce(Value.__mul__, pixels), k.scratch(patches.dtype)

    def total(place: list[Value], span: Span) -> Value:
        found = k.variable(k.constant(0, patches.dtype, span.lanes))
        image = patches + (place[0] * batch_step + span.start)
        for part in _covering(k, spatial, place[1:], image, is_dilated):
            found.value = found.value + part.load(span.lanes, span.present)
        return found.value

    for task in k.tasks():
        _, row, height, column, count = share(task, rows, channels)
        done = k.variable(0)
        for lanes, is_partial in [*((width, False) for width in _WIDTHS), (_WIDTHS[-1], True)]:
            first = done.value
            with k.when(count - first >= (1 if is_partial else lanes)):
                span = Span(column + first, lanes, count - first if is_partial else None)
                for number, place in positions(k, row, height, pixels):
                    (results + (number * TASK_COLUMNS + first)).store(total(place, span))
                done.value = first + lanes
        finish(results, TASK_COLUMNS, row, height, column, count)


class Phases(NamedTuple):
    """One spatial axis. Each window gives `stride` results, and the first few are `cropped`."""

    windows: Value
    stride: Value
    cropped: Value
    output: Value


def spread(
    k: Builder, axes: list[list[Value]], channels: Value, finishes: list[Routine], *, dtype: DType
) -> None:
    """An epilogue for a convolution whose columns are [phases..., C], which takes them to pixels.

    There are as many `finishes` as the last axis's stride, and each has every so many pixels.
    """
    address, pitch, first_row, rows, column, columns = k.parameters
    *outer, last = spatial = [Phases(*axis) for axis in axes]
    count, strides = len(finishes), [axis.stride for axis in spatial]
    shape = [first_row + rows, *(axis.windows for axis in spatial)]
    for done, (item, *place, window), length in segments(k, first_row, rows, shape):
        for phase in k.range(column // channels, (column + columns - 1) // channels + 1):
            *offsets, offset = coordinates_of(phase, strides)
            line, is_inside = item, item == item
            for axis, at, within in zip(outer, place, offsets):
                position = at * axis.stride + within - axis.cropped
                line = line * axis.output + position
                is_inside &= is_within(position, axis.output)
            pixel = window * count + offset - last.cropped
            skipped = (pixel < 0).to(I64)
            kept = minimum((last.output - pixel + count - 1) // count, length) - skipped
            start = maximum(column, phase * channels)
            width = minimum(column + columns, (phase + 1) * channels) - start
            tile = Pointer.at(address, dtype) + ((done + skipped) * pitch + start - column)
            row = line * last.output + pixel + skipped * count
            with k.when(is_inside & (kept > 0)):
                for n in k.switch(row % count, range(count)):
                    finishes[n](tile, pitch, row // count, kept, start - phase * channels, width)
