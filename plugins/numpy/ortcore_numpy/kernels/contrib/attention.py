"""Attention with padding masks, as ONNX Runtime's transformer optimizer fuses it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, check_broadcasts, check_shape, dims, input_at
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.kernels.attention import merge_heads, shared_matmul, split_heads
from ortcore_numpy.kernels.contrib.fused import with_bias
from ortcore_numpy.kernels.contrib.integer_linear import matmul_integer_to_float
from ortcore_numpy.kernels.contrib.refusals import only
from ortcore_numpy.kernels.integer_linear import Centred, centred
from ortcore_numpy.kernels.matmul import matmul
from ortcore_numpy.kernels.softmax import softmax
from ortcore_numpy.table import MICROSOFT, register
from ortcore_numpy.weights import register_with_weights

_MASKED = -10000.0


def scaled_scores(q: Array, k: Array, scale: float) -> Array:
    """[batch, heads, queries, keys]. A scale of zero stands for the usual one."""
    check_shape("key", k, len(q), "heads", "length", q.shape[3])
    factor = scale or 1 / math.sqrt(max(q.shape[3], 1))
    return shared_matmul(widened(q) * factor, widened(k).swapaxes(2, 3))


def _unmasked(mask: Array, batch: int, queries: int, keys: int) -> Array:
    """Which keys count, from a mask of ones or from each row's end and perhaps start."""
    if mask.ndim == 1:
        if len(mask) not in (batch, 2 * batch):
            raise ValueError(f"a mask of rank 1 needs {batch} or {2 * batch} entries")
        bounds, positions = mask.reshape(-1, 1, 1, 1), namespace(mask).arange(keys)
        before_end = positions < bounds[:batch]
        return before_end if len(mask) == batch else before_end & (positions >= bounds[batch:])
    if mask.ndim == 2:
        check_broadcasts("the mask", mask, (batch, keys))
        return mask[:, None, None] > 0
    check_shape("the mask", mask, batch, queries, keys)
    return mask[:, None] > 0


class _Heads(NamedTuple):
    """The attributes that the operators share."""

    num_heads: int
    mask_filter_value: float
    scale: float
    unidirectional: int

    def attend(
        self, q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, past: int
    ) -> tuple[Array, Array]:
        """The result and the scores, from operands of shape [batch, heads, length, size]."""
        xp = namespace(q)
        check_shape("value", v, len(q), self.num_heads, k.shape[2], "size")
        scores = scaled_scores(q, k, self.scale)
        batch, _, queries, keys = scores.shape
        if bias is not None:
            check_broadcasts("attention_bias", bias, scores.shape)
            scores += widened(bias)
        if mask is not None:
            penalty = xp.where(_unmasked(mask, batch, queries, keys), 0, self.mask_filter_value)
            scores += penalty.astype(scores.dtype)
        if self.unidirectional and queries > 1:
            future = xp.arange(keys) > past + xp.arange(queries)[:, None]
            xp.copyto(scores, np.finfo(scores.dtype).min, where=future)
        return merge_heads(shared_matmul(softmax(scores), widened(v))), scores

    def self_attend(
        self,
        projected: Array,
        widths: Sequence[int],
        mask: Array | None,
        past: Array | None,
        bias: Array | None,
        wants_cache: bool,
    ) -> tuple[Array, ...]:
        """`projected` has the queries, keys and values side by side."""
        xp = namespace(projected)
        check_shape("the projection", projected, "batch", "length", sum(widths) or "3 * hidden")
        parts = xp.split(projected, [widths[0], widths[0] + widths[1]] if widths else 3, 2)
        q, k, v = (split_heads(part, self.num_heads, "a projection") for part in parts)
        if past is not None:
            check_shape("past", past, 2, len(q), self.num_heads, "length", k.shape[3])
            k, v = (xp.concatenate([widened(old), new], 2) for old, new in zip(past, (k, v)))
        y, _ = self.attend(q, k, v, mask, bias, k.shape[2] - q.shape[2])
        return (y, xp.stack([k, v])) if wants_cache else (y,)


def _unsupported(node: ir.Node) -> str | None:
    if len(dims(input_at(node, 3 if node.op_type == "Attention" else 5)) or ()) == 4:
        return f"{node.op_type} with a mask of rank 4 is not supported"
    return only(do_rotary=0, past_present_share_buffer=0)(node)


@register_with_weights("Attention", domain=MICROSOFT, check=_unsupported)
def attention(
    x: Array,
    w: Array,
    b: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    bias: Array | None = None,
    shared_buffer_length: Array | None = None,
    *,
    n_outputs: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    heads = _Heads(num_heads, mask_filter_value, scale, unidirectional)
    projected = with_bias(matmul(widened(x), w), b)
    results = heads.self_attend(projected, qkv_hidden_sizes, mask, past, bias, n_outputs > 1)
    return tuple(result.astype(x.dtype, copy=False) for result in results)


@register_with_weights("QAttention", centred, at=(1, 7), domain=MICROSOFT, check=_unsupported)
def quantized_attention(
    x: Array,
    w: Centred,
    b: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    past: Array | None = None,
    *,
    n_outputs: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    heads = _Heads(num_heads, mask_filter_value, scale, unidirectional)
    projected = matmul_integer_to_float(x, w, x_scale, widened(w_scale), x_zero, bias=b)
    results = heads.self_attend(projected, (), mask, past, None, n_outputs > 1)
    return tuple(result.astype(b.dtype, copy=False) for result in results)


def _unpacked(q: Array, k: Array | None, v: Array | None) -> list[Array]:
    """Queries, keys and values, of which the last two or all three may share a tensor."""
    if k is not None and v is not None:
        return [q, k, v]
    packed, count = (q, 3) if k is None else (k, 2)
    check_shape("a packed input", packed, "batch", "length", "heads", count, "size")
    parts = [merge_heads(packed[:, :, :, part].swapaxes(1, 2)) for part in range(count)]
    return [q, *parts][-3:]


@register(
    "MultiHeadAttention",
    domain=MICROSOFT,
    check=only(without={8: "past_sequence_length", 9: "cache_indirection"}),
)
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    b: Array | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *_: None,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    """The result, all keys, all values, and the scores."""
    xp = namespace(query)
    q, k, v = map(widened, _unpacked(query, key, value))
    width = q.shape[-1]
    biases = [None] * 3 if b is None else xp.split(b, [width, 2 * width])
    # Keys and values that come split into heads are a cache, and have had their bias.
    k, v = (
        x if x.ndim == 4 else split_heads(with_bias(x, part), num_heads, "key or value")
        for x, part in zip((k, v), biases[1:])
    )
    q, past = split_heads(with_bias(q, biases[0]), num_heads, "query"), 0
    if past_key is not None and past_value is not None:
        check_shape("past_key", past_key, len(q), num_heads, "length", k.shape[3])
        past = past_key.shape[2]
        k = xp.concatenate([widened(past_key), k], 2)
        v = xp.concatenate([widened(past_value), v], 2)
    heads = _Heads(num_heads, mask_filter_value, scale, unidirectional)
    y, scores = heads.attend(q, k, v, mask, bias, past)
    return tuple(result.astype(query.dtype, copy=False) for result in (y, k, v, scores))
