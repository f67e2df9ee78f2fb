"""The trace with all the kernels that the kit's operators ask of it."""

from ortcore_cuda.operators import (
    attention_kernel,
    convolution,
    indexing,
    matmul,
    normalization,
    pooling,
    reductions,
)
from ortcore_cuda.planning.trace import Trace


class CudaTrace(Trace):
    attend = attention_kernel.fused_attention
    convolve = convolution.convolve
    gather = indexing.gather
    gather_elements = indexing.gather_elements
    multiply_matrices = matmul.multiply_matrices
    normalize_rows = normalization.normalize_rows
    pool = pooling.pool
    reduce = reductions.reduce
    softmax = reductions.softmax
