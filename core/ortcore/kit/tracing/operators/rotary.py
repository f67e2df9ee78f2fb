"""RotaryEmbedding, of ONNX and of ONNX Runtime."""

import numpy as np

from ortcore.contract.errors import Declined
from ortcore.kit.operands import check_broadcasts, check_shape
from ortcore.kit.tracing.arguments import Angles
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.heads import merge_heads, positions, split_heads
from ortcore.kit.tracing.operators.table import FLOATS, MICROSOFT, plain_form, register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import View

_INT64 = np.dtype(np.int64)


def angles_for(
    trace: Trace,
    x: View,
    cos: Tensor,
    sin: Tensor,
    ids: Tensor | None,
    pairs: int,
    interleaved: int,
) -> Angles:
    """The checked operands that turn `pairs` pairs of each of the heads `x`."""
    check_same_type(x, cos, sin)
    check_shape("cos_cache", cos, "positions", "size / 2")
    check_shape("sin_cache", sin, *cos.shape)
    if not 0 <= pairs <= min(cos.shape[1], x.shape[3] // 2):
        raise Declined(f"angles of shape {cos.shape} cannot turn {pairs} pairs of {x.shape[3]}")
    rows = None
    if ids is not None:
        check_shape("position_ids", ids, "batch", x.shape[2])
        rows = trace.view(trace.converted(ids, _INT64)).broadcast_to((x.shape[0], x.shape[2]))
    return Angles(trace.packed(cos), trace.packed(sin), pairs, bool(interleaved), rows)


def counted_from(trace: Trace, first: Tensor, length: int) -> Tensor:
    """[1, length] positions, from the first element of `first` on."""
    start = trace.reshaped(first, first.size)[:1, ...]
    return trace.apply("{0} + W({1})", positions(trace, length).reshape(1, length), start)


def _rotated(trace: Trace, x: Tensor, heads: View, angles: Angles) -> Tensor:
    y = trace.rotate(heads, angles) if heads.size else heads
    return y if x.ndim == 4 else merge_heads(trace, y)


@register("RotaryEmbedding", since=23, types=FLOATS)
def rotary_embedding(
    trace: Trace,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = trace.view(x) if x.ndim == 4 else split_heads(trace, x, num_heads)
    batch, _, length, size = heads.shape
    pairs, odd = divmod(int(rotary_embedding_dim or size), 2)
    if odd or cos.shape[-1:] != (pairs,):
        raise Declined(f"angles of shape {cos.shape} do not fit heads of shape {heads.shape}")
    if ids is None:
        check_shape("cos_cache", cos, "batch", length, pairs)
        check_shape("sin_cache", sin, *cos.shape)
        check_broadcasts("cos_cache", cos, (batch, length, pairs))
        rows = cos.shape[0] * length
        ids = positions(trace, rows).reshape(cos.shape[0], length)
        cos, sin = trace.reshaped(cos, rows, pairs), trace.reshaped(sin, rows, pairs)
    return _rotated(trace, x, heads, angles_for(trace, heads, cos, sin, ids, pairs, interleaved))


@register(
    "RotaryEmbedding",
    domain=MICROSOFT,
    types=FLOATS,
    check=plain_form(is_packed_batching=0, scale=1.0),
)
def rotary_embedding_from_offset(
    trace: Trace,
    x: Tensor,
    ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """`ids` has each token's position, or only that of the first."""
    check_shape("cos_cache", cos, "positions", "size / 2")
    count = num_heads or x.shape[-1] // max(2 * cos.shape[1], 1)
    heads = trace.view(x) if x.ndim == 4 else split_heads(trace, x, count)
    if ids.ndim < 2 and ids.size == 1:
        ids = counted_from(trace, ids, heads.shape[2])
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    return _rotated(trace, x, heads, angles_for(trace, heads, cos, sin, ids, pairs, interleaved))
