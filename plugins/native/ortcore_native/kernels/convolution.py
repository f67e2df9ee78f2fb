"""Convolution of a padded, channels-last image, as a matrix multiplication.

A row of the left matrix is one window: taps in row-major order, and channels within each tap. It
is never copied, but read from the image in runs of adjacent elements. Sums are `matmul`'s.
"""

import functools
from collections.abc import Iterator, Sequence

from ortcore_native.kernels.matmul import (
    DEPTH,
    TASK_COLUMNS,
    TASK_ROWS,
    Tile,
    accumulate,
    panel_tiles,
    share,
)
from ortcore_native.language import (
    I64,
    Builder,
    DType,
    Pointer,
    Routine,
    Span,
    Value,
    Variable,
    maximum,
    minimum,
    where,
)


def positions(
    k: Builder, first: Value, count: Value, shape: Sequence[Value]
) -> Iterator[tuple[Value, list[Value]]]:
    """Counts from 0, with the coordinates of `count` elements from `first` in row-major order."""
    coordinates: list[Variable] = []
    for size in reversed(shape):
        coordinates.insert(0, k.variable(first % size))
        first = first // size
    for number in k.range(count):
        yield number, [coordinate.value for coordinate in coordinates]
        carry = k.constant(1)
        for coordinate, size in zip(reversed(coordinates), reversed(shape)):
            moved = coordinate.value + carry
            coordinate.value, carry = where(moved == size, 0, moved), (moved == size).to(I64)


def _dot(coordinates: Sequence[Value], steps: Sequence[Value]) -> Value:
    first, *rest = (coordinate * step for coordinate, step in zip(coordinates, steps))
    return sum(rest, first)


def windows_by_panel(k: Builder, run: Value, *, dtype: DType, stored: DType) -> None:
    """As `matmul.rows_by_panel`, for rows that are windows.

    Its first parameter is a table: `TASK_ROWS` addresses of windows, and then the offset of each
    run within a window. Its last is the panel's start along the inner axis.
    """
    table, b = Pointer.at(k.parameters[0], I64), Pointer.at(k.parameters[1], stored)
    depth, start = k.parameters[4:]
    width = Tile.of(k.target, dtype).columns
    first_run, skipped = start // run, start % run
    last_run = (start + depth + run - 1) // run
    for rows, sums, ahead, pace in panel_tiles(k, dtype, b):
        done, within = k.variable(0), k.variable(skipped)
        for number in k.range(first_run, last_run):
            at, offset = done.value, table[number + TASK_ROWS] + within.value
            count = minimum(run - within.value, depth - at)
            starts = [Pointer.at(table[row], dtype) + offset for row in rows]
            accumulate(k, sums, starts, b + at * width, count, ahead + at * pace, pace)
            done.value, within.value = at + count, 0


def convolve(
    k: Builder,
    image: Pointer,
    windows: list[list[Value]],
    runs: list[list[Value]],
    weights: Pointer,
    shape: list[Value],
    channels: Value,
    multiply: Routine,
    finish: Routine,
) -> None:
    """`weights` are each group's `packing.panels`, and `channels` a group's share of the image's.

    Args:
        windows: how many there are along the batch and each spatial axis, and the steps between.
        runs: the same for the runs of one window.
        shape: one group's rows, inner size and columns.
    """
    rows, inner, columns = shape
    width = Tile.of(k.target, image.dtype).columns
    results = k.scratch(image.dtype)
    table = (results + TASK_ROWS * TASK_COLUMNS).cast(I64)
    run_count = functools.reduce(Value.__mul__, runs[0])
    for number, place in positions(k, k.constant(0), run_count, runs[0]):
        table[number + TASK_ROWS] = _dot(place, runs[1])
    for task in k.tasks():
        group, row, height, column, count = share(task, rows, columns)
        for number, place in positions(k, row, height, windows[0]):
            table[number] = (image + (_dot(place, windows[1]) + group * channels)).address
        panels = weights + (group * _padded(columns, width) + column) * inner
        for start in k.range(0, maximum(inner, 1), DEPTH):
            depth = minimum(inner - start, DEPTH)
            for offset in k.range(0, count, width):
                panel = panels + (start * _padded(count, width) + offset * depth)
                multiply(table, panel, results + offset, height, depth, start)
        finish(results, TASK_COLUMNS, row, height, group * columns + column, count)


def _padded(columns: Value, width: int) -> Value:
    return (columns + width - 1) // width * width


def pack_filters(
    k: Builder, filters: Pointer, packed: Pointer, inner: Value, columns: Value
) -> None:
    """`packing.panels` for fed filters, [groups, columns, inner]. A task is one panel wide."""
    width = Tile.of(k.target, packed.dtype).columns
    padded = _padded(columns, width)
    for task in k.tasks():
        group, first = task * width // padded, task * width % padded
        offset = first % TASK_COLUMNS
        column = first - offset
        target = packed + (group * padded + column) * inner
        span = Span(0, width, minimum(columns - first, width))
        places = span.masked(k.constant(range(width)), 0) * inner
        source = filters + (group * columns + first) * inner
        for start in k.range(0, inner, DEPTH):
            depth = minimum(inner - start, DEPTH)
            panel = target + (start * minimum(padded - column, TASK_COLUMNS) + offset * depth)
            for at in k.range(depth):
                (panel + at * width).store((source + (start + at)).gather(places))
