"""The attention of ONNX Runtime's language models: grouped queries, a cache, rotary positions."""

import math

import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_training.gradients.definitions.attention import (
    capped,
    merge_heads,
    rotated,
    scaled_scores,
    shared_matmul,
    split_heads,
)
from ortcore_training.gradients.definitions.fused_normalization import rms_normalization
from ortcore_training.gradients.table import MICROSOFT, Tensors, definition
from ortcore_training.gradients.tensor import Tensor, arange, concat

_INT64 = ir.DataType.INT64


@definition("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """`positions` has each token's position, or only that of the first."""
    if is_packed_batching or scale != 1:
        raise Unsupported("it has packed batches or a scale")
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.size(2) // (cos.size(1) * 2))
    if positions.rank < 2:
        positions = positions.reshape([1, 1]) + arange(x.graph, heads.size(2))
    pairs = (rotary_embedding_dim or heads.size(3)) // 2
    cos, sin = (angles.op("Gather", positions).slice(2, 0, pairs) for angles in (cos, sin))
    y = rotated(heads, cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, capacity: Tensor) -> Tensor:
    """A cache in which each row has its past up to its start, then `new`, then zeros."""
    (batch, heads, length, size), old = new.sizes(), past.size(2) if past else 0
    joined = concat([*([past] if past else []), new, new.zeros([batch, heads, 1, size])], 2)
    columns = arange(new.graph, capacity)
    sources = (columns < starts).where(columns, (columns - starts).op("Min", length) + old)
    shape = batch, heads, capacity, size
    return joined.op("GatherElements", sources.unsqueeze(1, 3).op("Expand", shape), axis=2)


def _weights(scores: Tensor, sink: Tensor | None) -> Tensor:
    """Softmax, in which each head's sink takes a share as one more key would."""
    if sink is None:
        return scores.op("Softmax")
    column = sink.cast_like(scores).unsqueeze(1, 2).op("Expand", [*scores.sizes()[:3], 1])
    return concat([scores, column], 3).op("Softmax").split(3, [scores.size(3), 1])[0]


@definition("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> Tensors:
    """A prompt, which is as long as `total`, is padded on the right. Later tokens end their row."""
    if {k_quant_type, v_quant_type} != {"NONE"} or sliding_window_cache:
        raise Unsupported("its cache is quantized, or slides")
    graph, counts = query.graph, [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        q, k, v = split_heads(query, sum(counts)).split(1, counts)
    else:
        q, k, v = map(split_heads, (query, key, value), counts)
    batch, length = q.size(0), q.size(2)
    total, ends = total.cast(_INT64).reshape([1]), last_keys.cast(_INT64).reshape([batch, 1]) + 1
    is_prompt = total.equals(length)
    positions = is_prompt.where(0, ends - length) + arange(graph, length)

    if q_norm is not None and k_norm is not None:
        q = rms_normalization(q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
        k = rms_normalization(k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]
    if do_rotary and cos is not None and sin is not None:
        turns = positions
        if position_ids is not None:  # By definition, only a prompt's first counts.
            turns = is_prompt.where(
                positions + position_ids.reshape([-1]).slice(0, 0, 1), position_ids
            )
        cos, sin = cos.op("Gather", turns), sin.op("Gather", turns)
        q, k = (rotated(x, cos, sin, rotary_interleaved) for x in (q, k))
    starts = total.equals(k.size(2)).where(0, ends - k.size(2))
    capacity = total.op("Max", past_key.size(2)) if past_key else total
    keys, values = (
        _appended(past_key, k, starts, capacity),
        _appended(past_value, v, starts, capacity),
    )

    scores = capped(scaled_scores(q, keys, scale or None), max(softcap, 0))
    if bias is not None:
        scores = scores + bias.widened().op("Pad", [0, capacity - bias.size(3)], None, [3])
    columns = arange(graph, keys.size(2))
    # Padding sees what the last real token does.
    behind = positions.op("Min", ends - 1).unsqueeze(1, 3) - columns
    is_visible = behind >= 0 if causal else columns < ends.unsqueeze(1, 3)
    if local_window_size > 0:
        is_visible = is_visible & (behind < local_window_size)
    sink = sink or (q.zeros([num_heads]) if smooth_softmax > 0 else None)
    weights = _weights(is_visible.where(scores, -math.inf), sink)
    return merge_heads(shared_matmul(weights, values)).cast_like(query), keys, values
