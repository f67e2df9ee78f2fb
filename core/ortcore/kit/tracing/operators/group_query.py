"""ONNX Runtime's GroupQueryAttention, whose caches can grow in place."""

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.contract.types import Array
from ortcore.kit.operands import as_scalar, check_shape
from ortcore.kit.tracing.arguments import NewTokens
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.heads import attend, merge_heads, scaled_by, split_heads
from ortcore.kit.tracing.operators.normalization import rms_norm
from ortcore.kit.tracing.operators.rotary import angles_for, counted_from
from ortcore.kit.tracing.operators.table import FLOATS, MICROSOFT, plain_form, register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.view_kernels import split_by_sizes
from ortcore.kit.views import View

_AXIS = 2


def _heads(
    trace: Trace, query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int
) -> list[View]:
    if key is None or value is None:
        packed = split_heads(trace, query, heads + 2 * kv_heads)
        return split_by_sizes(packed, [heads, kv_heads, kv_heads], 1)
    q = split_heads(trace, query, heads)
    check_same_type(query, key, value)
    if not key.shape == value.shape == (*query.shape[:2], kv_heads * q.shape[3]):
        raise Declined(f"keys of shape {key.shape} are not those of queries of {query.shape}")
    return [q, split_heads(trace, key, kv_heads), split_heads(trace, value, kv_heads)]


def _cache(trace: Trace, past: Tensor | None, new: View, length: int) -> tuple[View, bool]:
    """A cache of that length which holds the past, and whether that is the past's own memory."""
    shape = *new.shape[:2], length, new.shape[3]
    if past is None:
        return trace.empty(shape, new.dtype), False
    check_same_type(new, past)
    check_shape("the cache", past, *new.shape[:2], "length", new.shape[3])
    present, is_in_place = trace.continued(past, shape, _AXIS)
    if not is_in_place:
        trace.write(present[:, :, : past.shape[_AXIS]], past)
    return present, is_in_place


def _normalized(trace: Trace, x: View, scale: Tensor, epsilon: float) -> View:
    return trace.view(trace.converted(rms_norm(trace, x, scale, epsilon=epsilon)[0], x.dtype))


@register(
    "GroupQueryAttention",
    domain=MICROSOFT,
    types={0: FLOATS[:3], 5: [ir.DataType.INT32]},
    check=plain_form(
        inputs=16, outputs=3, k_quant_type="NONE", v_quant_type="NONE", sliding_window_cache=0
    ),
)
def group_query_attention(
    trace: Trace,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_length: Array,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    ids: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *absent: None,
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
    """The result and the two caches.

    `seqlens_k` is each batch's length with its new tokens, less one. A first prompt, which is as
    long as `total_length`, is padded on the right; any later tokens are the last of their batch.
    """
    q, k, v = _heads(trace, query, key, value, num_heads, kv_num_heads)
    batch, _, length, _ = q.shape
    total = as_scalar(total_length, "total_sequence_length").item()
    is_paired = past_key is None or (past_value is not None and past_key.shape == past_value.shape)
    if not q.size or seqlens_k.size != batch or not is_paired:
        raise Declined("it has no tokens, or seqlens_k or the caches do not fit them")
    if q_norm is not None and k_norm is not None:
        q = _normalized(trace, q, q_norm, q_norm_epsilon or qk_norm_epsilon)
        k = _normalized(trace, k, k_norm, k_norm_epsilon or qk_norm_epsilon)

    past_length = 0 if past_key is None or past_key.ndim != 4 else past_key.shape[_AXIS]
    cache_length, is_prompt = max(total, past_length), length == total
    keys, keys_stay = _cache(trace, past_key, k, cache_length)
    values, values_stay = _cache(trace, past_value, v, cache_length)
    max_keys = cache_length
    if bias is not None:
        check_same_type(q, bias)
        check_shape("attention_bias", bias, "batch", "heads", "length", "total length")
        if bias.shape[3] > 1:
            max_keys = min(max_keys, bias.shape[3])
            bias = trace.view(bias)[:, :, :, :max_keys]
    if max_keys < total:
        raise Declined("attention_bias is shorter than total_sequence_length")

    angles = None
    if do_rotary and cos is not None and sin is not None:
        if is_prompt and ids is not None and ids.size:
            ids = counted_from(trace, ids, length)  # By definition only the first counts.
        angles = angles_for(trace, q, cos, sin, ids, cos.shape[-1], rotary_interleaved)
    last_keys = trace.packed(seqlens_k).reshape(batch)
    # A buffer that is reused whole keeps what it has after the new tokens, as in ONNX Runtime.
    kept = past_length if keys_stay and values_stay and total <= past_length else 0
    q = trace.append_heads(
        NewTokens(q, k, v, keys, values, last_keys, is_prompt, past_length, max_keys, kept, angles)
    )

    if sink is None and smooth_softmax:
        sink = np.zeros(num_heads, q.dtype)
    if sink is not None:
        check_same_type(q, sink)
        check_shape("head_sink", sink, num_heads)
    scoring = scaled_by(
        scale or None,
        q,
        softcap=max(softcap, 0),
        last_keys=last_keys,
        first_position=0 if is_prompt else None,
        left=max(local_window_size, 0) - 1,
        right=0 if causal else -1,
        sinks=None if sink is None else trace.packed(sink),
    )
    y = attend(trace, q, keys[:, :, :max_keys], values[:, :, :max_keys], bias, scoring)
    return merge_heads(trace, y), keys, values
