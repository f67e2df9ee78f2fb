"""Comparing each row of a matrix with each of some fixed vectors, a feature at a time."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from ortcore.plugin import Array
from ortcore_native.language import Builder, DType, Pointer, Routine, Value, fma, minimum
from ortcore_native.runtime import memory
from ortcore_native.target import Target

# The rows of a task.
TILE_ROWS = 4

# What is summed over the features: products, or the differences' squares or magnitudes.
Term: TypeAlias = Literal["product", "square", "magnitude"]


def _panel_width(target: Target, dtype: DType) -> int:
    return 2 * target.vector_bytes // dtype.itemsize


def panels(vectors: Array, target: Target, dtype: DType) -> Array:
    """The vectors side by side, in groups."""
    lanes, (count, features) = _panel_width(target, dtype), vectors.shape
    padded = np.pad(vectors, [(0, -count % lanes), (0, 0)])
    packed = memory.aligned_empty((len(padded) // lanes, features, lanes), dtype)
    packed[...] = padded.reshape(len(packed), lanes, features).transpose(0, 2, 1)
    return packed


def _with_term(total: Value, a: Value, b: Value, term: Term) -> Value:
    if term == "product":
        return fma(a, b, total)
    gap = a - b
    return fma(gap, gap, total) if term == "square" else total + abs(gap)


def compare(
    k: Builder,
    x: Pointer,
    shape: list[Value],
    vectors: Pointer,
    first_row: Value,
    y: Pointer,
    term: Term,
    finish: Callable[[Value], Value],
) -> Value:
    """Write `finish` of each sum for a task's rows to `y`, and give the number of those rows."""
    rows, x_stride, features, count = shape
    real, lanes = vectors.dtype, _panel_width(k.target, vectors.dtype)

    def tile(row: Value, height: int, target: Pointer) -> None:
        for first in k.range(0, count, lanes):
            totals = [k.variable(k.constant(0, real, lanes)) for _ in range(height)]
            for feature in k.range(features):
                panel = (vectors + (first * features + feature * lanes)).load(lanes)
                for n, total in enumerate(totals):
                    value = x[(row + n) * x_stride + feature].to(real)
                    total.value = _with_term(total.value, panel, value, term)
            for n, total in enumerate(totals):
                result, left = finish(total.value), count - first
                for is_whole in k.either(left >= lanes):
                    (target + (n * count + first)).store(result, None if is_whole else left)

    height = minimum(rows - first_row, TILE_ROWS)
    for is_whole in k.either(height == TILE_ROWS):
        if is_whole:
            tile(first_row, TILE_ROWS, y)
        else:
            for n in k.range(height):
                tile(first_row + n, 1, y + n * count)
    return height


def distances(
    k: Builder, x: Pointer, shape: list[Value], vectors: Pointer, finish: Routine, *, term: Term
) -> None:
    """A task hands its rows of distances to an epilogue."""
    tile, count = k.scratch(vectors.dtype), shape[-1]
    for task in k.tasks():
        first = task * TILE_ROWS
        height = compare(k, x, shape, vectors, first, tile, term, lambda total: total)
        finish(tile, count, first, height, 0, count)
