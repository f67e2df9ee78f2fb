"""One function for each ONNX operator that the NPU can compute.

A builder takes the `Net` and the node's inputs as operands, with attributes as keywords. It
returns the results, or raises `Unsupported`.
"""

from ortcore_qnn.builders import (  # noqa: F401
    activations,
    convolution,
    elementwise,
    indexing,
    matmul,
    movement,
    normalization,
    pooling,
    quantized,
    recurrent,
    reductions,
    sampling,
)
from ortcore_qnn.builders.table import BUILDERS

__all__ = ["BUILDERS"]
