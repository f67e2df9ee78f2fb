"""Scaled dot-product attention, which every attention operator comes down to."""

import math

import numpy as np

from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import Remedy, assume_finite, bounded, forbid, moderate
from ortcore_openvino.building.magnitudes import SAFE, count_of
from ortcore_openvino.building.tensor import Tensor, equal, fusible, is_nan, op, where
from ortcore_openvino.lowerings.activations import softmax_along
from ortcore_openvino.lowerings.matmul import matmul
from ortcore_openvino.lowerings.reductions import reduce
from ortcore_openvino.table import FUSED, lowers

LOWEST = float(np.finfo(np.float32).min)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, length, heads * size] to [batch, heads, length, size]."""
    size = -1 if x.dims[2] is None else x.dims[2] // heads
    return shapes.transpose(shapes.reshape(x, [0, 0, heads, size], zero_copies=True), 0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    width = (x.dims[1] or 0) * (x.dims[3] or 0) or -1
    return shapes.reshape(shapes.transpose(x, 0, 2, 1, 3), [0, 0, width], zero_copies=True)


@lowers("Attention", domain=FUSED)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    zero_for_nan: int = 0,
) -> Tensor:
    """Operands are [batch, heads, length, size]. `zero_for_nan` zeroes wholly masked rows."""
    is_zero = mask and mask.data is not None and not mask.data.any()
    if mask and is_zero and shapes.broadcasts_to(mask, (*q.dims[:3], k.dims[2])):
        mask = None
    if q.peak * k.peak * count_of(q.dims[3:]) * max(abs(scale), 1) >= SAFE:
        q, k = moderate(q), moderate(k)
    if not all(map(assume_finite, (q, k))):
        weights = softmax_along(_scores(q, k, mask, scale), 3)
        return matmul(where(is_nan(weights), 0, weights) if zero_for_nan else weights, v)
    if mask and not assume_finite(mask):
        # Minus infinity is harmless as long as it leaves something of each row.
        dead = reduce("LogicalAnd", equal(mask, -math.inf), range(mask.rank)[-1:])
        forbid(dead | ~(mask < math.inf), "the mask makes a row NaN", Remedy.KEEP_NAN)
    result = matmul(bounded(op("Softmax", _scores(q, k, mask, scale), axis=3), 1), v)
    return result if v.non_finite else bounded(result, 2 * v.peak, v)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = matmul(q, k, transpose_b=True)
    if scale != 1:
        # OpenVINO merges a single number into the MatMul that makes the keys, whose kernel it
        # must then generate anew for each length. It leaves one for each head alone.
        shape = (1, q.dims[1] or 1, 1, 1) if None in k.dims else ()
        scores = scores * fusible(q.constant(np.full(shape, scale)))
    return scores + mask if mask else scores
