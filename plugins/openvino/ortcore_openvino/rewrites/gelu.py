"""GELU, found by multiplying its arithmetic out, since no two exporters order it alike."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

import onnx_ir as ir

from ortcore_openvino.rewrites.matching import insert, made_by, only_reader, replace, scalar

# Coefficients by the powers of two variables.
Polynomial: TypeAlias = dict[tuple[int, int], float]

_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Div", "Pow")
_MAX_DEPTH = 5
_SLOPE = math.sqrt(2 / math.pi)
_ARGUMENTS: dict[str, Polynomial] = {
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715},
}
_RESULT: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}


def fuse_gelu(node: ir.Node) -> bool:
    """x * (1 + f(p(x))) / 2, where `node` is f."""
    argument, curve = node.inputs[0], node.outputs[0]
    # Exporters round the constants to the tensor's type, or to a few digits.
    tolerance = 2e-3 if curve.dtype == ir.DataType.FLOAT16 else 1e-5
    for x in _ancestors(argument, _MAX_DEPTH):
        if not _agree(_expanded(argument, x, curve), _ARGUMENTS[node.op_type], tolerance):
            continue
        value = curve
        for _ in range(_MAX_DEPTH):
            if (last := only_reader(value)) is None:
                break
            value = last.outputs[0]
            if _agree(_expanded(value, x, curve), _RESULT, 1e-7):
                mode = "tanh" if node.op_type == "Tanh" else "none"
                replace(value, insert(last, "Gelu", [x], named_after=node, approximate=mode))
                return True
    return False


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
    if (number := scalar(value, x)) is not None:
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
