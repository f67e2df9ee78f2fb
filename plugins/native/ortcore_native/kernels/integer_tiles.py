"""How a product of quantized operands is divided into tasks, and a task into tiles."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ortcore_native.language import Builder, DType, Pointer, Routine, Value, minimum

TASK_ROWS, TASK_COLUMNS = 96, 64
SCRATCH_BYTES = TASK_ROWS * TASK_COLUMNS * 4
# The weights that are left out are listed for each group of so many columns: the narrowest task.
GROUP = TASK_COLUMNS // 2


class Product(NamedTuple):
    """One task's, in the order in which `integer_matmul.rows_by_panels` takes it."""

    a: Pointer
    stride: Value
    panels: Pointer
    results: Pointer
    rows: Value
    columns: Value


def task_count(shape: list[Value]) -> Value:
    """For the `shape` that a `Task` takes."""
    rows, columns, width = shape
    return (columns + width - 1) // width * ((rows + TASK_ROWS - 1) // TASK_ROWS)


def tiles(
    k: Builder, shape: Sequence[Value], rows: int, columns: int
) -> Iterator[tuple[Value, int, Value]]:
    """Each tile's first row, height and first column."""
    for column in k.range(0, shape[1], columns):
        for row in k.range(0, shape[0], rows):
            for height in k.switch(minimum(shape[0] - row, rows), range(1, rows + 1)):
                yield row, height, column


class Task:
    """Some rows and columns of the result, which are computed in scratch memory.

    `shape` has the result's rows and columns, and a task's columns. Neighbouring tasks share rows.
    """

    def __init__(self, k: Builder, number: Value, shape: list[Value], dtype: DType) -> None:
        rows, columns, width = shape
        across, down = (columns + width - 1) // width, (rows + TASK_ROWS - 1) // TASK_ROWS
        # Blocks of even size, in twelves of rows, which are whole tiles of 3, 4 or 6.
        twelves, block = (rows + 11) // 12, number // across
        self.row, end = (minimum(twelves * n // down * 12, rows) for n in (block, block + 1))
        self.rows = end - self.row
        self.column = number % across * width
        self.columns = minimum(columns - self.column, width)
        self.results: Pointer = k.scratch(dtype)
        self._k = k

    def tiles(self, rows: int, columns: int) -> Iterator[tuple[Value, int, Value]]:
        return tiles(self._k, (self.rows, self.columns), rows, columns)

    def at(self, row: Value, column: Value) -> Pointer:
        return self.results + (row * TASK_COLUMNS + column)

    def finish(self, epilogue: Routine, first_column: Value | int = 0) -> None:
        column = self.column + first_column
        epilogue(self.results, TASK_COLUMNS, self.row, self.rows, column, self.columns)
