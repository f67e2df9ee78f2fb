"""OpenVINO computes at load whatever depends on constants alone, however large or slow.

The core has folded what is safe to, so what is left is claimed only if it is plainly harmless.
"""

import math

import onnx_ir as ir

from ortcore.plugin import Refusal, describe, static_shape, walk
from ortcore_openvino.table import RECURRENT

_ALWAYS_SMALL = 2**14
_MAX_GROWTH = 4
_MAX_MATMUL_ELEMENTS = 2**22
# Their work is not bounded by the sizes of their operands and results.
_COSTLY = ("Conv", "Pool", "Einsum", *RECURRENT, "Attention", "LRN")


class Folding:
    """Follows constants through a graph, so it must be asked about the nodes in order."""

    def __init__(self) -> None:
        # For each value that OpenVINO would fold, the size of the largest weight behind it.
        self._weights: dict[ir.Value, int] = {}

    def refusal(self, node: ir.Node) -> Refusal | None:
        for inner in walk([node]):
            if self._is_costly(inner):
                detail = f"OpenVINO would compute {describe(inner)} at load, at too great a cost"
                return Refusal(node, "constant", detail)
        return None

    def _is_costly(self, node: ir.Node) -> bool:
        operands = [value for value in node.inputs if value is not None]
        if not all(value.const_value is not None or value in self._weights for value in operands):
            return False
        weight = max((self._weights.get(value) or _size(value) for value in operands), default=0)
        largest = max(_size(value) for value in (*operands, *node.outputs) if value.name)
        if any(word in node.op_type for word in _COSTLY):
            limit = _ALWAYS_SMALL
        elif "MatMul" in node.op_type or "Gemm" in node.op_type:
            limit = _MAX_MATMUL_ELEMENTS
        else:
            limit = max(_ALWAYS_SMALL, _MAX_GROWTH * int(weight))
        if largest <= limit:
            self._weights.update(dict.fromkeys(node.outputs, int(weight)))
        return largest > limit


def _size(value: ir.Value) -> float:
    shape = static_shape(value)
    return math.inf if shape is None else math.prod(shape)
