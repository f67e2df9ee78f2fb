"""The trace with all the kernels that the kit's operators ask of it."""

from ortcore_webgpu.kernels import attention, blocks, indexing, matmul, reductions, rows, windows
from ortcore_webgpu.planning.trace import Trace


class WebGpuTrace(Trace):
    append_heads = attention.append_heads
    attend = attention.attend
    convolve = windows.convolve
    dequantize_blocks = blocks.dequantize_blocks
    fold = windows.fold
    gather = indexing.gather
    gather_elements = indexing.gather_elements
    last_updates = indexing.last_updates
    multiply_blocks = blocks.multiply_blocks
    multiply_matrices = matmul.multiply_matrices
    normalize_rows = rows.normalize_rows
    pool = windows.pool
    reduce = reductions.reduce
    resample = indexing.resample
    rotate = attention.rotate
    scan = reductions.scan
    softmax = rows.softmax
