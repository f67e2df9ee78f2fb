"""Filling a key-value cache from its past, and checking the lengths that say how."""

from typing import Any

from ortcore_native.kernels.attention.definition import BLOCK, Heads
from ortcore_native.language import I64, Builder, Pointer, Value, maximum, minimum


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
