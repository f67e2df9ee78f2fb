"""RotaryEmbedding, as ONNX and as ONNX Runtime define it."""

from typing import Any, NamedTuple

from ortcore.plugin import Unsupported
from ortcore_native.kernels.attention import rotary as kernels
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import MICROSOFT, lowers
from ortcore_native.lowering.tensors import Tensor, View
from ortcore_native.operators.attention.heads import (
    TYPES,
    as_int64,
    broadcast_to,
    check_floats,
    check_shape,
    dense,
    extremes,
    for_every_batch,
    merge_heads,
    multiples,
    new_heads,
    split_heads,
    strided,
)

_OUTSIDE = "a position is outside cos_cache"


class Positions(NamedTuple):
    """A token's position is its element of `given`, plus `step` for each token before it."""

    given: View
    step: Dim
    least: Dim
    greatest: Dim


def each_position(p: Program, ids: Tensor, batch: Dim, length: Dim) -> Positions:
    check_shape(p, "position_ids", ids, None, length)
    given = broadcast_to(p, "position_ids", as_int64(p, ids), (batch, length))
    return Positions(given, 0, *extremes(p, ids))


def counted_from(first: View, least: Dim, greatest: Dim, length: Dim) -> Positions:
    """`first` has each batch's first position."""
    given = first.restrided((*first.shape, 1), (*first.strides, 0))
    return Positions(given, 1, least, greatest + length - 1)


class Angles(NamedTuple):
    cos: View
    sin: View
    # The pairs that turn.
    half: Dim
    positions: Positions
    is_interleaved: bool

    def arguments(self) -> list[Any]:
        given, step, *_ = self.positions
        return [self.cos, self.sin, self.cos.shape[1], self.half, *strided(given), step]


def angles_at(
    p: Program,
    cos: Tensor,
    sin: Tensor,
    positions: Positions,
    interleaved: int,
    half: "Dim | None" = None,
) -> Angles:
    """By default, the tables' width says how much of each head turns."""
    check_floats(cos, sin)
    check_shape(p, "cos_cache", cos, None, None)
    check_shape(p, "sin_cache", sin, *cos.shape)
    half = cos.shape[1] if half is None else half
    p.require(sizes.less(half, cos.shape[1] + 1), "cos_cache is too narrow")
    p.require(sizes.less(-1, positions.least), _OUTSIDE)
    p.require(sizes.less(positions.greatest, cos.shape[0]), _OUTSIDE)
    return Angles(p.packed(cos), p.packed(sin), half, positions, bool(interleaved))


def write_heads(p: Program, x: View, target: View, starts: View, angles: Angles | None) -> None:
    """Copy `x` to `target` from each batch's start on, turning it by any `angles`."""
    batch, heads, length, size = x.shape
    if angles is not None:
        p.require(sizes.less(2 * angles.half, size + 1), "it turns more than a whole head")
    p.launch(
        kernels.rotate,
        strided(dense(p, x)),
        strided(target),
        [heads, length, size],
        strided(starts),
        angles and angles.arguments(),
        tasks=batch * length,
        work=x.size * 8,
        is_interleaved=angles is not None and angles.is_interleaved,
    )


def rotated(p: Program, x: View, angles: Angles) -> View:
    result = new_heads(p, x.shape, x)
    write_heads(p, x, result, for_every_batch(p, 0), angles)
    return result


def _half(p: Program, width: Dim) -> Dim:
    reason = "it cannot turn an odd or negative number of elements"
    p.same(width % 2, 0, reason)
    return p.natural(width // 2, reason)


@lowers("RotaryEmbedding", since=23, types=TYPES)
def rotary_embedding(
    p: Program,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = p.view(x) if x.rank == 4 else split_heads(p, "X", x, num_heads)
    batch, _, length, size = heads.shape
    half = _half(p, rotary_embedding_dim or size)
    if position_ids is not None:
        check_shape(p, "cos_cache", cos, None, half)
        positions = each_position(p, position_ids, batch, length)
    else:
        check_shape(p, "cos_cache", cos, None, length, half)
        check_shape(p, "sin_cache", sin, *cos.shape)
        count = cos.shape[0]
        cos, sin = (p.reshape(table, (count * length, half)) for table in (cos, sin))
        first = broadcast_to(p, "cos_cache", multiples(p, count, length), (batch,))
        positions = counted_from(first, 0, (count - 1) * length, length)
    y = rotated(p, heads, angles_at(p, cos, sin, positions, interleaved, half))
    return y if x.rank == 4 else merge_heads(p, y)


@lowers("RotaryEmbedding", domain=MICROSOFT, types=TYPES)
def rotary_embedding_from_offset(
    p: Program,
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """`position_ids` has each token's position, or only that of the first."""
    if is_packed_batching or scale != 1:
        raise Unsupported("is_packed_batching and scale are not supported")
    check_shape(p, "cos_cache", cos, None, None)
    count = num_heads or x.shape[x.axis(-1)] // (2 * cos.shape[1])
    heads = p.view(x) if x.rank == 4 else split_heads(p, "the input", x, count)
    batch, _, length, size = heads.shape
    if position_ids.rank < 2:
        (first,) = p.integers(p.reshape(position_ids, ()))
        positions = counted_from(for_every_batch(p, first), first, first, length)
    else:
        positions = each_position(p, position_ids, batch, length)
    half = p.natural((rotary_embedding_dim or size) // 2, "rotary_embedding_dim is negative")
    y = rotated(p, heads, angles_at(p, cos, sin, positions, interleaved, half))
    return y if x.rank == 4 else merge_heads(p, y)
