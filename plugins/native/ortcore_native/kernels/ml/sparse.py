"""Matrices that are mostly zeros: where each row's entries start and end, and their columns.

A row's entries are in no order but always the same one, and no column occurs twice.
"""

from collections.abc import Iterator

from ortcore_native import functions
from ortcore_native.kernels.ml.lookup import items
from ortcore_native.kernels.ml.rows import divisor_of, norm_step
from ortcore_native.language import F32, I64, Builder, Pointer, Value, fma

TASK_ROWS = 16


def _entries(k: Builder, matrix: list[Pointer], row: Value) -> Iterator[tuple[Value, Value, Value]]:
    """The place, column and value of each."""
    starts, ends, columns, values = matrix
    for place in k.range(starts[row], ends[row]):
        yield place, columns[place].to(I64), values[place]


def densify(k: Builder, rows: Value, matrix: list[Pointer], width: Value, y: Pointer) -> None:
    for row in items(k, rows, TASK_ROWS):
        target = y + row * width
        for span in k.spans(width, k.target.lanes):
            target[span] = 0
        for _, column, value in _entries(k, matrix, row):
            target[column] = value


def scale(k: Builder, rows: Value, matrix: list[Pointer], factors: Pointer, y: Pointer) -> None:
    for row in items(k, rows, TASK_ROWS):
        for place, column, value in _entries(k, matrix, row):
            y[place] = value * factors[column]


def log_of_successor(k: Builder, rows: Value, matrix: list[Pointer], y: Pointer) -> None:
    starts, ends, _, values = matrix
    for row in items(k, rows, TASK_ROWS):
        first = starts[row]
        for span in k.spans(ends[row] - first, k.target.lanes):
            (y + first)[span] = functions.log((values + first)[span] + 1)


def normalize(k: Builder, rows: Value, matrix: list[Pointer], y: Pointer, *, norm: str) -> None:
    """No value may be negative."""
    for row in items(k, rows, TASK_ROWS):
        total = k.variable(k.constant(0, F32))
        for _, _, value in _entries(k, matrix, row):
            total.value = norm_step(total.value, value, norm)
        divisor = divisor_of(total.value, norm)
        for place, _, value in _entries(k, matrix, row):
            y[place] = value / divisor


def multiply(
    k: Builder,
    rows: Value,
    matrix: list[Pointer],
    weights: Pointer,
    width: Value,
    y: Pointer,
    *,
    lanes: int,
) -> None:
    """By a dense matrix with `width` columns."""
    for row in items(k, rows, TASK_ROWS):
        for span in k.spans(width, lanes):
            total = k.variable(k.constant(0, F32, lanes))
            for _, column, value in _entries(k, matrix, row):
                total.value = fma(value, (weights + column * width)[span], total.value)
            (y + row * width)[span] = total.value
