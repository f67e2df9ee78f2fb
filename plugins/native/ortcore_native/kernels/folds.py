"""Sums, products and extremes along an axis.

A row is folded in `LANES` interleaved chains for each block, and columns in one chain for each
block. The blocks' results are combined in order, those of a float32 sum in float64. So a long sum
stays accurate, and no tiling, thread count or batch changes its bits.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore_native.kernels.elementwise import Expression, Walk, evaluate, reader
from ortcore_native.language import (
    BOOL,
    F32,
    F64,
    Builder,
    DType,
    Pointer,
    Span,
    Value,
    minimum,
    where,
)

# Changing any of these three changes results.
LANES = 16
_ROW_BLOCK, _COLUMN_BLOCK = 1024, 16

TASK_COLUMNS = 512

Combine: TypeAlias = Callable[[Value, Value], Value]
# An expression's inputs, each with its strides before, along and after the folded axis.
Operands: TypeAlias = Sequence[tuple[Pointer, Sequence[Value]]]


def plus(a: Value, b: Value) -> Value:
    return a + b


def times(a: Value, b: Value) -> Value:
    return a * b


def greatest(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return where((b > a) | (b != b), b, a)


def least(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return where((b < a) | (b != b), b, a)


def greatest_number(a: Value, b: Value) -> Value:
    """Quicker than `greatest`, but it skips NaN."""
    return where(b > a, b, a)


def identity(combine: Combine, dtype: DType) -> Any:
    """The result of folding nothing."""
    if combine in (plus, times):
        return int(combine is times)
    if dtype == BOOL:
        return combine is least
    if dtype.kind == "f":
        return np.inf if combine is least else -np.inf
    return np.iinfo(dtype).max if combine is least else np.iinfo(dtype).min


def _total_type(combine: Combine, dtype: DType) -> DType:
    return F64 if combine is plus and dtype == F32 else dtype


def short_lanes(length: object) -> int:
    """The lanes of one vector that holds a whole row, or 0 if the row may be longer."""
    fitting = (lanes for lanes in (4, 8, LANES) if isinstance(length, int) and 0 < length <= lanes)
    return next(fitting, 0)


def wide_spans(k: Builder, count: Value, widest: int) -> Iterator[Span]:
    """As many vectors of `widest` lanes as fit, and then vectors of `LANES`."""
    whole = count - count % widest if widest > LANES else 0
    if widest > LANES:
        for start in k.range(0, whole, widest):
            yield Span(start, widest)
    for span in k.spans(count - whole, LANES):
        yield span._replace(start=whole + span.start)


def fold(
    k: Builder,
    combine: Combine,
    dtype: DType,
    count: Value,
    term: Callable[[Span], Value],
    short: int = 0,
    widest: int = LANES,
) -> Value:
    """`count` terms as one scalar.

    Two choices save time and change no bit: `short`, from `short_lanes`, and `widest`, the most
    terms to ask for at once.
    """
    neutral = identity(combine, dtype)
    if short:
        span = Span(0, short, count)
        terms = span.masked(term(span), neutral)
        return combine(terms.like(neutral), terms).reduce(combine)
    wide = _total_type(combine, dtype)
    total = k.variable(k.constant(neutral, wide))
    for block in k.range(0, count, _ROW_BLOCK):
        chains = k.variable(k.constant(neutral, dtype, LANES))
        for span in wide_spans(k, minimum(count - block, _ROW_BLOCK), widest):
            terms = span.masked(term(span._replace(start=block + span.start)), neutral)
            chains.value = functools.reduce(combine, terms.split(span.lanes // LANES), chains.value)
        total.value = combine(total.value, chains.value.reduce(combine).to(wide))
    return total.value.to(dtype)


def share(k: Builder, task: Value, per_task: Value, count: Value) -> Iterator[Value]:
    """One task's items, out of `count`."""
    return k.range(task * per_task, minimum((task + 1) * per_task, count))


def items(k: Builder, per_task: Value, count: Value) -> Iterator[Value]:
    """The items of all this thread's tasks."""
    first, last = k.task_range
    return k.range(first * per_task, minimum(last * per_task, count))


def line_reader(
    k: Builder,
    lines: Sequence[tuple[Pointer, Value]],
    expression: Expression,
    walks: Sequence[Walk],
) -> Callable[[Span], Value]:
    """Evaluates an expression along a line of each input, given by its start and its step."""

    def read(span: Span) -> Value:
        values = [reader(k, start, step, walk)(span) for (start, step), walk in zip(lines, walks)]
        return evaluate(k, expression, values, span)

    return read


