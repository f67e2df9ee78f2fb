"""The operators that the provider takes: the kit's, in the types that its shaders have."""

import onnx_ir as ir

from ortcore.plugin import Refusal, composed_kernels, traced_kernels, type_refusal
from ortcore_webgpu.shaders.storage import KINDS

kernels = traced_kernels.extended(composed_kernels)

_PRODUCTS = "MatMul", "Einsum"


def refusal_of(node: ir.Node) -> Refusal | None:
    found = kernels.find(node)
    if isinstance(found, Refusal):
        return found
    is_long = node.outputs[0].dtype in (ir.DataType.INT64, ir.DataType.UINT64)
    if is_long and node.op_type in _PRODUCTS:
        return Refusal(node, "type", "the kernels multiply no matrices of 64-bit integers")
    return type_refusal(node, KINDS)
