"""Block-quantized weights: multiplying by them as they are, and writing them out as floats."""

from dataclasses import replace
from typing import Any

import numpy as np

from ortcore.plugin import BlockWeights, View
from ortcore_webgpu.kernels.matmul import for_its_rows, tiled
from ortcore_webgpu.planning.dispatches import Dispatch, groups_for
from ortcore_webgpu.planning.trace import Trace

_WORD = np.dtype(np.uint32)


def _format(weights: BlockWeights) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and the constants that blocks.wgsl reads."""
    has_floats = weights.zeros is not None and weights.zeros.dtype != np.uint8
    return (
        {"blocks": weights.scales.shape[1], "default_zero": float(weights.default_zero)},
        {"BITS": weights.bits, "BLOCK_SIZE": weights.block_size, "FLOAT_ZEROS": has_floats},
    )


def dequantize_blocks(trace: Trace, weights: BlockWeights, picks: View | None) -> View:
    (rows, row_bytes), depth = weights.codes.shape, weights.depth
    out = trace.empty((picks.size if picks else rows, depth), weights.scales.dtype)
    (parameters, constants), first = _format(weights), 0
    parameters |= {"items": out.size, "rows": rows, "depth": depth, "row_bytes": row_bytes}
    for codes, scales, zeros in trace.pieces([weights.codes, weights.scales, weights.zeros], [0]):
        dispatch = Dispatch(
            ("blocks", "dequantize_blocks"),
            groups_for(out.size),
            {
                "codes": codes,
                "scales": scales,
                "zeros": zeros,
                "picks": picks,
                "groups": weights.groups,
            },
            {"out": out},
            {**parameters, "first": first, "count": codes.shape[0]},
            constants=constants,
        )
        trace.launch(dispatch)
        first += codes.shape[0]
    return out


def multiply_blocks(trace: Trace, x: View, weights: BlockWeights, bias: View | None) -> View | None:
    codes, rows = weights.codes, x.shape[0]
    if weights.groups or weights.block_size * weights.bits < 32 or codes.alignment < 4:
        return None
    columns, row_words = codes.shape[0], codes.shape[1] // 4
    words = View(codes.buffer, _WORD, (columns, row_words), (row_words, 1), codes.offset // 4)
    out, (parameters, constants) = trace.empty((rows, columns), x.dtype), _format(weights)
    for band, left in trace.pieces([out, x], [0]):
        by_column = band.T, words, weights.scales, weights.zeros, bias
        for y, part, scales, zeros, row in trace.pieces(by_column, [0]):
            y, a, b = (view.broadcast_to((1, 1, *view.shape)) for view in (y.T, left, part.T))
            plain = tiled(y, a, b, bias=row)
            dispatch = replace(
                plain,
                files=("matrices", "blocks", "block_matrices", "tiled"),
                reads={"left": left, "codes": part, "scales": scales, "zeros": zeros, "bias": row},
                parameters={**plain.parameters, **parameters, "right_by_depth": True},
                constants={**plain.constants, **constants},
            )
            trace.launch(for_its_rows(dispatch))
    return out
