"""Attention for a few queries, which is bound by reading the keys and values.

A task takes one block of one head, for all the queries that share it, so even one head keeps every
thread busy. Keys are transposed in registers. `merge_blocks` then joins the tasks' results.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ortcore_native.functions import exp_of_nonpositive
from ortcore_native.kernels.attention.cache import can_stream, copy_rows, stream_block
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
from ortcore_native.kernels.quads import transposed
from ortcore_native.language import (
    F32,
    Builder,
    Pointer,
    Span,
    Value,
    fma,
    maximum,
    minimum,
    where,
)

# The most heads of queries that take one pass over a block.
MAX_HEIGHT = 4
SCRATCH_BYTES = MAX_HEIGHT * BLOCK * F32.itemsize
# A block's result for one query is its peak and total, and then its weighted values.
RECORD_HEADER = 2

_KEYS_AT_ONCE = 16
# The floats in a cache line.
_LINE = 16


class _Rows(NamedTuple):
    """The keys or the values of a block that a query sees."""

    first: Pointer
    stride: Value
    number: Value
    size: Value

    def fetch(self, row: Value, column: Value | int, in_order: Value) -> None:
        """Start to read a line: where the rows are adjacent, the one `in_order` elements along."""
        apart = row * self.stride + column
        (self.first + where(self.stride == self.size, in_order, apart)).prefetch()


def _along_keys(k: Builder, row: Pointer, step: Value, span: Span) -> Value:
    found = k.variable(row[0].splat(span.lanes))
    with k.when(step != 0):
        found.value = row[span]
    return found.value


def _multiply_keys(
    k: Builder, queries: Sequence[Pointer], keys: _Rows, values: _Rows, products: Pointer
) -> None:
    _, stride, count, size = keys
    whole = count - count % _KEYS_AT_ONCE
    for first in k.range(0, count, _KEYS_AT_ONCE):
        sums = [k.variable(k.constant(0, F32, _KEYS_AT_ONCE)) for _ in queries]
        group = keys.first + first * stride
        rows = [group + n * stride for n in range(_KEYS_AT_ONCE)]
        done = where(first < whole, size - size % 4, 0)
        for index in k.range(0, done, 4):
            for n, vector in enumerate(transposed([(row + index).load(4) for row in rows])):
                for query, total in zip(queries, sums):
                    total.value = fma(query[index + n], vector, total.value)
            _fetch_ahead(keys, values, first, index)
        with k.when(done < size):
            places = minimum(k.constant(range(_KEYS_AT_ONCE)), count - first - 1) * stride
            for index in k.range(done, size):
                vector = (group + index).gather(places)
                for query, total in zip(queries, sums):
                    total.value = fma(query[index], vector, total.value)
        for n, total in enumerate(sums):
            products[Span(n * BLOCK + first, _KEYS_AT_ONCE)] = total.value


def _fetch_ahead(keys: _Rows, values: _Rows, first: Value, index: Value) -> None:
    """Over a group of keys, this covers the next group and as many of the block's values.

    Values come as four streams, which a core reads faster than one.
    """
    following, column = first + _KEYS_AT_ONCE, index & -_LINE
    for n in range(4):
        in_order = following * keys.size + (index + n) * _LINE
        keys.fetch(following + (index & 15) + n, column, in_order)
        row = (first + n * BLOCK) >> 2
        values.fetch(row + (index >> 2 & 3), column, row * values.size + 4 * index)


def _weigh(
    k: Builder,
    scores: Pointer,
    count: Value,
    operands: Sequence[tuple[Pointer, Value | None]],
    expression: Expression,
) -> Value:
    """Turn one query's products into weights, and give their peak."""
    lanes = k.target.lanes
    peaks = k.variable(k.constant(LOWEST, F32, lanes))
    for span in k.spans(count, lanes):
        whole = Span(span.start, lanes)
        inputs = [x[0] if step is None else _along_keys(k, x, step, span) for x, step in operands]
        found = evaluate(k, expression, [scores[whole], *inputs], span)
        scores[whole] = found = span.masked(found, -float("inf"))
        peaks.value = maximum(found, peaks.value)
    peak = peaks.value.reduce(maximum)
    for start in k.range(0, count, lanes):
        scores[Span(start, lanes)] = exp_of_nonpositive(scores[Span(start, lanes)] - peak)
    return peak


