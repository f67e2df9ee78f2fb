"""MultiHeadAttention and Attention, as ONNX Runtime's transformer optimizer fuses them."""

from collections.abc import Sequence
from typing import NamedTuple

from ortcore.plugin import Unsupported
from ortcore_native.language import F32, Value, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import CACHES, FLOAT32, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Known, Tensor, View
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.operators.attention.caches import AXIS, Cache, both_concatenated
from ortcore_native.operators.attention.heads import (
    TYPES,
    as_int64,
    broadcast_to,
    check_shape,
    for_every_batch,
    merge_heads,
    multiples,
    split_heads,
)
from ortcore_native.operators.attention.launch import Band, attend, grouped
from ortcore_native.operators.attention.scores import biased, scaled_products
from ortcore_native.operators.integer_matmul import matmul_integer_to_float
from ortcore_native.operators.matmul import lower_matmul
from ortcore_native.operators.movement import concat
from ortcore_native.operators.quantization import BYTES

_MASKED = -10000.0
_NOT_THREE = "the weights are not three projections side by side"
CACHES[MICROSOFT, "MultiHeadAttention"] = lambda _: [(6, 1, AXIS), (7, 2, AXIS)]


def _unless_kept(penalty: Value, mask: Value) -> Value:
    return where(mask > 0, 0, penalty)


def _unless_between(penalty: Value, key: Value, start: Value, end: Value) -> Value:
    return where((key >= start) & (key < end), 0, penalty)


def _penalties(p: Program, mask: Tensor, scores: Tensor, amount: float) -> Tensor:
    """From a mask of ones, or from each batch's end and perhaps its start."""
    (batch, _, queries, keys), penalty = scores.shape, Constant.of(amount, F32)
    if mask.rank == 1:
        has_starts = sizes.equal(mask.size, 2 * batch)
        fits = sizes.either(has_starts, sizes.equal(mask.size, batch))
        p.require(fits, "a mask of rank 1 needs one or two entries for each batch")
        bounds = as_int64(p, mask)
        (step,), shape = bounds.strides, (batch, 1, 1, 1)
        ends = bounds.restrided(shape, (step, 0, 0, 0))
        later = bounds.restrided(shape, (step, 0, 0, 0), has_starts * batch * step)
        starts = p.map(multiply, later, Known.of(has_starts, bounds.dtype))
        return p.map(_unless_between, penalty, multiples(p, keys), starts, ends)
    if mask.rank == 2:
        rows = broadcast_to(p, "the mask", mask, (batch, keys))
        return p.map(_unless_kept, penalty, p.reshape(rows, (batch, 1, 1, keys)))
    if mask.rank != 3:
        raise Unsupported(f"its mask has rank {mask.rank}", "shape")
    check_shape(p, "the mask", mask, batch, queries, keys)
    return p.map(_unless_kept, penalty, p.reshape(mask, (batch, 1, queries, keys)))


class _Form(NamedTuple):
    """The attributes that the operators share."""

    mask_filter_value: float
    scale: float
    unidirectional: int

    def attend(
        self,
        p: Program,
        heads: Sequence[View],
        mask: Tensor | None,
        bias: Tensor | None,
        past: Dim,
        caches: Sequence[Cache] = (),
    ) -> Tensor:
        q, k, v = grouped(p, *heads)
        p.same(q.shape[1], k.shape[1], "the key does not have num_heads heads")
        scores = biased(p, scaled_products(p, q, k, self.scale or None), "attention_bias", bias)
        if mask is not None:
            scores = biased(
                p, scores, "the mask", _penalties(p, mask, scores, self.mask_filter_value)
            )
        band = None
        if self.unidirectional or caches:
            starts, ends = for_every_batch(p, past), for_every_batch(p, k.shape[AXIS])
            # A lone query sees every key.
            reach = sizes.equal(q.shape[AXIS], 1) * k.shape[AXIS]
            band = Band(starts, ends, right=reach if self.unidirectional else -1)
        return merge_heads(p, attend(p, q, k, v, scores, band=band, caches=caches))

    def self_attend(
        self,
        p: Program,
        heads: Sequence[View],
        mask: Tensor | None,
        bias: Tensor | None,
        past: Tensor | None,
        *,
        has_present: bool,
    ) -> tuple[Tensor, ...]:
        """The cache has the keys and the values, stacked."""
        (q, k, v), present = heads, []
        if past is not None or has_present:
            new = concat(p, *(p.reshape(part, (1, *part.shape)) for part in (k, v)), axis=0)
            present = [p.view(new if past is None else concat(p, past, new, axis=1 + AXIS))]
            k, v = (present[0].sliced(0, n, 1).transposed((1, 2, 3, 4)) for n in (0, 1))
        return self.attend(p, (q, k, v), mask, bias, k.shape[AXIS] - q.shape[AXIS]), *present


