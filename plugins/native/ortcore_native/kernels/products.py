"""Products by packed weights, for matrices and convolutions alike. Sums are `matmul`'s.

A row of the left operand is never copied. It is read in runs of adjacent elements, through a table
that has `TABLE_ROWS` addresses for each run. A tile of rows stays in the first cache while panels
stream past it, so that wide results are finished, and written, in the order of their addresses.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ortcore_native.kernels.matmul import (
    DEPTH,
    STEPS,
    TASK_COLUMNS,
    TASK_ROWS,
    Fetch,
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
    # Runs at this address hold zeros, and a tile may skip them.
    zeros: Value
    results: Value
    # Two addresses to fetch from meanwhile, each followed by its pace. The routine moves them on.
    fetches: Value

    def multiply(self, k: Builder, routines: list[Routine]) -> None:
        """By `whole_panels`, and then by `last_vectors`."""
        record = k.array(I64, len(self))
        for position, field in enumerate(self):
            record[position] = field
        for routine in routines:
            routine(record)


def ceil_div(count: Value, unit: Value | int) -> Value:
    return (count + unit - 1) // unit


def rounded_up(count: Value, unit: Value | int) -> Value:
    return ceil_div(count, unit) * unit


def fetch_record(k: Builder, *fetches: tuple[Value, Value]) -> Value:
    """For `Block.fetches`."""
    record = k.array(I64, 2 * len(fetches))
    for position, word in enumerate(word for fetch in fetches for word in fetch):
        record[position] = word
    return record.address


def weight_fetches(start: Pointer, tile: Tile, rows: Value) -> list[tuple[Value, Value]]:
    """Two, which take turns to fetch weights as fast as the tiles of so many rows use them up."""
    pace = STEPS * tile.columns * start.dtype.itemsize // ceil_div(rows, tile.rows)
    return [(start.address, pace), (start.address + pace // 2, pace)]


def _even_tiles(k: Builder, rows: Value, tallest: int) -> Iterator[tuple[Value, Value]]:
    """Each tile's first row and height. Only the last may overrun the rows."""
    tiles, done = ceil_div(rows, tallest), k.variable(0)
    for number in k.range(tiles):
        first = done.value
        spare = rows - first - (tallest - 1) * (tiles - 1 - number)
        height = minimum(maximum(spare, _LOWEST_TILE), tallest)
        yield first, height
        done.value = first + height


