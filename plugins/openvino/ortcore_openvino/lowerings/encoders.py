"""What ONNX Runtime's transformer optimizer makes of encoders: embeddings and attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Unsupported, dims, input_at
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import forbid, require
from ortcore_openvino.building.numbers import OUT_OF_RANGE, exact, whole
from ortcore_openvino.building.tensor import FLOAT, INT, Tensor, equal, where
from ortcore_openvino.lowerings.attention import LOWEST, attend, merge_heads, split_heads
from ortcore_openvino.lowerings.matmul import matmul
from ortcore_openvino.lowerings.normalization import scale_and_shift, standardize
from ortcore_openvino.lowerings.quantization import dequantize
from ortcore_openvino.lowerings.quantized_operators import matmul_integer_to_float
from ortcore_openvino.lowerings.reductions import reduce
from ortcore_openvino.table import (
    FLOATS,
    FUSED,
    MICROSOFT,
    all_of,
    is_output_read,
    lowers,
    only,
    ranks,
    without,
)


def rows_of(table: Tensor, indices: Tensor) -> Tensor:
    """A look-up in which an index may not count from the end."""
    indices = indices.to(INT)
    if table.dims[0] is None:
        forbid((indices < 0) | (indices >= shapes.size_of(table, 0)), OUT_OF_RANGE)
    else:
        require(indices, (0, table.dims[0] - 1), OUT_OF_RANGE)
    return shapes.take(table, indices)


def _embedded(ids: Tensor, indices: Sequence[Tensor | None], tables: Sequence[Any]) -> list[Tensor]:
    """The rows of the word, position and, if there is one, segment table."""
    places, segments = indices
    pairs = zip((ids, places or shapes.positions(ids, 1), segments), tables)
    return [rows_of(table, chosen) for chosen, table in pairs if chosen and table]


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return shapes.broadcast(ids.constant(0, INT), shapes.shape_of(ids, [0]))
    return whole(reduce("Sum", equal(mask, 1).to(FLOAT), [1], keep=False))


@lowers("EmbedLayerNormalization", domain=MICROSOFT, types={2: FLOATS}, check=ranks(2, 2))
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    first, *rest = _embedded(ids, (position_ids, segment_ids), (words, positions, segments))
    total = sum(rest, first)
    result = scale_and_shift(standardize(total, axis=-1, epsilon=epsilon), gamma, beta)
    return result, _lengths(ids, mask), total


@lowers("QEmbedLayerNormalization", domain=MICROSOFT, check=ranks(2, 2))
def quantized_embed_layer_normalization(
    ids: Tensor, segment_ids: Tensor | None, *operands: Any, epsilon: float = 1e-12
) -> tuple[Tensor, Tensor]:
    """Three tables, gamma, beta and the mask, then the first five's scales and zero points."""
    mask, scales, zeros = operands[5], operands[6:11], operands[11:]
    rows = _embedded(ids, (None, segment_ids), operands[:3])
    first, *rest = map(dequantize, rows, scales, zeros)
    gamma, beta = map(dequantize, operands[3:5], scales[3:], zeros[3:])
    result = scale_and_shift(standardize(sum(rest, first), axis=-1, epsilon=epsilon), gamma, beta)
    return result, _lengths(ids, mask)


@dataclass(frozen=True)
class _Heads:
    """The attributes that the attention operators share."""

    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: int = 0
    qkv_hidden_sizes: Sequence[int] = ()
    do_rotary: int = 0
    rotary_embedding_dim: int = 0
    past_present_share_buffer: int = 0

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, past: Any
    ) -> Tensor:
        if mask:
            penalty = where(_counted(exact(mask), q, k), 0, self.mask_filter_value)
            bias = bias + penalty if bias else penalty
        if self.unidirectional:
            ahead = shapes.positions(k, 2) > shapes.unsqueeze(shapes.positions(q, 2), 1) + past
            future = ahead & (shapes.size_of(q, 2) > 1)
            bias = where(future, LOWEST, bias or 0)
        return merge_heads(attend(q, k, v, bias, scale=self.scale or usual_scale(q)))


def _check_heads(node: ir.Node) -> str | None:
    if unknown := node.attributes.keys() - {field.name for field in fields(_Heads)}:
        return f"OpenVINO is not used for {node.op_type} with {min(unknown)!r}"
    return None if node.attributes.get_int("num_heads", 0) > 0 else "`num_heads` is not positive"


