"""Attention as exporters spell it: MatMul, elementwise steps, Softmax, MatMul."""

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
from ortcore_native.lowering.table import ELEMENTWISE, FLOATS
from ortcore_native.rewrites.editing import replace_with

_TYPES = FLOATS - {ir.DataType.DOUBLE}
# Moving a factor outside these from an operand to the scores could make them overflow or underflow.
_MIN_SCALE, _MAX_SCALE = 2**-10, 2**2
_MAX_STEPS = 16


def fuse_attention(node: ir.Node) -> bool:
    """`node` is the last MatMul."""
    if node.op_type != "MatMul" or node.domain or node.outputs[0].dtype not in _TYPES:
        return False
    weights, values = node.inputs
    weights, after = _before_moves(weights, "Cast", "Reshape")
    guarded = _without_nan(weights)
    softmax = made_by(guarded, "Softmax") or feeds_only(weights, "Softmax")
    if softmax is None or softmax.graph is not node.graph or not _is_along_rows(softmax):
        return False
    scores, before = _before_moves(softmax.inputs[0], "Reshape")
    if (first := _first_matmul(scores, node.graph, _MAX_STEPS)) is None:
        return False
    reshapes = [*before, *after]
    replace_with(
        node,
        "AttentionResult",
        [scores, values, *(reshape.inputs[1] for reshape in reshapes)],
        allowzero=[attributes(reshape).get("allowzero", 0) for reshape in reshapes] or None,
        reshapes_before=len(before),
        is_guarded=int(guarded is not None),
    )
    queries, scale = _unscaled(first.inputs[0], 1.0)
    columns, scale = _unscaled(first.inputs[1], scale)
    replace_with(first, "AttentionProducts", [queries, columns], scale=scale)
    return True


def _is_along_rows(softmax: ir.Node) -> bool:
    x = softmax.outputs[0]
    return x.dtype in _TYPES and attributes(softmax)["axis"] in (-1, (rank(x) or 0) - 1)


def _before_moves(value: ir.Value | None, *op_types: str) -> tuple[ir.Value | None, list[ir.Node]]:
    """What `value` is before these Reshapes and Casts, and the Reshapes in order."""
    reshapes: list[ir.Node] = []
    wanted = value and value.dtype
    while node := feeds_only(value, *op_types):
        # The kernels keep weights in float32, so only the rounding to the values' type may go.
        if node.op_type == "Cast" and node.outputs[0].dtype not in (wanted, ir.DataType.FLOAT):
            break
        reshapes = [node, *reshapes] if node.op_type == "Reshape" else reshapes
        value = node.inputs[0]
    return value, reshapes


def _without_nan(value: ir.Value | None) -> ir.Value | None:
    """The softmax's result, if `value` is that behind a guard, and nothing else reads it."""
    choice = feeds_only(value, "Where")
    guard = match_nan_guard(choice) if choice else None
    if guard is None or not is_closed(guard.nodes):
        return None
    return guard.x if len(guard.x.uses()) == 2 and not guard.x.is_graph_output() else None


def _first_matmul(value: ir.Value | None, graph: ir.Graph | None, steps: int) -> ir.Node | None:
    """The product of two activations from which elementwise steps make `value`."""
    level = [value]
    for _ in range(steps):
        kept = [x for x in level if x is not None and not x.is_graph_output()]
        found = [made_by(x, "MatMul", "Reshape", "Cast", *ELEMENTWISE) for x in kept]
        nodes = [node for node in dict.fromkeys(found) if node and node.graph is graph]
        for node in nodes:
            if node.op_type == "MatMul" and constant(node.inputs[1]) is None:
                return node if node.outputs[0].dtype in _TYPES else None
        level = [x for node in nodes if node.op_type != "MatMul" for x in node.inputs]
    return None


def _unscaled(value: ir.Value | None, scale: float) -> tuple[ir.Value | None, float]:
    while node := feeds_only(value, "Mul", "Div"):
        pairs = list(either_order(node))[: 2 if node.op_type == "Mul" else 1]
        found = [(x, number) for x, other in pairs if (number := scalar(other, rank(x)))]
        factor = found and (found[0][1] if node.op_type == "Mul" else 1 / found[0][1])
        if not factor or not _MIN_SCALE <= abs(scale * factor) <= _MAX_SCALE:
            break
        value, scale = found[0][0], scale * factor
    return value, scale
