"""Attention with padding masks, as ONNX Runtime's transformer optimizer fuses it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_training.gradients.definitions.attention import merge_heads, scaled_scores, split_heads
from ortcore_training.gradients.definitions.fused import with_bias
from ortcore_training.gradients.table import MICROSOFT, Tensors, definition
from ortcore_training.gradients.tensor import Extent, Tensor, arange, concat


def _unmasked(mask: Tensor, batch: Extent, keys: Tensor) -> Tensor:
    """Which keys count, from a mask of ones or from each row's end and perhaps start."""
    if mask.rank > 3:
        raise Unsupported("its mask has rank 4")
    if mask.rank > 1:
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    bounds = mask.cast(ir.DataType.INT64).op("Pad", [0, batch]).unsqueeze(1, 2, 3)
    return (keys < bounds.slice(0, 0, batch)) & (keys >= bounds.slice(0, batch, batch * 2))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Extent,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """The result and the scores, from operands of shape [batch, heads, length, size]."""
    for name in filter(others.get, others):
        raise Unsupported(f"it has the attribute {name}")
    scores, keys = scaled_scores(q, k, scale or None), arange(q.graph, k.size(2))
    if bias is not None:
        scores = scores + bias.widened()
    if mask is not None:
        zero = q.graph.tensor(0, scores)
        scores = scores + _unmasked(mask, q.size(0), keys).where(zero, mask_filter_value)
    if unidirectional:
        # A lone query sees every key.
        is_alone = q.graph.tensor([q.size(2)]).equals(1)
        is_visible = (keys <= arange(q.graph, q.size(2)).unsqueeze(1) + past) | is_alone
        scores = is_visible.where(scores, float(np.finfo(np.float32).min))
    return merge_heads(scores.op("Softmax") @ v.widened()).cast_like(q), scores.cast_like(q)


@definition("Attention", domain=MICROSOFT)
def self_attention(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **given: Any,
) -> Tensors:
    parts = with_bias(x @ w, b).split(2, qkv_hidden_sizes or [w.size(1) // 3] * 3)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = (concat([past.op("Gather", np.int64(n)), new], 2) for n, new in enumerate((k, v)))
    y, _ = _attend(q, k, v, mask, bias, past.size(3) if past else 0, **given)
    is_stackable = len(set(qkv_hidden_sizes[1:])) < 2
    return y, concat([k.unsqueeze(0), v.unsqueeze(0)], 0) if is_stackable else None


def _unpacked(q: Tensor, k: Tensor | None, v: Tensor | None) -> list[Tensor]:
    """Queries, keys and values, of which the last two or all three may share a tensor."""
    if k is not None and v is not None:
        return [q, k, v]
    packed, count = (q, 3) if k is None else (k, 2)
    parts = [merge_heads(part.squeeze(3).swap(1, 2)) for part in packed.split(3, [1] * count)]
    return [q, *parts][-3:]


@definition("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    **given: Any,
) -> Tensors:
    operands = _unpacked(query, key, value)
    width = operands[0].size(2)
    biases: Tensors = b.split(0, [width, width, b.size(0) - width * 2]) if b else [None] * 3
    # Keys and values that come split into heads are a cache, and have had their bias.
    q, k, v = (
        x if x.rank == 4 else split_heads(with_bias(x, part), num_heads)
        for x, part in zip(operands, biases)
    )
    past: Extent = 0
    if past_key is not None and past_value is not None:
        past, k, v = past_key.size(2), concat([past_key, k], 2), concat([past_value, v], 2)
    y, scores = _attend(q, k, v, mask, bias, past, **given)
    return y, k, v, scores
