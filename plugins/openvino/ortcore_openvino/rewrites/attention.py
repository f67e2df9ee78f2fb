"""Scaled dot-product attention, as exporters write it out."""

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    attributes,
    constant,
    either_order,
    feeds_only,
    is_closed,
    made_by,
    match_nan_guard,
    rank,
    scalar,
)
from ortcore_openvino.rewrites.editing import insert, replace
from ortcore_openvino.rewrites.sizes import swapped_through_reshapes

# Moving a factor outside these could make the scores overflow or underflow.
_MIN_SCALE, _MAX_SCALE = 2**-10, 2**2


def fuse_attention(node: ir.Node) -> bool:
    """softmax(q @ k.T * scale + mask) @ v, of rank 4, where `node` is the last MatMul."""
    weights, v = node.inputs
    guarded = _without_nan(weights)
    softmax = made_by(guarded, "Softmax") or feeds_only(weights, "Softmax")
    if softmax is None or rank(v) != 4 or attributes(softmax)["axis"] not in (-1, 3):
        return False
    for scores, mask in _unmasked(softmax.inputs[0]):
        scores, scale = _unscaled(scores)
        if (matmul := feeds_only(scores, "MatMul")) is None or (rank(mask) or 0) > 4:
            continue
        (q, q_scale), (columns, k_scale) = map(_unscaled, matmul.inputs)
        if rank(q) != 4 or rank(columns) != 4 or (mask is not None and rank(mask) is None):
            continue
        k, more = _unscaled(_transposed(columns, node))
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


def _without_nan(value: ir.Value | None) -> ir.Value | None:
    """The softmax's result, if `value` is that behind a guard, and nothing else reads it."""
    choice = feeds_only(value, "Where")
    guard = match_nan_guard(choice) if choice else None
    if guard is None or not is_closed(guard.nodes):
        return None
    return guard.x if len(guard.x.uses()) == 2 and not guard.x.is_graph_output() else None


def _unmasked(value: ir.Value | None) -> list[tuple[ir.Value | None, ir.Value | None]]:
    addition = feeds_only(value, "Add")
    return list(either_order(addition)) if addition else [(value, None)]


def _is_zero(mask: ir.Value | None) -> bool:
    """Whether the mask does nothing, not even broadcast the scores to a larger shape."""
    array = constant(mask)
    return array is not None and array.size == 1 and not np.any(array)


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    scale = 1.0
    while node := feeds_only(value, "Mul", "Div"):
        pairs = list(either_order(node))[: 2 if node.op_type == "Mul" else 1]
        found = [(x, number) for x, other in pairs if (number := scalar(other, rank(x)))]
        factor = found and (found[0][1] if node.op_type == "Mul" else 1 / found[0][1])
        if not factor or not _MIN_SCALE <= abs(scale * factor) <= _MAX_SCALE:
            break
        value, scale = found[0][0], scale * factor
    return value, scale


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
