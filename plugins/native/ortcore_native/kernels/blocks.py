"""Multiplying one block of a product by packed weights. Sums are `matmul`'s.

A row of the left operand is never copied. It is read in runs of adjacent elements, through a table
that has `TABLE_ROWS` addresses for each run. A tile of rows stays in the first cache while panels
stream past it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ortcore_native.kernels.matmul import (
    STEPS,
    TASK_ROWS,
    Fetch,
    Tile,
    accumulate,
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
