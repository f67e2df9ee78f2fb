"""DequantizeLinear of constants, which must not be computed in full on every call."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Array,
    add_constant,
    attributes,
    constant,
    element_type,
    input_at,
    static_shape,
)
from ortcore_native.language import F32, I8, U8
from ortcore_native.lowering.table import MICROSOFT
from ortcore_native.rewrites.codes import dequantization
from ortcore_native.rewrites.editing import replace_with

# The first with blocks.
_DEQUANTIZE_VERSION = 21
_PACKABLE = ("int4", "uint4", "int8", "uint8")


class _Quantized(NamedTuple):
    """A matrix. Its scales and zero points have two axes, of size 1 where they do not vary."""

    value: ir.Value
    codes: Array
    scales: Array
    zeros: Array | None
    # Along each axis, how many codes share a scale.
    blocks: tuple[int, ...]


def _quantized(node: ir.Node, position: int, *op_types: str) -> _Quantized | None:
    """The operand of one of these operators, if it dequantizes a constant matrix."""
    value = input_at(node, position) if node.op_type in op_types and not node.domain else None
    maker = None if value is None else value.producer()
    if value is None or maker is None or maker.op_type != "DequantizeLinear":
        return None
    codes, scales, zeros = (constant(input_at(maker, n)) for n in range(3))
    if maker.domain not in ("", MICROSOFT) or (zeros is None and input_at(maker, 2) is not None):
        return None
    if codes is None or scales is None or codes.ndim != 2 or not codes.size:
        return None
    if zeros is not None and zeros.size != scales.size:
        return None
    # Claiming the node has checked its axis and its shapes.
    given, blocks = attributes(maker), list(codes.shape)
    if scales.shape not in ((), (1,)):
        if given.get("block_size"):
            blocks = [1, 1]
        axis = given.get("axis", 1)
        blocks[axis] = min(given.get("block_size") or 1, codes.shape[axis])
    shape = [-(-size // block) for size, block in zip(codes.shape, blocks)]
    zeros = None if zeros is None else zeros.reshape(shape)
    return _Quantized(value, codes, scales.reshape(shape), zeros, tuple(blocks))


def _constants(node: ir.Node, *arrays: Array | None) -> list[ir.Value | None]:
    assert node.graph is not None
    return [None if array is None else add_constant(node.graph, array) for array in arrays]


def multiply_by_codes(node: ir.Node) -> bool:
    """MatMul, or a Gemm that only adds a row, on weights with blocks along the inner axis."""
    matrix, given = _quantized(node, 1, "MatMul", "Gemm"), attributes(node)
    if (
        matrix is None
        or element_type(matrix.value) != F32
        or matrix.codes.dtype.name not in _PACKABLE
    ):
        return False
    arrays = [matrix.codes, matrix.scales, matrix.zeros]
    inner_axis = int(bool(given.get("transB")))
    inner, columns = matrix.codes.shape[inner_axis], matrix.codes.shape[1 - inner_axis]
    bias = input_at(node, 2)
    is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
    if not is_plain or (bias is not None and static_shape(bias) != (columns,)):
        return False
    block = matrix.blocks[inner_axis]
    block = max(1 << inner.bit_length(), 8) if block >= inner else block
    if block < 8 or block.bit_count() != 1 or 1 < matrix.blocks[1 - inner_axis] < columns:
        return False
    replace_with(
        node,
        "MatMulByCodes",
        [node.inputs[0], *_constants(node, *arrays), bias],
        inner_axis=inner_axis,
        block=block,
    )
    return True


def gather_codes(node: ir.Node) -> bool:
    """Gather rows of codes, and of scales if those vary by row, and dequantize only those."""
    table = _quantized(node, 0, "Gather")
    if table is None or attributes(node)["axis"] not in (0, -2):
        return False
    rows, block = table.blocks
    if 1 < rows < len(table.codes) or (rows > 1 and 1 < block < table.codes.shape[1]):
        return False
    graph, result = node.graph, node.outputs[0]
    assert graph is not None

    def operand(array: Array | None) -> ir.Value | None:
        if array is None:
            return None
        array = array.astype(
            {"int4": I8, "uint4": U8}.get(array.dtype.name, array.dtype), copy=False
        )
        if array.shape != table.codes.shape and rows > 1:
            return add_constant(graph, array[0])
        source = add_constant(graph, array)
        found = ir.Value(type=source.type)
        inputs = [source, node.inputs[1]]
        gather = ir.Node(
            "", "Gather", inputs, outputs=[found], version=node.version, name=node.name
        )
        graph.insert_before(node, gather)
        return found

    operands = [operand(array) for array in (table.codes, table.scales, table.zeros)]
    listed = ir.convenience.convert_attributes({"axis": -1, "block_size": block * (rows == 1)})
    outputs = [ir.Value(name=result.name, type=result.type, shape=result.shape)]
    graph.insert_before(
        node,
        ir.Node(
            "", "DequantizeLinear", operands, listed, outputs=outputs, version=_DEQUANTIZE_VERSION
        ),
    )
    ir.convenience.replace_all_uses_with([result], outputs, replace_graph_outputs=True)
    return True


def fold_weights(node: ir.Node) -> bool:
    """What the other rules leave is dequantized once, at the cost of its size as floats."""
    matrix = _quantized(node, 1, "MatMul", "Gemm") or _quantized(node, 0, "Gather")
    if matrix is None:
        return False
    places = np.ix_(*(np.arange(n) // block for n, block in zip(matrix.codes.shape, matrix.blocks)))
    weights = matrix.codes.astype(F32)
    with np.errstate(all="ignore"):
        if matrix.zeros is not None:
            weights -= matrix.zeros.astype(F32)[places]
        weights *= matrix.scales.astype(F32)[places]
        (folded,) = _constants(node, weights.astype(element_type(matrix.value), copy=False))
    node.replace_input_with(int(node.op_type != "Gather"), folded)
    return True


def fold_filters(node: ir.Node) -> bool:
    """As `fold_weights`, for a convolution that is computed in floats."""
    is_convolution = node.op_type in ("Conv", "ConvTranspose") and not node.domain
    filters = dequantization(node.inputs[1]) if is_convolution else None
    codes = None if filters is None else constant(filters.codes)
    if filters is None or codes is None:
        return False
    shape = [1] * codes.ndim
    if filters.scale.ndim:
        shape[attributes(filters.node).get("axis", 1)] = -1
    zeros, scales = (x.reshape(shape).astype(F32) for x in (filters.zero, filters.scale))
    node.replace_input_with(1, *_constants(node, (codes.astype(F32) - zeros) * scales))
    return True
