"""Rounding a matrix to integer codes and scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ortcore.frontend import Array, in_blocks, packed

_CHUNK_ELEMENTS = 2**16
_TINY = np.finfo(np.float32).tiny
_TOP_CODE = 15
# How many steps of a grid a block's range may take. With over 15, its extremes are clipped.
_STEPS_IN_RANGE = [thirds / 3 for thirds in range(42, 51)]


class Bytes(NamedTuple):
    """Rows of int8, with a float32 scale for each."""

    codes: Array
    scales: Array


class Nibbles(NamedTuple):
    """The operands of MatMulNBits."""

    codes: Array
    scales: Array
    zeros: Array


def to_bytes(rows: Array, *, is_multiplied: bool) -> Bytes:
    """Without VNNI, x86 adds two neighbouring products of uint8 and int8 in 16 bits, and ONNX
    Runtime lets that sum saturate. So no two neighbouring codes may add up to more than 128."""

    def rounded(chunk: Array) -> Bytes:
        weights = chunk.astype(np.float32, order="C")
        largest = np.abs(weights).max(1)
        if is_multiplied:
            largest = np.maximum(largest, np.abs(weights[:, 1:] + weights[:, :-1]).max(1))
        scales = np.maximum(largest / 127, _TINY)
        return Bytes(np.rint(weights / scales[:, None]).astype(np.int8), scales)

    return Bytes(*_by_chunks(rounded, rows))


def to_nibbles(rows: Array, block_size: int, importance: Array) -> Nibbles:
    """`importance` weighs the squared error in each column."""
    by_block = in_blocks(importance[None], block_size)[0].T

    def rounded(chunk: Array) -> Nibbles:
        shaped = in_blocks(chunk, block_size)
        count = len(shaped)
        # With a block in each column, NumPy's inner loops run over many blocks.
        blocks = np.ascontiguousarray(shaped.reshape(-1, block_size).T)
        scales, zeros = _best_grids(blocks, np.tile(by_block, count))
        scales = _storable(scales, rows.dtype)
        codes = _levels(blocks, scales.astype(np.float32), zeros) + zeros
        return Nibbles(
            packed(codes.astype(np.uint8).T.reshape(shaped.shape), 4),
            scales.reshape(count, -1),
            packed(zeros.reshape(count, -1), 4),
        )

    return Nibbles(*_by_chunks(rounded, rows))


def _by_chunks(rounded: Callable[[Array], tuple[Array, ...]], rows: Array) -> list[Array]:
    """A few rows at a time stay in the CPU's cache, and need no copy of a large matrix."""
    step = -(-_CHUNK_ELEMENTS // rows.shape[1])
    chunks = [rows[start : start + step] for start in range(0, len(rows), step)]
    return [np.concatenate(parts) for parts in zip(*map(rounded, chunks))]


def _levels(blocks: Array, scales: Array, zeros: Array) -> Array:
    """The nearest codes, less their zero points."""
    levels = blocks * (1 / np.maximum(scales, _TINY))
    np.rint(levels, out=levels)
    np.maximum(levels, -zeros, out=levels)
    return np.minimum(levels, _TOP_CODE - zeros, out=levels)


def _best_grids(blocks: Array, importance: Array) -> tuple[Array, Array]:
    """For each block, the scale and zero point of least weighted squared error among a few.

    Each candidate centres a grid on the block's range, and fits the scale to the codes it gives.
    """
    low, high = np.minimum(blocks.min(0), 0), np.maximum(blocks.max(0), 0)
    span = np.maximum(high - low, _TINY)
    units, middle = blocks / span, (high + low) / 2 / span
    # Models suffer more from clipping a large weight than its squared error suggests.
    squares = np.square(units)
    importance = importance * np.sqrt(squares + squares.mean(0))
    best = np.zeros((3, len(span)), np.float32)
    for steps in _STEPS_IN_RANGE:
        zeros = np.clip(np.rint(_TOP_CODE / 2 - middle * steps), 0, _TOP_CODE)
        levels = _levels(units, np.array(1 / steps, np.float32), zeros)
        weighted = levels * importance
        overlap = np.einsum("ij,ij->j", weighted, units)
        scales = overlap / np.maximum(np.einsum("ij,ij->j", weighted, levels), _TINY)
        explained = overlap * scales  # The error is a constant less this.
        best = np.where(explained > best[0], (explained, scales, zeros), best)
    return best[1] * span, best[2]


def _storable(scales: Array, dtype: np.dtype[Any]) -> Array:
    """float32 scales keep only bfloat16's digits, which lets a provider store them in 16 bits."""
    if dtype == np.float16:
        return scales.astype(dtype)
    return scales.astype(ml_dtypes.bfloat16).astype(np.float32)
