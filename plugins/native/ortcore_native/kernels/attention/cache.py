"""Filling a key-value cache from its past, and checking the lengths that say how."""

from typing import Any

from ortcore_native.kernels.attention.definition import BLOCK, Heads
from ortcore_native.language import I64, U8, Builder, Pointer, Value, maximum, minimum

_LINE_BYTES = 64


def copy_rows(
    k: Builder,
    source: Heads,
    target: Heads,
    batch: Value,
    head: Value,
    first: Value,
    end: Value,
    size: Value,
) -> None:
    for row in k.range(first, end):
        old, new = source.at(batch, head, row), target.at(batch, head, row)
        for span in k.spans(size, 2 * k.target.lanes):
            new[span] = old[span]


def can_stream(source: Heads, target: Heads, batch: Value, head: Value, size: Value) -> Value:
    """Whether the head's blocks are each one run of memory, aligned for `stream_block`."""
    is_aligned = target.at(batch, head, 0).address & 15 == 0
    return (source.row == size) & (target.row == size) & is_aligned


def stream_block(k: Builder, source: Pointer, target: Pointer, size: Value) -> None:
    """Copy a whole block to memory that will not be read soon, which saves fetching that first."""
    for at in k.range(0, size * (BLOCK * source.dtype.itemsize), _LINE_BYTES):
        (target.cast(U8) + at).stream((source.cast(U8) + at).load(_LINE_BYTES))


def carry_over(
    k: Builder,
    past: list[Any],
    present: list[Any],
    shape: list[Value],
    starts: tuple[Pointer, Value],
    copies: Value,
    added: Value,
    kept: Value,
) -> None:
    """Copy each batch's rows before its start, if it `copies`, and zero those after the `added`.

    The first `kept` rows are never zeroed. A task is one block of one head.
    """
    source, target = Heads(*past), Heads(*present)
    heads, length, size = shape
    blocks = (length + BLOCK - 1) // BLOCK
    for task in k.tasks():
        first, head, batch = task % blocks * BLOCK, task // blocks % heads, task // blocks // heads
        start, end = starts[0][batch * starts[1]], minimum(first + BLOCK, length)
        with k.when(copies != 0):
            copy_rows(k, source, target, batch, head, first, minimum(end, start), size)
        for row in k.range(maximum(maximum(start + added, kept), first), end):
            for span in k.spans(size, k.target.lanes):
                target.at(batch, head, row)[span] = 0


def find_extremes(k: Builder, x: Pointer, count: Value, result: Pointer) -> None:
    """The least and the greatest of some integers. Of none, both are zero."""
    result[0] = result[1] = 0
    with k.when(count > 0):
        least, greatest = k.variable(x[0].to(I64)), k.variable(x[0].to(I64))
        for index in k.range(count):
            least.value = minimum(least.value, x[index].to(I64))
            greatest.value = maximum(greatest.value, x[index].to(I64))
        result[0], result[1] = least.value, greatest.value
