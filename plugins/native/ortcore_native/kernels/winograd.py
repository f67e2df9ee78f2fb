"""3x3 convolution by Winograd's method: 16 products for each 2x2 results, in place of 36.

With tiles of this size, a result depends only on the pixels of its own window. The transforms
subtract, which turns an infinity into NaN, so a result that is not finite is computed again
directly. Any axes before the last two are convolved directly, as part of each product's inner axis.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ortcore.plugin import Array
from ortcore_native.kernels.blocks import (
    TABLE_ROWS,
    Block,
    ceil_div,
    fetch_record,
    rounded_up,
    weight_fetches,
)
from ortcore_native.kernels.convolution import (
    Axis,
    Line,
    clear,
    is_within,
    lines_under,
    segments,
)
from ortcore_native.kernels.matmul import DEPTH, TASK_COLUMNS, Tile
from ortcore_native.kernels.products import even_share
from ortcore_native.language import (
    F32,
    I64,
    Builder,
    Pointer,
    Routine,
    Span,
    Value,
    fma,
    minimum,
    where,
)
from ortcore_native.runtime import memory

PRODUCTS = 16
DILATIONS = 1, 2, 4
_LINE_ENTRIES = 2 * TABLE_ROWS
# Between rows and planes, so that they fall on different sets of a cache.
# It also covers a vector's overrun.
_GAP = 16
_TABLE_WORDS = TABLE_ROWS + 4 * _LINE_ENTRIES
# Of filters that are transformed in each call, a task takes so many channels.
TASK_CHANNELS = 64

_Taps = TypeVar("_Taps", Array, Value)


def _spread(taps: Sequence[_Taps]) -> list[_Taps]:
    ends = taps[0] + taps[2]
    return [taps[0], (ends + taps[1]) / 2, (ends - taps[1]) / 2, taps[2]]


def transformed_filters(filters: Array, tile: Tile) -> Array:
    """[M, C, taps..., 3, 3] as panels: by `TASK_COLUMNS`, by product, and then by block."""
    inner = math.prod(filters.shape[1:-2])
    packed = memory.aligned_empty(
        [-(-len(filters) // tile.columns), PRODUCTS, inner, tile.columns], F32
    )
    for column in range(0, len(filters), TASK_COLUMNS):
        part = filters[column : column + TASK_COLUMNS]
        target = packed[column // tile.columns :][: TASK_COLUMNS // tile.columns]
        width = len(target) * tile.columns
        taps = np.zeros((3, 3, inner, width), F32)
        taps[..., : len(part)] = (
            np.moveaxis(part, 1, -3).reshape(len(part), inner, 3, 3).transpose(2, 3, 1, 0)
        )
        with np.errstate(all="ignore"):
            matrices = [matrix for line in _spread(list(taps)) for matrix in _spread(list(line))]
        for matrix, place in zip(matrices, target.reshape(PRODUCTS, -1)):
            for start in range(0, inner, DEPTH):
                block = matrix[start : start + DEPTH].reshape(-1, len(target), tile.columns)
                place[start * width : (start + DEPTH) * width] = block.transpose(1, 0, 2).ravel()
    return packed


def transform_filters(
    k: Builder, filters: Pointer, steps: list[Value], packed: Pointer, shape: list[Value]
) -> None:
    """`transformed_filters` of [M, C, 9], with those `steps`. A task is one panel wide."""
    (channels, columns), tile = shape, Tile.of(k.target, F32)
    parts, padded = ceil_div(channels, TASK_CHANNELS), rounded_up(columns, tile.columns)
    for task in k.tasks():
        first, top = task // parts * tile.columns, task % parts * TASK_CHANNELS
        column, start = first - first % TASK_COLUMNS, top - top % DEPTH
        width, depth = minimum(padded - column, TASK_COLUMNS), minimum(channels - start, DEPTH)
        panel = packed + (PRODUCTS * column * channels + start * width + (first - column) * depth)
        for channel in k.range(top, minimum(top + TASK_CHANNELS, channels)):
            for lane in k.range(0, tile.columns, tile.lanes):
                own = minimum(k.constant(range(tile.lanes)) + (first + lane), columns - 1)
                source, places = filters + channel * steps[1], own * steps[0]
                taps = [(source + tap * steps[2]).gather(places) for tap in range(9)]
                lines = zip(*(_spread(taps[across::3]) for across in range(3)))
                target = panel + ((channel - start) * tile.columns + lane)
                for product, vector in enumerate(x for line in lines for x in _spread(line)):
                    (target + product * channels * width).store(vector)


def scratch_bytes(tiles: int, inner: int) -> int:
    """For tasks of up to so many tiles."""
    planes = PRODUCTS * ((tiles + 6) * TASK_COLUMNS + tiles * (inner + 2 * _GAP) + 2 * _GAP)
    return 4 * (planes + 4 * tiles * TASK_COLUMNS + inner + _GAP) + 8 * _TABLE_WORDS


class Planes(NamedTuple):
    """A matrix for each of the products, with a row for each tile."""

    start: Pointer
    stride: Value | int
    size: Value

    def at(self, product: Value | int, tile: Value) -> Pointer:
        return self.start + (product * self.size + tile * self.stride)


def _mixed(pixels: Sequence[Value], which: int) -> Value:
    a, b = ((0, 2), (1, 2), (2, 1), (1, 3))[which]
    return pixels[a] + pixels[b] if which == 1 else pixels[a] - pixels[b]


def _corner(tile: Value, axis: Axis) -> Value:
    """A tile's first result. Its other is a dilation further on, so that tiles interleave."""
    return tile + (tile & -axis.dilation)


