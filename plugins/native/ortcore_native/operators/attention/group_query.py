"""ONNX Runtime's GroupQueryAttention, whose cache can grow in place."""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_native.language import F32, I64, Value, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import CACHES, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Known, Tensor, View
from ortcore_native.operators.arithmetic import add
from ortcore_native.operators.attention import rotary
from ortcore_native.operators.attention.caches import AXIS, Cache, checked_past, is_read_only_here
from ortcore_native.operators.attention.heads import (
    TYPES,
    as_int64,
    check_floats,
    check_shape,
    extremes,
    merge_heads,
    split_heads,
)
from ortcore_native.operators.attention.launch import Band, attend, grouped
from ortcore_native.operators.attention.scores import biased, capped, scaled_products
from ortcore_native.operators.normalization import normalized

_PAST_KEY, _PAST_VALUE = 3, 4
CACHES[MICROSOFT, "GroupQueryAttention"] = lambda _: [(_PAST_KEY, 1, AXIS), (_PAST_VALUE, 2, AXIS)]


class _Rows(NamedTuple):
    """Where each batch's new tokens go in the cache, and where its real tokens end."""

    starts: View
    ends: View
    first_start: Dim
    last_start: Dim
    last_end: Dim
    total: Dim
    is_prompt: Dim


def _start(end: Value, added: Value, is_prompt: Value) -> Value:
    return where(is_prompt != 0, 0, end - added)


def _rows(p: Program, seqlens: Tensor, total_length: Tensor, added: Dim) -> _Rows:
    """`seqlens` has each batch's length with its new tokens, less one.

    A first prompt, which is as long as `total_length`, is padded on the right. Any later tokens are
    the last of their batch.
    """
    (total,) = p.integers(p.reshape(total_length, ()))
    total = p.natural(total, "total_sequence_length is negative")
    is_prompt = sizes.equal(total, added)
    least, greatest = extremes(p, seqlens)
    p.require(sizes.less(-1, least), "seqlens_k is negative")
    ends = p.view(p.map(add, p.reshape(as_int64(p, seqlens), (seqlens.size,)), 1))
    starts = p.view(p.map(_start, ends, Known.of(added, I64), Known.of(is_prompt, I64)))
    first, last = (sizes.select(is_prompt, 0, n + 1 - added) for n in (least, greatest))
    p.require(sizes.less(-1, first), "seqlens_k leaves no room for the new tokens")
    last_end = sizes.sealed(greatest + 1, is_natural=True)
    return _Rows(starts, ends, first, last, last_end, total, is_prompt)


def _cache(
    p: Program, past: Tensor | None, new: View, rows: _Rows, length: Dim, may_overwrite: bool
) -> Cache:
    batch, heads, added, size = new.shape
    old = checked_past(p, "the cache", new.sliced(AXIS, 0, 0) if past is None else past, new)
    p.same(old.shape[AXIS], length, "past_key and past_value differ in length")
    capacity = sizes.maximum(rows.total, length)
    reason = "seqlens_k puts tokens outside the cache"
    p.require(sizes.less(rows.last_end, capacity + 1), reason)
    p.require(sizes.less(rows.last_start, length + 1), reason)
    present = p.grown(
        old,
        (batch, heads, capacity, size),
        AXIS,
        appends=sizes.equal(rows.first_start, length),
        may_overwrite=may_overwrite,
    )
    is_owed = 1 - p.in_place(old, present)
    filled = sizes.maximum(rows.first_start + added, sizes.select(is_owed, 0, length))
    has_gaps = sizes.less(filled, capacity)
    return Cache(old, present, rows.starts, rows.last_start, added, is_owed, has_gaps)


def _heads(
    p: Program, query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int
) -> list[View]:
    if min(heads, kv_heads) < 1:
        raise ValueError("num_heads and kv_num_heads must be positive")
    if key is None or value is None:
        packed = split_heads(p, "the packed query", query, heads + 2 * kv_heads)
        parts = (0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)
        return grouped(p, *(packed.sliced(1, *part) for part in parts))
    check_shape(p, "the key", key, *query.shape[:2], None)
    check_shape(p, "the value", value, *key.shape)
    k, v = split_heads(p, "the key", key, kv_heads), split_heads(p, "the value", value, kv_heads)
    return grouped(p, split_heads(p, "the query", query, heads), k, v)