def _results(whole: Pointer, partial: Pointer, pieces: Value) -> Pointer:
    return Pointer.at(where(pieces > 1, partial.address, whole.address), whole.dtype)


def fold_rows(
    k: Builder,
    operands: Operands,
    shape: list[Value],
    split: list[Value],
    whole: Pointer,
    partial: Pointer,
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    combine: Combine,
    short: int,
) -> None:
    """Fold each piece of each row: into `partial`, or into `whole` if a row is one piece."""
    (rows, length, _), (per_task, pieces, piece_length) = shape, split
    results = _results(whole, partial, pieces)
    for task in k.tasks():
        piece = task % pieces
        start = piece * piece_length
        count = minimum(length - start, piece_length)
        for row in share(k, task // pieces, per_task, rows):
            lines = [(x + (row * steps[0] + start * steps[1]), steps[1]) for x, steps in operands]
            term = line_reader(k, lines, expression, walks)
            results[row * pieces + piece] = fold(k, combine, whole.dtype, count, term, short)


def fold_columns(
    k: Builder,
    operands: Operands,
    shape: list[Value],
    split: list[Value],
    whole: Pointer,
    partial: Pointer,
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    combine: Combine,
) -> None:
    """As `fold_rows`, down the columns of each matrix. A task keeps its totals in scratch."""
    (matrices, length, columns), (per_task, pieces, piece_length) = shape, split
    results, dtype = _results(whole, partial, pieces), whole.dtype
    neutral, totals = identity(combine, dtype), k.scratch(_total_type(combine, dtype))
    strips = (columns + TASK_COLUMNS - 1) // TASK_COLUMNS
    for task in k.tasks():
        column, piece = task % strips * TASK_COLUMNS, task // strips % pieces
        width = minimum(columns - column, TASK_COLUMNS)
        end = minimum((piece + 1) * piece_length, length)
        for matrix in share(k, task // strips // pieces, per_task, matrices):
            starts = [(x + (matrix * s[0] + column * s[2]), s) for x, s in operands]
            for at in k.range(0, width, LANES):
                totals[Span(at, LANES)] = neutral
            for block in k.range(piece * piece_length, end, _COLUMN_BLOCK):
                for span in k.spans(width, LANES):
                    chain = k.variable(k.constant(neutral, dtype, LANES))
                    for row in k.range(block, minimum(block + _COLUMN_BLOCK, end)):
                        lines = [(x + row * steps[1], steps[2]) for x, steps in starts]
                        terms = line_reader(k, lines, expression, walks)(span)
                        chain.value = combine(chain.value, terms)
                    place = Span(span.start, LANES)
                    totals[place] = combine(totals[place], chain.value.to(totals.dtype))
            target = results + ((matrix * pieces + piece) * columns + column)
            for span in k.spans(width, LANES):
                target[span] = totals[Span(span.start, LANES)].to(dtype)


def running(
    k: Builder,
    x: Pointer,
    y: Pointer,
    shape: list[Value],
    per_task: Value,
    *,
    combine: Combine,
    neutral: float,
    lanes: int,
    is_exclusive: bool,
    is_reversed: bool,
) -> None:
    """The running results down the columns of each matrix, one term at a time."""
    matrices, length, columns = shape
    strips = (columns + TASK_COLUMNS - 1) // TASK_COLUMNS
    totals = k.scratch(y.dtype)
    for task in k.tasks():
        column = task % strips * TASK_COLUMNS
        width = minimum(columns - column, TASK_COLUMNS) if lanes > 1 else 1
        for matrix in share(k, task // strips, per_task, matrices):
            for at in k.range(0, width, lanes):
                totals[Span(at, lanes)] = neutral
            for block in k.range(0, length, _COLUMN_BLOCK):
                for span in k.spans(width, lanes):
                    total = k.variable(totals[Span(span.start, lanes)])
                    for step in k.range(block, minimum(block + _COLUMN_BLOCK, length)):
                        row = length - 1 - step if is_reversed else step
                        start = (matrix * length + row) * columns + column
                        before = total.value
                        total.value = combine(before, (x + start)[span])
                        (y + start)[span] = before if is_exclusive else total.value
                    totals[Span(span.start, lanes)] = total.value
