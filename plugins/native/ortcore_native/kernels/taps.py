"""Sums over a window's taps that keep channels apart, on channels-last images.

Each result is one chain over the taps within the image, in a fixed order. Tasks are `matmul`'s: a
row is a pixel, a column is a channel, and an epilogue takes the results.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ortcore_native.kernels.convolution import positions
from ortcore_native.kernels.matmul import TASK_COLUMNS, share
from ortcore_native.language import (
    Builder,
    Pointer,
    Routine,
    Span,
    Value,
    computed_in,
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


def _each_pixel(
    k: Builder,
    x: Pointer,
    shape: Sequence[Value],
    finish: Routine,
    total: Callable[[list[Value], Span], Value],
) -> None:
    """`total` gives some channels of the pixel at some coordinates, the batch's first."""
    *pixels, channels = shape
    rows = functools.reduce(Value.__mul__, pixels)
    results = k.scratch(computed_in(x.dtype))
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

    def total(place: list[Value], span: Span) -> Value:
        found = k.variable(k.constant(0, patches.dtype, span.lanes))
        image = patches + (place[0] * batch_step + span.start)
        for part in _covering(k, spatial, place[1:], image, is_dilated):
            found.value = found.value + part.load(span.lanes, span.present)
        return found.value

    _each_pixel(k, patches, shape, finish, total)
