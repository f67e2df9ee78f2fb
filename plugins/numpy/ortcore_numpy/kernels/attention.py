"""Scaled dot-product attention and rotary position embeddings."""

import math

import numpy as np

from ortcore.plugin import (
    Array,
    check_broadcasts,
    check_choice,
    check_heads,
    check_in_range,
    check_shape,
    numpy_dtype,
)
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.kernels.matmul import matmul
from ortcore_numpy.kernels.softmax import softmax
from ortcore_numpy.table import register

# Before it, a mask whose last axis has size one broadcasts instead.
_PADS_MASK_SINCE = 24


def split_heads(x: Array, heads: int | None, name: str) -> Array:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    check_shape(name, x, "batch", "length", "heads * size")
    if not heads or heads < 0 or x.shape[2] % heads:
        raise ValueError(f"{name} has shape {list(x.shape)}, which is not {heads or 0} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def shared_matmul(a: Array, b: Array) -> Array:
    """`a @ b` for each head of `a`, where adjacent heads share one head of `b`."""
    batch, heads, rows, inner = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, inner)
    return matmul(stacked, b).reshape(batch, heads, rows, b.shape[3])


@register("Attention", since=23)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_counts: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    version: int = _PADS_MASK_SINCE,
) -> tuple[Array, Array, Array, Array]:
    """The result, all keys, all values, and the scores at one stage."""
    xp = namespace(q)
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    check_choice("softmax_precision", softmax_precision, None, 1, 10, 11, 16)
    if min(left_window_size, right_window_size) < -1:
        raise ValueError("left_window_size and right_window_size must be at least -1")
    is_packed = q.ndim == 3
    if is_packed:
        q = split_heads(q, q_num_heads, "Q")
        k, v = split_heads(k, kv_num_heads, "K"), split_heads(v, kv_num_heads, "V")
    check_heads(q, k, v)
    new_keys = k.shape[2]
    if past_key is not None or past_value is not None:
        k, v = _with_past(k, v, past_key, past_value)

    scale = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale
    raw = _scores(q, k, scale)
    capped = (softcap * xp.tanh(widened(raw) / softcap)).astype(q.dtype) if softcap else raw
    right = 0 if is_causal else right_window_size
    past = None if past_key is None else k.shape[2] - new_keys
    if version < _PADS_MASK_SINCE and mask is not None and mask.shape[-1:] == (1,):
        mask = mask.repeat(k.shape[2], -1)
    bias = _bias(raw, mask, _visible(raw, past, key_counts, left_window_size, right))
    biased = capped if bias is None else capped + bias
    precision = numpy_dtype(softmax_precision) if softmax_precision else q.dtype
    weights = softmax(biased.astype(precision, copy=False)).astype(q.dtype, copy=False)
    if bias is not None and (blind := (widened(bias) == -np.inf).all(-1, keepdims=True)).any():
        weights = xp.where(blind, xp.zeros((), q.dtype), weights)
    y = shared_matmul(weights, v)
    stage = (raw, capped, biased, weights)[qk_matmul_output_mode]
    return merge_heads(y) if is_packed else y, k, v, stage


def _with_past(
    k: Array, v: Array, past_key: Array | None, past_value: Array | None
) -> tuple[Array, Array]:
    if past_key is None or past_value is None:
        raise ValueError("past_key and past_value must be given together")
    check_shape("past_key", past_key, *k.shape[:2], "length", k.shape[3])
    check_shape("past_value", past_value, *past_key.shape[:3], v.shape[3])
    xp = namespace(k)
    return xp.concatenate([past_key, k], 2), xp.concatenate([past_value, v], 2)


def _scores(q: Array, k: Array, scale: float) -> Array:
    if q.dtype.itemsize >= 4:
        return shared_matmul(q * scale, k.swapaxes(2, 3))
    # In 16 bits the rounding shows, so scale both sides as the definition does.
    root = math.sqrt(abs(scale))
    signed = q.dtype.type(math.copysign(root, scale))
    return shared_matmul(q * signed, (k * k.dtype.type(root)).swapaxes(2, 3))


def _visible(
    scores: Array, past: int | None, key_counts: Array | None, left: int, right: int
) -> Array | None:
    """Which keys each query may see by their positions, or None if it may see all."""
    if key_counts is None and left < 0 and right < 0:
        return None
    xp = namespace(scores)
    batch, _, queries, total = scores.shape
    keys, positions = xp.arange(total), xp.arange(queries)[:, None] + (past or 0)
    visible = xp.ones(total, bool)
    if key_counts is not None:
        if past is not None:
            raise ValueError("nonpad_kv_seqlen cannot be given with past_key")
        check_shape("nonpad_kv_seqlen", key_counts, batch)
        check_in_range("nonpad_kv_seqlen", key_counts, total + 1)
        counts = key_counts.reshape(batch, 1, 1, 1)
        visible, positions = keys < counts, positions + counts - queries
    if left >= 0:
        visible = visible & (positions - keys <= left)
    if right >= 0:
        visible = visible & (keys - positions <= right)
    return visible


def _bias(scores: Array, mask: Array | None, visible: Array | None) -> Array | None:
    """What to add to the scores: minus infinity for a key that is out of sight."""
    xp = namespace(scores)
    zero, hidden = (xp.full((), value, scores.dtype) for value in (0, -np.inf))
    bias = None
    if mask is not None:
        bias = xp.where(mask, zero, hidden) if mask.dtype == bool else mask.astype(scores.dtype)
        if bias.ndim and (missing := scores.shape[3] - bias.shape[-1]) > 0:
            padding = xp.broadcast_to(hidden, (*bias.shape[:-1], missing))
            bias = xp.concatenate([bias, padding], -1)
        check_broadcasts("attn_mask", bias, scores.shape)
        bias = xp.atleast_1d(bias)
    return bias if visible is None else xp.where(visible, zero if bias is None else bias, hidden)


@register("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = x if x.ndim == 4 else split_heads(x, num_heads, "X")
    batch, _, length, size = heads.shape
    width = rotary_embedding_dim or size
    if width % 2 or not 0 <= width <= size:
        raise ValueError(f"cannot rotate {width} of a head's {size} elements in pairs")
    half = width // 2
    check_shape("sin_cache", sin, *cos.shape)
    if position_ids is not None:
        check_shape("cos_cache", cos, "positions", half)
        check_shape("position_ids", position_ids, "batch", length)
        check_in_range("position_ids", position_ids, len(cos))
        cos, sin = cos[position_ids], sin[position_ids]
    check_shape("cos_cache", cos, "batch", "length", half)
    check_broadcasts("cos_cache", cos, (batch, length, half))
    cos, sin, values = widened(cos)[:, None], widened(sin)[:, None], widened(heads)
    first, second = slice(half), slice(half, width)
    if interleaved:
        first, second = slice(0, width, 2), slice(1, width, 2)
    y = namespace(x).empty_like(heads)
    y[..., first] = cos * values[..., first] - sin * values[..., second]
    y[..., second] = sin * values[..., first] + cos * values[..., second]
    y[..., width:] = heads[..., width:]
    return y if x.ndim == 4 else merge_heads(y)
