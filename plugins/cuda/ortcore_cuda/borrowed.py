"""The NumPy plugin's kernels that are also right on CuPy's arrays."""

import onnx_ir as ir

from ortcore.plugin import Kernel, Refusal
from ortcore_numpy.kernels import kernels as numpy_kernels

OPERATORS: frozenset[str] = frozenset()


def find(node: ir.Node) -> Kernel | Refusal:
    if node.domain or node.op_type not in OPERATORS:
        return Refusal(node, "operator", f"no kernel for {node.op_type}")
    return numpy_kernels.find(node)
