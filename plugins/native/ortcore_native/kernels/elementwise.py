"""Chains of elementwise operations: alone, or applied to the tiles of a matrix multiplication."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ortcore_native.language import (
    I64,
    Builder,
    DType,
    Pointer,
    Routine,
    Span,
    Value,
    computed_in,
    minimum,
    rounded_to,
    where,
)
from ortcore_native.target import Target

# This many elements make one task.
TASK_ELEMENTS = 4096
# A few registers in step hide the latency of a chain of so many instructions. A shorter chain waits
# for memory instead, and a longer one would take long to compile.
_UNROLLING, _UNROLLED_LENGTHS = 4, range(16, 64)

# How an operand steps along the innermost axis: by one, not at all, either of those, or otherwise.
Walk: TypeAlias = Literal["dense", "fixed", "either", "strided"]
# Tensors, each with its strides.
Strided: TypeAlias = list[tuple[Pointer, list[Value]]]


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


def map_row(
    k: Builder,
    expression: Expression,
    readers: Sequence[Callable[[Span], Value]],
    target: Pointer,
    count: Value,
    lanes: int,
    room: Value | None = None,
) -> None:
    """Fill `count` dense elements: `lanes` at a time, and the rest in single registers.

    `room` is how many elements it may write, where the caller will fill the further ones later.
    """

    def fill(span: Span) -> None:
        value = evaluate(k, expression, [read(span) for read in readers], span)
        if room is None or span.present is None:
            target[span] = value
            return
        # A masked store is slow on many CPUs.
        for fits in k.either(room - span.start >= span.lanes):
            target[span._replace(present=None) if fits else span] = value

    whole, narrow = count & -lanes, min(lanes, k.target.lanes)
    for start in k.range(0, whole, lanes):
        fill(Span(start, lanes))
    if narrow == lanes:
        with k.when(whole < count):
            fill(Span(whole, lanes, count - whole))
        return
    for start in k.range(whole, count, narrow):
        fill(Span(start, narrow, count - start))


def _register_lanes(target: Target, expression: Expression, inputs: tuple[DType, ...]) -> int:
    types = (*inputs, *(step.dtype for step in expression))
    return target.vector_bytes // max(computed_in(dtype).itemsize for dtype in types)


@functools.cache
def instruction_count(target: Target, expression: Expression, inputs: tuple[DType, ...]) -> int:
    k, lanes = Builder(target), _register_lanes(target, expression, inputs)
    evaluate(k, expression, [k.constant(0, computed_in(t), lanes) for t in inputs], Span(0, lanes))
    return k.code.instructions


def lanes_for(target: Target, expression: Expression, inputs: tuple[DType, ...]) -> int:
    """How many elements to take through an expression at once."""
    lanes = _register_lanes(target, expression, inputs)
    is_unrolled = instruction_count(target, expression, inputs) in _UNROLLED_LENGTHS
    return lanes * _UNROLLING if is_unrolled and lanes <= target.lanes else lanes


def matrix_starts(number: Value, batch: Sequence[Value], tensors: Strided) -> list[Pointer]:
    """Where each tensor's matrix of this number begins."""
    starts = [pointer for pointer, _ in tensors]
    for axis in reversed(range(len(batch))):
        index, number = (number % batch[axis], number // batch[axis]) if axis else (number, number)
        starts = [start + index * strides[axis] for start, (_, strides) in zip(starts, tensors)]
    return starts


def _lengthened(
    shape: list[Value], tensors: Strided, walks: Sequence[Walk]
) -> tuple[list[Value], list[Value]]:
    """The shape with rows as long as this call's strides allow, and the steps along them."""
    *outer, columns = shape
    steps = [strides[-1] for _, strides in tensors]
    merges = columns == columns
    for axis in reversed(range(len(outer))):
        for n, ((_, strides), walk) in enumerate(zip(tensors, walks)):
            if walk == "either":
                # One column does not tell whether an operand is broadcast.
                steps[n] = where(columns == 1, (strides[axis] != 0).to(I64), steps[n])
            merges &= (outer[axis] == 1) | (strides[axis] == steps[n] * columns)
        columns = where(merges, columns * outer[axis], columns)
        outer[axis] = where(merges, 1, outer[axis])
    return [*outer, columns], steps


def elementwise(
    k: Builder,
    shape: list[Value],
    tensors: Strided,
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    lanes: int,
) -> None:
    """`tensors` are the target and the inputs. There are two axes or more.

    A task is `TASK_ELEMENTS` elements in row-major order. The target is dense along the last axis,
    unless there is one lane.
    """
    (*batch, rows, columns), (target_step, *steps) = _lengthened(shape, tensors, ("dense", *walks))
    first, last = (task * TASK_ELEMENTS for task in k.task_range)
    end = minimum(last, functools.reduce(Value.__mul__, shape))
    position = k.variable(first)
    with k.loop() as matrices:
        matrices.end_if(position.value >= end)
        line, column = position.value // columns, k.variable(position.value % columns)
        starts = matrix_starts(line // rows, batch, tensors)
        for row in k.range(line % rows, rows):
            count = minimum(columns - column.value, end - position.value)
            target, *inputs = (
                start + (row * strides[-2] + column.value * step)
                for start, (_, strides), step in zip(starts, tensors, (target_step, *steps))
            )
            readers = [reader(k, *operand) for operand in zip(inputs, steps, walks)]
            if lanes > 1:
                map_row(k, expression, readers, target, count, lanes)
            else:
                for span in k.spans(count, 1):
                    values = [read(span) for read in readers]
                    target[target_step * span.start] = evaluate(k, expression, values, span)
            column.value, position.value = 0, position.value + count
            matrices.end_if(position.value >= end)


def in_turn(k: Builder, kernels: list[Routine]) -> None:
    """Each task of several `elementwise` kernels of one size, before the next task of any."""
    for task in k.tasks():
        for kernel in kernels:
            kernel(task, task + 1)


def epilogue(
    k: Builder,
    tensors: list[tuple[Pointer, Value]],
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    dtype: DType,
    lanes: int,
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
        room = where(tensors[0][1] == columns, (rows - row) * columns, columns)
        map_row(k, expression, [tile.__getitem__, *readers], target, columns, lanes, room)
