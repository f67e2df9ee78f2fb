"""ONNX's Attention."""

import math

import onnx_ir as ir

from ortcore.plugin import Unsupported, is_read, numpy_dtype
from ortcore_native.kernels.attention.definition import ZERO_IF_BLIND
from ortcore_native.kernels.folds import greatest
from ortcore_native.language import BOOL, F32, I64, Value, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import CACHES, lowers
from ortcore_native.lowering.tensors import Known, Tensor, View
from ortcore_native.operators.arithmetic import subtract
from ortcore_native.operators.attention.caches import AXIS, both_concatenated
from ortcore_native.operators.attention.heads import (
    TYPES,
    as_int64,
    broadcast_to,
    check_shape,
    extremes,
    for_every_batch,
    merge_heads,
    multiples,
    split_heads,
)
from ortcore_native.operators.attention.launch import Band, attend, grouped
from ortcore_native.operators.attention.scores import biased, capped, scaled_products
from ortcore_native.operators.matmul import stored_as
from ortcore_native.operators.reductions import reduced
from ortcore_native.operators.softmax import softmax

# Before it, a mask whose last axis has size one broadcasts instead.
_PADS_MASK_SINCE = 24
CACHES["", "Attention"] = lambda _: [(4, 1, AXIS), (5, 2, AXIS)]


def _hidden_unless(scores: Value, is_seen: Value) -> Value:
    return scores + where(is_seen, scores.like(0), -math.inf)


def _masked(p: Program, scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or mask.dtype != BOOL:
        return biased(p, scores, "attn_mask", mask)
    return p.map(_hidden_unless, scores, broadcast_to(p, "attn_mask", mask, scores.shape))


def _band(
    p: Program, q: View, keys: Dim, past: Dim, counts: Tensor | None, left: int, right: int
) -> Band:
    if counts is None:
        return Band(for_every_batch(p, past), for_every_batch(p, keys), left, right)
    check_shape(p, "nonpad_kv_seqlen", counts, q.shape[0])
    least, greatest = extremes(p, counts)
    fits = sizes.less(-1, least) * sizes.less(greatest, keys + 1)
    p.require(fits, "nonpad_kv_seqlen is out of range")
    ends = as_int64(p, counts)
    return Band(p.view(p.map(subtract, ends, Known.of(q.shape[2], ends.dtype))), ends, left, right)


def _seen(p: Program, mask: Tensor | None, keys: Dim, version: int) -> Dim:
    """A short mask hides the keys after its end."""
    if mask is None or not mask.rank:
        return keys
    length = mask.shape[-1]
    if version < _PADS_MASK_SINCE:
        length = sizes.select(sizes.equal(length, 1), keys, length)
    p.require(sizes.less(length, keys + 1), "attn_mask is longer than the keys")
    return length


def _hidden_outside(scores: Value, query: Value, key: Value, *bounds: Value) -> Value:
    start, end, left, right = bounds
    behind = start + query - key
    return where((key < end) & (behind <= left) & (-behind <= right), scores, -math.inf)


def _within(p: Program, scores: Tensor, band: Band) -> Tensor:
    batch, _, queries, keys = scores.shape
    rows = p.reshape(multiples(p, queries), (queries, 1))
    vectors = [x.restrided((batch, 1, 1, 1), (*x.strides, 0, 0, 0)) for x in band[:2]]
    reaches = [Known.of(reach, I64) for reach in band.reaches]
    return p.map(_hidden_outside, scores, rows, multiples(p, keys), *vectors, *reaches)


def _zero_if_blind(weight: Value, peak: Value) -> Value:
    return where(peak == -math.inf, 0, weight)


def _weights(p: Program, scores: Tensor) -> Tensor:
    whole = p.view(scores)
    return p.map(_zero_if_blind, softmax(p, whole), reduced(p, whole, [3], greatest))


@lowers("Attention", since=23, types=TYPES)
def attention(
    p: Program,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    node: ir.Node,
    version: int,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Tensor | None, ...]:
    """The result, all keys, all values, and the scores at one stage."""
    if softmax_precision and numpy_dtype(softmax_precision) not in (F32, query.dtype):
        raise Unsupported("its softmax can only be computed in float32", "type")
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(4):
        raise ValueError("a window's size or qk_matmul_output_mode is out of range")
    if past_key is not None and key_counts is not None:
        raise ValueError("nonpad_kv_seqlen cannot be given with past_key")
    named = ("Q", query, q_num_heads), ("K", key, kv_num_heads), ("V", value, kv_num_heads)
    heads = [split_heads(p, *x) if query.rank == 3 else p.view(x[1]) for x in named]
    q, k, v = grouped(p, *heads)
    caches = both_concatenated(p, past_key, past_value, k, v)
    past = caches[0].past.shape[AXIS] if caches else 0
    keys, values = [cache.present for cache in caches] or (k, v)
    total, right = keys.shape[AXIS], 0 if is_causal else right_window_size
    band = None
    if caches or key_counts is not None or max(left_window_size, right) >= 0:
        band = _band(p, q, total, past, key_counts, left_window_size, right)

    def stages(count: Dim) -> list[Tensor]:
        raw = scaled_products(p, q, keys.sliced(AXIS, 0, count), scale)
        limited = capped(p, raw, softcap)
        return [raw, limited, _masked(p, limited, mask)]

    seen = _seen(p, mask, total, version)
    k, v = (x.sliced(AXIS, 0, seen) for x in (keys, values))
    result = attend(p, q, k, v, stages(seen)[-1], on_nan=ZERO_IF_BLIND, band=band, caches=caches)
    y = stored_as(p, merge_heads(p, result) if query.rank == 3 else result, query.dtype)
    if len(node.outputs) < 4 or not is_read(node.outputs[3]):
        return y, keys, values
    p.same(seen, total, "qk_matmul_output needs a mask as long as the keys")
    shown = stages(total)[min(qk_matmul_output_mode, 2)]
    if qk_matmul_output_mode >= 2 and band is not None:
        shown = _within(p, shown, band)
    if qk_matmul_output_mode == 3:
        shown = _weights(p, shown)
    return y, keys, values, stored_as(p, shown, query.dtype)