def _transform_tile(
    k: Builder, pixels: list[list[Pointer]], channels: Value, planes: Planes, is_ragged: bool
) -> None:
    """4 columns of 4 pixels, into the first row of `planes`."""
    lanes = k.target.lanes
    for line in range(4):
        whole = (Span(start, lanes) for start in k.range(0, channels, lanes))
        for span in k.spans(channels, lanes) if is_ragged else whole:
            mixed = [_mixed([pixel[span] for pixel in column], line) for column in pixels]
            for column in range(4):
                place = planes.start + ((4 * line + column) * planes.size + span.start)
                place.store(_mixed(mixed, column))


def _combined(products: Sequence[Value]) -> list[Value]:
    return [products[0] + products[1] + products[2], products[1] - products[2] - products[3]]


def _combine_tiles(
    k: Builder, sums: Planes, axis: Axis, count: Value, columns: Value, lines: list[Pointer]
) -> Value:
    """Adjacent tiles' results, into two lines of pixels. Returns whether some are not finite."""
    lanes = k.target.lanes
    zero = k.constant(0, F32, lanes)
    probe = k.variable(zero)
    for tile in k.range(count):
        for start in k.range(0, columns, lanes):
            halves = [
                _combined([sums.at(4 * row + n, tile)[Span(start, lanes)] for n in range(4)])
                for row in range(4)
            ]
            found = zero
            for column, half in enumerate(zip(*halves)):
                pixel = _corner(tile, axis) + column * axis.dilation
                for line, result in zip(lines, _combined(half)):
                    (line + (pixel * TASK_COLUMNS + start)).store(result)
                    found = fma(result, 0, found)
            probe.value += found
    return (probe.value != 0).any()


class Direct(NamedTuple):
    """What it takes to compute a result without the transforms."""

    image: Pointer
    axes: list[Axis]
    filters: Pointer
    # From filter to filter, from channel to channel, and from tap to tap.
    steps: list[Value]
    channels: Value
    zeros: Pointer

    def mend(
        self, k: Builder, place: list[Value], results: Pointer, column: Value, count: Value
    ) -> None:
        """Replace those of one pixel's results that are not finite."""
        lanes = k.target.lanes
        filter_step, channel_step, tap_step = self.steps
        for start in k.range(0, count, lanes):
            span = Span(start, lanes)
            is_spoilt = results[span] * 0 != 0
            with k.when(is_spoilt.any()):
                columns = column + minimum(k.constant(range(lanes)) + start, count - 1)
                places = columns * filter_step
                total = k.variable(k.constant(0, F32, lanes))
                for tap, pixel, is_inside in lines_under(k, self.image, self.axes, place):
                    address = where(is_inside, pixel.address, self.zeros.address)
                    for channel in k.range(self.channels):
                        first = self.filters + (channel * channel_step + tap * tap_step)
                        weights = first.gather(places)
                        factor = Pointer.at(address, self.image.dtype)[channel]
                        total.value = fma(factor, weights, total.value)
                results[span] = where(is_spoilt, total.value, results[span])


