"""Layer and RMS normalization, as exporters spelled them before ONNX had the operators."""

from dataclasses import dataclass

import onnx_ir as ir

from ortcore.graph.nodes import attributes, constant, input_at, rank
from ortcore.kit.patterns.matching import (
    Pattern,
    before_idle_casts,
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


def match_rms_normalization(last: ir.Node) -> NormalizationPattern | None:
    """x / sqrt(mean(x ** 2) + epsilon), from its last Div or Mul. Idle casts may lie between."""
    for numerator, deviation in _quotients(last):
        x, root = before_idle_casts(numerator), _made_by(deviation, "Sqrt")
        padded = _made_by(root.inputs[0], "Add") if root else None
        if x is None or padded is None or not (count := rank(x)):
            continue
        for variance, offset in either_order(padded):
            spread, epsilon = _mean(before_idle_casts(variance)), scalar(offset, count)
            if spread is None or epsilon is None:
                continue
            if before_idle_casts(_squared(spread[0], count)) is x:
                return NormalizationPattern(nodes_between(x, last), x, spread[1], epsilon)
    return None


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    return made_by(before_idle_casts(value), *op_types)


def _denominator(value: ir.Value | None, max_rank: int | None) -> ir.Value | None:
    """The d of 1 / d."""
    node = _made_by(value, "Reciprocal", "Div")
    if node is None or (node.op_type == "Div" and scalar(node.inputs[0], max_rank) != 1):
        return None
    return node.inputs[-1]


def _quotients(node: ir.Node) -> list[tuple[ir.Value | None, ir.Value | None]]:
    if is_operator(node, "Div"):
        return [(node.inputs[0], node.inputs[1])]
    if not is_operator(node, "Mul"):
        return []
    return [(a, _denominator(b, rank(a))) for a, b in either_order(node)]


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
    if (node := _made_by(value, "Pow", "Mul")) is None:
        return None
    base, other = node.inputs
    if node.op_type == "Pow":
        return base if scalar(other, max_rank) == 2 else None
    return base if before_idle_casts(base) is before_idle_casts(other) else None
