"""Products by packed weights, for matrices and convolutions alike.

A task multiplies `blocks`. A shallow one is wide, and hands a few rows at a time to its epilogue,
so that results are written in the order of their addresses.
"""

from typing import NamedTuple

from ortcore_native.kernels.blocks import (
    TABLE_ROWS,
    Block,
    ceil_div,
    fetch_record,
    rounded_up,
    weight_fetches,
)
from ortcore_native.kernels.matmul import (
    BANDS,
    DEPTH,
    STEPS,
    TASK_COLUMNS,
    TASK_ROWS,
    Density,
    Tile,
    fill_panel,
    one_row,
)
from ortcore_native.language import (
    I64,
    Builder,
    DType,
    Pointer,
    Routine,
    Value,
    maximum,
    minimum,
    where,
)

# The elements that one task packs.
_PATCH = DEPTH * TASK_COLUMNS


def patch_shape(dense_along: Density) -> tuple[int, int]:
    return BANDS[dense_along], _PATCH // BANDS[dense_along]


def matrix_rows(k: Builder, a: Pointer, stride: Value) -> None:
    """A routine for `by_panels` to locate the rows of a matrix, which are one run each."""
    table, first, rows = Pointer.at(k.parameters[0], I64), *k.parameters[1:3]
    for row in k.range(rows):
        table[row] = (a + (first + row) * stride).address


def pack_panels(
    k: Builder,
    b: Pointer,
    strides: list[Value],
    packed: Pointer,
    shape: list[Value],
    *,
    tile: Tile,
    dense_along: Density,
) -> None:
    """`packing.panels` of each of some matrices that are not constants. A task copies one patch."""
    inner, columns = shape
    height, width = patch_shape(dense_along)
    down, across = ceil_div(inner, height), ceil_div(columns, width)
    padded = rounded_up(columns, tile.columns)
    for task in k.tasks():
        if dense_along == "rows":
            left, top = task % across * width, task // across % down * height
        else:
            top, left = task % down * height, task // down % across * width
        matrix, start = task // across // down, top - top % DEPTH
        rows, depth = minimum(inner - top, height), minimum(inner - start, DEPTH)
        for first in k.range(left, minimum(left + width, columns), tile.columns):
            column = first - first % TASK_COLUMNS
            block = packed + (matrix * padded + column) * inner
            block += start * minimum(padded - column, TASK_COLUMNS)
            panel = block + ((first - column) * depth + (top - start) * tile.columns)
            corner = b + (matrix * strides[0] + top * strides[1] + first * strides[2])
            fill_panel(k, panel, corner, strides[1:], rows, columns - first, tile, dense_along)


def even_share(number: Value, parts: Value, rows: Value, unit: Value | int) -> tuple[Value, Value]:
    """The first row and the rows of one part. Parts are of even size, in whole units."""
    units = ceil_div(rows, unit)
    first, end = (minimum(units * n // parts * unit, rows) for n in (number, number + 1))
    return first, end - first


class Split(NamedTuple):
    """How a product is shared among tasks."""

    # How many tasks share the rows.
    down: Value
    # A task's groups, and its columns of each, which exceed `TASK_COLUMNS` only with one block.
    groups: Value
    columns: Value
    # The rows that the epilogue takes at once. With several blocks, all of a task's.
    piece: Value
    # The results' row stride in scratch memory, and the elements set aside for them.
    stride: Value
    room: Value


def by_panels(
    k: Builder,
    weights: Pointer,
    shape: list[Value],
    sharing: list[Value],
    runs: Value,
    channels: Value,
    skips: Value,
    streams: list[list[Value]],
    locate: Routine,
    multiply: list[Routine],
    finish: Routine,
    *,
    dtype: DType,
    tile: Tile,
) -> None:
    """`weights` are each group's `packing.panels`. Scratch holds results, and then the table.

    Args:
        shape: the groups, and then one group's rows, inner size and columns.
        sharing: a `Split`.
        channels: the elements between two groups' rows.
        skips: whether zeros follow the table, whose runs add nothing to any sum.
        streams: two tensors whose next rows to fetch, each as an address and the bytes of a row. An
            address of zero stands for the left operand, and a row of no bytes for the weights.
        locate: fills the table at its first parameter, from a first row and for a count of rows.
    """
    (groups, rows, inner, columns), split, results = shape, Split(*sharing), k.scratch(dtype)
    table = (results + split.room).cast(I64)
    across, bundles = ceil_div(columns, split.columns), ceil_div(groups, split.groups)
    padded = rounded_up(columns, tile.columns)
    located = k.variable(-1)

    def fill_table(row: Value, height: Value) -> None:
        with k.when(located.value != row):
            located.value = row
            locate(table, row, height)
            for number in k.range(runs):
                past = table + (number * TABLE_ROWS + height)
                past.store(past[-1].splat(TABLE_ROWS - TASK_ROWS))

    def fetches_for(task: Value, row: Value, height: Value, following: Value, size: Value) -> Value:
        """The task has `size` weights. Those from `following` on are the next that it needs."""
        following = where(following < groups * padded * inner, following, 0)
        chosen, parts = weight_fetches(weights + following, tile, height), across * bundles
        turns = maximum(size * parts // (tile.columns * STEPS), 1)
        for n, (base, pitch) in enumerate(streams):
            start = where(base == 0, table[(runs - 1) * TABLE_ROWS], base + row * pitch)
            lead = where(parts == 1, split.piece, height + task % parts * height // parts)
            own = start + lead * pitch, ceil_div(pitch * tile.rows, turns)
            address, pace = (where(pitch == 0, *pair) for pair in zip(chosen[n], own))
            chosen[n] = address, pace
        return fetch_record(k, *chosen)

    for task in k.tasks():
        column, group = task % across * split.columns, task // across % bundles * split.groups
        row, height = even_share(task // across // bundles, split.down, rows, tile.rows)
        count = minimum(columns - column, split.columns)
        members, width = minimum(groups - group, split.groups), rounded_up(count, tile.columns)
        own = (group * padded + column) * inner
        fill_table(row, height)
        is_one_row = (height == 1) & (runs == 1) & (groups == 1) & (width == TASK_COLUMNS)
        is_one_row &= tile == Tile.of(k.target, dtype)
        with k.when(is_one_row):
            one_row(k, Pointer.at(table[0], dtype), weights + own, inner, results)
            finish(results, split.stride, row, 1, column, count)
        following = own + where(inner > DEPTH, DEPTH, members * inner) * width
        fetches = fetches_for(task, row, height, following, members * inner * width)
        for first in k.range(0, where(is_one_row, 0, height), split.piece):
            some = minimum(height - first, split.piece)
            for member in k.range(members):
                for start in k.range(0, maximum(inner, 1), DEPTH):
                    Block(
                        table=(table + first).address,
                        offset=(group + member) * channels,
                        rows=some,
                        start=start,
                        depth=minimum(inner - start, DEPTH),
                        panels=(weights + (own + (member * inner + start) * width)).address,
                        columns=count,
                        zeros=skips * (table + runs * TABLE_ROWS).address,
                        results=(results + member * columns).address,
                        fetches=fetches,
                    ).multiply(k, multiply)
            first_column = group * columns + column
            finish(results, split.stride, row + first, some, first_column, members * count)
