"""Definitions of the quantized operators."""

import math

import onnx_ir as ir

from ortcore.plugin import TensorInfo, Window, attributes, checked_axis, input_at, static_shape
from ortcore_numpy.definitions.dense import embedded_shape
from ortcore_numpy.definitions.operands import (
    BYTES,
    FLOATS,
    INDICES,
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
    split,
    times,
    total,
)
from ortcore_numpy.table import defines

_CODES = (*BYTES, ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.INT4, ir.DataType.UINT4)
_NBITS_SIZES = ("K", "N", "block_size")
_EMBEDDING_INPUTS = (0, 2, 3, 5, 6, 8, 9, 11, 12, 13, 14, 16, 17)


def _bits(node: ir.Node) -> int:
    bits = integer(node, "bits", 4)
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, not {bits}")
    return bits


def _block_size(node: ir.Node) -> int:
    size = integer(node, "block_size", 128)
    if size < 16 or size.bit_count() != 1:
        raise ValueError(f"block_size must be a power of two and at least 16, not {size}")
    return size


def _holds(node: ir.Node, position: int, count: int) -> None:
    """Exporters disagree on the ranks of packed operands, so only their sizes are checked."""
    shape = static_shape(input_at(node, position))
    if shape is not None:
        agreed(f"the size of input {position}", math.prod(shape), count)


