"""Windows of a padded, packed, channels-last image of codes.

A convolution copies a task's windows into rows for `integer_matmul`. A depthwise one sums in place.
"""

import functools
from collections.abc import Iterator, Sequence

from ortcore_native.kernels.convolution import positions
from ortcore_native.kernels.integer_tiles import SCRATCH_BYTES, TASK_COLUMNS, TASK_ROWS, Task
from ortcore_native.language import I16, I32, I64, Builder, Pointer, Routine, Value, dot, minimum

# Windows are copied so many bytes at a time, so a gathered row needs as many to spare.
COPIED_BYTES = 32
# The pixels of a depthwise convolution that share each load of weights.
_PIXELS = 4


def _offsets(
    k: Builder, first: Value, count: Value, grid: Sequence[Sequence[Value]]
) -> Iterator[tuple[Value, Value]]:
    """Counts from 0, with the offsets of points on a grid, which has sizes and then steps."""
    shape, steps = grid
    for number, place in positions(k, first, count, shape):
        yield number, functools.reduce(Value.__add__, map(Value.__mul__, place, steps))


def _count(grid: Sequence[Sequence[Value]]) -> Value:
    return functools.reduce(Value.__mul__, grid[0])


def gather(
    k: Builder,
    image: Pointer,
    size: Value,
    windows: list[list[Value]],
    runs: list[list[Value]],
    run: Value,
    group_step: Value,
) -> None:
    """A routine that copies windows into rows, and ends each row with zeros.

    Call it with the rows and their stride, the first window, their count, and the group.

    Args:
        size: the image's elements.
        windows: how many there are along the batch and each spatial axis, and the steps between.
        runs: the same for the runs of adjacent elements within a window, each of length `run`.
    """
    address, stride, first, count, group, _ = k.parameters
    rows, lanes = Pointer.at(address, image.dtype), COPIED_BYTES // image.dtype.itemsize
    starts, source = k.array(I64, TASK_ROWS), image + group * group_step
    for row, offset in _offsets(k, first, count, windows):
        starts[row] = offset
    room = size - group * group_step - (run + lanes - 1) // lanes * lanes
    for number, offset in _offsets(k, k.constant(0), _count(runs), runs):
        for row in k.range(count):
            start, target = starts[row] + offset, rows + (row * stride + number * run)
            # Whole vectors may reach past the run, but not past the image.
            for has_room in k.either(start <= room):
                width = lanes if has_room else 1
                for at in k.range(0, run, width):
                    (target + at).store((source + (start + at)).load(width))
    for row in k.range(count):
        (rows + (row * stride + _count(runs) * run)).store(k.constant(0, image.dtype, lanes))


def _interleaved(a: Value, b: Value) -> list[Value]:
    """Pairs of int16 in the order of x86: the first four of each eight, and then the others."""
    return [
        a.shuffle([n + side * a.lanes for n in _half(a.lanes, half) for side in (0, 1)], b)
        for half in (0, 1)
    ]


def _half(lanes: int, half: int) -> list[int]:
    return [lane for lane in range(lanes) if lane // 4 % 2 == half]


def _sum_taps(
    k: Builder, pixels: Sequence[Pointer], w: Pointer, channels: Value, taps: Value, lanes: int
) -> list[Value]:
    """For each window, `lanes` channels. Taps are taken in pairs."""
    offsets = (k.scratch() + SCRATCH_BYTES).cast(I64)
    sums = [[k.variable(k.constant(0, I32, lanes // 2)) for _ in range(2)] for _ in pixels]
    for tap in k.range(0, taps, 2):
        pair = offsets[tap], offsets[tap + 1]
        weights = _interleaved(*((w + (tap + n) * channels).load(lanes) for n in (0, 1)))
        for pixel, halves in zip(pixels, sums):
            codes = _interleaved(*((pixel + offset).load(lanes).to(I16) for offset in pair))
            for total, a, b in zip(halves, codes, weights):
                total.value = dot.add_words(total.value, a, b)
    order = _half(lanes, 0) + _half(lanes, 1)
    back = [order.index(lane) for lane in range(lanes)]
    return [low.value.shuffle(back, high.value) for low, high in sums]


def depthwise(
    k: Builder,
    image: Pointer,
    windows: list[list[Value]],
    taps: list[list[Value]],
    w: Pointer,
    shape: list[Value],
    finish: Routine,
    *,
    lanes: int,
) -> None:
    """`w` is int16, [taps, C], with a tap of zeros more if they are odd. C is `lanes` at least.

    `windows` and `taps` are as `gather`'s grids. Scratch has an int64 for each of `w`'s taps, after
    the results.
    """
    channels, count = shape[1], _count(taps)
    offsets, starts = (k.scratch() + SCRATCH_BYTES).cast(I64), k.array(I64, TASK_ROWS)
    # The tap of zeros comes round to the first.
    for number, offset in _offsets(k, k.constant(0), count + count % 2, taps):
        offsets[number] = offset
    held = k.variable(-1)
    for task in (Task(k, number, shape, I32) for number in k.tasks()):
        with k.when(held.value != task.row):
            held.value = task.row
            for row, offset in _offsets(k, task.row, task.rows, windows):
                starts[row] = offset
        # The last vector ends with the channels, and so may begin before the task does.
        skipped = task.column - minimum(task.column, channels - lanes)
        for row in k.range(0, task.rows, _PIXELS):
            pixels = [image + starts[minimum(row + n, task.rows - 1)] for n in range(_PIXELS)]
            for column in k.range(0, task.columns, lanes):
                first = minimum(task.column + column, channels - lanes)
                found = _sum_taps(k, [x + first for x in pixels], w + first, channels, count, lanes)
                for n, total in enumerate(found):
                    (task.at(row, first - task.column + skipped) + n * TASK_COLUMNS).store(total)
        finish(task.results + skipped, TASK_COLUMNS, task.row, task.rows, task.column, task.columns)
