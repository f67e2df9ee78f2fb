"""Scaled dot-product attention, as exporters write it out."""

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    attributes,
    before_nan_guard,
    before_scaling,
    constant,
    either_order,
    feeds_only,
    made_by,
    rank,
)
from ortcore_openvino.rewrites.editing import insert, replace
from ortcore_openvino.rewrites.sizes import swapped_through_reshapes


def fuse_attention(node: ir.Node) -> bool:
    """softmax(q @ k.T * scale + mask) @ v, of rank 4, where `node` is the last MatMul."""
    weights, v = node.inputs
    guarded = before_nan_guard(weights)
    softmax = made_by(guarded, "Softmax") or feeds_only(weights, "Softmax")
    if softmax is None or rank(v) != 4 or attributes(softmax)["axis"] not in (-1, 3):
        return False
    for scores, mask in _unmasked(softmax.inputs[0]):
        scores, scale = before_scaling(scores)
        if (matmul := feeds_only(scores, "MatMul")) is None or (rank(mask) or 0) > 4:
            continue
        (q, q_scale), (columns, k_scale) = map(before_scaling, matmul.inputs)
        if rank(q) != 4 or rank(columns) != 4 or (mask is not None and rank(mask) is None):
            continue
        k, more = before_scaling(_transposed(columns, node))
        fused = insert(
            node,
            "Attention",
            [q, k, v, None if _is_zero(mask) else mask],
            named_after=softmax,
            scale=scale * q_scale * k_scale * more,
            zero_for_nan=int(guarded is not None),
        )
        replace(node.outputs[0], fused)
        return True
    return False


def _unmasked(value: ir.Value | None) -> list[tuple[ir.Value | None, ir.Value | None]]:
    addition = feeds_only(value, "Add")
    return list(either_order(addition)) if addition else [(value, None)]


def _is_zero(mask: ir.Value | None) -> bool:
    """Whether the mask does nothing, not even broadcast the scores to a larger shape."""
    array = constant(mask)
    return array is not None and array.size == 1 and not np.any(array)


def _transposed(columns: ir.Value | None, before: ir.Node) -> ir.Value | None:
    """`columns` with its last two axes swapped, undoing the swap that made it if there was one."""
    if (source := swapped_through_reshapes(columns)) is not None:
        return source
    order = [0, 1, 2, 3]
    if transpose := made_by(columns, "Transpose"):
        columns = transpose.inputs[0]
        order = list(transpose.attributes.get_ints("perm") or order[::-1])
    order[2:] = order[3], order[2]
    return columns if order == sorted(order) else insert(before, "Transpose", [columns], perm=order)
