"""Whether a few nodes between others are worth a call to OpenVINO."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from ortcore.plugin import dims, walk
from ortcore_openvino.table import FLOATS

# A call costs about as much as this many of NumPy's on small arrays.
_NODES_PER_CALL = 12
# Elements that NumPy gets through in that time.
_ELEMENTS_PER_CALL = 2**16
# Stands for a dimension that only a run shows.
_TYPICAL_SIZE = 32
_ALWAYS = (
    "Conv",
    "Pool",
    "Attention",
    "LSTM",
    "GRU",
    "RNN",
    "Resize",
    "Normalization",
    "Erf",
    "Gelu",
)


def repays_a_call(nodes: Sequence[ir.Node]) -> bool:
    nodes = list(walk(nodes))
    if len(nodes) >= _NODES_PER_CALL or any(word in n.op_type for n in nodes for word in _ALWAYS):
        return True
    # One pass over memory is no faster here than in NumPy: the gain is in products and fusion.
    passes = [_elements(node) for node in nodes]
    has_product = any("MatMul" in node.op_type or "Gemm" in node.op_type for node in nodes)
    return sum(passes) - (0 if has_product else max(passes)) >= _ELEMENTS_PER_CALL


def _elements(node: ir.Node) -> int:
    shapes = [
        dims(value) for value in (*node.inputs, *node.outputs) if value and value.dtype in FLOATS
    ]
    return max(
        (
            _ELEMENTS_PER_CALL if shape is None else math.prod(s or _TYPICAL_SIZE for s in shape)
            for shape in shapes
        ),
        default=0,
    )
