"""The size of the weights that a model multiplies each token by."""

import math
from typing import NamedTuple


class Weights(NamedTuple):
    # Each costs a multiply-add for each token.
    elements: int
    # As the file holds them, with scales and zero points. A runtime may store them in fewer.
    bytes: int


def product_weights(path):
    """Of MatMul and MatMulNBits. A table that is only looked up in does not count."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    elements = size = 0
    for node in graph.node:
        if node.op_type not in ("MatMul", "MatMulNBits") or node.input[1] not in stored:
            continue
        tensors = [stored[name] for name in node.input[1:] if name in stored]
        for tensor in tensors:
            item_bytes = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            size += item_bytes * math.prod(tensor.dims)
        if node.op_type == "MatMul":
            elements += math.prod(tensors[0].dims)
        else:
            elements += math.prod(a.i for a in node.attribute if a.name in ("K", "N"))
    return Weights(elements, size)
