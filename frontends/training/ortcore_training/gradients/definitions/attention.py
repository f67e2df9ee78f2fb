"""The standard's Attention and RotaryEmbedding, and the steps that their kin share.

A standard node stays in the forward pass, so its scores exist only while its gradient is computed.
"""

import math

import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_training.gradients.table import Tensors, definition
from ortcore_training.gradients.tensor import Extent, Tensor, arange, as_scalar, concat


def split_heads(x: Tensor, heads: Extent) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    batch, length, width = x.sizes()
    return x.reshape([batch, length, heads, width // heads]).swap(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.sizes()
    return x.swap(1, 2).reshape([batch, length, heads * size])


def shared_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for each head of `a`, where adjacent heads share one head of `b`."""
    (batch, heads, rows, inner), groups = a.sizes(), b.size(1)
    if heads == groups:
        return a.widened() @ b.widened()
    stacked = a.widened().reshape([batch, groups, heads // groups * rows, inner])
    return (stacked @ b.widened()).reshape([batch, heads, rows, b.size(3)])


def scaled_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    q, size = q.widened(), q.size(3)
    if scale is not None:
        return shared_matmul(q * scale, k.swap())
    return shared_matmul(q / q.graph.tensor(as_scalar(size, q), q).op("Sqrt"), k.swap())


def capped(scores: Tensor, softcap: float) -> Tensor:
    return (scores / softcap).op("Tanh") * softcap if softcap else scores


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """The angles are [batch, length, pairs], and so many pairs of each head turn."""
    *leading, size = heads.sizes()
    pairs, x = cos.size(2), heads.widened()
    cos, sin = (angles.cast_like(x).unsqueeze(1) for angles in (cos, sin))
    rest = [] if size == pairs * 2 else [size - pairs * 2]
    if interleaved:
        turned, *kept = x.split(3, [pairs * 2, *rest])
        a, b = (part.squeeze(4) for part in turned.reshape([*leading, pairs, 2]).split(4, [1, 1]))
    else:
        a, b, *kept = x.split(3, [pairs, pairs, *rest])
    parts = [cos * a - sin * b, sin * a + cos * b]
    if interleaved:
        parts = [concat([part.unsqueeze(4) for part in parts], 4).reshape_like(turned)]
    return concat(parts + kept, 3).cast_like(heads).reshape_like(heads)


@definition("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Tensor:
    if positions is not None:
        cos, sin = cos.op("Gather", positions), sin.op("Gather", positions)
    y = rotated(x if x.rank == 4 else split_heads(x, num_heads), cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)


def _with_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """From opset 24, keys past the end of the mask are hidden."""
    is_flags = mask.dtype == ir.DataType.BOOL
    bias = mask.where(scores.graph.tensor(0, scores), -math.inf) if is_flags else mask
    bias = bias.cast_like(scores)
    may_be_short = bias.rank and scores.graph.opsets[""] >= 24
    if may_be_short and (missing := scores.size(3) - bias.size(-1)):
        bias = bias.op("Pad", [0, missing], -math.inf, [-1])
    return scores + bias


@definition("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softmax_precision: int | None = None,
) -> Tensors:
    if is_packed := q.rank == 3:
        if not q_num_heads or not kv_num_heads:
            raise Unsupported("it lacks its numbers of heads")
        q = split_heads(q, q_num_heads)
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    positions = arange(q.graph, q.size(2)).unsqueeze(1)
    if past_key is not None and past_value is not None:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
        positions = positions + past_key.size(2)
    raw = scaled_scores(q, k, scale)
    limited = capped(raw, softcap)
    scores = _with_mask(limited, mask) if mask else limited
    keys, conditions = arange(q.graph, k.size(2)), []
    if key_counts is not None:
        counts = key_counts.unsqueeze(1, 2, 3)
        positions = positions + (counts - q.size(2))
        conditions.append(keys < counts)
    if left_window_size >= 0:
        conditions.append(positions - keys <= left_window_size)
    if is_causal or right_window_size >= 0:
        conditions.append(keys - positions <= (0 if is_causal else right_window_size))
    for is_visible in conditions:
        scores = is_visible.where(scores, -math.inf)
    weights = scores.op("Softmax")
    weights = weights.op("IsNaN").where(0, weights)  # A query that sees no key gives zeros.
    y, stage = shared_matmul(weights, v), (raw, limited, scores, weights)[qk_matmul_output_mode]
    return (merge_heads(y) if is_packed else y).cast_like(q), k, v, stage.cast_like(q)
