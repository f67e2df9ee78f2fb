"""Layer normalization and GELU, where a model spells them out.

As one node, each keeps only its input for the backward pass.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    GeluPattern,
    dims,
    match_gelu,
    match_normalization,
    other_operand,
    read_only_by,
)
from ortcore_training.gradients.tensor import Tensor

# Builds the fused node, given the copy of each value.
Fusion: TypeAlias = Callable[[Callable[[ir.Value], Tensor]], Tensor]


def fusions(nodes: Iterable[ir.Node]) -> dict[ir.Node, Fusion]:
    """By the last node of each pattern. The others stay for as long as anything else reads them."""
    found: dict[ir.Node, Fusion] = {}
    # In other types the single nodes round otherwise, or ONNX Runtime lacks them.
    for node in (node for node in nodes if node.outputs[0].dtype == ir.DataType.FLOAT):
        if gelu := match_gelu(node):
            found[gelu.nodes[-1]] = functools.partial(_gelu, gelu)
        else:
            found.update(_layer_normalization(node))
    return found


def _gelu(pattern: GeluPattern, copy_of: Callable[[ir.Value], Tensor]) -> Tensor:
    return copy_of(pattern.x).op("Gelu", approximate=pattern.approximate)


def _layer_normalization(last: ir.Node) -> dict[ir.Node, Fusion]:
    if (pattern := match_normalization(last)) is None:
        return {}
    axis = -len(pattern.axes)
    sizes = [size for size in (dims(pattern.x) or ())[axis:] if size is not None]
    if pattern.axes != tuple(range(-len(sizes), 0)):
        return {}
    operands = []
    for op_type in ("Mul", "Add"):
        reader = read_only_by(last.outputs[0], op_type)
        operand = other_operand(reader, last.outputs[0]) if reader else None
        if reader is None or reader.graph is not last.graph or dims(operand) != tuple(sizes):
            break
        if operand is None or operand is last.outputs[0]:
            break
        operands.append(operand)
        last = reader

    def build(copy_of: Callable[[ir.Value], Tensor]) -> Tensor:
        affine = map(copy_of, operands) if operands else [np.ones(sizes, np.float32)]
        x = copy_of(pattern.x)
        return x.op("LayerNormalization", *affine, axis=axis, epsilon=pattern.epsilon)

    return {last: build}
