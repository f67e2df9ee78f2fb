"""How many terms each mean in a loss is taken over, which is what a shard of a batch weighs."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import TensorProto

from ortcore_training.models.editing import Nodes, attribute, is_standard, reads

_LINEAR = "Add", "Sub", "Sum", "Neg", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze"
_OVER_LABELS = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"


def add_counts(model: onnx.ModelProto, loss: str, inputs: Collection[str]) -> list[str]:
    """The names of new float32 scalars. A loss that only sums has none."""
    varying = set(inputs)
    for node in model.graph.node:
        if varying.intersection(reads(node)):
            varying.update(node.output)
    means = list(_means(model.graph, loss, varying))
    add = Nodes(model)
    totals = (add("Cast", _terms(add, node), to=TensorProto.FLOAT) for node in means)
    return [add("ReduceSum", total, keepdims=0) for total in totals]


def _means(graph: onnx.GraphProto, loss: str, varying: set[str]) -> Iterator[onnx.NodeProto]:
    """The nodes that divide by a count, and that the loss is a linear function of."""
    linear = {loss}
    for node in reversed(graph.node):
        if linear.isdisjoint(node.output[:1]) or node.output[0] not in varying:
            continue
        operands = [name for name in node.input if name in varying]
        is_scaled = is_standard(node, "Mul") and len(operands) == 1
        is_divided = is_standard(node, "Div") and node.input[1] not in varying
        is_mean = attribute(node, "reduction", b"mean") == b"mean"
        if is_scaled or is_divided or is_standard(node, *_LINEAR):
            linear.update(operands)
        elif is_mean and is_standard(node, "Div", "ReduceMean", *_OVER_LABELS):
            yield node


def _terms(add: Nodes, node: onnx.NodeProto) -> str:
    """A tensor whose sum the node divides by."""
    if node.op_type == "Div":
        return node.input[1]
    if node.op_type == "ReduceMean":
        return add("Size", node.input[0])
    labels = add("Cast", node.input[1], to=TensorProto.INT64)
    is_ignored = add("Equal", labels, np.int64(attribute(node, "ignore_index", -1)))
    if len(node.input) < 3 or not node.input[2]:
        return add("Not", is_ignored)
    weights = add("Gather", node.input[2], add("Where", is_ignored, np.int64(0), labels))
    return add("Where", is_ignored, np.float32(0), add("Cast", weights, to=TensorProto.FLOAT))
