"""Importing this fills the table, one operator family a module."""

from ortcore_openvino.lowerings import (  # noqa: F401
    activations,
    attention,
    binary,
    casts,
    compressed,
    convolution,
    decoders,
    encoders,
    fused,
    indexing,
    matmul,
    movement,
    normalization,
    padding,
    pooling,
    quantization,
    quantized_operators,
    recurrent,
    reductions,
    resampling,
    unary,
    winograd,
)
from ortcore_openvino.table import lowerings

__all__ = ["lowerings"]