def winograd(
    k: Builder,
    x: Pointer,
    batch: list[Value],
    axes: list[list[Value]],
    filters: Pointer,
    filter_steps: list[Value],
    weights: Pointer,
    shape: list[Value],
    grid: list[Value],
    split: list[Value],
    multiply: list[Routine],
    finish: Routine,
    *,
    is_ragged: bool,
) -> None:
    """`weights` are `transformed_filters`, and `batch` a size and a step.

    Args:
        shape: the input's channels, and the result's.
        grid: the tiles along the batch and each axis. The last is a multiple of its dilation.
        split: how many tasks share the tiles, in units of how many; the most that one has; and a
            task's columns. Units are multiples of the last dilation.
        is_ragged: the input's channels may not fill whole vectors.
    """
    *outer, down, across = spatial = [Axis(*axis) for axis in axes]
    (channels, columns), (parts, unit, most, task_columns) = shape, split
    tile = Tile.of(k.target, F32)
    inner = functools.reduce(Value.__mul__, [axis.kernel for axis in outer], channels)
    table = k.scratch(I64)
    entries, lines = table + TABLE_ROWS, [(table + _TABLE_WORDS).cast(F32)]
    lines.append(lines[0] + 2 * most * TASK_COLUMNS)
    sums = Planes(
        lines[1] + 2 * most * TASK_COLUMNS, TASK_COLUMNS, (most + 6) * TASK_COLUMNS + _GAP
    )
    stride = rounded_up(inner, _GAP) + _GAP
    left = Planes(sums.start + PRODUCTS * sums.size, stride, most * stride + _GAP)
    zeros = left.start + PRODUCTS * left.size
    clear(k, zeros, channels)
    end_of_weights = (weights + PRODUCTS * inner * rounded_up(columns, tile.columns)).address

    def pixels_under(tile: Value) -> list[list[Pointer]]:
        columns = [entries + (_corner(tile, across) + n * across.dilation) for n in range(4)]
        return [[Pointer.at(at[n * _LINE_ENTRIES], x.dtype) for n in range(4)] for at in columns]

    def transform(first: Value, tiles: Value) -> None:
        for row in k.range(tiles + 6):
            table[row] = left.at(0, minimum(row, tiles - 1)).address
        for done, (item, *place, y, window), count in segments(k, first, tiles, grid):
            for tap, plane, is_inside in lines_under(k, x + item * batch[1], outer, place):
                for row in k.range(4):
                    at = down.at(_corner(y, down), row)
                    size = where(is_inside & is_within(at, down.size), across.size, 0)
                    line = Line(plane + at * down.step, across.step, size, zeros)
                    start, covered = across.at(2 * window, 0), 2 * (count + across.dilation)
                    line.point_along(
                        k, entries + row * _LINE_ENTRIES, covered, start, k.constant(1)
                    )
                for n in k.range(count):
                    target = left._replace(start=left.at(0, done + n) + tap * channels)
                    _transform_tile(k, pixels_under(n), channels, target, is_ragged)

    def take_products(tiles: Value, column: Value, count: Value) -> None:
        width = rounded_up(count, tile.columns)
        for product in k.range(PRODUCTS):
            for start in k.range(0, inner, DEPTH):
                depth = minimum(inner - start, DEPTH)
                panels = weights + (PRODUCTS * column * inner + (product * inner + start) * width)
                following = (panels + depth * width).address
                following = where(following < end_of_weights, following, weights.address)
                ahead = Pointer.at(following, F32)
                Block(
                    table=table.address,
                    offset=product * left.size,
                    rows=tiles,
                    start=start,
                    depth=depth,
                    panels=panels.address,
                    columns=count,
                    zeros=k.constant(0),
                    results=(sums.start + product * sums.size).address,
                    fetches=fetch_record(k, *weight_fetches(ahead, tile, tiles)),
                ).multiply(k, multiply)

    def hand_over(first: Value, tiles: Value, column: Value, count: Value) -> None:
        for done, (item, *place, y, window), length in segments(k, first, tiles, grid):
            is_spoilt = _combine_tiles(
                k, sums._replace(start=sums.at(0, done)), across, length, count, lines
            )
            pixels = minimum(2 * length, across.output - 2 * window)
            direct = Direct(x + item * batch[1], spatial, filters, filter_steps, channels, zeros)
            top = _corner(y, down)
            for line in k.range(where(top + down.dilation < down.output, 2, 1)):
                results = lines[0] + line * 2 * most * TASK_COLUMNS
                start = [*place, top + line * down.dilation, 2 * window]
                for n in k.range(where(is_spoilt, pixels, 0)):
                    at = [*start[:-1], start[-1] + n]
                    direct.mend(k, at, results + n * TASK_COLUMNS, column, count)
                row = item
                for axis, coordinate in zip(spatial, start):
                    row = row * axis.output + coordinate
                finish(results, TASK_COLUMNS, row, pixels, column, count)

    shares, transformed = ceil_div(columns, task_columns), k.variable(-1)
    for task in k.tasks():
        first, tiles = even_share(
            task // shares, parts, functools.reduce(Value.__mul__, grid), unit
        )
        with k.when(transformed.value != first):
            transformed.value = first
            transform(first, tiles)
        start = task % shares * task_columns
        for column in k.range(start, minimum(start + task_columns, columns), TASK_COLUMNS):
            count = minimum(columns - column, TASK_COLUMNS)
            take_products(tiles, column, count)
            hand_over(first, tiles, column, count)
