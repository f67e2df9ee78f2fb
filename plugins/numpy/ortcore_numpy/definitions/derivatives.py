"""Gradient, which the standard defines but no provider computes."""

import onnx_ir as ir

from ortcore.plugin import TensorInfo, dims, expand_gradients, tensor_dtype
from ortcore_numpy.table import TRAINING, defines


@defines("Gradient", domain=TRAINING, expand=expand_gradients)
def gradient(node: ir.Node) -> list[TensorInfo]:
    return [(tensor_dtype(x), dims(x)) for x in node.inputs]
