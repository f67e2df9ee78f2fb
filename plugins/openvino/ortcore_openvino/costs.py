"""Whether a small partition gains more on OpenVINO than the call to it costs."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from ortcore.plugin import dims, walk
from ortcore_openvino.table import FLOATS, RECURRENT

# A call to OpenVINO costs about as much as this many NumPy nodes on small arrays.
_NODES_PER_CALL = 12
# Elements that NumPy gets through in that time.
_ELEMENTS_PER_CALL = 2**16
# Stands for a dimension that only a run shows.
_TYPICAL_SIZE = 32
# Operators with one of these in their names are always faster on OpenVINO.
_ALWAYS = ("Conv", "Pool", "Attention", *RECURRENT, "Resize", "Normalization", "Erf", "Gelu")


def repays_a_call(nodes: Sequence[ir.Node]) -> bool:
    nodes = list(walk(nodes))
    if len(nodes) >= _NODES_PER_CALL or any(word in n.op_type for n in nodes for word in _ALWAYS):
        return True
    # One pass over memory is no faster than in NumPy, unless it is a matrix multiplication.
    passes = [_elements(node) for node in nodes]
    has_matmul = any("MatMul" in node.op_type or "Gemm" in node.op_type for node in nodes)
    return sum(passes) - (0 if has_matmul else max(passes)) >= _ELEMENTS_PER_CALL


def _elements(node: ir.Node) -> int:
    shapes = [dims(v) for v in (*node.inputs, *node.outputs) if v and v.dtype in FLOATS]
    return max(map(_typical_size, shapes), default=0)


def _typical_size(shape: Sequence[int | None] | None) -> int:
    return _ELEMENTS_PER_CALL if shape is None else math.prod(s or _TYPICAL_SIZE for s in shape)
