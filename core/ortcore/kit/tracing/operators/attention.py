"""The Attention operators of ONNX and of ONNX Runtime, and MultiHeadAttention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.graph.nodes import attributes, input_at
from ortcore.kit.operands import along, check_shape
from ortcore.kit.tracing.expressions import Tensor, wide
from ortcore.kit.tracing.operators.elementwise import add, check_same_type
from ortcore.kit.tracing.operators.heads import (
    BY_TOKEN,
    attend,
    merge_heads,
    positions,
    scaled_by,
    split_heads,
)
from ortcore.kit.tracing.operators.matmul import matmul
from ortcore.kit.tracing.operators.movement import concat
from ortcore.kit.tracing.operators.table import FLOATS, MICROSOFT, plain_form, register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.view_kernels import split_by_sizes
from ortcore.kit.views import View

# Before it, a mask whose last axis has size one broadcasts instead.
_PADS_MASK_SINCE = 24
_MASKED = -10000.0
# ONNX defines a 16-bit Attention as rounding at each step. That is followed where storing the
# scores costs little. A fused kernel keeps them in float32, which is nearer to the exact answer.
_FEW_KEYS = 32


def _after_past(trace: Trace, name: str, past: Tensor | None, new: View) -> View:
    if past is None:
        return new
    check_shape(name, past, *new.shape[:2], "length", new.shape[3])
    return trace.view(concat(trace, past, new, axis=2))


def _why_not_standard(node: ir.Node) -> str | None:
    given = attributes(node)
    if min(given.get(f"{side}_window_size", -1) for side in ("left", "right")) < -1:
        return "a window's size is below -1"
    if len({value.dtype for value in node.inputs[:3] if value}) > 1:
        return "the attention kernel takes one type for Q, K and V"
    if given.get("softmax_precision") not in (None, ir.DataType.FLOAT):
        return "the attention kernel's softmax is of float32"
    if (input_at(node, 4) is None) != (input_at(node, 5) is None):
        return "past_key and past_value must be given together"
    return plain_form(inputs=6, outputs=3)(node)


def _standard_mask(trace: Trace, mask: Tensor, q: View, keys: int, version: int) -> Tensor:
    formula = "pick({0}, W(0), -infinity())" if mask.dtype.kind == "b" else "{0}"
    mask = trace.apply(formula, mask, dtype=q.dtype) if mask.dtype != q.dtype else mask
    given = mask.shape[-1] if mask.ndim else keys
    if given >= keys or (given == 1 and version < _PADS_MASK_SINCE):
        return mask
    # Keys that a short mask does not reach are hidden.
    whole = trace.empty((*mask.shape[:-1], keys), q.dtype)
    trace.write(whole, np.array(-np.inf, q.dtype))
    trace.write(whole[along(mask.ndim - 1, slice(given))], mask)
    return whole


@register("Attention", since=23, types=FLOATS[:3], check=_why_not_standard)
def attention(
    trace: Trace,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *absent: None,
    version: int,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    **unused: float,
) -> tuple[Tensor, ...]:
    is_packed = q.ndim != 4
    if is_packed:
        q = split_heads(trace, q, q_num_heads)
        k, v = split_heads(trace, k, kv_num_heads), split_heads(trace, v, kv_num_heads)
    if k.ndim != 4 or v.ndim != 4:
        raise Declined(f"Q, K and V of shapes {q.shape}, {k.shape} and {v.shape} do not match")
    q, new = trace.view(q), k.shape[2]
    k = _after_past(trace, "past_key", past_key, trace.view(k))
    v = _after_past(trace, "past_value", past_value, trace.view(v))
    if mask is not None:
        mask = _standard_mask(trace, mask, q, k.shape[2], version)
    scoring = scaled_by(
        scale,
        q,
        softcap=softcap,
        first_position=k.shape[2] - new,
        left=left_window_size,
        right=0 if is_causal else right_window_size,
        zero_blind=mask is not None or left_window_size >= 0,
    )
    rounds = q.dtype != wide(q.dtype) and not softmax_precision and k.shape[2] <= _FEW_KEYS
    if rounds:
        root = math.sqrt(abs(scoring.q_scale))
        scoring = scoring._replace(q_scale=math.copysign(root, scoring.q_scale), k_scale=root)
    y = attend(trace, q, k, v, mask, scoring, rounds=rounds)
    return merge_heads(trace, y) if is_packed else y, k, v


def _padding_bias(trace: Trace, mask: Tensor, q: View, keys: int, hidden: float) -> Tensor:
    """ONNX Runtime's masks: each example's end and perhaps start, or flags for keys or scores."""
    batch, fill = q.shape[0], np.array(hidden, wide(q.dtype))
    if mask.ndim == 1 and mask.shape[0] in (batch, 2 * batch):
        bounds, columns = trace.reshaped(mask, mask.shape[0], 1, 1, 1), positions(trace, keys)
        bias = trace.apply("pick({1} < {2}, W(0), {0})", fill, columns, bounds[:batch, ...])
        if mask.shape[0] == batch:
            return bias
        return trace.apply("pick({2} < {3}, {1}, {0})", bias, fill, columns, bounds[batch:, ...])
    if mask.ndim != 2 and mask.shape != (batch, q.shape[2], keys):
        raise Declined(f"the attention kernel takes no key mask of shape {mask.shape}")
    flags = trace.reshaped(mask, mask.shape[0], *(1, 1, *mask.shape[1:])[-3:])
    return trace.apply("pick({1} > 0, W(0), {0})", fill, flags)


def _contrib_attention(
    trace: Trace,
    heads: Sequence[View],
    mask: Tensor | None,
    bias: Tensor | None,
    past: int,
    *,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
    **unused: float,
) -> View:
    q, k, v = heads
    check_same_type(q, bias)
    if k.ndim != 4 or k.shape[1] != q.shape[1]:
        raise Declined(f"keys of shape {k.shape} do not fit queries of shape {q.shape}")
    if mask is not None:
        padding = _padding_bias(trace, mask, q, k.shape[2], mask_filter_value)
        bias = padding if bias is None else trace.apply("{0} + {1}", padding, bias)
    right = 0 if unidirectional and q.shape[2] > 1 else -1
    scoring = scaled_by(scale or None, q, first_position=past, right=right)
    return merge_heads(trace, attend(trace, q, k, v, bias, scoring))


def _why_not_self_attention(node: ir.Node) -> str | None:
    if input_at(node, 4) is not None:
        return "the attention kernel has no place for a past of both keys and values"
    return plain_form(inputs=6, outputs=1, do_rotary=0, past_present_share_buffer=0)(node)


@register("Attention", domain=MICROSOFT, types=FLOATS, check=_why_not_self_attention)
def self_attention(
    trace: Trace,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: None = None,
    attention_bias: Tensor | None = None,
    *absent: None,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **settings: Any,
) -> Tensor:
    projected = trace.view(matmul(trace, x, weights, bias))
    sizes = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    parts = split_by_sizes(projected, sizes, projected.ndim - 1)
    heads = [split_heads(trace, part, num_heads) for part in parts]
    return _contrib_attention(trace, heads, mask, attention_bias, 0, **settings)


def _unpacked(trace: Trace, given: Sequence[Tensor], heads: int) -> list[View]:
    """Queries, keys and values, of which the last two or all three may share a tensor."""
    if len(given) == 3:
        return [trace.view(x) if x.ndim == 4 else split_heads(trace, x, heads) for x in given]
    packed, count = trace.view(given[-1]), 4 - len(given)
    check_shape("a packed input", packed, "batch", "length", heads, count, "size")
    parts = [packed[:, :, :, at : at + 1].squeeze([3]).transpose(BY_TOKEN) for at in range(count)]
    return [*(split_heads(trace, x, heads) for x in given[:-1]), *parts]


@register(
    "MultiHeadAttention", domain=MICROSOFT, types=FLOATS, check=plain_form(inputs=8, outputs=3)
)
def multi_head_attention(
    trace: Trace,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *absent: None,
    num_heads: int,
    **settings: Any,
) -> tuple[Tensor, ...]:
    """The result, all keys and all values."""
    given = [x for x in (query, key, value) if x is not None]
    if query.ndim == 4:
        raise Declined(f"a query of shape {query.shape} is not of a form that the operator has")
    heads = _unpacked(trace, given, num_heads)
    if bias is not None:
        widths = [x.shape[1] * x.shape[3] for x in heads]
        check_shape("bias", bias, sum(widths))
        for at, part in enumerate(split_by_sizes(trace.view(bias), widths, 0)):
            # Keys and values that come split into heads are a cache, and have had their bias.
            if len(given) < 3 or given[at].ndim == 3:
                row = part.reshape(heads[at].shape[1], 1, heads[at].shape[3])
                heads[at] = trace.view(add(trace, heads[at], row))
    q, k, v = heads
    keys = _after_past(trace, "past_key", past_key, k)
    values = _after_past(trace, "past_value", past_value, v)
    past = keys.shape[2] - k.shape[2]
    y = _contrib_attention(trace, (q, keys, values), mask, attention_bias, past, **settings)
    return y, keys, values
