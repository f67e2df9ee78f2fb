"""Weights of 2 to 8 bits with a scale for each block."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, along, check_broadcasts, check_in_range, check_shape, checked_axis
from ortcore_numpy.arrays import namespace, real_valued, widened
from ortcore_numpy.kernels.contrib.fused import with_bias
from ortcore_numpy.kernels.contrib.refusals import only
from ortcore_numpy.kernels.matmul import matmul
from ortcore_numpy.table import MICROSOFT, register
from ortcore_numpy.weights import once_if_constant


def _unpacked(packed: Array, bits: int) -> Array:
    """A byte for each code along the last axis. The first code is in a byte's lowest bits."""
    codes = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    length = packed.shape[-1] * len(codes)
    return namespace(packed).stack(codes, -1).reshape(*packed.shape[:-1], length)


@register("MatMulNBits", domain=MICROSOFT, factory=True, check=only(weight_prepacked=0))
def bind_matmul_nbits(
    *,
    node: ir.Node,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Callable[..., Array]:
    """`accuracy_level` is the least accuracy allowed, which float32 always meets."""
    blocks = -(-K // block_size)

    def dequantized(b: Array, scales: Array, zeros: Array | None, groups: Array | None) -> Array:
        xp = namespace(b)
        groups = xp.arange(K) // block_size if groups is None else groups.ravel()[:K]
        check_shape("g_idx", groups, K)
        check_in_range("g_idx", groups, blocks)
        codes = _unpacked(b.reshape(N, blocks * block_size * bits // 8), bits)
        weights = codes[:, :K].astype(np.float32)
        if zeros is None:
            weights -= 2 ** (bits - 1)
        elif zeros.dtype == np.uint8:
            weights -= _unpacked(zeros.reshape(N, -(-blocks * bits // 8)), bits).take(groups, 1)
        else:
            weights -= widened(zeros).reshape(N, blocks).take(groups, 1)
        weights *= widened(scales).reshape(N, blocks).take(groups, 1)
        return weights.T

    weights = once_if_constant(dequantized, node, 1, 2, 3, 4)

    @real_valued
    def matmul_nbits(
        a: Array,
        b: Array,
        scales: Array,
        zeros: Array | None = None,
        groups: Array | None = None,
        bias: Array | None = None,
    ) -> Array:
        if not b.size:  # This stands for a projection that was pruned away.
            return with_bias(namespace(a).zeros((*a.shape[:-1], N), a.dtype), bias)
        return with_bias(matmul(a, weights(b, scales, zeros, groups)), bias)

    return matmul_nbits


@register("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only what is gathered is dequantized. By definition, an index out of range gives zeros."""
    xp = namespace(data)
    axis, blocked = checked_axis(gather_axis, data.ndim), checked_axis(quantize_axis, data.ndim)
    is_packed, size = data.dtype == np.uint8, data.shape[axis]
    if is_packed and bits < 8 and axis in (blocked, data.ndim - 1):
        raise ValueError("packed data cannot be gathered along its quantized or its last axis")
    flat = indices.ravel().astype(np.int64)
    valid = (flat >= -size) & (flat < size)
    chosen = xp.where(valid, flat % max(size, 1), 0)
    codes = data.take(chosen, axis)
    y = (_unpacked(codes, bits) if is_packed else codes).astype(np.float32)
    positions = chosen if axis == blocked else xp.arange(y.shape[blocked])
    block_of = positions // block_size if block_size else xp.zeros_like(positions)

    def spread(parameter: Array, is_packed: bool) -> Array:
        if axis != blocked and parameter.shape[axis] != 1:
            parameter = parameter.take(chosen, axis)
        if is_packed:
            parameter = _unpacked(parameter, bits)[..., : scales.shape[-1]]
        parameter = parameter.astype(np.float32).take(block_of, blocked)
        check_broadcasts("a scale or zero point", parameter, y.shape)
        return parameter

    if zeros is not None:
        y -= spread(zeros, is_packed)
    elif is_packed:
        y -= 2 ** (bits - 1)
    y *= spread(scales, is_packed=False)
    y[along(axis, ~valid)] = 0
    shape = (*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])
    return y.reshape(shape).astype(scales.dtype, copy=False)
