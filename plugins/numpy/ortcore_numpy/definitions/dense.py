"""Definitions of the fused floating-point operators, and of those for text."""

import sys

import onnx_ir as ir

from ortcore.plugin import TensorInfo, Window, attributes, checked_axis, fused_matmul_order
from ortcore_numpy.definitions.operands import (
    FLOATS,
    INDICES,
    Dim,
    Dims,
    agreed,
    broadcast,
    common_type,
    gemm_shape,
    given,
    given_together,
    integer,
    integers,
    matmul_shape,
    positive,
    shape_of,
    shaped,
    times,
)
from ortcore_numpy.table import defines


@defines("Gelu", "QuickGelu", max_inputs=1)
@defines("FastGelu", max_inputs=2)
@defines("BiasGelu", required=(0, 1), max_inputs=2)
def biased_activation(node: ir.Node) -> list[TensorInfo]:
    shape = shape_of(node, 0)
    shaped(node, 1, shape[-1] if shape else None)
    return [(common_type(node, FLOATS, 0, 1), shape)]


def _transposed(node: ir.Node, position: int, operand: str) -> Dims | None:
    shape = shape_of(node, position)
    if shape is None:
        return None
    flags = integer(node, f"trans{operand}"), integer(node, f"transBatch{operand}")
    return tuple(shape[axis] for axis in fused_matmul_order(len(shape), *flags))


@defines("FusedMatMul", required=(0, 1), max_inputs=2)
def fused_matmul(node: ir.Node) -> list[TensorInfo]:
    shape = matmul_shape(_transposed(node, 0, "A"), _transposed(node, 1, "B"))
    return [(common_type(node, FLOATS, 0, 1), shape)]


@defines("FusedGemm", required=(0, 1), max_inputs=3)
def fused_gemm(node: ir.Node) -> list[TensorInfo]:
    shape = gemm_shape(node, 0, 1)
    broadcast(shape, shape_of(node, 2, 0, 1, 2))
    return [(common_type(node, FLOATS, 0, 1, 2), shape)]


def _convolved(node: ir.Node, sizes: Dims, kernel: Dims) -> list[Dim]:
    geometry = {name: integers(node, name) for name in ("pads", "strides", "dilations")}
    auto_pad = attributes(node).get("auto_pad", "NOTSET")
    # An axis of unknown size is worked out for an image that any window fits.
    image = [sys.maxsize if size is None else size for size in sizes]
    taps = [1 if size is None else size for size in kernel]
    counts = Window.of(image, taps, auto_pad, **geometry).over(image).output
    return [None if None in pair else count for count, *pair in zip(counts, sizes, kernel)]


@defines("FusedConv", required=(0, 1), max_inputs=4)
def fused_conv(node: ir.Node) -> list[TensorInfo]:
    dtype = common_type(node, FLOATS, 0, 1, 2, 3)
    weights = shape_of(node, 1, 3, 4, 5)
    if weights is None:
        return [(dtype, None)]
    filters, channels, kernel = weights[0], weights[1], weights[2:]
    channels = times(channels, positive(node, "group", 1))
    x = shaped(node, 0, None, channels, *[None] * len(kernel))
    shaped(node, 2, filters)
    return [(dtype, shaped(node, 3, x[0], filters, *_convolved(node, x[2:], kernel)))]


def _statistic(shape: Dims | None, axis: int, dtype: ir.DataType = ir.DataType.FLOAT) -> TensorInfo:
    reduced = None if shape is None else (*shape[:axis], *[1] * len(shape[axis:]))
    return dtype, reduced


@defines("SimplifiedLayerNormalization", domain="", required=(0, 1), max_inputs=2)
# For models below opset 17, where the standard's definition begins.
@defines("LayerNormalization", domain="", required=(0, 1), max_inputs=3)
def layer_normalization(node: ir.Node) -> list[TensorInfo]:
    shape = shape_of(node, 0)
    axis = 0 if shape is None else checked_axis(integer(node, "axis", -1), len(shape))
    statistic = _statistic(shape, axis, ir.DataType(integer(node, "stash_type", 1)))
    if node.op_type == "LayerNormalization":
        return [(common_type(node, FLOATS, 0, 1, 2), shape), statistic, statistic]
    return [(common_type(node, FLOATS, 1), shape), statistic]


@defines("SkipLayerNormalization", required=(0, 1, 2), max_inputs=5)
@defines("SkipSimplifiedLayerNormalization", required=(0, 1, 2), max_inputs=4)
def skip_layer_normalization(node: ir.Node) -> list[TensorInfo]:
    dtype = common_type(node, FLOATS, 0, 1, 2, 3, 4)
    shape, skip = shape_of(node, 0, 2, 3), shape_of(node, 1, 2, 3)
    hidden = agreed("the skip's width", skip[-1] if skip else None, shape[-1] if shape else None)
    broadcast(shape, skip)
    for position in (2, 3, 4):
        shaped(node, position, hidden)
    return [(dtype, shape), _statistic(shape, -1), _statistic(shape, -1), (dtype, shape)]


def embedded_shape(node: ir.Node) -> Dims:
    """The output's shape, from the first eight inputs of [Q]EmbedLayerNormalization."""
    for position in (0, 1, 7):
        common_type(node, INDICES, position)
    given_together(node, 1, 4)
    batch, length = shaped(node, 0, None, None)
    shaped(node, 1, batch, length)
    shaped(node, 7, batch, length)
    _, hidden = shaped(node, 2, None, None)
    shaped(node, 3, None, hidden)
    shaped(node, 4, None, hidden)
    shaped(node, 5, hidden)
    shaped(node, 6, hidden)
    return batch, length, hidden


@defines("EmbedLayerNormalization", required=(0, 2, 3, 5, 6), max_inputs=9)
def embed_layer_normalization(node: ir.Node) -> list[TensorInfo]:
    dtype, shape = common_type(node, FLOATS, 2, 3, 4, 5, 6), embedded_shape(node)
    if given(node, 8):
        common_type(node, INDICES, 8)
        shaped(node, 8, None, shape[1])
    return [(dtype, shape), (ir.DataType.INT32, shape[:1]), (dtype, shape)]


@defines("Tokenizer", required_attributes=("mark", "mincharnum", "pad_value"), max_inputs=1)
def tokenizer(node: ir.Node) -> list[TensorInfo]:
    if ("separators" in node.attributes) == ("tokenexp" in node.attributes):
        raise ValueError("exactly one of separators and tokenexp must be set")
    positive(node, "mincharnum")
    common_type(node, (ir.DataType.STRING,), 0)
    shape = shape_of(node, 0, 1, 2)
    return [(ir.DataType.STRING, shape and (*shape, None))]


@defines("MurmurHash3", max_inputs=1)
def murmur_hash_3(node: ir.Node) -> list[TensorInfo]:
    kind = ir.DataType
    common_type(node, (*INDICES, kind.UINT32, kind.UINT64, kind.FLOAT, kind.DOUBLE, kind.STRING), 0)
    integer(node, "seed")
    return [(kind.UINT32 if integer(node, "positive", 1) == 1 else kind.INT32, shape_of(node, 0))]


@defines("CDist", max_inputs=2)
def distances(node: ir.Node) -> list[TensorInfo]:
    if node.attributes.get_string("metric", "euclidean") not in ("euclidean", "sqeuclidean"):
        raise ValueError("metric must be euclidean or sqeuclidean")
    dtype = common_type(node, (ir.DataType.FLOAT, ir.DataType.DOUBLE), 0, 1)
    a, b = (shape_of(node, position, 2) or (None, None) for position in (0, 1))
    return [(dtype, (a[0], b[0]))]
