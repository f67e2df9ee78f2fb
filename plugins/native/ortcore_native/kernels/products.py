"""Products by packed weights, for matrices and convolutions alike. Sums are `matmul`'s.

A row of the left operand is never copied. It is read in runs of adjacent elements, through a table
that has `TABLE_ROWS` addresses for each run. A tile of rows stays in the first cache while panels
stream past it, so that wide results are finished, and written, in the order of their addresses.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ortcore_native.kernels.matmul import (
    DEPTH,
    TASK_COLUMNS,
    TASK_ROWS,
    Tile,
    accumulate,
    one_row,
    store_sums,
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

# A task's rows, and room for a tile or a vector of addresses that overruns them.
TABLE_ROWS = TASK_ROWS + 8
# A lower tile would only wait on its own additions.
_LOWEST_TILE = 4


class Block(NamedTuple):
    """Some rows by adjacent panels, along one block of the inner axis. Pointers are addresses."""

    table: Value
    # Elements to add to each address of the table.
    offset: Value
    rows: Value
    start: Value
    depth: Value
    panels: Value
    columns: Value
    results: Value
    # Weights to fetch meanwhile, and how many of their elements for each row of a panel.
    ahead: Value
    pace: Value

    def multiply(self, k: Builder, routine: Routine) -> Value:
        """Returns where the fetching has got to."""
        record = k.array(I64, len(self))
        for position, field in enumerate(self):
            record[position] = field
        return routine(record)


def ceil_div(count: Value, unit: Value | int) -> Value:
    return (count + unit - 1) // unit


def rounded_up(count: Value, unit: Value | int) -> Value:
    return ceil_div(count, unit) * unit


def pace_for(tile: Tile, rows: Value) -> Value:
    """At which each tile fetches its own part of the weights that will be needed next."""
    return ceil_div(rows.like(tile.columns), ceil_div(rows, tile.rows))


def _even_tiles(k: Builder, rows: Value, tallest: int) -> Iterator[tuple[Value, Value]]:
    """Each tile's first row and height. Only the last may overrun the rows."""
    tiles, done = ceil_div(rows, tallest), k.variable(0)
    for number in k.range(tiles):
        first = done.value
        spare = rows - first - (tallest - 1) * (tiles - 1 - number)
        height = minimum(maximum(spare, _LOWEST_TILE), tallest)
        yield first, height
        done.value = first + height


def multiply_block(
    k: Builder, run: Value, stride: Value, *, dtype: DType, stored: DType, tile: Tile
) -> None:
    """A routine for `Block.multiply`. Results are `stride` apart, and are added to after block 0.

    It reads the table, and writes results, up to a whole tile past the last row and a whole vector
    past the last column.
    """
    record = Pointer.at(k.parameters[0], I64)
    block = Block(*(record[position] for position in range(len(Block._fields))))
    table, panels = Pointer.at(block.table, I64), Pointer.at(block.panels, stored)
    zero, ahead = k.constant(0, dtype, tile.lanes), k.variable(block.ahead)
    first_run = k.variable(0)
    with k.when(block.start >= run):
        first_run.value = block.start // run

    def multiply_tile(first: Value, column: Value, height: int, vectors: int) -> None:
        sums = [[k.variable(zero) for _ in range(vectors)] for _ in range(height)]
        panel, fetched = panels + column * block.depth, Pointer.at(ahead.value, stored)
        done, number = k.variable(0), k.variable(first_run.value)
        within = k.variable(block.start - first_run.value * run)
        with k.loop() as runs:
            at = done.value
            runs.end_if(at >= block.depth)
            count = minimum(run - within.value, block.depth - at)
            entries, offset = (
                table + (number.value * TABLE_ROWS + first),
                block.offset + within.value,
            )
            rows = [Pointer.at(entries[row], dtype) + offset for row in range(height)]
            weights = panel + at * tile.columns
            accumulate(k, tile, sums, rows, weights, count, fetched + at * block.pace, block.pace)
            done.value, within.value, number.value = at + count, 0, number.value + 1
        ahead.value = (fetched + block.depth * block.pace).address
        results = Pointer.at(block.results, dtype) + (first * stride + column)
        store_sums(k, sums, results, stride, block.start != 0)

    vectors = ceil_div(block.columns, tile.lanes)
    whole = vectors // tile.vectors * tile.columns
    heights = range(_LOWEST_TILE, tile.rows + 1)
    for first, chosen in _even_tiles(k, where(whole > 0, block.rows, 0), tile.rows):
        for height in k.switch(chosen, heights):
            for column in k.range(0, whole, tile.columns):
                multiply_tile(first, column, height, tile.vectors)
    for rest in k.switch(vectors % tile.vectors, range(1, tile.vectors)):
        for first in k.range(0, block.rows, tile.rows):
            multiply_tile(first, whole, tile.rows, rest)
    k.finish(ahead.value)


