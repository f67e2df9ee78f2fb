"""Convolution of a channels-last image, as one of `products`.

A row of the left matrix is one window: taps in row-major order, and channels within each tap. The
image is not padded: the table's entries for taps outside it point to zeros.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ortcore_native.kernels.blocks import TABLE_ROWS, rounded_up
from ortcore_native.language import (
    I64,
    U64,
    Builder,
    Pointer,
    Span,
    Value,
    Variable,
    maximum,
    minimum,
    where,
)

# The addresses that `point_along` writes at once.
ADDRESS_LANES = 4


class Axis(NamedTuple):
    """One spatial axis. `step` is the input's, in elements."""

    size: Value
    step: Value
    output: Value
    kernel: Value
    stride: Value
    dilation: Value
    before: Value

    def at(self, window: Value, tap: Value | int) -> Value:
        return window * self.stride - self.before + tap * self.dilation


def is_within(at: Value, size: Value) -> Value:
    return at.to(U64) < size.to(U64)


def coordinates_of(number: Value, shape: Sequence[Value]) -> list[Value]:
    """In row-major order. The first size is not read."""
    found: list[Value] = []
    for size in reversed(shape[1:]):
        found.insert(0, number % size)
        number = number // size
    return [number, *found]


def positions(
    k: Builder, first: Value, count: Value, shape: Sequence[Value]
) -> Iterator[tuple[Value, list[Value]]]:
    """Counts from 0, with the coordinates of `count` elements from `first` in row-major order."""
    coordinates: list[Variable] = [k.variable(at) for at in coordinates_of(first, shape)]
    for number in k.range(count):
        yield number, [coordinate.value for coordinate in coordinates]
        carry = k.constant(1)
        for coordinate, size in zip(reversed(coordinates), reversed(shape)):
            moved = coordinate.value + carry
            coordinate.value, carry = where(moved == size, 0, moved), (moved == size).to(I64)


def segments(
    k: Builder, first: Value, count: Value, shape: Sequence[Value]
) -> Iterator[tuple[Value, list[Value], Value]]:
    """As `positions`, but for each stretch along the last axis, and with its length."""
    *outer, width = shape
    skipped = first % width
    lines = (skipped + count + width - 1) // width
    for line, place in positions(k, first // width, lines, outer):
        start = where(line == 0, skipped, 0)
        done = line * width + start - skipped
        yield done, [*place, start], minimum(width - start, count - done)


def lines_under(
    k: Builder, image: Pointer, axes: Sequence[Axis], place: Sequence[Value]
) -> Iterator[tuple[Value, Pointer, Value]]:
    """A window's taps along these axes: each one's number, place, and whether it is inside."""
    if not axes:
        yield k.constant(0), image, k.constant(0) == 0
        return
    axis = axes[-1]
    for number, outer, is_inside in lines_under(k, image, axes[:-1], place[:-1]):
        for tap in k.range(axis.kernel):
            at = axis.at(place[-1], tap)
            inner = outer + at * axis.step
            yield number * axis.kernel + tap, inner, is_inside & is_within(at, axis.size)


class Line(NamedTuple):
    """Pixels `step` apart. Beyond `size` of them there are zeros."""

    start: Pointer
    step: Value
    size: Value
    zeros: Pointer

    def point_along(
        self, k: Builder, entries: Pointer, count: Value, first: Value, pitch: Value
    ) -> None:
        """Write the addresses of `count` pixels, `pitch` apart, and a few more."""
        step = self.step * self.start.dtype.itemsize
        at = k.variable(k.constant(range(ADDRESS_LANES)) * pitch + first)
        starts = k.constant(range(ADDRESS_LANES)) * (pitch * step)
        addresses = k.variable(starts + (self.start.address + first * step))
        for entry in k.range(0, count, ADDRESS_LANES):
            is_inside = (at.value >= 0) & (at.value < self.size)
            (entries + entry).store(where(is_inside, addresses.value, self.zeros.address))
            at.value += pitch * ADDRESS_LANES
            addresses.value += pitch * step * ADDRESS_LANES


def clear(k: Builder, memory: Pointer, count: Value) -> None:
    """It may overrun by a vector."""
    lanes = k.target.vector_bytes // memory.dtype.itemsize
    for start in k.range(0, count, lanes):
        memory[Span(start, lanes)] = 0


def window_rows(
    k: Builder,
    image: Pointer,
    batch: list[Value],
    axes: list[list[Value]],
    joined: Value,
    zero_count: Value,
) -> None:
    """A routine for `products.by_panels` to locate windows.

    After the table it needs `zero_count` elements and a vector.

    Args:
        batch: its size and step.
        joined: how many taps of the last axis make one run: 1, or all if that axis is not padded.
    """
    table, first, rows = Pointer.at(k.parameters[0], I64), *k.parameters[1:3]
    *outer, last = spatial = [Axis(*axis) for axis in axes]
    taps = last.kernel // joined
    runs = functools.reduce(Value.__mul__, [axis.kernel for axis in outer], taps)
    zeros = (table + runs * TABLE_ROWS).cast(image.dtype)
    clear(k, zeros, zero_count)
    shape = [batch[0], *(axis.output for axis in spatial)]
    for done, (item, *place, window), count in segments(k, first, rows, shape):
        for number, start, is_inside in lines_under(k, image + item * batch[1], outer, place):
            line = Line(start, last.step, where(is_inside, last.size, 0), zeros)
            for tap in k.range(taps):
                entries = table + ((number * taps + tap) * TABLE_ROWS + done)
                line.point_along(k, entries, count, last.at(window, tap), last.stride)


def copied_windows(
    k: Builder,
    image: Pointer,
    batch: list[Value],
    axes: list[list[Value]],
    pitch: Value,
    *,
    lanes: int,
) -> None:
    """As `window_rows`, but each window is copied into one run. Its last axis's taps are adjacent.

    The copies follow the table, `pitch` apart. Each line of taps is copied in whole vectors, and
    so overruns into the next one's place.
    """
    table, first, rows = Pointer.at(k.parameters[0], I64), *k.parameters[1:3]
    *outer, last = spatial = [Axis(*axis) for axis in axes]
    run, copies = last.kernel * last.step, (table + TABLE_ROWS).cast(image.dtype)
    covered = rounded_up(run, lanes)
    for row in k.range(rows):
        table[row] = (copies + row * pitch).address

    def copy_line(line: Pointer, length: Value, at: Value, copy: Pointer) -> None:
        for is_clear in k.either(is_within(at, maximum(length - covered + 1, 0))):
            if is_clear:
                copy.store((line + at).load(lanes))
                for element in k.range(lanes, covered, lanes):
                    copy[Span(element, lanes)] = (line + at)[Span(element, lanes)]
            else:
                clear(k, copy, run)
                for element in k.range(maximum(-at, 0), minimum(length - at, run)):
                    copy[element] = line[at + element]

    shape = [batch[0], *(axis.output for axis in spatial)]
    for done, (item, *place, window), count in segments(k, first, rows, shape):
        for number, line, is_inside in lines_under(k, image + item * batch[1], outer, place):
            length = where(is_inside, last.size * last.step, 0)
            for n in k.range(count):
                copy = copies + ((done + n) * pitch + number * run)
                copy_line(line, length, last.at(window + n, 0) * last.step, copy)
