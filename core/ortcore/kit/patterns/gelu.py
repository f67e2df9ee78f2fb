"""GELU, found by multiplying its arithmetic out, since no two exporters order it alike."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from ortcore.graph.nodes import rank
from ortcore.kit.patterns.matching import (
    Pattern,
    is_operator,
    made_by,
    nodes_between,
    only_reader,
    scalar,
)

# Coefficients by the powers of two variables.
Polynomial: TypeAlias = dict[tuple[int, int], float]

_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Div", "Pow")
_MAX_DEPTH = 5
_FLOAT16_TOLERANCE = 2e-3
_SLOPE = math.sqrt(2 / math.pi)
_ARGUMENTS: dict[str, Polynomial] = {
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715},
}
_RESULT: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}


@dataclass(frozen=True)
class GeluPattern(Pattern):
    # As the attribute of the operator Gelu.
    approximate: Literal["none", "tanh"]


def match_gelu(node: ir.Node, *, tolerance: float = 1e-5) -> GeluPattern | None:
    """x * (1 + f(p(x))) / 2, where `node` is f: an Erf or a Tanh.

    Exporters round the coefficients of p, so these may be off by the relative `tolerance`.
    """
    if not is_operator(node, *_ARGUMENTS):
        return None
    argument, curve = node.inputs[0], node.outputs[0]
    if curve.dtype == ir.DataType.FLOAT16:
        tolerance = max(tolerance, _FLOAT16_TOLERANCE)
    for x in _ancestors(argument, _MAX_DEPTH):
        if not _agree(_expanded(argument, x, curve), _ARGUMENTS[node.op_type], tolerance):
            continue
        if (last := _gate(x, curve)) is not None:
            nodes = nodes_between(x, last)
            return GeluPattern(nodes, x, "tanh" if node.op_type == "Tanh" else "none")
    return None


def _gate(x: ir.Value, curve: ir.Value) -> ir.Node | None:
    """The node that gives x * (1 + curve) / 2."""
    value = curve
    for _ in range(_MAX_DEPTH):
        if (node := only_reader(value)) is None or not is_operator(node, *_ARITHMETIC):
            break
        value = node.outputs[0]
        if _agree(_expanded(value, x, curve), _RESULT, 1e-7):
            return node
    return None


def _ancestors(value: ir.Value | None, depth: int) -> Iterator[ir.Value]:
    if depth and (node := made_by(value, *_ARITHMETIC)):
        for operand in node.inputs[:2]:
            if operand is not None and operand.const_value is None:
                yield operand
                yield from _ancestors(operand, depth - 1)


def _expanded(
    value: ir.Value | None, x: ir.Value, y: ir.Value, depth: int = _MAX_DEPTH
) -> Polynomial | None:
    if value is x or value is y:
        return {(1, 0) if value is x else (0, 1): 1.0}
    if (number := scalar(value, rank(x))) is not None:
        return {(0, 0): number}
    node = made_by(value, *_ARITHMETIC)
    if node is None or len(node.inputs) != 2 or not depth:
        return None
    a, b = (_expanded(operand, x, y, depth - 1) for operand in node.inputs)
    if a is None or b is None:
        return None
    if node.op_type == "Mul":
        return _product(a, b)
    number = b[0, 0] if b.keys() == {(0, 0)} else None
    if node.op_type == "Div":
        return _product(a, {(0, 0): 1 / number}) if number else None
    if node.op_type == "Pow":
        return _product(a, a if number == 2 else _product(a, a)) if number in (2, 3) else None
    sign = -1 if node.op_type == "Sub" else 1
    return {powers: a.get(powers, 0) + sign * b.get(powers, 0) for powers in a | b}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for ((i, j), first), ((k, l), second) in itertools.product(a.items(), b.items()):
        result[i + k, j + l] += first * second
    return dict(result)


def _agree(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    return (
        found is not None
        and found.keys() == wanted.keys()
        and all(math.isclose(found[key], wanted[key], rel_tol=tolerance) for key in wanted)
    )
