"""The native functions that `onnxruntime.quantization`'s weight-only quantizers call.

They fill the caller's arrays, and round to the nearest code between each block's extremes as ONNX
Runtime does. `ortcore quantize` searches for better scales.
"""

import functools

import numpy as np

from ortcore.api.errors import Unsupported
from ortcore.contract.types import Array
from ortcore.graph.blocks import in_blocks, packed

__all__ = [
    "quantize_matmul_2bits",
    "quantize_matmul_4bits",
    "quantize_matmul_8bits",
    "quantize_matmul_bnb4",
    "quantize_qdq_matmul_4bits",
]


def _grids(blocks: Array, bits: int, is_symmetric: bool) -> tuple[Array, Array]:
    """Each block's scale and zero point. A symmetric block's extreme gets the lowest code."""
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    middle, top = 2 ** (bits - 1), 2**bits - 1
    if is_symmetric:
        return np.where(high > -low, high, low) / -middle, np.full_like(low, middle)
    scales = (high - low) / top
    return scales, np.clip(_half_up(-_divided(low, scales)), 0, top)


def _divided(dividend: Array | float, divisor: Array) -> Array:
    return np.divide(dividend, divisor, np.zeros_like(divisor), where=divisor != 0)


def _half_up(numbers: Array) -> Array:
    return np.floor(numbers + np.float64(0.5)).astype(np.float32)


def _scaled(blocks: Array, scales: Array) -> Array:
    return blocks * _divided(1, scales.astype(np.float32))[..., None]


def _quantize_matmul(
    bits: int,
    codes: Array,
    weights: Array,
    scales: Array,
    zero_points: Array,
    block_size: int,
    columns: int,
    rows: int,
    is_symmetric: bool,
) -> None:
    blocks = in_blocks(weights[:rows, :columns].T, block_size)
    factors, zeros = _grids(blocks, bits, is_symmetric)
    scales.flat[:] = factors
    levels = _half_up(_scaled(blocks, factors.astype(scales.dtype)) + zeros[..., None])
    codes.flat[:] = packed(np.clip(levels, 0, 2**bits - 1), bits)
    if not is_symmetric:
        zero_points.flat[:] = packed(zeros, bits)


quantize_matmul_2bits = functools.partial(_quantize_matmul, 2)
quantize_matmul_4bits = functools.partial(_quantize_matmul, 4)
quantize_matmul_8bits = functools.partial(_quantize_matmul, 8)


def quantize_qdq_matmul_4bits(
    codes: Array,
    weights: Array,
    scales: Array,
    zero_points: Array,
    block_size: int,
    columns: int,
    rows: int,
    is_symmetric: bool,
) -> bool:
    """For DequantizeLinear, in the weights' own layout. Returns whether the codes are signed."""
    blocks = in_blocks(weights[:rows, :columns].T, block_size)
    factors, zeros = _grids(blocks, 4, is_symmetric)
    scales.flat[:] = factors.T
    levels = np.rint(_scaled(blocks, factors.astype(scales.dtype))) + zeros[..., None]
    unsigned = np.clip(levels, 0, 15).astype(np.uint8).reshape(columns, -1)[:, :rows]
    codes.flat[:] = packed((unsigned ^ 8 if is_symmetric else unsigned).T.ravel(), 4)
    if not is_symmetric:
        zero_points.flat[:] = packed(zeros.T.ravel(), 4)
    return is_symmetric


def quantize_matmul_bnb4(*arguments: object) -> None:
    raise Unsupported(
        "ortcore neither writes nor runs MatMulBnb4. For 4-bit weights, use `ortcore quantize "
        "--to int4` or onnxruntime.quantization.matmul_nbits_quantizer."
    )
