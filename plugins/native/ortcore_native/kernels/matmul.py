"""Matrix multiplication.

Each result is one chain of fused multiply-adds for each block of the inner axis, and the blocks are
added in order. So no tiling, thread count or batch changes its bits.

A task computes up to `TASK_ROWS` by `TASK_COLUMNS` results in scratch memory, and hands them to an
epilogue. The right operand is read in panels: one tile wide, one block deep, and contiguous.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ortcore_native.kernels import quads
from ortcore_native.language import (
    BF16,
    F32,
    I64,
    U8,
    U32,
    Builder,
    DType,
    Pointer,
    Routine,
    Span,
    Value,
    Variable,
    fma,
    maximum,
    minimum,
    where,
)
from ortcore_native.target import Target

# The length of a block. Changing it changes results.
DEPTH = 256
# A block of this many rows fits a quarter of a 512 KB cache, all that rows of 4 KB can use.
TASK_ROWS, TASK_COLUMNS = 96, 64
# The steps along the inner axis that are unrolled.
STEPS = 4

# Which elements of a matrix are adjacent in memory: those of each row, or of each column.
Density: TypeAlias = Literal["rows", "columns", "neither"]
# So many rows are packed at a time, so that memory is read in a few long runs.
BANDS = {"rows": 8, "columns": DEPTH, "neither": DEPTH}


class Tile(NamedTuple):
    """The results that stay in registers: `rows` by `vectors` vectors of `lanes`."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def of(cls, target: Target, dtype: DType) -> "Tile":
        return cls(6, 4 if target.registers >= 32 else 2, target.vector_bytes // dtype.itemsize)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class Fetch:
    """Memory to fetch while multiplying: from an address on, `pace` bytes in each `STEPS`."""

    def __init__(self, k: Builder, address: Value, pace: Value) -> None:
        self.address, self.pace = k.variable(address), pace

    def advance(self, size: int) -> None:
        for line in range(0, size, 64):
            (Pointer.at(self.address.value, U8) + line).prefetch()
        self.address.value += self.pace


def _panel_row(b: Pointer, tile: Tile) -> list[Value]:
    if b.dtype != BF16:
        return [(b + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)]
    # Two vectors share each word, so that a shift or a mask widens them.
    words = [(b.cast(U32) + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors // 2)]
    return [half.bits_as(F32) for word in words for half in (word << 16, word & 0xFFFF0000)]


def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    return fma(a, b, c) if a.dtype.kind == "f" else a * b + c


def rows_by_panel(k: Builder, stride: Value, *, dtype: DType, stored: DType) -> None:
    """A routine that multiplies rows by one panel, and meanwhile fetches the panel after it.

    Its parameters are the rows, the panel and the results; the count of rows; the depth; and
    whether to add to the results.
    """
    a, b = Pointer.at(k.parameters[0], dtype), Pointer.at(k.parameters[1], stored)
    c = Pointer.at(k.parameters[2], dtype)
    rows, depth, adds = k.parameters[3:]
    tile = Tile.of(k.target, dtype)
    zero = k.constant(0, dtype, tile.lanes)
    tiles = (rows + tile.rows - 1) // tile.rows
    # Each tile fetches its own part of the next panel.
    pace = STEPS * tile.columns * stored.itemsize // tiles
    ahead = (b + depth * tile.columns).address
    fetches = [Fetch(k, ahead, pace), Fetch(k, ahead + pace // 2, pace)]
    # Tiles are of even height: one of a single row would wait on its own additions.
    low, higher = rows // tiles, rows % tiles
    for number in k.range(tiles):
        first = number * low + minimum(number, higher)
        for height in k.switch(low + (number < higher).to(I64), range(1, tile.rows + 1)):
            sums = [[k.variable(zero) for _ in range(tile.vectors)] for _ in range(height)]
            starts = [a + (first + row) * stride for row in range(height)]
            accumulate(k, tile, sums, starts, depth, [b], fetches)
            store_sums(k, sums, c + first * TASK_COLUMNS, TASK_COLUMNS, adds != 0)


def store_sums(
    k: Builder, sums: list[list[Variable]], results: Pointer, stride: Value | int, adds: Value
) -> None:
    lanes = sums[0][0].value.lanes
    places = [
        (results + row * stride + v * lanes, total)
        for row, totals in enumerate(sums)
        for v, total in enumerate(totals)
    ]
    with k.when(adds):
        for place, total in places:
            total.value = place.load(lanes) + total.value
    for place, total in places:
        place.store(total.value)


def accumulate(
    k: Builder,
    tile: Tile,
    sums: list[list[Variable]],
    rows: list[Pointer],
    depth: Value,
    panels: list[Pointer],
    fetches: Sequence[Fetch],
) -> None:
    """Continue a tile's sums with `depth` elements of each row, and as many rows of `panels`."""
    whole = depth & -STEPS
    # Only tall tiles are short of instruction slots, and they are mostly one of many.
    is_low = len(rows) < tile.rows - 1 and len(panels) == 1
    fetched = tile.columns * panels[0].dtype.itemsize * (2 if is_low else 1)
    for unroll, bounds in ((STEPS, (0, whole)), (1, (whole, depth))):
        for at in k.range(*bounds, unroll):
            for fetch in fetches if unroll > 1 else ():
                fetch.advance(fetched)
            for offset in range(unroll):
                k.keep_order()
                lines = [panel + at * tile.columns + offset * tile.columns for panel in panels]
                weights = [vector for line in lines for vector in _panel_row(line, tile)]
                for row, totals in zip(rows, sums):
                    factor = (row + at)[offset]
                    for weight, total in zip(weights, totals):
                        total.value = _multiply_add(factor, weight, total.value)


def one_row(k: Builder, a: Pointer, b: Pointer, inner: Value, results: Pointer) -> None:
    """One row by all the panels of a task. Memory delivers several streams faster than one."""
    tile = Tile.of(k.target, a.dtype)
    zero = k.constant(0, a.dtype, tile.lanes)
    totals = [k.variable(zero) for _ in range(TASK_COLUMNS // tile.lanes)]
    for start in k.range(0, inner, DEPTH):
        depth = minimum(inner - start, DEPTH)
        columns = range(0, TASK_COLUMNS, tile.columns)
        panels = [b + (start * TASK_COLUMNS + column * depth) for column in columns]
        sums = [k.variable(zero) for _ in totals]
        for at in k.range(depth):
            lines = [panel + at * tile.columns for panel in panels]
            weights = [vector for line in lines for vector in _panel_row(line, tile)]
            factor = a[start + at]
            for weight, partial in zip(weights, sums):
                partial.value = _multiply_add(factor, weight, partial.value)
        for total, partial in zip(totals, sums):
            total.value = where(start == 0, partial.value, total.value + partial.value)
    for v, total in enumerate(totals):
        (results + v * tile.lanes).store(total.value)


def task_results(
    k: Builder,
    multiply: Routine,
    a: Pointer,
    shape: tuple[Value, Value, Value],
    panel: Callable[[Value, Value, Value], Pointer],
    results: Pointer | None = None,
) -> Pointer:
    """The task's results. `panel(start, depth, column)` gives that panel of the right operand."""
    rows, inner, columns = shape
    results = results or k.scratch(a.dtype)
    for start in k.range(0, maximum(inner, 1), DEPTH):
        depth = minimum(inner - start, DEPTH)
        for column in k.range(0, columns, Tile.of(k.target, a.dtype).columns):
            multiply(a + start, panel(start, depth, column), results + column, rows, depth, start)
    return results


def share(task: Value, rows: Value, columns: Value) -> tuple[Value, Value, Value, Value, Value]:
    """A task's matrix, first row, rows, first column and columns. Its neighbours share its rows."""
    across, down = (columns + TASK_COLUMNS - 1) // TASK_COLUMNS, (rows + TASK_ROWS - 1) // TASK_ROWS
    column, block = task % across * TASK_COLUMNS, task // across % down
    # Whole tiles of six rows, in blocks of even size.
    sixes = (rows + 5) // 6
    row, end = (minimum(sixes * n // down * 6, rows) for n in (block, block + 1))
    return task // across // down, row, end - row, column, minimum(columns - column, TASK_COLUMNS)


def _fill_from_columns(
    k: Builder, panel: Pointer, b: Pointer, across: Value, depth: Value, count: Value, tile: Tile
) -> None:
    for first in range(0, tile.columns, tile.lanes):
        lines = [b + minimum(count - 1, first + n) * across for n in range(tile.lanes)]
        for at, vectors in quads.columns(k, lines, depth):
            # The next columns, of which each turn fetches a quarter: a cache line lasts four.
            for n in range(0, tile.lanes, 4):
                (b + ((first + tile.lanes + n + (at >> 2 & 3)) * across + at)).prefetch()
            for n, vector in enumerate(vectors):
                (panel + ((at + n) * tile.columns + first)).store(vector)


def fill_panel(
    k: Builder,
    panel: Pointer,
    b: Pointer,
    strides: Sequence[Value],
    depth: Value,
    count: Value,
    tile: Tile,
    dense_along: Density,
) -> None:
    """Copy `depth` rows of a matrix. Only `count` columns of it, one or more, are read."""
    down, across = strides
    if dense_along == "columns":
        _fill_from_columns(k, panel, b, across, depth, count, tile)
        return
    firsts = range(0, tile.columns, tile.lanes)
    spans = [Span(first, tile.lanes, minimum(count, tile.columns) - first) for first in firsts]
    places = [s.masked(k.constant(range(tile.lanes)) + s.start, 0) * across for s in spans]
    for at in k.range(depth):
        line = b + at * down
        for first in range(0, tile.columns, 64 // b.dtype.itemsize):
            (line + (2 * BANDS["rows"] * down + first)).prefetch()
        for span, offsets in zip(spans, places):
            found = line[span] if dense_along == "rows" else line.gather(offsets)
            (panel + (at * tile.columns + span.start)).store(found)


def batched(
    k: Builder,
    a: Pointer,
    a_strides: list[Value],
    b: Pointer,
    b_strides: list[Value],
    shape: list[Value],
    multiply: Routine,
    finish: Routine,
    *,
    dense_along: Density,
) -> None:
    """`a` is dense along its last axis. `b` may have any strides: it is packed as it is needed."""
    *batch, rows, inner, columns = shape
    tile = Tile.of(k.target, a.dtype)
    packed = k.scratch(a.dtype) + minimum(rows, TASK_ROWS) * TASK_COLUMNS
    for task in k.tasks():
        matrix, row, height, column, count = share(task, rows, columns)
        left, right, rest = a + row * a_strides[-2], b + column * b_strides[-1], matrix
        for axis in reversed(range(len(batch))):
            index, rest = rest % batch[axis], rest // batch[axis]
            left, right = left + index * a_strides[axis], right + index * b_strides[axis]

        def panel(
            start: Value, depth: Value, offset: Value, right: Pointer = right, count: Value = count
        ) -> Pointer:
            strides, band = b_strides[-2:], BANDS[dense_along]
            # The first panel brings its neighbours, which lie in the same runs of memory.
            for top in k.range(0, where(offset == 0, depth, 0), band):
                for first in k.range(0, count, tile.columns):
                    target = packed + (first * depth + top * tile.columns)
                    corner = right + ((start + top) * strides[0] + first * strides[1])
                    some = minimum(depth - top, band)
                    fill_panel(k, target, corner, strides, some, count - first, tile, dense_along)
            return packed + offset * depth

        results = task_results(k, multiply, left, (height, inner, count), panel)
        finish(results, TASK_COLUMNS, matrix * rows + row, height, column, count)
