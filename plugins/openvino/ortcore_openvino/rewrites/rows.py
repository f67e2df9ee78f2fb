"""Computing only the row that is read, as a classifier reads the first token of the last layer."""

import numpy as np
import onnx_ir as ir

from ortcore.plugin import attributes, constant, dims, inconsistency, rank
from ortcore_openvino.rewrites.editing import insert
from ortcore_openvino.table import FLOATS

_ELEMENTWISE = frozenset(
    {"Identity", "Add", "Sub", "Mul", "Div", "Sum", "Pow", "Sqrt", "Neg"}
    | {"Relu", "LeakyRelu", "Sigmoid", "Tanh", "Erf", "Gelu"}
)
_NORMALIZATIONS = frozenset({"LayerNormalization", "RMSNormalization", "Standardize"})


def narrow_to_row(gather: ir.Node) -> bool:
    """Move a Gather of the first or last row back through the nodes that treat rows alike.

    Only those two rows are the same whether or not an operand is broadcast along the axis.
    """
    x, index = gather.inputs[0], constant(gather.inputs[1])
    if x is None or index is None or index.size != 1 or index.item() not in (0, -1):
        return False
    if x.dtype not in FLOATS or not x.producer() or not (count := rank(x)):
        return False
    axis = attributes(gather)["axis"] % count - count
    nodes = _row_wise_region(gather, axis)
    if not any("MatMul" in node.op_type for node in nodes):
        return False
    bounds = [[0], [1]] if index.item() == 0 else [[-1], [np.iinfo(np.int32).max]]
    operands = [np.array(numbers, np.int64) for numbers in (*bounds, [axis])]
    rows: dict[ir.Value, ir.Value] = {}
    for node in reversed(nodes):
        for position in _row_operands(node, axis) or ():
            value = node.inputs[position]
            if value is not None and value.producer() not in nodes:
                if value not in rows:
                    rows[value] = insert(node, "Slice", [value, *operands])
                    rows[value].type, rows[value].shape = value.type, _one_row(value, axis)
                node.replace_input_with(position, rows[value])
        node.outputs[0].shape = _one_row(node.outputs[0], axis)
    return True


def _one_row(value: ir.Value, axis: int) -> ir.Shape:
    sizes = list(dims(value) or ())
    sizes[axis] = 1
    return ir.Shape(sizes)


def _row_wise_region(gather: ir.Node, axis: int) -> dict[ir.Node, None]:
    """The nodes, last first, whose other rows nothing reads. `axis` counts from the end."""
    region: dict[ir.Node, None] = {}
    by_row = {(gather, 0)}
    pending = {gather.inputs[0]}
    for node in reversed(gather.graph or ()):
        if not pending:
            break
        output = node.outputs[0]
        if pending.isdisjoint(node.outputs):
            continue
        pending.difference_update(node.outputs)
        positions = _row_operands(node, axis)
        is_private = not output.is_graph_output() and by_row.issuperset(output.uses())
        if positions is not None and is_private and len(node.outputs) == 1:
            region[node] = None
            by_row.update((node, position) for position in positions)
            pending.update(v for at in positions if (v := node.inputs[at]) and v.producer())
    return region


def _row_operands(node: ir.Node, axis: int) -> list[int] | None:
    """The inputs that have the rows, or None if the node mixes rows."""
    ranks = [rank(value) for value in node.inputs if value is not None]
    if None in ranks or (rank(node.outputs[0]) or 0) < -axis or inconsistency(node):
        return None
    if node.op_type in ("MatMul", "DynamicMatMul"):
        return [0] if axis < -1 and ranks[1] == 2 else None
    if node.op_type in _NORMALIZATIONS:
        first = attributes(node).get("axis", -1) % (ranks[0] or 1) - (ranks[0] or 1)
        if axis >= first:
            return None
    elif node.op_type not in _ELEMENTWISE:
        return None
    shapes = [dims(value) or () for value in node.inputs]
    return [at for at, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] != 1]
