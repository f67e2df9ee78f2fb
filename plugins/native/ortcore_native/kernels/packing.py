"""Laying out weights, in the narrowest type that holds them exactly."""

import numpy as np

from ortcore.plugin import Array
from ortcore_native.kernels.matmul import DEPTH, TASK_COLUMNS, Tile
from ortcore_native.language import BF16, F16, F32, DType
from ortcore_native.runtime import memory

# Weights are read in pieces of about this many elements, which fit a cache.
_PIECE = 2**16


def narrowest(weights: Array) -> DType:
    """bfloat16 or float16, for a matrix of float32 whose every number is one."""
    if weights.dtype != F32:
        return weights.dtype
    ordered = weights.T if weights.flags.f_contiguous else weights
    step = max(_PIECE // max(ordered.shape[1], 1), 1)
    pieces = [ordered[row : row + step] for row in range(0, len(ordered), step)]
    if not any(np.bitwise_or.reduce(piece.view(np.uint32), None) & 0xFFFF for piece in pieces):
        return BF16
    with np.errstate(all="ignore"):
        is_half = all(np.array_equal(piece.astype(F16), piece) for piece in pieces)
    return F16 if is_half else F32


def narrowed(weights: Array, dtype: DType) -> Array:
    """In the type that `narrowest` gave."""
    if dtype != BF16:
        return weights.astype(dtype, order="C")
    # The upper halves, which is several times as fast as a conversion that rounds.
    return np.ascontiguousarray(weights).view(BF16)[:, 1::2].copy()


def panels(weights: Array, tile: Tile, dtype: DType) -> Array:
    """As `products.by_panels` reads them: by task, by block of the inner axis, then by panel."""
    inner, columns = weights.shape
    packed = memory.aligned_empty([inner * -(-columns // tile.columns) * tile.columns], dtype)
    whole = columns - columns % TASK_COLUMNS
    step = max(_PIECE * 4 // DEPTH, TASK_COLUMNS)
    spans = [(column, min(column + step, whole)) for column in range(0, whole, step)]
    for first, last in spans + [(whole, columns)] * (whole < columns):
        width = min(TASK_COLUMNS, -(-(last - first) // tile.columns) * tile.columns)
        tasks = -(-(last - first) // width)
        target = packed[first * inner :][: tasks * width * inner].reshape(tasks, inner * width)
        for start in range(0, inner, DEPTH):
            block = weights[start : start + DEPTH, first:last]
            if padding := tasks * width - (last - first):
                block = np.pad(block, ((0, 0), (0, padding)))
            block = _stored(block, tile, dtype).reshape(len(block), tasks, -1, tile.columns)
            target[:, start * width : (start + DEPTH) * width] = block.transpose(
                1, 2, 0, 3
            ).reshape(tasks, -1)
    return packed


def _stored(block: Array, tile: Tile, dtype: DType) -> Array:
    if dtype != BF16:
        return block.astype(dtype, copy=False)
    bits = block.astype(F32, order="C").view(np.uint32).reshape(len(block), -1, 2, tile.lanes)
    return (bits[:, :, 0] >> 16 | bits[:, :, 1]).view(BF16)
