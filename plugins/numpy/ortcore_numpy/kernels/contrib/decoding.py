"""The attention of language models: grouped queries, a cache, and rotary positions."""

import numpy as np

from ortcore.plugin import Array, check_broadcasts, check_choice, check_in_range, check_shape
from ortcore_numpy.arrays import namespace, scalar, widened
from ortcore_numpy.kernels.attention import (
    merge_heads,
    rotary_embedding,
    shared_matmul,
    split_heads,
)
from ortcore_numpy.kernels.contrib.attention import scaled_scores
from ortcore_numpy.kernels.contrib.refusals import only
from ortcore_numpy.kernels.normalization import rms_normalization
from ortcore_numpy.kernels.softmax import softmax
from ortcore_numpy.table import MICROSOFT, register


def _rotated(heads: Array, positions: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """The caches' width says how much of each head turns."""
    check_shape("cos_cache", cos, "positions", "size / 2")
    return rotary_embedding(
        heads, cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=2 * cos.shape[1]
    )


@register("RotaryEmbedding", domain=MICROSOFT, check=only(is_packed_batching=0, scale=1.0))
def rotary_embedding_from_offset(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """`positions` has each token's position, or only that of the first."""
    check_shape("cos_cache", cos, "positions", "size / 2")
    count = num_heads or x.shape[-1] // max(2 * cos.shape[1], 1)
    heads = x if x.ndim == 4 else split_heads(x, count, "the input")
    if positions.ndim < 2:
        positions = scalar(positions, "position_ids") + namespace(x).arange(heads.shape[2])[None]
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    if cos.shape[1] < half:
        raise ValueError(f"cos_cache has {cos.shape[1]} columns, and must have {half}")
    y = _rotated(heads, positions, cos[:, :half], sin[:, :half], interleaved)
    return y if x.ndim == 4 else merge_heads(y)


def _grouped_heads(
    query: Array, key: Array | None, value: Array | None, heads: int, kv_heads: int
) -> list[Array]:
    if key is None or value is None:
        packed = split_heads(query, heads + 2 * kv_heads, "the packed query")
        return namespace(query).split(packed, [heads, heads + kv_heads], 1)
    check_shape("value", value, len(query), *key.shape[1:])
    keys, values = split_heads(key, kv_heads, "key"), split_heads(value, kv_heads, "value")
    return [split_heads(query, heads, "query"), keys, values]


def _appended(past: Array | None, new: Array, starts: list[int], capacity: int) -> Array:
    """A cache in which each row has its past up to its start, then `new`, then zeros."""
    batch, heads, length, size = new.shape
    cache = namespace(new).zeros((batch, heads, capacity, size), new.dtype)
    past = cache[:, :, :0] if past is None else past
    check_shape("the cache", past, batch, heads, "length", size)
    for row, start in enumerate(starts):
        if not 0 <= start <= min(past.shape[2], capacity - length):
            raise IndexError(f"seqlens_k puts {length} tokens at {start}, outside the cache")
        cache[row, :, :start] = past[row, :, :start]
        cache[row, :, start : start + length] = new[row]
    return cache


def _weights(scores: Array, sink: Array | None) -> Array:
    """Softmax, in which each head's sink takes a share as one more key would."""
    if sink is None:
        return softmax(scores)
    xp = namespace(scores)
    check_shape("head_sink", sink, scores.shape[1])
    column = xp.broadcast_to(widened(sink)[:, None, None], (*scores.shape[:3], 1))
    return softmax(xp.concatenate([scores, column], 3))[..., :-1]


def _out_of_sight(positions: Array, ends: Array, keys: int, causal: int, window: int) -> Array:
    """[batch, 1, queries, keys], from [batch, queries] positions and each row's length."""
    columns = namespace(positions).arange(keys)
    # Padding sees what the last real token does.
    behind = namespace(ends).minimum(positions, ends[:, None] - 1)[:, None, :, None] - columns
    hidden = (columns >= ends[:, None, None, None]) | ((behind < 0) & bool(causal))
    return hidden | (behind >= window) if window > 0 else hidden


@register(
    "GroupQueryAttention",
    domain=MICROSOFT,
    check=only(
        without={16: "query_seqlens"},
        k_quant_type="NONE",
        sliding_window_cache=0,
        v_quant_type="NONE",
    ),
)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    bias: Array | None = None,
    sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    *_: None,
    n_outputs: int = 1,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Array, ...]:
    """The result, the two caches, and the scores before or after the softmax.

    `seqlens_k` is each row's length with its new tokens, less one. A first prompt, which is as long
    as `total_length`, is padded on the right; any later tokens are the last of their row.
    """
    xp = namespace(query)
    check_choice("qk_output", qk_output, *((1, 2) if n_outputs > 3 else (0, 1, 2)))
    q, k, v = _grouped_heads(query, key, value, num_heads, kv_num_heads)
    batch, _heads, length, _size = q.shape
    total, ends = scalar(total_length, "total_sequence_length"), seqlens_k.ravel() + 1
    check_shape("seqlens_k", ends, batch)
    capacity = max(total, 0 if past_key is None else past_key.shape[2])
    check_in_range("seqlens_k", seqlens_k, capacity)
    is_prompt = length == total
    positions = (xp.zeros_like(ends) if is_prompt else ends - length)[:, None] + xp.arange(length)

    if q_norm is not None and k_norm is not None:
        q = rms_normalization(q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = rms_normalization(k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary and cos is not None and sin is not None:
        turns = positions if position_ids is None else position_ids
        if is_prompt and position_ids is not None:
            turns = positions + position_ids.ravel()[0]  # By definition only the first counts.
        q = _rotated(q, turns, cos, sin, rotary_interleaved)
        k = _rotated(k, turns, cos, sin, rotary_interleaved) if k.shape[2] else k
    # A layer that shares another's cache brings no keys of its own.
    starts = [0] * batch if is_prompt and k.shape[2] else (ends - k.shape[2]).tolist()
    keys = _appended(past_key, k, starts, capacity)
    values = _appended(past_value, v, starts, capacity)

    used = max([total, *ends.tolist()])
    scores = scaled_scores(q, keys[:, :, :used], scale)
    if softcap > 0:
        scores = softcap * xp.tanh(scores / softcap)
    if bias is not None:
        check_broadcasts("attention_bias", bias[..., :used], scores.shape)
        scores += widened(bias[..., :used])
    hidden = _out_of_sight(positions, ends, used, causal, local_window_size)
    if sink is None and smooth_softmax:
        sink = xp.zeros(num_heads, scores.dtype)
    weights = _weights(xp.where(hidden, -np.inf, scores), sink)
    y = merge_heads(shared_matmul(weights, widened(values[:, :, :used])))
    results = (y, keys, values, weights if qk_output == 2 else scores * ~hidden)
    return tuple(result.astype(query.dtype, copy=False) for result in results[: max(n_outputs, 1)])
