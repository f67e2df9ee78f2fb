"""Attention for many queries, which is bound by arithmetic.

A tile's queries lie across the lanes of a vector, so that softmax needs no sum across lanes, and
keys and values are read as scalars. A task copies each block of those once for all its tiles.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ortcore_native.functions import exp_of_nonpositive
from ortcore_native.kernels.attention.definition import (
    BLOCK,
    LOWEST,
    Band,
    Extent,
    Heads,
    Softmax,
    normalized,
    normalizer,
    usable,
    with_known,
)
from ortcore_native.kernels.elementwise import Expression, evaluate
from ortcore_native.kernels.quads import columns, transposed
from ortcore_native.language import (
    BOOL,
    F32,
    I32,
    I64,
    U8,
    Builder,
    Pointer,
    Span,
    Value,
    computed_in,
    fma,
    maximum,
    minimum,
    where,
)
from ortcore_native.target import Target

# The most queries in a task.
TASK_ROWS = 256
# What an operand of the scores' expression varies with.
Varies: TypeAlias = Literal["never", "by key", "by query"]

_LINE, _SPARE = 16, 3
# A score this far below its peak weighs exactly zero. A block of smaller values has a finite sum.
_NEGLIGIBLE, _MODERATE = -110.0, 1e30


def tile_rows(target: Target) -> int:
    return max(2 * target.lanes, 16)


def _pitch(size: Any) -> Any:
    """An odd number of cache lines, so that a column of a block spreads over the whole cache."""
    return (size + _LINE - 1) // (2 * _LINE) * (2 * _LINE) + _LINE


def _scratch_parts(target: Target, size: Any, value_size: Any) -> list[Any]:
    """In floats: the task's queries, sums, peaks and totals, and a block's keys, values, scores."""
    own = [TASK_ROWS * size, TASK_ROWS * (value_size + _SPARE), TASK_ROWS, TASK_ROWS]
    scores = (BLOCK + _SPARE) * tile_rows(target)
    return [*own, BLOCK * _pitch(size), BLOCK * _pitch(value_size), scores]


def scratch_bytes(target: Target, size: Any, value_size: Any, operands: int) -> Any:
    masks = operands * BLOCK * tile_rows(target) * I64.itemsize
    return sum(_scratch_parts(target, size, value_size)) * F32.itemsize + masks


def _unrolled(k: Builder, count: Value, most: int) -> Iterator[tuple[Value, int]]:
    """Runs of `most` indices and then of one, each as its first index and its length."""
    whole = count & -most
    for first in k.range(0, whole, most):
        yield first, most
    for index in k.range(whole, count):
        yield index, 1


def _products(
    k: Builder,
    scalars: Callable[[Value], Pointer],
    step: Value | int,
    count: Value,
    vectors: Pointer,
    depth: Value,
) -> Iterator[tuple[Value, Value]]:
    """For each n below `count`, the sum over i of scalars(n)[i * step] * vectors[i].

    Up to `_SPARE` more n follow, whose results mean nothing.
    """
    width, done = tile_rows(k.target), k.variable(0)
    with k.loop() as loop:
        first = done.value
        loop.end_if(first >= count)
        rest = count - first
        # Sixes and fours make up every even count.
        for is_short in k.either((rest <= 4) | (rest == 7) | (rest == 8)):
            rows = [scalars(first + n) for n in range(4 if is_short else 6)]
            sums = [k.variable(k.constant(0, F32, width)) for _ in rows]
            for offset, count_ in _unrolled(k, depth, 4):
                for n in range(count_):
                    vector = (vectors + offset * width)[Span(n * width, width)]
                    for row, total in zip(rows, sums):
                        total.value = fma((row + offset * step)[n * step], vector, total.value)
            for n, total in enumerate(sums):
                yield first + n, total.value
            done.value = first + len(rows)


class _Tile(NamedTuple):
    """Rows count through a group's heads for each query. Spare lanes repeat the last row."""

    first: Value
    last: Value
    # Its place among the task's lanes.
    lane: Value


