"""The Attention operators of ONNX and of ONNX Runtime, in their forms without a cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.graph.nodes import attributes
from ortcore.kit.operands import along
from ortcore.kit.operator_rules import check_heads
from ortcore.kit.shapes import broadcasts_to
from ortcore.kit.tracing.expressions import FLOAT16, Tensor, wide
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.matmul import matmul
from ortcore.kit.tracing.operators.table import FLOATS, MICROSOFT, register
from ortcore.kit.tracing.trace import AttentionSettings, Trace
from ortcore.kit.view_kernels import split_by_sizes
from ortcore.kit.views import View


def fused_attention(
    trace: Trace, q: Tensor, k_transposed: Tensor, v: Tensor, mask: Tensor | None, **settings: Any
) -> View | None:
    """`Trace.attend`, or None if the operands are not of the form that it takes."""
    operands = [q, k_transposed, v]
    if q.ndim not in (3, 4) or any(x.shape[:-2] != q.shape[:-2] or not x.size for x in operands):
        return None
    keys = v.shape[-2]
    fits_mask = mask is None or broadcasts_to(mask.shape, (*q.shape[:-1], keys))
    if k_transposed.shape[-2:] != (q.shape[-1], keys) or not fits_mask:
        return None
    if len({x.dtype for x in (*operands, mask) if x is not None}) > 1:
        return None
    return trace.attend(q, k_transposed, v, mask, AttentionSettings(**settings))


def _attend(
    trace: Trace, q: View, k: View, v: View, mask: Tensor | None, scale: float | None
) -> View:
    """Attention over [batch, heads, positions, size], fused if the kernel takes the operands."""
    check_same_type(q, k, v, mask)
    check_heads(q, k, v)
    if mask is not None and not broadcasts_to(mask.shape, (*q.shape[:3], k.shape[2])):
        raise Declined("the mask does not broadcast to the scores")
    k, v = (_repeated_heads(trace, x, q.shape[1]) for x in (k, v))
    k, scale = k.swap_last_axes(), scale or 1 / math.sqrt(max(q.shape[3], 1))
    if fused := fused_attention(trace, q, k, v, mask, q_scale=scale):
        return fused
    if q.dtype != FLOAT16:
        # Unscaled scores could overflow, except in float16, which is summed in float32.
        q, scale = trace.view(trace.apply("{0} * {1}", q, scale)), 1.0
    weights = trace.softmax(matmul(trace, q, k, mask, alpha=scale), 3, 3)
    return trace.view(matmul(trace, weights, v))


def _repeated_heads(trace: Trace, x: View, heads: int) -> View:
    """Each head repeated for the group of query heads that shares it."""
    batch, own, *rest = x.shape
    groups = x.reshape(batch, own, 1, *rest).broadcast_to((batch, own, heads // own, *rest))
    return trace.reshaped(groups, batch, heads, *rest)


def _split_heads(trace: Trace, x: Tensor, heads: int) -> View:
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise Declined(f"shape {x.shape} does not split into {heads} heads")
    return trace.reshaped(x, *x.shape[:2], heads, x.shape[2] // heads).transpose((0, 2, 1, 3))


def _merge_heads(trace: Trace, x: View) -> View:
    batch, heads, length, size = x.shape
    return trace.reshaped(x.transpose((0, 2, 1, 3)), batch, length, heads * size)


def _positions(trace: Trace, count: int) -> View:
    return trace.arange(np.array(0), np.array(1), count)


def _plain_form(inputs: int, *unset: str) -> Callable[[ir.Node], str | None]:
    """A check that only the first inputs, the first output and not those attributes are used."""

    def check(node: ir.Node) -> str | None:
        extra = [
            value for value in (*node.inputs[inputs:], *node.outputs[1:]) if value and value.name
        ]
        if extra:
            return f"the attention kernel has no place for {extra[0].name!r}"
        used = [name for name in unset if name in node.attributes and node.attributes[name].value]
        return f"the attention kernel has no {used[0]}" if used else None

    return check


def _why_not_standard(node: ir.Node) -> str | None:
    given = attributes(node)
    if max(given.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0:
        return "the attention kernel has no sliding window"
    if len({value.dtype for value in node.inputs[:3] if value}) > 1:
        return "the attention kernel takes one type for Q, K and V"
    if given.get("scale") == 0:
        return "the attention kernel takes no scale of 0"
    return _plain_form(4, "softcap", "softmax_precision")(node)


# 16-bit floats are left to a kernel that rounds at each step as ONNX does.
@register("Attention", since=23, types=(ir.DataType.FLOAT,), check=_why_not_standard)
def attention(
    trace: Trace,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *absent: None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    **unused: float,
) -> Tensor:
    is_packed = q.ndim != 4
    if is_packed:
        q = _split_heads(trace, q, q_num_heads)
        k, v = _split_heads(trace, k, kv_num_heads), _split_heads(trace, v, kv_num_heads)
    if k.ndim != 4 or v.ndim != 4:
        raise Declined(f"Q, K and V of shapes {q.shape}, {k.shape} and {v.shape} do not match")
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        formula = "pick({0}, W(0), -infinity())" if mask.dtype.kind == "b" else "{0}"
        mask = trace.apply(formula, mask, dtype=q.dtype) if mask.dtype != q.dtype else mask
        if mask.ndim and mask.shape[-1] < keys:
            # Keys that a short mask does not reach are hidden.
            whole = trace.empty((*mask.shape[:-1], keys), q.dtype)
            trace.write(whole, np.array(-np.inf, q.dtype))
            trace.write(whole[along(mask.ndim - 1, slice(mask.shape[-1]))], mask)
            mask = whole
    if is_causal:
        rows, columns = _positions(trace, queries).reshape(queries, 1), _positions(trace, keys)
        bias = np.zeros((), q.dtype) if mask is None else mask
        mask = trace.apply("pick({2} <= {1}, {0}, -infinity())", bias, rows, columns)
    y = _attend(trace, trace.view(q), trace.view(k), trace.view(v), mask, scale)
    if mask is not None and keys:
        # A query that may see no key gives zeros, whereas a NaN in the data must show.
        mask = trace.reshaped(mask, *(1, *mask.shape)[-max(mask.ndim, 1) :])
        best = trace.reduce(mask, (mask.ndim - 1,), "Max")
        guarded = trace.apply("pick({1} == -infinity(), W(0), {0})", y, best)
        if not is_packed:
            return guarded
        batch, heads, _, size = y.shape
        y = trace.empty((batch, queries, heads, size), y.dtype).transpose((0, 2, 1, 3))
        trace.write(y, guarded)
    return _merge_heads(trace, y) if is_packed else y


def _padding_bias(trace: Trace, mask: Tensor, keys: View, hidden: float) -> Tensor:
    """ONNX Runtime's key masks: a length for each example, or a flag for each key."""
    batch, _, length, _ = keys.shape
    fill = np.array(hidden, wide(keys.dtype))
    if mask.shape == (batch,):
        lengths = trace.reshaped(mask, batch, 1, 1, 1)
        return trace.apply(
            "pick({1} < {2}, 0, {0})", fill, _positions(trace, length), lengths, dtype=keys.dtype
        )
    if mask.shape != (batch, length):
        raise Declined(f"the attention kernel takes no key mask of shape {mask.shape}")
    flags = trace.reshaped(mask, batch, 1, 1, length)
    return trace.apply("pick({1} > 0, 0, {0})", fill, flags, dtype=keys.dtype)


@register(
    "Attention",
    domain=MICROSOFT,
    types=FLOATS,
    check=_plain_form(4, "unidirectional", "do_rotary", "past_present_share_buffer"),
)
def self_attention(
    trace: Trace,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *absent: None,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float | None = None,
    mask_filter_value: float = -10000.0,
    **unused: float,
) -> Tensor:
    projected = trace.view(matmul(trace, x, weights, bias))
    sizes = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    parts = split_by_sizes(projected, sizes, projected.ndim - 1)
    q, k, v = (_split_heads(trace, part, num_heads) for part in parts)
    mask = None if mask is None else _padding_bias(trace, mask, k, mask_filter_value)
    return _merge_heads(trace, _attend(trace, q, k, v, mask, scale))