def _sum_values(
    k: Builder,
    weights: Pointer,
    values: _Rows,
    upcoming: _Rows,
    records: Sequence[Pointer],
    lanes: int,
) -> None:
    """The `upcoming` keys are fetched meanwhile."""
    first, stride, count, size = values
    totals = [k.variable(k.constant(0, F32)) for _ in records]
    for key in k.range(count):
        for n, total in enumerate(totals):
            total.value += weights[n * BLOCK + key]
    for n, (record, total) in enumerate(zip(records, totals)):
        record[1] = total.value
        for start in k.range(0, count, k.target.lanes):
            span = Span(n * BLOCK + start, k.target.lanes)
            weights[span] = usable(weights[span])
    width = k.target.lanes
    for span in k.spans(size, lanes):
        # A register at a time, or LLVM would load them all first and spill the sums.
        parts = [
            Span(span.start + at, width, None if span.present is None else span.present - at)
            for at in range(0, lanes, width)
        ]
        sums = [[k.variable(k.constant(0, F32, width)) for _ in records] for _ in parts]
        for key in k.range(count):
            factors = [weights[n * BLOCK + key].splat(width) for n in range(len(records))]
            for part, totals in zip(parts, sums):
                vector = (first + key * stride)[part]
                for factor, total in zip(factors, totals):
                    total.value = fma(factor, vector, total.value)
            for column in (span.start + line for line in range(0, lanes, _LINE)):
                upcoming.fetch(key, column, column * BLOCK + key * _LINE)
        for part, totals in zip(parts, sums):
            for record, total in zip(records, totals):
                (record + RECORD_HEADER)[part] = total.value


def _carried(
    k: Builder,
    past: Heads,
    present: Heads,
    batch: Value,
    head: Value,
    first: Value,
    end: Value,
    size: Value,
) -> Pointer:
    """The head to read a block from, of which the rows before `end` are still to be copied.

    A whole block is read from the past, and the caller then streams it. Any other is copied here.
    """
    streams = (end - first == BLOCK) & can_stream(past, present, batch, head, size)
    with k.when(~streams):
        copy_rows(k, past, present, batch, head, first, end, size)
    old, new = (x.at(batch, head, 0).address for x in (past, present))
    return Pointer.at(where(streams, old, new), present.first.dtype)


