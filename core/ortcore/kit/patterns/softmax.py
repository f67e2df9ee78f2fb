"""Around attention's softmax: its scale, and the guard that zeroes wholly masked rows."""

import onnx_ir as ir

from ortcore.graph.nodes import rank
from ortcore.kit.patterns.matching import (
    Pattern,
    either_order,
    feeds_only,
    is_closed,
    is_operator,
    made_by,
    scalar,
)

# Moving a factor outside these could make the scores overflow or underflow.
_MIN_SCALE, _MAX_SCALE = 2**-10, 2**2


def match_nan_guard(where: ir.Node) -> Pattern | None:
    """where(isnan(x), 0, x), where a Softmax computes x."""
    if not is_operator(where, "Where"):
        return None
    condition, zero, x = where.inputs
    test = made_by(condition, "IsNaN")
    if x is None or test is None or test.inputs[0] is not x or not made_by(x, "Softmax"):
        return None
    return Pattern([test, where], x) if scalar(zero, rank(x) or 1) == 0 else None


def before_nan_guard(value: ir.Value | None) -> ir.Value | None:
    """The softmax's result, if `value` is that behind a guard, and nothing else reads it."""
    choice = feeds_only(value, "Where")
    guard = match_nan_guard(choice) if choice else None
    if guard is None or not is_closed(guard.nodes):
        return None
    return guard.x if len(guard.x.uses()) == 2 and not guard.x.is_graph_output() else None


def before_scaling(value: ir.Value | None, scale: float = 1.0) -> tuple[ir.Value | None, float]:
    """`value` before it is scaled by moderate constants, and `scale` times those."""
    while node := feeds_only(value, "Mul", "Div"):
        pairs = list(either_order(node))[: 2 if node.op_type == "Mul" else 1]
        found = [(x, number) for x, other in pairs if (number := scalar(other, rank(x)))]
        factor = found and (found[0][1] if node.op_type == "Mul" else 1 / found[0][1])
        if not factor or not _MIN_SCALE <= abs(scale * factor) <= _MAX_SCALE:
            break
        value, scale = found[0][0], scale * factor
    return value, scale