def _with_bias(p: Program, x: Tensor, bias: Tensor | None, start: Dim) -> Tensor:
    """`x` plus its own part of `bias`."""
    if bias is None:
        return x
    check_shape(p, "the bias", bias, None)
    width = x.shape[x.axis(-1)]
    p.require(sizes.less(start + width, bias.size + 1), "the bias is too short")
    return p.map(add, x, p.view(bias).sliced(0, start, width))


def _check_projection(p: Program, x: Tensor, weights: Tensor, is_unusual: int) -> None:
    if is_unusual:
        raise Unsupported("do_rotary and past_present_share_buffer are not supported")
    check_shape(p, "the input", x, None, None, None)
    check_shape(p, "the weights", weights, None, None)


@lowers("Attention", domain=MICROSOFT, types=TYPES)
def attention(
    p: Program,
    x: Tensor,
    weights: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    shared_buffer_length: Tensor | None = None,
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
) -> tuple[Tensor, ...]:
    _check_projection(p, x, weights, do_rotary or past_present_share_buffer)
    total = weights.shape[1]
    given: Sequence[Dim] = qkv_hidden_sizes
    widths = [p.natural(n, "a hidden size is negative") for n in given or (total // 3,) * 3]
    p.same(sum(widths), total, _NOT_THREE)
    if b is not None:
        check_shape(p, "the bias", b, total)
    projected = p.view(_with_bias(p, lower_matmul(p, x, weights), b, 0))
    form = _Form(mask_filter_value, scale, unidirectional)
    heads = _heads_of(p, projected, widths, num_heads)
    return form.self_attend(p, heads, mask, bias, past, has_present=n_outputs > 1)


def _heads_of(p: Program, projected: View, widths: Sequence[Dim], count: int) -> list[View]:
    parts = [projected.sliced(2, sum(widths[:n]), width) for n, width in enumerate(widths)]
    return [split_heads(p, "a projection", part, count) for part in parts]


@lowers(
    "QAttention", domain=MICROSOFT, types={0: BYTES, 1: BYTES, 2: FLOAT32, 3: FLOAT32, 4: FLOAT32}
)
def quantized_attention(
    p: Program,
    x: Tensor,
    weights: Tensor,
    b: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    n_outputs: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    """Only its projections are quantized."""
    _check_projection(p, x, weights, do_rotary or past_present_share_buffer)
    width = weights.shape[1] // 3
    p.same(3 * width, weights.shape[1], _NOT_THREE)
    projected = p.view(matmul_integer_to_float(p, x, weights, x_scale, w_scale, x_zero, w_zero, b))
    form = _Form(mask_filter_value, scale, unidirectional)
    heads = _heads_of(p, projected, [width] * 3, num_heads)
    return form.self_attend(p, heads, mask, None, past, has_present=n_outputs > 1)


def _unpacked(p: Program, packed: Tensor, heads: int, count: int) -> list[Tensor]:
    check_shape(p, "a packed input", packed, None, None, heads, count, None)
    (batch, length, *_, size), view = packed.shape, p.view(packed)
    return [p.reshape(view.sliced(3, n, 1), (batch, length, heads * size)) for n in range(count)]


@lowers("MultiHeadAttention", domain=MICROSOFT, types=TYPES)
def multi_head_attention(
    p: Program,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *others: Tensor | None,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    """The result, all keys and all values."""
    if any(others):
        raise Unsupported("past_sequence_length and cache_indirection are not supported")
    if key is None:
        query, key, value = _unpacked(p, query, num_heads, 3)
    elif value is None:
        key, value = _unpacked(p, key, num_heads, 2)
    width = query.shape[query.axis(-1)]
    q = split_heads(p, "the query", _with_bias(p, query, b, 0), num_heads)
    # Keys and values that come split into heads are a cache, and have had their bias.
    k, v = (
        p.view(x) if x.rank == 4 else split_heads(p, name, _with_bias(p, x, b, start), num_heads)
        for name, x, start in (("the key", key, width), ("the value", value, 2 * width))
    )
    caches = both_concatenated(p, past_key, past_value, k, v)
    past = caches[0].last_start if caches else 0
    k, v = [cache.present for cache in caches] or (k, v)
    form = _Form(mask_filter_value, scale, unidirectional)
    return form.attend(p, (q, k, v), mask, bias, past, caches), k, v
