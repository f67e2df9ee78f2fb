"""Computing only the row that is read, as a classifier reads the first token of the last layer."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ortcore.graph.nodes import attributes, constant, dims, inconsistency, rank
from ortcore.graph.tensors import add_constant

_ELEMENTWISE = frozenset(
    {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Sum", "Pow", "Sqrt", "Neg"}
    | {"Relu", "LeakyRelu", "Sigmoid", "Tanh", "Erf", "Gelu"}
)
_NORMALIZATIONS = frozenset(
    {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
)


def narrow_to_row(gather: ir.Node, own: Mapping[str, str]) -> bool:
    """Move a Gather of the first or last row back through the nodes that treat rows alike.

    Only those two rows are the same whether or not an operand is broadcast along the axis.

    Args:
        own: for a provider's fused operators, the standard ones that treat rows as they do.
    """
    if gather.op_type != "Gather" or gather.domain or inconsistency(gather):
        return False
    x, index = gather.inputs[0], constant(gather.inputs[1])
    if x is None or index is None or index.size != 1 or index.item() not in (0, -1):
        return False
    if not x.producer() or not (count := rank(x)):
        return False
    axis = attributes(gather)["axis"] % count - count
    nodes = _row_wise_region(gather, axis, own)
    if not any(own.get(node.op_type, node.op_type) == "MatMul" for node in nodes):
        return False
    bounds = [[0], [1]] if index.item() == 0 else [[-1], [np.iinfo(np.int32).max]]
    graph = gather.graph
    assert graph is not None
    operands = [add_constant(graph, np.array(numbers, np.int64)) for numbers in (*bounds, [axis])]
    rows: dict[ir.Value, ir.Value] = {}
    for node in reversed(nodes):
        for position in _row_operands(node, axis, own) or ():
            value = node.inputs[position]
            if value is not None and value.producer() not in nodes:
                if value not in rows:
                    row = ir.Node("", "Slice", [value, *operands], version=13, name=node.name)
                    graph.insert_before(node, row)
                    rows[value] = row.outputs[0]
                    rows[value].type, rows[value].shape = value.type, _one_row(value, axis)
                node.replace_input_with(position, rows[value])
        node.outputs[0].shape = _one_row(node.outputs[0], axis)
    return True


def _one_row(value: ir.Value, axis: int) -> ir.Shape:
    sizes = list(dims(value) or ())
    sizes[axis] = 1
    return ir.Shape(sizes)


def _row_wise_region(gather: ir.Node, axis: int, own: Mapping[str, str]) -> dict[ir.Node, None]:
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
        positions = _row_operands(node, axis, own)
        is_private = not output.is_graph_output() and by_row.issuperset(output.uses())
        if positions is not None and is_private and len(node.outputs) == 1:
            region[node] = None
            by_row.update((node, position) for position in positions)
            pending.update(v for at in positions if (v := node.inputs[at]) and v.producer())
    return region


def _row_operands(node: ir.Node, axis: int, own: Mapping[str, str]) -> list[int] | None:
    """The inputs that have the rows, or None if the node mixes rows."""
    ranks = [rank(value) for value in node.inputs if value is not None]
    if None in ranks or (rank(node.outputs[0]) or 0) < -axis or inconsistency(node):
        return None
    op_type = own.get(node.op_type) if node.domain else node.op_type
    if op_type == "MatMul":
        return [0] if axis < -1 and ranks[1] == 2 else None
    if op_type in _NORMALIZATIONS:
        first = attributes(node).get("axis", -1) % (ranks[0] or 1) - (ranks[0] or 1)
        if axis >= first:
            return None
    elif op_type not in _ELEMENTWISE:
        return None
    shapes = [dims(value) or () for value in node.inputs]
    return [at for at, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] != 1]