def _normalized(p: Program, x: View, scale: Tensor, epsilon: float) -> View:
    check_shape(p, "a norm's weight", scale, x.shape[3])
    result, *_ = normalized(p, x, 3, epsilon, scale, is_centred=False)
    assert result is not None
    return p.view(result)


def _positions(p: Program, ids: Tensor | None, rows: _Rows, q: View) -> rotary.Positions:
    batch, _, length, _ = q.shape
    if ids is None:
        return rotary.counted_from(rows.starts, rows.first_start, rows.last_start, length)
    # Of a first prompt's positions, by definition only the first counts.
    check_shape(p, "position_ids", ids, None, None)
    p.require(sizes.less(0, ids.size), "position_ids is empty")
    given, is_prompt = as_int64(p, ids), rows.is_prompt
    fits = sizes.equal(ids.shape[0], batch) * sizes.equal(ids.shape[1], length)
    p.require(sizes.either(is_prompt, fits), "position_ids is not of shape [batch, length]")
    (first,) = p.integers(given.restrided((), ()))
    least, greatest = extremes(p, ids)
    return rotary.Positions(
        given.restrided((batch, length), [stride * (1 - is_prompt) for stride in given.strides]),
        is_prompt,
        sizes.select(is_prompt, first, least),
        sizes.select(is_prompt, first + length - 1, greatest),
    )


@lowers("GroupQueryAttention", domain=MICROSOFT, types=TYPES)
def group_query_attention(
    p: Program,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *others: Tensor | None,
    node: ir.Node,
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
) -> tuple[Tensor, ...]:
    """The result and the two caches. It does not give the scores that `qk_output` asks for."""
    if any(others) or sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}:
        raise Unsupported("it has a quantized or sliding cache, or query_seqlens")
    q, k, v = _heads(p, query, key, value, num_heads, kv_num_heads)
    if q_norm is not None and k_norm is not None:
        q = _normalized(p, q, q_norm, q_norm_epsilon or qk_norm_epsilon)
        k = _normalized(p, k, k_norm, k_norm_epsilon or qk_norm_epsilon)
    batch, _, length, _ = q.shape
    p.same(seqlens_k.size, batch, "seqlens_k does not have an element for each batch")
    arguments = seqlens_k, total_length, length
    rows = p.once((_rows, *arguments), functools.partial(_rows, p, *arguments))
    past_length = 0 if past_key is None else past_key.shape[past_key.axis(AXIS)]
    caches = [
        _cache(p, past, new, rows, past_length, is_read_only_here(node, position))
        for past, new, position in ((past_key, k, _PAST_KEY), (past_value, v, _PAST_VALUE))
    ]
    angles = None
    if do_rotary and cos is not None and sin is not None:
        positions = _positions(p, position_ids, rows, q)
        angles = rotary.angles_at(p, cos, sin, positions, rotary_interleaved)
        q = rotary.rotated(p, q, angles)
    for new, cache, turns in zip((k, v), caches, (angles, None)):
        rotary.write_heads(p, new, cache.present, rows.starts, turns)

    keys, values = (cache.present.sliced(AXIS, 0, rows.last_end) for cache in caches)
    scores = capped(p, scaled_products(p, q, keys, scale or None), max(softcap, 0))
    if bias is not None:
        axis = bias.axis(-1)
        p.require(sizes.less(rows.last_end, bias.shape[axis] + 1), "attention_bias is too short")
        scores = biased(p, scores, "attention_bias", p.view(bias).sliced(axis, 0, rows.last_end))
    if sink is None and smooth_softmax:
        sink = Constant.of(np.zeros(num_heads, F32))
    if sink is not None:
        check_floats(sink)
        check_shape(p, "head_sink", sink, num_heads)
    left = local_window_size - 1 if local_window_size > 0 else -1
    band = Band(rows.starts, rows.ends, left, 0 if causal else -1, clamps=True)
    sinks = sink and p.packed(sink)
    y = attend(p, q, keys, values, scores, band=band, sinks=sinks, caches=caches)
    return merge_heads(p, y), *(cache.present for cache in caches)
