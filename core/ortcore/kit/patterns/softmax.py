"""The guard with which PyTorch zeroes the rows of attention that are wholly masked."""

import onnx_ir as ir

from ortcore.graph.nodes import rank
from ortcore.kit.patterns.matching import Pattern, is_operator, made_by, scalar


def match_nan_guard(where: ir.Node) -> Pattern | None:
    """where(isnan(x), 0, x), where a Softmax computes x."""
    if not is_operator(where, "Where"):
        return None
    condition, zero, x = where.inputs
    test = made_by(condition, "IsNaN")
    if x is None or test is None or test.inputs[0] is not x or not made_by(x, "Softmax"):
        return None
    return Pattern([test, where], x) if scalar(zero, rank(x) or 1) == 0 else None
