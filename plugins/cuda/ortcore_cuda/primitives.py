"""The trace with all the kernels that the kit's operators ask of it."""

from ortcore_cuda.operators import (
    attention,
    blocks,
    composed,
    convolution,
    indexing,
    matmul,
    normalization,
    pooling,
    reductions,
    rotary,
)
from ortcore_cuda.planning.trace import Trace


class CudaTrace(Trace):
    append_heads = rotary.append_heads
    attend = attention.attend
    convolve = convolution.convolve
    dequantize_blocks = blocks.dequantize_blocks
    gather = indexing.gather
    gather_elements = indexing.gather_elements
    last_updates = composed.last_updates
    multiply_blocks = blocks.multiply_blocks
    multiply_matrices = matmul.multiply_matrices
    normalize_rows = normalization.normalize_rows
    pool = pooling.pool
    reduce = reductions.reduce
    rotate = rotary.rotate
    scan = composed.scan
    softmax = reductions.softmax
