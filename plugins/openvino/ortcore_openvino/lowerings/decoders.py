"""ONNX Runtime's operators for language models: rotary positions and grouped queries."""

from typing import Any

import onnx_ir as ir

from ortcore.plugin import Unsupported, attributes, dims, input_at
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import forbid
from ortcore_openvino.building.numbers import exact
from ortcore_openvino.building.tensor import Tensor, equal, maximum, minimum, op, where
from ortcore_openvino.lowerings.attention import LOWEST, attend, merge_heads, split_heads
from ortcore_openvino.lowerings.encoders import rows_of, usual_scale
from ortcore_openvino.table import FLOATS, MICROSOFT, all_of, lowers, only, ranks, without


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`cos` and `sin` are [batch, length, pairs], and say how much of each head turns."""
    pairs, size = cos.dims[2], heads.dims[3]
    if not pairs or not size or 2 * pairs > size:
        raise Unsupported("the caches' width does not fit the heads")
    cos, sin = shapes.unsqueeze(cos, 1), shapes.unsqueeze(sin, 1)
    if interleaved:
        first, second = (shapes.part(heads, 3, start, 2 * pairs, 2) for start in (0, 1))
    else:
        first, second = (shapes.part(heads, 3, start, start + pairs) for start in (0, pairs))
    parts = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        woven = shapes.concat([shapes.unsqueeze(part, 4) for part in parts], 4)
        parts = [shapes.reshape(woven, [0, 0, 0, 2 * pairs], zero_copies=True)]
    if 2 * pairs < size:
        parts.append(shapes.part(heads, 3, 2 * pairs))
    return shapes.concat(parts, 3)


def _check_widths(node: ir.Node) -> str | None:
    positions = (0, 2) if node.op_type == "RotaryEmbedding" else (0, 7)
    if any(None in (dims(input_at(node, at)) or ())[-1:] for at in positions):
        return "the size of a head is not fixed"
    return None


@lowers(
    "RotaryEmbedding",
    domain=MICROSOFT,
    types=FLOATS,
    check=all_of(ranks(3, 4), only(is_packed_batching=(0,), scale=(1.0,)), _check_widths),
)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    **_: Any,
) -> Tensor:
    count = num_heads or (x.dims[-1] or 0) // max(2 * (cos.dims[1] or 0), 1)
    heads = x if x.rank == 4 else split_heads(x, count)
    if positions.rank < 2:
        first = shapes.reshape(exact(positions), [])
        positions = shapes.unsqueeze(shapes.positions(heads, 2) + first, 0)
    pairs = (rotary_embedding_dim or heads.dims[3] or 0) // 2
    if (cos.dims[1] or 0) < pairs:
        raise Unsupported("the caches are too narrow")
    cos, sin = (shapes.part(rows_of(cache, positions), 2, 0, pairs) for cache in (cos, sin))
    result = _rotated(heads, cos, sin, interleaved)
    return result if x.rank == 4 else merge_heads(result)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, capacity: Tensor) -> Tensor:
    """A cache in which each row has its past up to its start, then `new`, then zeros."""
    blank = shapes.vector(shapes.shape_of(new, [0, 1]), 1, shapes.shape_of(new, [3]))
    zeros = shapes.broadcast(new.constant(0), blank)
    source = shapes.concat([*filter(None, [past]), new, zeros], 2)
    columns, length = shapes.count_to(capacity), shapes.size_of(new, 2)
    before = shapes.size_of(past, 2) if past else 0
    chosen = where(columns < starts, columns, minimum(columns - starts, length) + before)
    return op("Gather", source, chosen, 2, batch_dims=1)


def _check_grouped(node: ir.Node) -> str | None:
    given = attributes(node)
    if given.get("softcap") or given.get("smooth_softmax", 0) > 0:
        return "OpenVINO is not used for a capped or smoothed softmax"
    if 0 in (dims(input_at(node, 1)) or ()):
        return "it shares another layer's cache"
    return None


_CHECK_GROUPED = all_of(
    ranks(3, 3),
    _check_grouped,
    _check_widths,
    only(k_quant_type=("NONE",), v_quant_type=("NONE",), sliding_window_cache=(0,), causal=(1,)),
    without(inputs=tuple(range(9, 17)), outputs=(3,)),
)


@lowers("GroupQueryAttention", domain=MICROSOFT, types=FLOATS, check=_CHECK_GROUPED)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    scale: float = 0.0,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """A first prompt is padded on the right. Any later tokens are the last of their row."""
    if key and value:
        q = split_heads(query, num_heads)
        k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    else:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = shapes.split(packed, 1, [num_heads, kv_num_heads, kv_num_heads])
    length, total = shapes.size_of(q, 2), shapes.reshape(exact(total), [])
    ends = shapes.reshape(exact(last_positions), shapes.vector(shapes.shape_of(q, [0]), 1)) + 1
    before = shapes.size_of(past_key, 2) if past_key else total.constant(0)
    capacity = maximum(total, before)
    starts = where(equal(length, total), 0, ends - length)
    misplaced = (starts < 0) | (starts > before) | (starts + length > capacity)
    bad = misplaced | (ends < 1) | (ends > capacity) | (capacity > before + length)
    forbid(bad | ~equal(shapes.size_of(k, 2), length), "the lengths do not fit the cache")
    capacity = minimum(capacity, before + length)
    positions = starts + shapes.positions(q, 2)

    if do_rotary and cos and sin:
        turns = rows_of(cos, positions), rows_of(sin, positions)
        q, k = (_rotated(heads, *turns, rotary_interleaved) for heads in (q, k))
    k, v = _appended(past_key, k, starts, capacity), _appended(past_value, v, starts, capacity)

    # The queries that share keys become more rows of one head. Padding copies the last token.
    seen = shapes.concat([minimum(positions, ends - 1)] * (num_heads // kv_num_heads), 1)
    behind = shapes.unsqueeze(seen, 1, 3) - shapes.count_to(capacity)
    hidden = (behind < 0) | (behind >= local_window_size) if local_window_size > 0 else behind < 0
    size = q.dims[3] or 0
    rows = shapes.reshape(q, [0, kv_num_heads, -1, size], zero_copies=True)
    y = attend(rows, k, v, where(hidden, LOWEST, 0), scale=scale or usual_scale(q))
    return merge_heads(shapes.reshape(y, [0, num_heads, -1, size], zero_copies=True)), k, v
