"""Weights of 2 to 8 bits with a scale for each block: multiplying by them, and dequantizing."""

from typing import Any

import numpy as np

from ortcore.plugin import BlockWeights, View
from ortcore_cuda.kernels import WARP, source
from ortcore_cuda.planning.trace import Trace

# The codes in a word of multiply_blocks.cu, and the rows of weights that a block takes.
_WORD, _COLUMNS = 8, 4
# Each tile of rows reads all the weights. More rows are quicker with cuBLASLt.
_TILE_ROWS, _MAX_ROWS = 4, 16
_WORDS_FOR_A_THREAD, _MAX_WARPS = 4, 8
_BYTE = np.dtype(np.uint8)


def _macros(weights: BlockWeights) -> dict[str, Any]:
    zero = weights.zeros.dtype if weights.zeros else _BYTE
    kinds = {"T": weights.scales.dtype, "Zero": zero}
    return kinds | {"BITS": weights.bits, "FLOAT_ZEROS": zero != _BYTE}


def _arguments(weights: BlockWeights) -> dict[str, Any]:
    """The fields that blocks.cuh reads."""
    return {
        "codes": weights.codes,
        "scales": weights.scales,
        "zeros": weights.zeros,
        "row_bytes": weights.codes.shape[1],
        "blocks": weights.scales.shape[1],
        "default_zero": weights.default_zero,
    }


def multiply_blocks(trace: Trace, x: View, weights: BlockWeights, bias: View | None) -> View | None:
    (rows, depth), columns = x.shape, weights.codes.shape[0]
    is_in_words = not depth % _WORD and weights.codes.alignment >= weights.bits
    if rows > _MAX_ROWS or weights.groups or not is_in_words:
        return None
    tile, words = 1 if rows == 1 else 2 if rows == 2 else _TILE_ROWS, depth // _WORD
    kernel = source(
        "multiply_blocks",
        Word=np.dtype(f"u{weights.bits}"),
        BLOCK_SIZE=weights.block_size,
        HAS_ZEROS=weights.zeros is not None,
        ROWS=tile,
        COLUMNS=_COLUMNS,
        **_macros(weights),
    )
    out = trace.empty((rows, columns), x.dtype)
    tasks = -(-rows // tile) * -(-columns // _COLUMNS)
    trace.launch(
        kernel,
        tasks,
        min(-(-words // (_WORDS_FOR_A_THREAD * WARP)), _MAX_WARPS) * WARP,
        out=out,
        x=trace.packed(x, alignment=16),
        bias=bias,
        tasks=tasks,
        rows=rows,
        columns=columns,
        words=words,
        **_arguments(weights),
    )
    return out


def dequantize_blocks(trace: Trace, weights: BlockWeights, picks: View | None) -> View:
    rows, depth = weights.codes.shape[0], weights.depth
    out = trace.empty((picks.size if picks else rows, depth), weights.scales.dtype)
    width = 1 if weights.groups or depth % _WORD else _WORD
    index = picks.dtype if picks else np.dtype(np.int64)
    trace.for_each(
        source("dequantize_blocks", Index=index, WIDTH=width, **_macros(weights)),
        out=out,
        picks=picks,
        groups=weights.groups,
        items=out.size // width,
        row_items=depth // width,
        rows=rows,
        block_size=weights.block_size,
        **_arguments(weights),
    )
    return out