class _Task:
    def __init__(self, k: Builder, extent: Extent, batch: Value, head: Value) -> None:
        self.k, self.extent, self.batch, self.head = k, extent, batch, head
        self.width = tile_rows(k.target)
        parts = [k.scratch(F32)]
        for size in _scratch_parts(k.target, extent.size, extent.value_size):
            parts.append(parts[-1] + size)
        self.queries, self.sums, self.peaks, self.totals = parts[:4]
        self.keys, self.values, self.scores, self.masks = parts[4:]
        self.offsets = k.array(I64, self.width)
        self.bounds = k.array(I32, 2 * self.width)

    def tiles(self, first: Value, end: Value) -> Iterator[_Tile]:
        for row in self.k.range(first, end, self.width):
            yield _Tile(row, minimum(row + self.width, end) - 1, row - first)

    def lanes(self, tile: _Tile) -> Iterator[tuple[Value, Value, Value]]:
        """Each lane, with its head and its query."""
        group = self.extent.group
        member, query = self.k.variable(tile.first % group), self.k.variable(tile.first // group)
        for lane in self.k.range(self.width):
            yield lane, self.head * group + member.value, query.value
            following = member.value + (tile.first + lane < tile.last).to(I64)
            query.value += (following == group).to(I64)
            member.value = where(following == group, 0, following)

    def rows_of(self, x: Heads, tile: _Tile) -> Iterator[tuple[Value, list[Pointer]]]:
        """The tile's rows of `x`, a register's worth at a time, with the first one's lane."""
        for lane, head, query in self.lanes(tile):
            self.offsets[lane] = head * x.head + query * x.row
        start, count = x.at(self.batch, 0, 0), self.k.target.lanes
        for lane in self.k.range(0, self.width, count):
            yield lane, [start + self.offsets[lane + n] for n in range(count)]

    def sums_of(self, tile: _Tile) -> Pointer:
        return self.sums + tile.lane * (self.extent.value_size + _SPARE)

    def begin(self, tile: _Tile, q: Heads, sinks: Pointer | None) -> None:
        k, extent, width = self.k, self.extent, self.width
        target = self.queries + tile.lane * extent.size
        for lane, rows in self.rows_of(q, tile):
            for index, vectors in columns(k, rows, extent.size):
                for n, vector in enumerate(vectors):
                    (target + ((index + n) * width + lane)).store(vector)
        for index in k.range(extent.value_size + _SPARE):
            self.sums_of(tile)[Span(index * width, width)] = 0
        own = Span(tile.lane, width)
        if sinks is not None:
            for lane, head, _ in self.lanes(tile):
                self.peaks[tile.lane + lane] = sinks[head]
        sink = None if sinks is None else self.peaks[own]
        self.peaks[own], self.totals[own] = Softmax.initial(k, sink, width)

    def load(self, x: Heads, start: Value, count: Value, size: Value, target: Pointer) -> None:
        for key in self.k.range(count):
            source, row = x.at(self.batch, self.head, start + key), target + key * _pitch(size)
            for span in self.k.spans(size, self.k.target.lanes):
                row[span] = source[span]

    def reader(
        self, x: Heads, varies: Varies, number: int, tile: _Tile, start: Value, count: Value
    ) -> Callable[[Value], Value]:
        """An operand's elements for the tile, by their key counted from `start`."""
        if varies == "never":
            element = x.first[0]
            return lambda key: element
        if varies == "by key":
            row = x.at(self.batch, self.head * self.extent.group, 0) + start * x.column
            return lambda key: row[key * x.column]
        dtype, width = x.first.dtype, self.width
        moved = U8 if dtype == BOOL else dtype
        held = (self.masks.cast(I64) + number * BLOCK * width).cast(computed_in(moved))
        source = x._replace(first=x.first.cast(moved) + start * x.column)
        for lane, rows in self.rows_of(source, tile):
            for key, vectors in columns(self.k, rows, count, x.column != 0):
                for n, vector in enumerate(vectors):
                    (held + ((key + n) * width + lane)).store(vector)
        return lambda key: held[Span(key * width, width)].to(computed_in(dtype))

    def hider(
        self, band: Band, tile: _Tile, start: Value, count: Value
    ) -> Callable[[Value, Value], Value]:
        """Gives minus infinity in place of a key's scores for the queries that do not see it."""
        width = self.width
        for lane, _, query in self.lanes(tile):
            for side, bound in enumerate(band.visible(self.batch, query)):
                self.bounds[side * width + lane] = minimum(maximum(bound - start, 0), count).to(I32)
        low, high = self.bounds.load(width), (self.bounds + width).load(width)
        return lambda key, x: where((low <= key.to(I32)) & (high > key.to(I32)), x, -float("inf"))

    def visible(self, band: Band | None, first: Value, last: Value) -> tuple[Value, Value]:
        """The keys that any of these rows sees."""
        if band is None:
            return self.k.constant(0), self.extent.keys
        low, _ = band.visible(self.batch, first // self.extent.group)
        _, high = band.visible(self.batch, last // self.extent.group)
        return low, minimum(high, self.extent.keys)

    def score(self, tile: _Tile, skipped: Value, count: Value) -> None:
        size, width = self.extent.size, self.width
        queries = self.queries + tile.lane * size

        def row(key: Value) -> Pointer:
            return self.keys + (skipped + minimum(key, count - 1)) * _pitch(size)

        for key, products in _products(self.k, row, 1, count, queries, size):
            self.scores[Span(key * width, width)] = products

    def revise(self, count: Value, function: Callable[[Value, Value], Value]) -> Value:
        """Replace each key's scores by `function(key, scores)`, and give the greatest."""
        peak = self.k.variable(self.k.constant(LOWEST, F32, self.width))
        for key in self.k.range(count):
            span = Span(key * self.width, self.width)
            self.scores[span] = scores = function(key, self.scores[span])
            peak.value = maximum(scores, peak.value)
        return peak.value

    def has_moderate_values(self, count: Value) -> Value:
        k, size = self.k, self.extent.value_size
        found = k.variable(k.constant(True, BOOL, k.target.lanes))
        for key in k.range(count):
            for span in k.spans(size, k.target.lanes):
                found.value &= abs((self.values + key * _pitch(size))[span]) < _MODERATE
        return ~(~found.value).any()

    def needed(self, tile: _Tile, peak: Value, count: Value, may_drop: Value) -> Value:
        """The count without the last keys, if a mask leaves them no weight for any query.

        Dropping them changes no bit, provided that their values are moderate.
        """
        k, width = self.k, self.width
        is_outweighed = peak - self.peaks[Span(tile.lane, width)] < _NEGLIGIBLE
        kept = k.variable(count)
        with k.when(may_drop), k.loop() as loop:
            loop.end_if(kept.value == 0)
            scores = self.scores[Span((kept.value - 1) * width, width)]
            is_idle = (scores - peak < _NEGLIGIBLE) | (is_outweighed & (scores == scores))
            loop.end_if((~is_idle).any())
            kept.value -= 1
        return kept.value

    def weigh(self, tile: _Tile, peak: Value, skipped: Value, count: Value) -> None:
        k, size, width = self.k, self.extent.value_size, self.width
        total = k.variable(k.constant(0, F32, width))
        for key, run in _unrolled(k, count, 2):
            span = Span(key * width, run * width)
            weights = exp_of_nonpositive(self.scores[span] - peak.shuffle([*range(width)] * run))
            for part in weights.split(run):
                total.value += part
            self.scores[span] = usable(weights)
        own = Span(tile.lane, width)
        so_far = Softmax(self.peaks[own], self.totals[own])
        (self.peaks[own], self.totals[own]), factors = so_far.merged(Softmax(peak, total.value))
        values, sums = self.values + skipped * _pitch(size), self.sums_of(tile)
        for index, weighted in _products(k, values.__add__, _pitch(size), size, self.scores, count):
            span = Span(index * width, width)
            sums[span] = factors.merge(sums[span], weighted)

    def finish(self, tile: _Tile, y: Heads, on_nan: Value) -> Value:
        """Write the tile's results, and say whether any is NaN."""
        k, size, width, count = self.k, self.extent.value_size, self.width, self.k.target.lanes
        has_nan = k.variable(k.constant(False, BOOL, count))
        for lane, rows in self.rows_of(y, tile):
            factor = normalizer(self.totals[Span(tile.lane + lane, count)], on_nan)
            sums, whole = self.sums_of(tile) + lane, size - size % 4
            for start, stop, step in ((0, whole, 4), (whole, size, 1)):
                for index in k.range(start, stop, step):
                    spans = [Span((index + n) * width, count) for n in range(step)]
                    results = [normalized(sums[span], factor) for span in spans]
                    for result in results:
                        has_nan.value |= result != result
                    for row, part in zip(rows, _by_lane(results)):
                        (row + index).store(part)
        return has_nan.value.any()


def _by_lane(vectors: Sequence[Value]) -> list[Value]:
    """Each lane's elements of one vector, or of four."""
    lanes = vectors[0].lanes
    if len(vectors) == 1:
        return vectors[0].split(lanes)
    quads = [vector.split(lanes // 4) for vector in vectors]
    parts = transposed([quad for group in zip(*quads) for quad in group])
    return [quad for group in zip(*(part.split(lanes // 4) for part in parts)) for quad in group]


def attend_many(
    k: Builder,
    tensors: list[list[Any]],
    operands: list[list[Any]],
    sizes: list[Value],
    limits: list[Any] | None,
    sinks: Pointer | None,
    task_rows: Value,
    on_nan: Value,
    *,
    expression: Expression,
    varies: tuple[Varies, ...],
    known: tuple[int | None, ...],
) -> None:
    """`tensors` are the queries, keys, values and results, each dense along its last axis.

    `operands` follow the products as the expression's inputs, and step by 0 or 1 along the keys.
    `known` has the heads' two sizes, where they never change.
    """
    q, keys, values, y = (Heads(*x) for x in tensors)
    extent = Extent(*sizes[:-2], *with_known(k, sizes[-2:], known))
    band = None if limits is None else Band(*limits)
    rows = extent.queries * extent.group
    per_head = (rows + task_rows - 1) // task_rows
    is_masked = any(kind != "never" for kind in varies)
    may_drop = k.variable(k.constant(False, BOOL))

    def attend_block(task: _Task, tile: _Tile, skipped: Value, start: Value, count: Value) -> None:
        task.score(tile, skipped, count)
        readers = [
            task.reader(Heads(*x), kind, number, tile, start, count)
            for number, (x, kind) in enumerate(zip(operands, varies))
        ]

        def scored(key: Value, products: Value) -> Value:
            inputs = [products, *(read(key) for read in readers)]
            return evaluate(k, expression, inputs, Span(0, task.width))

        peak = k.variable(task.revise(count, scored))
        if band is not None:
            low, high = task.visible(band, tile.last, tile.first)
            with k.when((low > start) | (high < start + count)):
                peak.value = task.revise(count, task.hider(band, tile, start, count))
        if is_masked:
            count = task.needed(tile, peak.value, count, may_drop.value)
        task.weigh(tile, peak.value, skipped, count)

    def attend_rows(task: _Task, first: Value, end: Value) -> Value:
        for tile in task.tiles(first, end):
            task.begin(tile, q, sinks)
        low, high = task.visible(band, first, end - 1)
        for block in k.range(low - low % BLOCK, high, BLOCK):
            count = minimum(high - block, BLOCK)
            task.load(keys, block, count, extent.size, task.keys)
            task.load(values, block, count, extent.value_size, task.values)
            if is_masked:
                may_drop.value = task.has_moderate_values(count)
            for tile in task.tiles(first, end):
                start, stop = task.visible(band, tile.first, tile.last)
                start, stop = maximum(start, block), minimum(stop, block + count)
                with k.when(start < stop):
                    attend_block(task, tile, start - block, start, stop - start)
        has_nan = k.variable(k.constant(False, BOOL))
        for tile in task.tiles(first, end):
            has_nan.value |= task.finish(tile, y, on_nan)
        return has_nan.value

    for number in k.tasks():
        # The last queries come first, since a causal mask leaves them the most work.
        first, head = (per_head - 1 - number % per_head) * task_rows, number // per_head
        task = _Task(k, extent, head // extent.heads, head % extent.heads)
        end = minimum(first + task_rows, rows)
        if band is None:
            attend_rows(task, first, end)
            continue
        # A value that is not finite spoils its whole tile, even the queries that do not see it.
        # So after a NaN the rows are taken again, one at a time.
        row, step = k.variable(first), k.variable(end - first)
        with k.loop() as loop:
            loop.end_if(row.value >= end)
            repeats = attend_rows(task, row.value, row.value + step.value) & (step.value > 1)
            row.value += where(repeats, 0, step.value)
            step.value = 1
