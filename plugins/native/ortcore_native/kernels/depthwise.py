"""Depthwise convolution of a channels-last image. Each result is one chain over all its terms.

A strip of adjacent results stays in registers, so that each pixel under it is loaded once for all
the taps of a line. As in `convolution`, a table points to pixels, or to zeros outside the image.
"""

import functools

from ortcore_native.kernels.blocks import ceil_div, rounded_up
from ortcore_native.kernels.convolution import (
    ADDRESS_LANES,
    Axis,
    Line,
    clear,
    coordinates_of,
    lines_under,
)
from ortcore_native.kernels.matmul import Fetch
from ortcore_native.language import (
    I64,
    Builder,
    Pointer,
    Routine,
    Span,
    Value,
    computed_in,
    fma,
    minimum,
    where,
)

STRIP = 8
# Groups of so many channels fit a vector too, and take each of their inputs by a shuffle.
MEMBERS = 1, 2, 4, 8
# A task has up to so many pixels of one line, and so many channels.
TASK_PIXELS, TASK_CHANNELS = 64, 256
# The most taps, and the longest stride, that a strip is unrolled for.
MAX_TAPS, MAX_STRIDE = 7, 2
_LINE_ENTRIES = TASK_PIXELS * MAX_STRIDE + MAX_TAPS + ADDRESS_LANES


def scratch_bytes(lines: int, itemsize: int) -> int:
    """For results, zeros, and a table of so many lines."""
    return (STRIP + 1) * TASK_CHANNELS * itemsize + 8 * lines * _LINE_ENTRIES


def depthwise(
    k: Builder,
    x: Pointer,
    batch: list[Value],
    axes: list[list[Value]],
    w: Pointer,
    channels: Value,
    target: list[Value],
    finish: Routine,
    *,
    taps: int,
    stride: int,
    members: int,
    lanes: int,
    is_ragged: bool,
) -> None:
    """`w` is [taps..., members, C], and `batch` a size and a step.

    Args:
        target: the address that `finish` writes to, and the bytes of its pixels, to fetch early.
        taps: those of the last axis, which is not dilated and has this `stride`. With 1 and 1, each
            tap has a line of the table to itself, and the axis may be any.
        members: the channels of a group, in both the image and the result. They divide `lanes`.
        is_ragged: the channels may not fill whole vectors.
    """
    *outer, last = spatial = [Axis(*axis) for axis in axes]
    dtype = computed_in(x.dtype)
    results = k.scratch(dtype)
    zeros = results + STRIP * TASK_CHANNELS
    table = (zeros + TASK_CHANNELS).cast(I64)
    clear(k, zeros, k.constant(TASK_CHANNELS))
    parts, pitch = (last.kernel, last.stride) if taps == 1 else (k.constant(1), k.constant(1))
    lines = functools.reduce(Value.__mul__, [axis.kernel for axis in outer], parts)

    size = STRIP * lanes * x.dtype.itemsize
    new_pixels = Fetch(k, k.constant(0), k.constant(stride * stride * size))
    new_results = Fetch(k, k.constant(0), k.constant(size))

    def strip(entries: Pointer, weights: Pointer, span: Span, width: Value) -> None:
        new_pixels.advance(stride * stride * size)
        new_results.advance(size)
        sums = [k.variable(k.constant(0, dtype, lanes)) for _ in range(STRIP)]
        for member in range(members):
            for line in k.range(lines):
                rows = [(line * taps + tap) * members + member for tap in range(taps)]
                factors = [(weights + row * channels)[span] for row in rows]
                for at in range((STRIP - 1) * stride + taps):
                    pixel = Pointer.at((entries + line * _LINE_ENTRIES)[at], x.dtype)[span]
                    pixel = pixel.shuffle([n - n % members + member for n in range(lanes)])
                    for n, total in enumerate(sums):
                        if 0 <= at - n * stride < taps:
                            total.value = fma(pixel, factors[at - n * stride], total.value)
        for n, total in enumerate(sums):
            (results + (n * width + span.start)).store(total.value)

    shape = [batch[0], *(axis.output for axis in spatial[:-1])]
    shape += [ceil_div(last.output, TASK_PIXELS), ceil_div(channels, TASK_CHANNELS)]
    for task in k.tasks():
        item, *place, part, chunk = coordinates_of(task, shape)
        window, column = part * TASK_PIXELS, chunk * TASK_CHANNELS
        pixels = minimum(last.output - window, TASK_PIXELS)
        columns = minimum(channels - column, TASK_CHANNELS)
        covered = (rounded_up(pixels, STRIP) - 1) * stride + taps
        image = x + item * batch[1]
        for number, start, is_inside in lines_under(k, image + column, outer, place):
            line = Line(start, last.step, where(is_inside, last.size, 0), zeros)
            for tap in k.range(parts):
                entries = table + (number * parts + tap) * _LINE_ENTRIES
                line.point_along(k, entries, covered, last.at(window, tap), pitch)
        row = task // (shape[-2] * shape[-1]) * last.output + window
        width = rounded_up(columns, lanes)
        # A line's tasks fetch, in order, the first pixels that only the next line reads.
        done, below = window * channels + column * pixels, image
        for axis, at in zip(outer, place):
            below += (axis.at(at, axis.kernel - 1) + int(axis is outer[-1])) * axis.step
        new_pixels.address.value = (below + done * (stride * stride)).address
        written = (row + STRIP) * target[1] + column * pixels * x.dtype.itemsize
        new_results.address.value = target[0] + written
        for first in k.range(0, pixels, STRIP):
            whole = (Span(start, lanes) for start in k.range(0, columns, lanes))
            for span in k.spans(columns, lanes) if is_ragged else whole:
                strip(table + first * stride, w + column, span, width)
            finish(results, width, row + first, minimum(pixels - first, STRIP), column, columns)