def attend_few(
    k: Builder,
    tensors: list[list[Any]],
    operands: list[list[Any]],
    sizes: list[Value],
    limits: list[Any] | None,
    pasts: list[tuple[list[Any], Value]],
    records: Pointer,
    *,
    expression: Expression,
    is_fixed: tuple[bool, ...],
    height: int,
    lanes: int,
    known: tuple[int | None, ...],
) -> None:
    """Fills `records`, of [batch, heads of queries, queries, blocks, record].

    Args:
        pasts: for the keys and for the values, where their rows before the band's start are, and
            whether those are still to be copied.
        height, lanes: the heads of queries, and the elements of a value, to take at once.
        known: the heads' two sizes, and the keys' and values' strides, where they never change.
    """
    q, keys, values, *others = (Heads(*x) for x in (*tensors, *operands))
    *both, key_stride, value_stride = with_known(k, [*sizes[-2:], keys.row, values.row], known)
    keys, values = keys._replace(row=key_stride), values._replace(row=value_stride)
    extent, band = Extent(*sizes[:-2], *both), None if limits is None else Band(*limits)
    blocks = (extent.keys + BLOCK - 1) // BLOCK
    record_size, scores = extent.value_size + RECORD_HEADER, k.scratch(F32)
    head_step = extent.queries * blocks * record_size

    def attend_block(
        batch: Value,
        head: Value,
        query: Value,
        start: Value,
        count: Value,
        sources: Sequence[Pointer],
        record: Pointer,
    ) -> None:
        key_rows = _Rows(sources[0] + start * keys.row, keys.row, count, extent.size)
        value_rows = _Rows(sources[1] + start * values.row, values.row, count, extent.value_size)
        upcoming = key_rows._replace(first=key_rows.first + count * keys.row)
        last = (head + 1) * extent.group - 1
        for member in k.range(head * extent.group, last + 1, height):
            heads = [minimum(member + n, last) for n in range(height)]
            queries = [q.at(batch, own, query) for own in heads]
            _multiply_keys(k, queries, key_rows, value_rows, scores)
            for n in k.range(height):
                own = minimum(member + n, last)
                inputs = [
                    (x.at(batch, own, query) + start * x.column, None if fixed else x.column)
                    for x, fixed in zip(others, is_fixed)
                ]
                record[own * head_step] = _weigh(k, scores + n * BLOCK, count, inputs, expression)
            targets = [record + own * head_step for own in heads]
            _sum_values(k, scores, value_rows, upcoming, targets, lanes)

    for task in k.tasks():
        block, head = task % blocks, task // blocks % extent.heads
        batch, first = task // blocks // extent.heads, block * BLOCK
        end = minimum(first + BLOCK, extent.keys)
        sources = [x.at(batch, head, 0) for x in (keys, values)]
        for n, (past, is_owed) in enumerate(pasts):
            assert band is not None
            old = where(is_owed != 0, minimum(end, band.start(batch)), 0)
            sources[n] = _carried(
                k, Heads(*past), (keys, values)[n], batch, head, first, old, both[n]
            )
        of_batch = records + batch * extent.heads * extent.group * head_step
        for query in k.range(extent.queries):
            low, high = (first, end) if band is None else band.visible(batch, query)
            start = maximum(low, first)
            count = maximum(minimum(high, end) - start, 0)
            record = of_batch + (query * blocks + block) * record_size
            attend_block(batch, head, query, start, count, sources, record)
        for x, source, size in zip((keys, values) if pasts else (), sources, both):
            with k.when(source.address != x.at(batch, head, 0).address):
                stream_block(k, source + first * size, x.at(batch, head, first), size)
    if pasts:
        k.finish_streams()


def merge_blocks(
    k: Builder,
    records: Pointer,
    result: list[Any],
    sizes: list[Value],
    sinks: Pointer | None,
    on_nan: Value,
) -> None:
    """A task is one query of one head."""
    y, extent, lanes = Heads(*result), Extent(*sizes), k.target.lanes
    blocks, size = (extent.keys + BLOCK - 1) // BLOCK, extent.value_size
    heads, sums = extent.heads * extent.group, k.scratch(F32)
    for task in k.tasks():
        query, head = task % extent.queries, task // extent.queries % heads
        initial = Softmax.initial(k, None if sinks is None else sinks[head], 1)
        peak, total = map(k.variable, initial)
        for span in k.spans(size, lanes):
            sums[span] = 0
        for block in k.range(blocks):
            record = records + (task * blocks + block) * (size + RECORD_HEADER)
            so_far = Softmax(peak.value, total.value)
            (peak.value, total.value), factors = so_far.merged(Softmax(record[0], record[1]))
            for span in k.spans(size, lanes):
                sums[span] = factors.merge(sums[span], (record + RECORD_HEADER)[span])
        row = y.at(task // extent.queries // heads, head, query)
        factor = normalizer(total.value, on_nan)
        for span in k.spans(size, lanes):
            row[span] = normalized(sums[span], factor)
