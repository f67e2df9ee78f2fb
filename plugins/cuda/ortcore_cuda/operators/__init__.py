"""One module for each operator family. Importing this package registers them all."""

from ortcore_cuda.operators import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    indexing,
    matmul,
    movement,
    normalization,
    pooling,
    quantization,
    reductions,
)
from ortcore_cuda.operators.table import kernels

__all__ = ["kernels"]
