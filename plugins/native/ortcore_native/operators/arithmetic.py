"""Elementwise operators."""

from typing import Any

from ortcore_native.language import Value
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import ELEMENTWISE, NUMBERS, lowers
from ortcore_native.lowering.tensors import Tensor


def add(a: Value, b: Value) -> Value:
    return a + b


def subtract(a: Value, b: Value) -> Value:
    return a - b


def multiply(a: Value, b: Value) -> Value:
    return a * b


_FUNCTIONS = {"Add": add, "Sub": subtract, "Mul": multiply}
ELEMENTWISE.update(_FUNCTIONS)


@lowers(*_FUNCTIONS, since=7, types=NUMBERS)
def binary(p: Program, a: Tensor, b: Tensor, *, node: Any) -> Tensor:
    return p.map(_FUNCTIONS[node.op_type], a, b)
