"""Layer normalization, as exporters spelled it before ONNX had the operator."""

from dataclasses import dataclass

import onnx_ir as ir

from ortcore.graph.nodes import attributes, constant, input_at, rank
from ortcore.kit.patterns.matching import (
    Pattern,
    either_order,
    is_operator,
    made_by,
    nodes_between,
    scalar,
)

_Mean = tuple[ir.Value, tuple[int, ...]]


@dataclass(frozen=True)
class NormalizationPattern(Pattern):
    # Sorted, and counted from the end if the rank of `x` is known.
    axes: tuple[int, ...]
    epsilon: float


def match_normalization(last: ir.Node) -> NormalizationPattern | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon), from its last Div or Mul."""
    for centred, deviation in _quotients(last):
        root = made_by(deviation, "Sqrt")
        padded = made_by(root.inputs[0], "Add") if root else None
        if padded is None or (mean := _subtracted_mean(centred)) is None:
            continue
        x, axes = mean
        max_rank = rank(x) or 1
        for variance, offset in either_order(padded):
            spread, epsilon = _mean(variance), scalar(offset, max_rank)
            if spread is None or spread[1] != axes or epsilon is None or epsilon < 0:
                continue
            if _subtracted_mean(_squared(spread[0], max_rank)) == mean:
                return NormalizationPattern(nodes_between(x, last), x, axes, epsilon)
    return None


def _quotients(node: ir.Node) -> list[tuple[ir.Value | None, ir.Value | None]]:
    if is_operator(node, "Div"):
        return [(node.inputs[0], node.inputs[1])]
    if not is_operator(node, "Mul"):
        return []
    pairs = [(a, made_by(b, "Reciprocal")) for a, b in either_order(node)]
    return [(numerator, inverse.inputs[0]) for numerator, inverse in pairs if inverse]


def _mean(value: ir.Value | None) -> _Mean | None:
    """The operand and the axes of a mean that keeps its rank."""
    node = made_by(value, "ReduceMean")
    if node is None or (x := node.inputs[0]) is None:
        return None
    given, operand = attributes(node), constant(input_at(node, 1))
    listed = given.get("axes", ()) if operand is None else operand.ravel().tolist()
    axes = sorted(axis - (rank(x) or 0) if axis >= 0 else axis for axis in listed)
    return (x, tuple(axes)) if axes and given["keepdims"] else None


def _subtracted_mean(value: ir.Value | None) -> _Mean | None:
    """The x and the axes of x - mean(x)."""
    if (difference := made_by(value, "Sub")) is None:
        return None
    mean = _mean(difference.inputs[1])
    return mean if mean is not None and mean[0] is difference.inputs[0] else None


def _squared(value: ir.Value, max_rank: int) -> ir.Value | None:
    if (node := made_by(value, "Pow", "Mul")) is None:
        return None
    base, other = node.inputs
    is_square = scalar(other, max_rank) == 2 if node.op_type == "Pow" else base is other
    return base if is_square else None
