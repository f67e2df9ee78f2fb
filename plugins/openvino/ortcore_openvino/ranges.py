"""Integer constants that OpenVINO, which holds 32 bits and often computes in 24, cannot take."""

import onnx_ir as ir

from ortcore.plugin import constant
from ortcore_openvino.building.tensor import EXACT_RANGE, INT_RANGE

_RESHAPERS = frozenset({"Identity", "Unsqueeze", "Squeeze", "Reshape", "Gather", "Slice"})
_MOVERS = _RESHAPERS | {
    *("Concat", "Transpose", "Expand", "Tile", "Split", "Flatten", "GatherElements", "GatherND"),
    *("Cast", "DequantizeLinear", "QLinearConv", "QGemm"),
}


def may_saturate(value: ir.Value) -> bool:
    """Whether the value only ever bounds a Slice, to which all huge numbers are alike."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return False
        for node, position in value.uses():
            if not _passes_on(node, position):
                if not _bounds_slice(node, position):
                    return False
            elif node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])
    return True


def _bounds_slice(node: ir.Node, position: int) -> bool:
    return node.op_type == "Slice" and position in (1, 2, 4)


def _passes_on(node: ir.Node, position: int) -> bool:
    if node.op_type == "Cast":
        return node.outputs[0].dtype == ir.DataType.INT64
    return node.op_type == "Concat" or (node.op_type in _RESHAPERS and position == 0)


def oversized_constant(node: ir.Node) -> str | None:
    """Why one of the node's constant operands is too large for it, if one is."""
    for position, value in enumerate(node.inputs):
        array = constant(value)
        if array is None or array.dtype.kind not in "iu" or array.itemsize < 4 or not array.size:
            continue
        low, high = INT_RANGE if node.op_type in _MOVERS else EXACT_RANGE
        least, greatest = int(array.min()), int(array.max())
        if (low <= least and greatest <= high) or _bounds_slice(node, position):
            continue
        if not (_passes_on(node, position) and may_saturate(node.outputs[0])):
            number = least if least < low else greatest
            return f"its constant {number} is too large for OpenVINO to compute with exactly"
    return None
