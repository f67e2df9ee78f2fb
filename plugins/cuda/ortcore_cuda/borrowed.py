"""The NumPy plugin's kernels that are also right on CuPy's arrays.

One belongs here if it uses only what CuPy has, checks its own indices (CuPy wraps a bad one
round), and relies on nothing that CuPy leaves undefined, such as converting a float that is out of
range. Each runs ONNX's node cases against the double in the tests.
"""

import onnx_ir as ir

from ortcore.plugin import Kernel, Refusal
from ortcore_numpy.kernels import kernels as numpy_kernels

OPERATORS = frozenset(
    {
        *("ArgMax", "ArgMin", "CumProd", "CumSum", "Hardmax", "TopK", "NonZero", "Compress"),
        *("Pad", "CenterCropPad", "Trilu", "EyeLike", "OneHot", "ReverseSequence"),
        *("DepthToSpace", "SpaceToDepth", "Col2Im", "Resize", "Upsample", "GridSample"),
        *("Scatter", "ScatterElements", "ScatterND", "TensorScatter"),
        *("ConvTranspose", "CausalConvWithState", "LpPool", "GlobalLpPool", "Einsum"),
        *("GroupNormalization", "LpNormalization", "MeanVarianceNormalization", "LRN"),
        *("Attention", "LinearAttention", "RotaryEmbedding", "GeGLU", "SwiGLU", "Shrink"),
        *("RNN", "GRU", "LSTM", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
        *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
        *("MatMulInteger", "QLinearMatMul"),
    }
)


def find(node: ir.Node) -> Kernel | Refusal:
    if node.domain or node.op_type not in OPERATORS:
        return Refusal(node, "operator", f"no kernel for {node.op_type}")
    if any(
        value and value.dtype == ir.DataType.BFLOAT16 for value in (*node.inputs, *node.outputs)
    ):
        return Refusal(node, "type", f"{node.op_type} runs on CuPy, whose bfloat16 has gaps")
    if (
        node.op_type.startswith("Scatter")
        and node.attributes.get_string("reduction", "none") != "none"
    ):
        return Refusal(node, "attribute", "CuPy's scatter lacks reductions, or their rules for NaN")
    return numpy_kernels.find(node)
