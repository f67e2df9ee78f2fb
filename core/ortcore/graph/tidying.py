"""The rewrites that offline tools expect of an optimized model, in standard operators.

Sessions do without them, since each provider fuses in its own way.
"""

import numpy as np
import onnx_ir as ir

from ortcore.graph.names import Names, value_names
from ortcore.graph.nodes import attributes, constant, input_at, is_read, walk
from ortcore.graph.tensors import constant_value


def tidied(prepared: ir.Graph) -> ir.Graph:
    """A copy with no node that only passes a value on, Cast for CastLike, and BatchNormalization
    folded into Conv."""
    graph = prepared.clone()
    names = Names(value_names(graph))
    for node in list(walk(graph)):
        if node.domain:
            continue
        if _passes_on(node) and not node.outputs[0].is_graph_output():
            _bypass(node)
        elif node.op_type == "CastLike" and (dtype := node.outputs[0].dtype):
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", int(dtype))
            node.resize_inputs(1)
        elif node.op_type == "BatchNormalization":
            _fold_into_convolution(node, graph, names)
    return graph


def _passes_on(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return node.inputs[0] is not None and node.inputs[0].dtype == attributes(node)["to"]
    if node.op_type == "Dropout":
        mode = input_at(node, 2)
        is_inference = mode is None or ((known := constant(mode)) is not None and not known.any())
        return is_inference and not any(map(is_read, node.outputs[1:]))
    return node.op_type == "Identity"


def _bypass(node: ir.Node) -> None:
    source, result = node.inputs[0], node.outputs[0]
    assert source is not None and node.graph is not None
    result.replace_all_uses_with(source, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def _fold_into_convolution(node: ir.Node, graph: ir.Graph, names: Names) -> None:
    source, given = node.inputs[0], attributes(node)
    if source is None or (conv := source.producer()) is None or conv.graph is not node.graph:
        return
    if (conv.domain, conv.op_type) != ("", "Conv") or len(source.uses()) > 1:
        return
    is_inference = len(node.outputs) == 1 and not given.get("training_mode")
    operands = [constant(v) for v in (*node.inputs[1:], *conv.inputs[1:]) if v is not None]
    known = [array for array in operands if array is not None]
    if source.is_graph_output() or not is_inference or len(known) < len(operands):
        return
    scale, shift, mean, variance, filters, *bias = (array.astype(np.float64) for array in known)
    if any(vector.shape != filters.shape[:1] for vector in (scale, shift, mean, variance, *bias)):
        return
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + given["epsilon"])
        folded = {"weight": (filters.T * factor).T, "bias": (sum(bias) - mean) * factor + shift}
        folded = {role: array.astype(known[4].dtype) for role, array in folded.items()}
    if not all(np.isfinite(array).all() for array in folded.values()):
        return
    conv.resize_inputs(3)
    for position, (role, array) in enumerate(folded.items(), 1):
        value = constant_value(names.fresh(f"{conv.name}_{role}"), array)
        graph.register_initializer(value)
        conv.replace_input_with(position, value)
    name = node.outputs[0].name
    _bypass(node)
    source.name = name