@defines("MatMulNBits", required=(0, 1, 2), required_attributes=_NBITS_SIZES, max_inputs=6)
def matmul_nbits(node: ir.Node) -> list[TensorInfo]:
    inner, columns = positive(node, "K"), positive(node, "N")
    bits, block_size = _bits(node), _block_size(node)
    common_type(node, (ir.DataType.UINT8,), 1)
    if 0 not in (shape_of(node, 1) or ()):
        blocks = -(-inner // block_size)
        is_packed = common_type(node, (ir.DataType.UINT8, *FLOATS), 3) == ir.DataType.UINT8
        _holds(node, 1, columns * blocks * block_size * bits // 8)
        _holds(node, 2, columns * blocks)
        _holds(node, 3, columns * (-(-blocks * bits // 8) if is_packed else blocks))
    shaped(node, 5, columns)
    shape = matmul_shape(shape_of(node, 0), (inner, columns))
    return [(common_type(node, FLOATS, 0, 2, 5), shape)]


@defines("GatherBlockQuantized", required=(0, 1, 2), max_inputs=4)
def gather_block_quantized(node: ir.Node) -> list[TensorInfo]:
    dtype, stored = common_type(node, FLOATS, 2), common_type(node, tuple(ir.DataType), 0, 3)
    common_type(node, INDICES, 1)
    data, indices = shape_of(node, 0), shape_of(node, 1)
    if data is None or stored is None:
        return [(dtype, None)]
    axis = checked_axis(integer(node, "gather_axis", 0), len(data))
    blocked = checked_axis(integer(node, "quantize_axis", 1), len(data))
    if stored == ir.DataType.UINT8:
        if axis != 0:
            raise ValueError("gather_axis must be 0 for uint8 data")
        data = (*data[:-1], times(data[-1], 8 // _bits(node)))
    shape_of(node, 2, len(data))
    shape_of(node, 3, len(data))
    if stored.is_integer():
        block_size, length = _block_size(node), data[blocked]
        blocks = None if length is None else -(-length // block_size)
        shaped(node, 2, *data[:blocked], blocks, *data[blocked + 1 :])
    return [(dtype, None if indices is None else (*data[:axis], *indices, *data[axis + 1 :]))]


@defines("DynamicQuantizeMatMul", required=(0, 1, 2), max_inputs=5)
def dynamic_quantize_matmul(node: ir.Node) -> list[TensorInfo]:
    common_type(node, BYTES, 1, 3)
    shape = matmul_shape(shape_of(node, 0), shape_of(node, 1))
    return [(common_type(node, FLOATS, 0, 2, 4), shape)]


@defines("MatMulIntegerToFloat", required=(0, 1, 2, 3), max_inputs=7)
def matmul_integer_to_float(node: ir.Node) -> list[TensorInfo]:
    common_type(node, BYTES, 0, 4)
    common_type(node, BYTES, 1, 5)
    shape = matmul_shape(shape_of(node, 0), shape_of(node, 1))
    return [(common_type(node, FLOATS, 2, 3, 6), shape)]


@defines("QGemm", required=(0, 1, 2, 3, 4, 5), max_inputs=9)
def quantized_gemm(node: ir.Node) -> list[TensorInfo]:
    common_type(node, BYTES, 0, 2)
    common_type(node, BYTES, 3, 5)
    common_type(node, (ir.DataType.INT32,), 6)
    given_together(node, 7, 8)
    dtype = common_type(node, BYTES, 8) if given(node, 8) else ir.DataType.FLOAT
    return [(dtype, gemm_shape(node, 0, 3))]


@defines("DynamicQuantizeLSTM", required=(0, 1, 2, 8, 9, 10, 11), max_inputs=12)
def dynamic_quantize_lstm(node: ir.Node) -> list[TensorInfo]:
    dtype = common_type(node, FLOATS, 0, 3, 5, 6, 7, 8, 10)
    common_type(node, BYTES, 1, 9)
    common_type(node, BYTES, 2, 11)
    directions = 2 if attributes(node).get("direction") == "bidirectional" else 1
    steps, batch, features = shaped(node, 0, None, None, None)
    gates = shaped(node, 1, directions, features, times(integer(node, "hidden_size") or None, 4))[2]
    hidden = shaped(node, 2, directions, split(gates, 4), gates)[1]
    shaped(node, 3, directions, times(hidden, 8))
    shaped(node, 4, batch)
    shaped(node, 7, directions, times(hidden, 3))
    state = shaped(node, 6, *shaped(node, 5, directions, batch, hidden))
    return [(dtype, (steps, *state)), (dtype, state), (dtype, state)]


@defines("QEmbedLayerNormalization", required=_EMBEDDING_INPUTS, max_inputs=18)
def quantized_embed_layer_normalization(node: ir.Node) -> list[TensorInfo]:
    for table, zero_point in zip(range(2, 7), range(13, 18)):
        common_type(node, BYTES, table, zero_point)
    given_together(node, 4, 10, 15)
    shape = embedded_shape(node)
    return [(ir.DataType.FLOAT, shape), (ir.DataType.INT32, shape[:1])]


@defines("QuantizeLinear", required=(0, 1), max_inputs=3)
def quantize(node: ir.Node) -> list[TensorInfo]:
    common_type(node, FLOATS, 0, 1)
    shape_of(node, 1, 0, 1)
    dtype = common_type(node, _CODES, 2) if given(node, 2) else ir.DataType.UINT8
    return [(dtype, shape_of(node, 0))]


@defines("DequantizeLinear", required=(0, 1), max_inputs=3)
def dequantize(node: ir.Node) -> list[TensorInfo]:
    common_type(node, (*_CODES, ir.DataType.INT32), 0, 2)
    shape_of(node, 1, 0, 1)
    return [(common_type(node, FLOATS, 1), shape_of(node, 0))]


def _scalars(node: ir.Node, *positions: int) -> None:
    for position in positions:
        _holds(node, position, 1)


@defines("QLinearAdd", "QLinearMul", required=(0, 1, 3, 4, 6), max_inputs=8)
def qlinear_binary(node: ir.Node) -> list[TensorInfo]:
    _scalars(node, 1, 2, 4, 5, 6, 7)
    shape = broadcast(shape_of(node, 0), shape_of(node, 3))
    return [(common_type(node, BYTES, 0, 2, 3, 5, 7), shape)]


@defines("QLinearSoftmax", required=(0, 1, 3), required_attributes=("opset",), max_inputs=5)
@defines("QLinearSigmoid", "QLinearLeakyRelu", required=(0, 1, 3), max_inputs=5)
def qlinear_unary(node: ir.Node) -> list[TensorInfo]:
    _scalars(node, 1, 2, 3, 4)
    return [(common_type(node, BYTES, 0, 2, 4), shape_of(node, 0))]


@defines("QLinearGlobalAveragePool", required=(0, 1, 2, 3, 4), max_inputs=5)
def qlinear_global_average_pool(node: ir.Node) -> list[TensorInfo]:
    [(dtype, shape)] = qlinear_unary(node)
    if shape is None:
        return [(dtype, None)]
    if len(shape) < 3:
        raise ValueError(f"input 0 must have rank 3 or more, not {len(shape)}")
    kept = (0, len(shape) - 1 if integer(node, "channels_last") else 1)
    return [(dtype, [size if axis in kept else 1 for axis, size in enumerate(shape)])]


@defines(
    "QLinearAveragePool", required=(0, 1, 3), required_attributes=("kernel_shape",), max_inputs=5
)
def qlinear_average_pool(node: ir.Node) -> list[TensorInfo]:
    [(dtype, _)], kernel = qlinear_unary(node), integers(node, "kernel_shape")
    shape = list(shaped(node, 0, None, None, *[None] * len(kernel)))
    first = 1 if integer(node, "channels_last") else 2
    spatial = slice(first, first + len(kernel))
    mode = attributes(node).get("auto_pad", "NOTSET")
    window = Window.of(
        shape[spatial], kernel, mode, integers(node, "pads"), integers(node, "strides")
    )
    known = [size for size in shape[spatial] if size is not None]
    if len(known) == len(kernel):
        shape[spatial] = window.over(known, integer(node, "ceil_mode")).output
    else:
        shape[spatial] = [None] * len(kernel)
    return [(dtype, shape)]


@defines("QLinearWhere", required=tuple(range(9)), max_inputs=9)
def qlinear_where(node: ir.Node) -> list[TensorInfo]:
    _scalars(node, 2, 3, 5, 6, 7, 8)
    common_type(node, (ir.DataType.BOOL,), 0)
    shape = broadcast(shape_of(node, 0), broadcast(shape_of(node, 1), shape_of(node, 4)))
    return [(common_type(node, BYTES, 1, 3, 4, 6, 8), shape)]


@defines("QLinearConcat", required=(0, 1, 2, 3, 4), required_attributes=("axis",))
def qlinear_concat(node: ir.Node) -> list[TensorInfo]:
    count = len(node.inputs)
    if count % 3 != 2 or None in node.inputs:
        raise ValueError("each tensor must be followed by its scale and zero point")
    tensors = range(2, count, 3)
    _scalars(node, *(position for position in range(count) if position not in tensors))
    dtype = common_type(node, BYTES, 1, *tensors, *range(4, count, 3))
    first = shape_of(node, 2)
    if first is None:
        return [(dtype, None)]
    axis = checked_axis(integer(node, "axis", 0), len(first))
    before, after = first[:axis], first[axis + 1 :]
    length = total(*(shaped(node, position, *before, None, *after)[axis] for position in tensors))
    return [(dtype, (*before, length, *after))]
