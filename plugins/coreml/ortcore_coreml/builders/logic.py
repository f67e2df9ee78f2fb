"""Comparisons, logic and selection."""

import numpy as np
import onnx_ir as ir

from ortcore_coreml.builders.table import builder
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.tensor import BOOL, INT, Tensor, ints


@builder("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", since=7)
def compare(a: Tensor, b: Tensor, *, node: ir.Node) -> Tensor:
    if a.dtype == BOOL:
        a, b = a.to(INT), b.to(INT)
    return a.combine(node.op_type, b)


@builder("And", "Or", "Xor", since=7)
def logical(a: Tensor, b: Tensor, *, node: ir.Node) -> Tensor:
    return a.combine(node.op_type, b)


@builder("Not")
def negation(x: Tensor) -> Tensor:
    return ~x


@builder("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return shapes.where(condition, a, b)


@builder("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    rows, columns = (shapes.iota(shapes.size_of(x, x.axis(axis))) for axis in (-2, -1))
    diagonal = columns - shapes.unsqueeze(rows, [1])
    offset = shapes.reshape(k, []) if k else ints(0)
    if offset.data is not None:
        offset = ints(np.clip(offset.data, -shapes.LONGEST_AXIS, shapes.LONGEST_AXIS))
    return shapes.where(diagonal >= offset if upper else offset >= diagonal, x, 0)
