"""Chains of elementwise operations: alone, or applied to the tiles of a matrix multiplication."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ortcore_native.language import (
    I64,
    Builder,
    DType,
    Pointer,
    Span,
    Value,
    minimum,
    rounded_to,
)

# About this many elements make one task.
TASK_ELEMENTS = 4096

# How an operand steps along the innermost axis: by one, not at all, either of those, or otherwise.
Walk: TypeAlias = Literal["dense", "fixed", "either", "strided"]


class Checked(NamedTuple):
    """What an operation returns if some operands are an error, such as a divisor of zero."""

    value: Value
    is_invalid: Value


class Operation(NamedTuple):
    function: Callable[..., Value | Checked]
    # Positions among the expression's inputs, and then the earlier operations' results.
    operands: tuple[int, ...]
    choices: tuple[tuple[str, Hashable], ...]
    dtype: DType


Expression: TypeAlias = tuple[Operation, ...]


def evaluate(k: Builder, expression: Expression, inputs: Sequence[Value], span: Span) -> Value:
    """The last operation's result, or with none, the first input."""
    values = [value.splat(span.lanes) for value in inputs]
    for function, operands, choices, dtype in expression:
        result = function(*(values[position] for position in operands), **dict(choices))
        if isinstance(result, Checked):
            k.fail_if(span.masked(result.is_invalid, False))
            result = result.value
        values.append(rounded_to(result, dtype))
    return values[-1] if expression else values[0]


def reader(k: Builder, row: Pointer, step: Value, walk: Walk) -> Callable[[Span], Value]:
    if walk == "dense":
        return row.__getitem__
    first = row[0]
    if walk == "fixed":
        return lambda span: first

    def read(span: Span) -> Value:
        if walk == "strided":
            places = k.constant(range(span.lanes)) + span.start
            return row.gather(span.masked(places, 0) * step)
        found = k.variable(first.splat(span.lanes))
        with k.when(step != 0):
            found.value = row[span]
        return found.value

    return read


def elementwise(
    k: Builder,
    shape: list[Value],
    rows_per_task: Value,
    tensors: list[tuple[Pointer, list[Value]]],
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    lanes: int,
) -> None:
    """`tensors` are the target and the inputs, each with its strides. There are two axes or more.

    The target is dense along the last, unless there is one lane.
    """
    *batch, rows, columns = shape
    column_tasks = (columns + TASK_ELEMENTS - 1) // TASK_ELEMENTS
    row_tasks = (rows + rows_per_task - 1) // rows_per_task
    for task in k.tasks():
        column, rest = task % column_tasks * TASK_ELEMENTS, task // column_tasks
        first_row, rest = rest % row_tasks * rows_per_task, rest // row_tasks
        starts = [pointer + column * strides[-1] for pointer, strides in tensors]
        for axis in reversed(range(len(batch))):
            index, rest = (rest % batch[axis], rest // batch[axis]) if axis else (rest, rest)
            starts = [start + index * strides[axis] for start, (_, strides) in zip(starts, tensors)]
        for row in k.range(first_row, minimum(first_row + rows_per_task, rows)):
            target, *inputs = (s + row * strides[-2] for s, (_, strides) in zip(starts, tensors))
            step, *steps = (strides[-1] for _, strides in tensors)
            readers = [reader(k, *operand) for operand in zip(inputs, steps, walks)]
            for span in k.spans(minimum(columns - column, TASK_ELEMENTS), lanes):
                result = evaluate(k, expression, [read(span) for read in readers], span)
                target[span if lanes > 1 else step * span.start] = result


def epilogue(
    k: Builder,
    tensors: list[tuple[Pointer, Value]],
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    dtype: DType,
) -> None:
    """A routine that takes a tile of a matrix through an expression, to its place in the target.

    Call it with the tile's address and row stride, then its first row, its rows, its first column
    and its columns. The tile has type `dtype`, and is the expression's first input. `tensors` are
    the target and the other inputs, each with its row stride.
    """
    address, stride, first_row, rows, column, columns = k.parameters
    for row in k.range(rows):
        target, *inputs = (
            pointer + ((first_row + row) * step + (column if walk == "dense" else 0))
            for (pointer, step), walk in zip(tensors, ("dense", *walks))
        )
        tile = Pointer.at(address, dtype) + row * stride
        readers = [reader(k, x, k.constant(0, I64), walk) for x, walk in zip(inputs, walks)]
        for span in k.spans(columns, k.target.lanes):
            values = [tile[span], *(read(span) for read in readers)]
            target[span] = evaluate(k, expression, values, span)