def matrix_rows(k: Builder, a: Pointer, stride: Value) -> None:
    """A routine for `by_panels` to locate the rows of a matrix, which are one run each."""
    table, first, rows = Pointer.at(k.parameters[0], I64), *k.parameters[1:3]
    for row in k.range(rows):
        table[row] = (a + (first + row) * stride).address


def even_share(number: Value, parts: Value, rows: Value) -> tuple[Value, Value]:
    """The first row and the rows of one part. Parts are of even size, in whole tiles of six."""
    sixes = ceil_div(rows, 6)
    first, end = (minimum(sixes * n // parts * 6, rows) for n in (number, number + 1))
    return first, end - first


def by_panels(
    k: Builder,
    weights: Pointer,
    shape: list[Value],
    split: list[Value],
    runs: Value,
    channels: Value,
    locate: Routine,
    multiply: Routine,
    finish: Routine,
    *,
    dtype: DType,
    tile: Tile,
) -> None:
    """`weights` are each group's `packing.panels`. Scratch holds results, and then the table.

    Args:
        shape: the groups, and then one group's rows, inner size and columns.
        split: how many tasks share the rows; a task's groups and columns, which exceed
            `TASK_COLUMNS` only with one block; the rows of a piece, which the epilogue takes at
            once; the results' stride; and the elements set aside for results.
        channels: the elements between two groups' rows.
        locate: fills the table at its first parameter, from a first row and for a count of rows.
    """
    (groups, rows, inner, columns), results = shape, k.scratch(dtype)
    down, task_groups, task_columns, piece, stride, room = split
    table = (results + room).cast(I64)
    across, bundles = ceil_div(columns, task_columns), ceil_div(groups, task_groups)
    padded = rounded_up(columns, tile.columns)
    end_of_weights = (weights + groups * padded * inner).address
    located = k.variable(-1)
    for task in k.tasks():
        column, group = task % across * task_columns, task // across % bundles * task_groups
        row, height = even_share(task // across // bundles, down, rows)
        count, members = (
            minimum(columns - column, task_columns),
            minimum(groups - group, task_groups),
        )
        with k.when(located.value != row):
            located.value = row
            locate(table, row, height)
            for number in k.range(runs):
                past = table + (number * TABLE_ROWS + height)
                past.store(past[-1].splat(TABLE_ROWS - TASK_ROWS))
        width, own = rounded_up(count, tile.columns), weights + (group * padded + column) * inner
        first_column, all_columns = group * columns + column, members * count
        is_one_row = (height == 1) & (runs == 1) & (groups == 1) & (width == TASK_COLUMNS)
        is_one_row &= tile == Tile.of(k.target, dtype)
        with k.when(is_one_row):
            one_row(k, Pointer.at(table[0], dtype), own, inner, results)
            finish(results, stride, row, 1, column, count)
        pace = pace_for(tile, height)
        is_deep = inner > DEPTH
        after = (own + members * width * inner).address
        fetched = k.variable(where(after < end_of_weights, after, weights.address))
        for first in k.range(0, where(is_one_row, 0, height), piece):
            some = minimum(height - first, piece)
            for member in k.range(members):
                for start in k.range(0, maximum(inner, 1), DEPTH):
                    depth = minimum(inner - start, DEPTH)
                    panels = own + (member * inner + start) * width
                    following = (panels + depth * width).address
                    following = where(following < end_of_weights, following, weights.address)
                    block = Block(
                        table=(table + first).address,
                        offset=(group + member) * channels,
                        rows=some,
                        start=start,
                        depth=depth,
                        panels=panels.address,
                        columns=count,
                        results=(results + member * columns).address,
                        ahead=where(is_deep, following, fetched.value),
                        pace=pace,
                    )
                    fetched.value = block.multiply(k, multiply)
            finish(results, stride, row + first, some, first_column, all_columns)
