"""Block-quantized weights as floats: in a product with floats, and gathered from a table.

A product has the very bits that `matmul` gives for the dequantized weights.
"""

from collections.abc import Callable
from typing import Any

from ortcore_native.kernels import matmul
from ortcore_native.kernels.block_weights import Strip, Weights
from ortcore_native.kernels.matmul import DEPTH, TASK_COLUMNS, TASK_ROWS, Tile
from ortcore_native.language import (
    F32,
    I32,
    I64,
    U32,
    Builder,
    Pointer,
    Routine,
    Span,
    Value,
    fma,
    minimum,
    where,
)

SCRATCH_BYTES = (TASK_ROWS + DEPTH) * TASK_COLUMNS * 4
# Words of each column that are fetched ahead.
_PREFETCH_WORDS = 24


def _each_weight(
    k: Builder,
    strips: list[Strip],
    start: Value,
    count: Value,
    shift: Value,
    use: Callable[[Value, int, Value], None],
) -> None:
    """Calls `use(position, strip, weights)` in order of position. `start` begins a word."""
    fields = 32 // strips[0].bits
    end, whole = start + count, start + (count & -fields)
    for at in k.range(start, whole, fields):
        index = at >> fields.bit_length() - 1
        for strip in strips[:: max(16 // strips[0].lanes, 1)]:
            (strip.words + (index + _PREFETCH_WORDS) * strip.width).prefetch()
        readers = [strip.reader(index, at >> shift) for strip in strips]
        for field in range(fields):
            for number, read in enumerate(readers):
                use(at + field, number, read(field))
    for at in k.range(whole, end):
        for number, strip in enumerate(strips):
            use(at, number, strip.reader(at // fields, at >> shift)(at - whole))


def _one_row(
    k: Builder, a: Pointer, inner: Value, strips: list[Strip], shift: Value, c: Pointer
) -> None:
    """With the weights dequantized in registers."""
    lanes = strips[0].lanes
    for start in k.range(0, inner, DEPTH):
        sums = [k.variable(k.constant(0, F32, lanes)) for _ in strips]

        def add(at: Value, number: int, weights: Value) -> None:
            sums[number].value = fma(a[at], weights, sums[number].value)  # noqa: B023

        _each_weight(k, strips, start, minimum(inner - start, DEPTH), shift, add)
        for number, total in enumerate(sums):
            place = c + number * lanes
            with k.when(start > 0):
                total.value = place.load(lanes) + total.value
            place.store(total.value)


def by_floats(
    k: Builder,
    a: Pointer,
    stride: Value,
    operand: list[Any],
    shift: Value,
    shape: list[Value],
    multiply: Routine,
    finish: Routine,
    *,
    bits: int,
) -> None:
    """A block has `2**shift` weights, and whole words. The inner size is not zero."""
    rows, inner, columns = shape
    weights, tile = Weights(operand, bits), Tile.of(k.target, F32)
    results = k.scratch(F32)
    unpacked = results + TASK_ROWS * TASK_COLUMNS
    for task in k.tasks():
        _, row, height, column, count = matmul.share(task, rows, columns)

        def panel(start: Value, depth: Value, offset: Value, column: Value = column) -> Pointer:
            def store(at: Value, number: int, found: Value) -> None:
                (unpacked + ((at - start) * tile.columns + number * tile.lanes)).store(found)

            strips = weights.strips(column + offset, tile.vectors, tile.lanes)
            _each_weight(k, strips, start, depth, shift, store)
            return unpacked

        for is_alone in k.either(height == 1):
            if is_alone:
                for offset in k.range(0, count, 4 * tile.lanes):
                    strips = weights.strips(column + offset, 4, tile.lanes)
                    _one_row(k, a + row * stride, inner, strips, shift, results + offset)
            else:
                matmul.task_results(k, multiply, a + row * stride, (height, inner, count), panel)
        finish(results, TASK_COLUMNS, row, height, column, count)


def _position(indices: Pointer, at: Value, size: Value) -> tuple[Value, Value]:
    """An index counted from the front, and whether it is in range."""
    index = indices[at].to(I64)
    index = where(index < 0, index + size, index)
    return index, (index >= 0) & (index < size)


def gather_columns(
    k: Builder,
    operand: list[Any],
    shift: Value,
    shape: list[Value],
    indices: Pointer,
    y: Pointer,
    *,
    bits: int,
) -> None:
    """A task is an index, of a column that has whole words. One out of range gives zeros."""
    columns, inner = shape
    weights, fields = Weights(operand, bits), 32 // bits
    for task in k.tasks():
        column, is_valid = _position(indices, task, columns)
        (strip,) = weights.strips(where(is_valid, column, 0), 1, 1)
        for at in k.range(0, inner, fields):
            found = strip.reader(at // fields, at >> shift)(k.constant(range(fields), I32))
            y[Span(task * inner + at, fields)] = where(is_valid, found, 0.0)


def _code(codes: Pointer, position: Value, bits: int) -> Value:
    if bits == 8:
        return codes[position].to(F32)
    byte = codes[position // (8 // bits)].to(U32)
    return (byte >> (position % (8 // bits) * bits).to(U32) & 2**bits - 1).to(F32)


def gather_elements(
    k: Builder,
    tensors: list[Any],
    gathered: list[Value],
    blocked: list[Value],
    indices: Pointer,
    y: Pointer,
    *,
    bits: int,
    middle: int,
) -> None:
    """For any two axes, on the operands as the model has them. A task is a slice of the result.

    `gathered` has the count of indices, the size of their axis, and the elements after it.
    `blocked` has the same two for the quantized axis, the size of a block, and the count of blocks
    among the scales and among the zero points. `middle` is the zero point if there are none.
    """
    codes, scales, zeros = tensors
    count, size, inner = gathered
    length, after, block, scale_blocks, zero_blocks = blocked
    for task in k.tasks():
        index, is_valid = _position(indices, task % count, size)
        for at in k.range(inner):
            y[task * inner + at] = 0.0
            with k.when(is_valid):
                element = (task // count * size + index) * inner + at
                outer, number = element // after // length, element // after % length // block
                scale_at, zero_at = (
                    (outer * blocks + number) * after + element % after
                    for blocks in (scale_blocks, zero_blocks)
                )
                zero = float(middle) if zeros is None else _code(zeros, zero_at, bits)
                y[task * inner + at] = (_code(codes, element, bits) - zero) * scales[scale_at]
