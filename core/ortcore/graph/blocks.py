"""The layout of MatMulNBits' operands, for code that quantizes weights."""

import numpy as np

from ortcore.contract.types import Array


def in_blocks(rows: Array, size: int) -> Array:
    """A matrix as float32 of shape [rows, blocks, size], each row padded with zeros."""
    count, length = rows.shape
    blocks = np.zeros((count, length + -length % size), np.float32)
    blocks[:, :length] = rows
    return blocks.reshape(count, -1, size)


def packed(codes: Array, bits: int) -> Array:
    """Unsigned codes as bytes along the last axis. The first code is in a byte's lowest bits."""
    per_byte = 8 // bits
    result = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // per_byte)), np.uint8)
    for position in range(per_byte):
        field = codes[..., position::per_byte].astype(np.uint8)
        result[..., : field.shape[-1]] |= field << position * bits
    return result
