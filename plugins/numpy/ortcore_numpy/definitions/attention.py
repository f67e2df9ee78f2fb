"""Definitions of the attention operators."""

import onnx_ir as ir

from ortcore.plugin import TensorInfo
from ortcore_numpy.definitions.operands import (
    BYTES,
    FLOATS,
    INDICES,
    Dim,
    Dims,
    agreed,
    common_type,
    given,
    given_together,
    integer,
    integers,
    positive,
    shape_of,
    shaped,
    split,
    times,
    total,
)
from ortcore_numpy.table import defines

_HEADS, _GROUPS = ("num_heads",), ("num_heads", "kv_num_heads")


def _self_attention(node: ir.Node, mask: int, past: int) -> tuple[Dims, Dims]:
    """The shapes of the output and the cache, where inputs 0 to 2 are x, weights and bias."""
    heads = positive(node, "num_heads")
    batch, length, features = shaped(node, 0, None, None, None)
    sizes = integers(node, "qkv_hidden_sizes")
    if sizes and (len(sizes) != 3 or sizes[0] != sizes[1] or min(sizes) <= 0):
        raise ValueError("qkv_hidden_sizes must be three positive sizes, the first two equal")
    _, width = shaped(node, 1, features, sum(sizes) if sizes else None)
    shaped(node, 2, width)
    key_width, value_width = sizes[1:] if sizes else [split(width, 3)] * 2
    split(value_width, heads)
    head_size = split(key_width, heads)
    common_type(node, INDICES, mask)
    shape_of(node, mask, 1, 2, 3, 4)
    cached = shaped(node, past, 2, batch, heads, None, head_size)[3] if given(node, past) else 0
    if not integer(node, "past_present_share_buffer"):
        cached = total(cached, length)
    return (batch, length, value_width), (2, batch, heads, cached, head_size)


@defines("Attention", required=(0, 1), required_attributes=_HEADS, max_inputs=7)
def attention(node: ir.Node) -> list[TensorInfo]:
    dtype = common_type(node, FLOATS, 0, 1, 2, 4, 5)
    shape_of(node, 5, 4)
    return [(dtype, shape) for shape in _self_attention(node, mask=3, past=4)]


@defines("QAttention", required=(0, 1, 2, 3, 4), required_attributes=_HEADS, max_inputs=9)
def quantized_attention(node: ir.Node) -> list[TensorInfo]:
    common_type(node, BYTES, 0, 6)
    common_type(node, BYTES, 1, 7)
    dtype = common_type(node, FLOATS, 2, 3, 4, 8)
    return [(dtype, shape) for shape in _self_attention(node, mask=5, past=8)]


def _per_head(node: ir.Node, position: int, batch: Dim, heads: int) -> tuple[Dim, Dim]:
    """The length and head size of keys or values, whose heads may be split already."""
    shape = shape_of(node, position, 3, 4)
    if shape is None:
        return None, None
    if len(shape) == 4:
        _, _, length, size = shaped(node, position, batch, heads, None, None)
        return length, size
    _, length, width = shaped(node, position, batch, None, None)
    return length, split(width, heads)


@defines("MultiHeadAttention", required_attributes=_HEADS, max_inputs=10)
def multi_head_attention(node: ir.Node) -> list[TensorInfo]:
    dtype = common_type(node, FLOATS, 0, 1, 2, 3, 5, 6, 7)
    common_type(node, INDICES, 4)
    heads = positive(node, "num_heads")
    given_together(node, 6, 7)
    shape_of(node, 4, 1, 2, 3)
    shape_of(node, 5, 4)
    if given(node, 1):
        batch, length, width = shaped(node, 0, None, None, None)
        key_size = value_size = split(width, heads)
        if given(node, 2):
            new, size = _per_head(node, 1, batch, heads)
            key_size = agreed("the keys' head size", size, key_size)
            values, value_size = _per_head(node, 2, batch, heads)
            new = agreed("the number of values", values, new)
        else:
            new = shaped(node, 1, batch, None, heads, 2, key_size)[1]
    else:
        given_together(node, 1, 2)
        batch, length, _, _, key_size = shaped(node, 0, None, None, heads, 3, None)
        new, value_size = length, key_size
    shaped(node, 3, times(total(key_size, key_size, value_size), heads))
    cached = shaped(node, 6, batch, heads, None, key_size)[2] if given(node, 6) else 0
    shaped(node, 7, batch, heads, cached, value_size)
    shared = given(node, 8)
    cached = cached if shared else total(cached, new)
    return [
        (dtype, (batch, length, times(value_size, heads))),
        (dtype, (batch, heads, cached, key_size)),
        (dtype, (batch, heads, cached, value_size)),
        (dtype, (batch, heads, length, None if shared else cached)),
    ]


@defines("GroupQueryAttention", required=(0, 5, 6), required_attributes=_GROUPS, max_inputs=17)
def group_query_attention(node: ir.Node) -> list[TensorInfo]:
    dtype = common_type(node, FLOATS, 0, 1, 2, 7, 8, 10, 11)
    cache_type = common_type(node, tuple(ir.DataType), 3, 4) or dtype
    for position in (5, 6, 9):
        common_type(node, INDICES, position)
    heads, kv_heads = positive(node, "num_heads"), positive(node, "kv_num_heads")
    if heads % kv_heads:
        raise ValueError(f"num_heads {heads} is not a multiple of kv_num_heads {kv_heads}")
    for pair in ((1, 2), (3, 4), (7, 8)):
        given_together(node, *pair)
    if integer(node, "do_rotary") and not given(node, 7):
        raise ValueError("do_rotary needs the inputs cos_cache and sin_cache")
    batch, length, width = shaped(node, 0, None, None, None)
    size = split(width, heads if given(node, 1) else heads + 2 * kv_heads)
    shaped(node, 2, *shaped(node, 1, batch, None, times(size, kv_heads)))
    # A quantized cache may pack two values in a byte.
    stored = size if cache_type == dtype else None
    shaped(node, 4, *shaped(node, 3, batch, kv_heads, None, stored))
    shaped(node, 8, *shaped(node, 7, None, None))
    shape_of(node, 10, 4)
    shaped(node, 11, heads)
    cache = (cache_type, (batch, kv_heads, None, stored))
    output = (dtype, (batch, length, times(size, heads)))
    return [output, cache, cache, (dtype, (batch, heads, length, None))]


@defines("RotaryEmbedding", required=(0, 1, 2, 3), max_inputs=4)
def rotary_embedding(node: ir.Node) -> list[TensorInfo]:
    common_type(node, INDICES, 1)
    shape_of(node, 1, 0, 1, 2)
    shaped(node, 3, *shaped(node, 2, None, None))
    if integer(node, "rotary_embedding_dim") > 0:
        positive(node, "num_heads")
    return [(common_type(node, FLOATS, 0, 2, 3), shape_of(node, 0, 3, 4))]