class _Tiles:
    """Multiplies tiles of the `Block` that a routine is called with.

    Results are `stride` apart, and are added to after the first block. The table is read, and
    results are written, up to a tile past the last row and a vector past the last column.
    """

    def __init__(
        self, k: Builder, run: Value | None, stride: Value, dtype: DType, stored: DType, tile: Tile
    ) -> None:
        """`run` is None if a row is one run."""
        self._k, self._run, self._stride, self._tile = k, run, stride, tile
        record = Pointer.at(k.parameters[0], I64)
        self.block = block = Block(*(record[n] for n in range(len(Block._fields))))
        self.vectors = ceil_div(block.columns, tile.lanes)
        self._results, self._panels = (
            Pointer.at(block.results, dtype),
            Pointer.at(block.panels, stored),
        )
        self._ahead = Pointer.at(block.fetches, I64)
        self._fetches = [Fetch(k, self._ahead[n], self._ahead[n + 1]) for n in (0, 2)]
        self._table, self._skipped = Pointer.at(block.table, I64), block.start
        if run is not None:
            self._table += block.start // run * TABLE_ROWS
            self._skipped = block.start % run

    def _runs(self, first: Value) -> Iterator[tuple[Pointer, Value, Value]]:
        """The block's part of each: its entries in the table, its offset from them, its length."""
        k, block = self._k, self.block
        if self._run is None:
            yield self._table + first, block.offset + self._skipped, block.depth
            return
        entries = k.variable((self._table + first).address)
        left, within = k.variable(block.depth), k.variable(self._skipped)
        with k.loop() as loop:
            count = minimum(self._run - within.value, left.value)
            yield Pointer.at(entries.value, I64), block.offset + within.value, count
            left.value, within.value = left.value - count, 0
            entries.value += 8 * TABLE_ROWS
            loop.end_if(left.value <= 0)

    def _needed(self, entries: Pointer, height: int, count: Value) -> Value:
        """`count`, or none if this run is zeros in all of a tile's rows."""
        if self._run is None:
            return count
        needed, zeros = self._k.variable(count), self.block.zeros
        with self._k.when(entries[0] == zeros):
            needed.value = where((entries.load(height) != zeros).any(), count, 0)
        return needed.value

    def multiply(self, first: Value, column: Value, height: int, vectors: int) -> None:
        k, tile, depth, dtype = self._k, self._tile, self.block.depth, self._results.dtype
        zero = k.constant(0, dtype, tile.lanes)
        sums = [[k.variable(zero) for _ in range(vectors)] for _ in range(height)]
        reached = k.variable((self._panels + column * depth).address)
        for entries, offset, count in self._runs(first):
            rows = [Pointer.at(entries[row], dtype) + offset for row in range(height)]
            line = Pointer.at(reached.value, self._panels.dtype)
            panels = [line + n * tile.lanes * depth for n in range(0, vectors, tile.vectors)]
            accumulate(
                k, tile, sums, rows, self._needed(entries, height, count), panels, self._fetches
            )
            reached.value = (line + count * tile.columns).address
        if self._run is not None:  # A skipped run must not decide the sign of a zero.
            for total in itertools.chain(*sums):
                total.value += 0
        results = self._results + (first * self._stride + column)
        store_sums(k, sums, results, self._stride, self.block.start != 0)

    def finish(self) -> None:
        self._ahead[0], self._ahead[2] = (fetch.address.value for fetch in self._fetches)


def whole_panels(
    k: Builder,
    run: Value | None,
    stride: Value,
    rest: Value,
    *,
    dtype: DType,
    stored: DType,
    tile: Tile,
) -> None:
    """A routine for `Block.multiply`. If the last panel is not full, it leaves `rest` vectors."""
    tiles = _Tiles(k, run, stride, dtype, stored, tile)
    whole = (tiles.vectors - where(tiles.vectors % tile.vectors == 0, 0, rest)) * tile.lanes
    for first, chosen in _even_tiles(k, where(whole > 0, tiles.block.rows, 0), tile.rows):
        for height in k.switch(chosen, range(_LOWEST_TILE, tile.rows + 1)):
            for column in k.range(0, whole, tile.columns):
                tiles.multiply(first, column, height, tile.vectors)
    tiles.finish()


def last_vectors(
    k: Builder,
    run: Value | None,
    stride: Value,
    rest: Value,
    *,
    dtype: DType,
    stored: DType,
    tile: Tile,
    rests: tuple[int, ...],
) -> None:
    """A routine for what `whole_panels` leaves. `rests` are the values that `rest` may have."""
    tiles = _Tiles(k, run, stride, dtype, stored, tile)
    for vectors in k.switch(where(tiles.vectors % tile.vectors == 0, 0, rest), rests):
        height = min(tile.rows, tile.rows * tile.vectors // vectors)
        for first in k.range(0, tiles.block.rows, height):
            tiles.multiply(first, (tiles.vectors - vectors) * tile.lanes, height, vectors)
    tiles.finish()


def matrix_rows(k: Builder, a: Pointer, stride: Value) -> None:
    """A routine for `by_panels` to locate the rows of a matrix, which are one run each."""
    table, first, rows = Pointer.at(k.parameters[0], I64), *k.parameters[1:3]
    for row in k.range(rows):
        table[row] = (a + (first + row) * stride).address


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
        for n, (address, pitch) in enumerate(streams):
            start = where(address == 0, table[(runs - 1) * TABLE_ROWS], address + row * pitch)
            lead = where(parts == 1, split.piece, height + task % parts * height // parts)
            own = start + lead * pitch, ceil_div(pitch * tile.rows, turns)
            chosen[n] = (
                where(pitch == 0, chosen[n][0], own[0]),
                where(pitch == 0, chosen[n][1], own[1]),
            )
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
