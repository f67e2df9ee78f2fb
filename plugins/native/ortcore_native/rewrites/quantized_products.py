"""Conv, MatMul and Gemm on dequantized codes, as products of the codes themselves.

Their sums are then exact, where the model's own are rounded, so only last digits change.
"""

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Array,
    add_constant,
    attributes,
    constant,
    input_at,
    only_reader,
    static_shape,
)
from ortcore_native.language import I32, I64
from ortcore_native.rewrites.codes import Coding, dequantization, quantization
from ortcore_native.rewrites.editing import replace_with

_LARGEST_SUM = 2**31 - 1
# How far, relatively, a bias's scale may be from the product of the others: a rounding or two.
_SCALE_TOLERANCE = 2.0**-22


def _column_axis(node: ir.Node, weights: Array) -> int | None:
    """The axis of the weights that gives the result's channels, if the product is a plain one."""
    given = attributes(node)
    if node.op_type == "Conv":
        return 0
    is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
    return int(not given.get("transB")) if is_plain and weights.ndim == 2 else None


def _fits(x: Coding, w: Coding, filters: Array, bias: Array | int) -> bool:
    """Whether no input overflows a sum. `filters` has the result's channels first."""
    limits = np.iinfo(x.zero.dtype)
    reach = max(limits.max - int(x.zero), int(x.zero) - limits.min)
    rooms = np.broadcast_to((_LARGEST_SUM - np.abs(bias, dtype=I64)) // reach, len(filters))
    zeros = np.broadcast_to(w.zero, len(filters))
    doubtful = np.flatnonzero(rooms < 255 * filters[0].size)
    return all(abs(filters[n].astype(I64) - zeros[n]).sum() <= rooms[n] for n in doubtful)


def _integer_bias(x: Coding, w: Coding, filters: Array, bias: ir.Value) -> ir.Value | None:
    """Its codes, if they can be added to the sums as they are."""
    coding = dequantization(bias)
    codes = None if coding is None else constant(coding.codes)
    if coding is None or codes is None or codes.dtype != I32 or coding.zero.any():
        return None
    unit = x.scale * w.scale
    has_same_unit = (abs(coding.scale - unit) <= _SCALE_TOLERANCE * abs(unit)).all()
    return coding.codes if has_same_unit and _fits(x, w, filters, codes) else None


def _operands(graph: ir.Graph, coding: Coding) -> list[ir.Value | None]:
    return [coding.codes, add_constant(graph, coding.scale), add_constant(graph, coding.zero)]


def multiply_in_integers(node: ir.Node) -> bool:
    """With a QuantizeLinear that follows. Sums that could overflow int32 stay in floats."""
    if node.domain or node.op_type not in ("Conv", "MatMul", "Gemm"):
        return False
    x, w = dequantization(node.inputs[0]), dequantization(node.inputs[1])
    weights = None if w is None else constant(w.codes)
    if x is None or w is None or weights is None or not x.is_plain or weights.itemsize != 1:
        return False
    axis = _column_axis(node, weights) if weights.size else None
    if axis is None or not w.is_along(axis, weights.ndim):
        return False
    filters, bias = np.moveaxis(weights, axis, 0), input_at(node, 2)
    if not _fits(x, w, filters, 0) or (bias and static_shape(bias) != (len(filters),)):
        return False

    graph, given = node.graph, attributes(node, defaults=False)
    assert graph is not None
    op_type = "QuantizedConv" if node.op_type == "Conv" else "QuantizedMatMul"
    given = given if node.op_type == "Conv" else {"transB": 1 - axis}
    operands = [*_operands(graph, x), *_operands(graph, w)]
    whole_bias = bias and _integer_bias(x, w, filters, bias)
    if bias is not None and whole_bias is None:
        replace_with(node, op_type, [*operands, None, None, None, bias], **given)
    elif (y := quantization(only_reader(node.outputs[0]))) and y.is_plain and y.node.graph is graph:
        replace_with(y.node, op_type, [*operands, *_operands(graph, y)[1:], whole_bias], **given)
    else:
        replace_with(node, op_type, [*operands, None, None, whole_bias], **given)
    return True
