"""Layer normalization, fused with a residual or with embedding look-ups."""

import math
from collections.abc import Sequence

import numpy as np

from ortcore.plugin import (
    Array,
    check_broadcasts,
    check_in_range,
    check_shape,
    checked_axis,
    numpy_dtype,
)
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.kernels.contrib.fused import with_bias
from ortcore_numpy.kernels.normalization import layer_normalization
from ortcore_numpy.kernels.quantization import dequantize_linear
from ortcore_numpy.table import MICROSOFT, register

_EPSILON = 1e-12

register("LayerNormalization", until=16)(layer_normalization)


@register("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    """RMS normalization, and the inverse of the root mean square."""
    check_broadcasts("scale", scale, x.shape)
    wide, axis = widened(x), checked_axis(axis, x.ndim)
    squares = (wide * wide).sum(tuple(range(axis, x.ndim)), keepdims=True)
    inverse = 1 / namespace(x).sqrt(squares / math.prod(x.shape[axis:]) + epsilon)
    y = wide * inverse
    y *= widened(scale)
    return y.astype(scale.dtype, copy=False), inverse.astype(numpy_dtype(stash_type))


def _residual(x: Array, skip: Array, gamma: Array, bias: Array | None) -> Array:
    check_broadcasts("skip", skip, x.shape)
    check_shape("gamma", gamma, *x.shape[-1:])
    return with_bias(widened(x) + widened(skip), bias)


@register("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Array, ...]:
    """The result, the mean, the inverse standard deviation, and the sum that was normalized."""
    total = _residual(x, skip, gamma, bias)
    y, mean, inverse = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), mean, inverse, total.astype(x.dtype, copy=False)


@register("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = _EPSILON
) -> tuple[Array, ...]:
    total = _residual(x, skip, gamma, bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y, namespace(x).zeros_like(inverse), inverse, total.astype(x.dtype, copy=False)


def _embedding_rows(
    ids: Array, positions: Array | None, segments: Array | None, tables: Sequence[Array | None]
) -> list[Array]:
    """The rows of the word, position and, if there is one, segment table."""
    check_shape("input_ids", ids, "batch", "length")
    positions = namespace(ids).arange(ids.shape[1]) if positions is None else positions
    rows = []
    names = ("input_ids", "position_ids", "segment_ids")
    for name, indices, table in zip(names, (ids, positions, segments), tables):
        if indices is not None and table is not None:
            check_broadcasts(name, indices, ids.shape)
            check_in_range(name, indices, len(table))
            rows.append(table.take(indices, 0))
    return rows


def _mask_lengths(ids: Array, mask: Array | None) -> Array:
    if mask is None:
        return namespace(ids).zeros(len(ids), np.int32)
    check_shape("mask", mask, *ids.shape)
    return (mask == 1).sum(1, np.int32)


@register("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Array, Array, Array]:
    """The result, each row's number of unmasked tokens, and the sum of the embeddings."""
    first, *rest = _embedding_rows(ids, position_ids, segment_ids, (words, positions, segments))
    total = sum(map(widened, rest), widened(first))
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    lengths = _mask_lengths(ids, mask)
    return y.astype(words.dtype, copy=False), lengths, total.astype(words.dtype, copy=False)


@register("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    *parameters: Array,
    epsilon: float = _EPSILON,
) -> tuple[Array, Array]:
    """`parameters` are the five quantized inputs' scales, then their zero points."""
    scales, zeros = parameters[:5], parameters[5:]
    rows = _embedding_rows(ids, None, segment_ids, (words, positions, segments))
    first, *rest = map(dequantize_linear, rows, scales, zeros)
    gamma, beta = map(dequantize_linear, (gamma, beta), scales[3:], zeros[3:])
    y = layer_normalization(sum(rest, first), gamma, beta, epsilon=epsilon)[0]
    return y, _mask_lengths(ids, mask)
