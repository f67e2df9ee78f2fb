"""Pools over channels-last images. A window visits only the pixels under it, in row-major order."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ortcore_native.kernels.folds import greatest, identity, items, plus
from ortcore_native.language import (
    F64,
    I64,
    Builder,
    DType,
    Pointer,
    Span,
    Value,
    computed_in,
    maximum,
    minimum,
    where,
)

# The vectors of channels that share one walk over a window.
_VECTORS = 4


class Axis(NamedTuple):
    """A `Slide` within a kernel."""

    size: Value
    output: Value
    kernel: Value
    stride: Value
    dilation: Value
    before: Value
    after: Value


class Reach(NamedTuple):
    """One window along one axis: the pixels `range(first, stop, step)` of `size`."""

    first: Value
    stop: Value
    step: Value | int
    size: Value
    # How many of its taps lie in the image, and how many in the image or its pads.
    inside: Value
    padded: Value


def _reach(axis: Axis, position: Value, is_dilated: bool) -> Reach:
    start = position * axis.stride - axis.before
    step = axis.dilation if is_dilated else 1

    def taps_below(bound: Value | int) -> Value:
        return minimum((maximum(bound - start, 0) + step - 1) // step, axis.kernel)

    skipped, taken = taps_below(0), taps_below(axis.size)
    # The standard's dilated case counts what ceil_mode reaches past the pads. PyTorch, whose
    # average pools are never dilated, does not.
    padded = axis.kernel if is_dilated else taps_below(axis.size + axis.after)
    first, stop = start + skipped * step, start + taken * step
    return Reach(first, stop, step, axis.size, taken - skipped, padded)


def _windows(
    k: Builder, slides: list[list[Value]], tiling: list[Value], is_dilated: bool
) -> Iterator[tuple[Value, Value, list[Reach]]]:
    """Each window's image, its number among all windows, and its reach along each axis."""
    *outer, last = (Axis(*slide) for slide in slides)
    count, per_task, strips, width = tiling
    for item in items(k, per_task, count):
        row, column = item // strips, item % strips * width
        image, reaches = row, list[Reach]()
        for axis in reversed(outer):
            reaches.insert(0, _reach(axis, image % axis.output, is_dilated))
            image //= axis.output
        for at in k.range(column, minimum(column + width, last.output)):
            yield image, row * last.output + at, [*reaches, _reach(last, at, is_dilated)]


def _pixels(k: Builder, outer: Value, reaches: Sequence[Reach]) -> Iterator[Value]:
    """The numbers of a window's pixels, counting from the first image's first."""
    reach, *inner = reaches
    base = outer * reach.size
    for pixel in k.range(base + reach.first, base + reach.stop, reach.step):
        yield from _pixels(k, pixel, inner) if inner else [pixel]


def channel_blocks(k: Builder, channels: Value, lanes: int) -> Iterator[list[Span]]:
    """Several vectors at a time, and then single ones."""
    whole = channels - channels % (_VECTORS * lanes)
    for start in k.range(0, whole, _VECTORS * lanes):
        yield [Span(start + n * lanes, lanes) for n in range(_VECTORS)]
    for span in k.spans(channels - whole, lanes):
        yield [span._replace(start=whole + span.start)]


def pool(
    k: Builder,
    x: Pointer,
    y: Pointer,
    step: Value,
    channels: Value,
    slides: list[list[Value]],
    tiling: list[Value],
    *,
    kind: str,
    total_type: DType,
    is_dilated: bool,
    lanes: int,
) -> None:
    """`kind` is "max", "sum", "mean" or "padded mean". The result's pixels are `step` apart."""
    combine = greatest if kind == "max" else plus
    neutral = k.constant(identity(combine, total_type), total_type, lanes)
    for image, window, reaches in _windows(k, slides, tiling, is_dilated):
        counts = [reach.inside if kind == "mean" else reach.padded for reach in reaches]
        count = functools.reduce(Value.__mul__, (count.to(F64) for count in counts))
        for spans in channel_blocks(k, channels, lanes):
            totals = [k.variable(neutral) for _ in spans]
            for pixel in _pixels(k, image, reaches):
                for total, span in zip(totals, spans):
                    total.value = combine(total.value, (x + pixel * channels)[span].to(total_type))
            for total, span in zip(totals, spans):
                result = total.value / count.to(total_type) if "mean" in kind else total.value
                (y + window * step)[span] = result.to(computed_in(y.dtype))


def _column_major(pixel: Value, image: Sequence[Value]) -> Value:
    """A pixel's number when the first axis runs fastest."""
    number = pixel.like(0)
    for size in reversed(image):
        number, pixel = number * size + pixel % size, pixel // size
    return number


def max_positions(
    k: Builder,
    x: Pointer,
    y: Pointer,
    step: Value,
    channels: Value,
    slides: list[list[Value]],
    tiling: list[Value],
    *,
    is_column_major: bool,
    is_dilated: bool,
    lanes: int,
) -> None:
    """Where each window first holds NaN or else its maximum, in the flattened [N, C, ...]."""
    shape = [Axis(*slide).size for slide in slides]
    area = math.prod(shape[1:], start=shape[0])
    for image, window, reaches in _windows(k, slides, tiling, is_dilated):
        for span in k.spans(channels, lanes):
            best = k.variable(k.constant(0, computed_in(x.dtype), lanes))
            found = k.variable(k.constant(-1, I64, lanes))
            for pixel in _pixels(k, image, reaches):
                new, old = (x + pixel * channels)[span], best.value
                is_better = (found.value < 0) | (new > old) | ((new != new) & (old == old))
                number = pixel - image * area
                number = _column_major(number, shape) if is_column_major else number
                best.value = where(is_better, new, old)
                found.value = where(is_better, number, found.value)
            planes = image * channels + span.start + k.constant(range(lanes))
            (y + window * step)[span] = found.value + planes * area


def neighbouring_squares(
    k: Builder, x: Pointer, y: Pointer, shape: list[Value], reach: list[Value], per_task: Value
) -> None:
    """For each channel, the sum of squares from `before` channels below it to `after` above.

    Scratch holds one pixel's squares, between that many zeros.
    """
    (pixels, channels), (before, after), lanes = shape, reach, k.target.lanes
    squares = k.scratch(y.dtype)
    for at in k.range(before + channels + after):
        squares[at] = 0
    for pixel in items(k, per_task, pixels):
        for span in k.spans(channels, lanes):
            value = (x + pixel * channels)[span]
            (squares + before)[span] = value * value
        for spans in channel_blocks(k, channels, lanes):
            totals = [k.variable(squares[span]) for span in spans]
            for shift in k.range(1, before + after + 1):
                for total, span in zip(totals, spans):
                    total.value += (squares + shift)[span]
            for total, span in zip(totals, spans):
                (y + pixel * channels)[span] = total.value