def usual_scale(q: Tensor) -> float:
    if not q.dims[3]:
        raise Unsupported("the size of a head is not fixed")
    return 1 / math.sqrt(q.dims[3])


def _counted(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Which keys count, from a mask of ones, or from each row's end and perhaps its start."""
    if mask.rank > 1:
        return shapes.unsqueeze(mask, *range(1, 5 - mask.rank)) > 0
    batch, places = shapes.shape_of(q, [0]), shapes.positions(k, 2)
    bounds = shapes.concat([mask, shapes.broadcast(mask.constant(0), batch)], 0)
    length = shapes.shape_of(mask)
    forbid(~(equal(length, batch) | equal(length, batch * 2)), "the mask's size is wrong")
    ends, starts = (
        shapes.reshape(shapes.part(bounds, 0, batch * n, batch * (n + 1)), [-1, 1, 1, 1])
        for n in (0, 1)
    )
    return (places < ends) & (places >= starts)


@lowers("SelfAttention", domain=FUSED)
def self_attention(
    projected: Tensor,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    node: ir.Node,
    **given: Any,
) -> tuple[Tensor, ...]:
    """`projected` has the queries, keys and values side by side."""
    heads = _Heads(**given)
    if not projected.dims[2]:
        raise Unsupported("the shape of its weights is not fixed")
    widths = heads.qkv_hidden_sizes or [projected.dims[2] // 3] * 3
    q, k, v = (split_heads(x, heads.num_heads) for x in shapes.split(projected, 2, widths))
    if past:
        k, v = (shapes.concat([shapes.take(past, n), new], 2) for n, new in enumerate((k, v)))
    y = heads.attend(q, k, v, mask, bias, shapes.size_of(past, 3) if past else 0)
    if not is_output_read(node, 1):
        return (y,)
    return y, shapes.concat([shapes.unsqueeze(k, 0), shapes.unsqueeze(v, 0)], 0)


def _check_weights(node: ir.Node) -> str | None:
    return "the shape of its weights is not fixed" if None in (dims(node.inputs[1]) or ()) else None


_PLAIN = all_of(
    ranks(3, 3), only(do_rotary=(0,), past_present_share_buffer=(0,)), _check_weights, _check_heads
)


@lowers("Attention", domain=MICROSOFT, types=FLOATS, check=all_of(_PLAIN, ranks(1, 3, position=3)))
def attention(
    x: Tensor, w: Tensor, b: Tensor | None = None, *rest: Any, node: ir.Node, **given: Any
) -> tuple[Tensor, ...]:
    return self_attention(scale_and_shift(matmul(x, w), None, b), *rest[:3], node=node, **given)


@lowers("QAttention", domain=MICROSOFT, check=all_of(_PLAIN, ranks(1, 3, position=5)))
def quantized_attention(*operands: Any, node: ir.Node, **given: Any) -> tuple[Tensor, ...]:
    x, w, b, x_scale, w_scale = operands[:5]
    mask, x_zero, w_zero, past = [*operands[5:], *[None] * 4][:4]
    projected = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero, w_zero, b)
    return self_attention(projected, mask, past, node=node, **given)


def _check_separate(node: ir.Node) -> str | None:
    if input_at(node, 1) is None or input_at(node, 2) is None:
        return "OpenVINO is not used for packed keys and values"
    return "its width is not fixed" if None in (dims(node.inputs[0]) or ())[2:] else None


@lowers(
    "MultiHeadAttention",
    domain=MICROSOFT,
    types=FLOATS,
    check=all_of(
        _check_separate, _check_heads, ranks(1, 3, position=4), without(inputs=(8, 9), outputs=(3,))
    ),
)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    heads, width = _Heads(**given), query.dims[2] or 0
    biases: Sequence[Tensor | None] = shapes.split(b, 0, [width, width, -1]) if b else [None] * 3
    # Keys and values that come split into heads are a cache, and have had their bias.
    q, k, v = (
        x if x.rank == 4 else split_heads(scale_and_shift(x, None, part), heads.num_heads)
        for x, part in zip((query, key, value), biases)
    )
    past: Tensor | int = 0
    if past_key and past_value:
        k, v = shapes.concat([past_key, k], 2), shapes.concat([past_value, v], 2)
        past = shapes.size_of(past_key, 2)
    return heads.attend(q, k, v, mask, bias, past), k, v
