"""Following shape tensors of which only some entries are known.

Exporters build a Reshape's target from Shape, Gather and Concat. Tracking the known entries gives
the ranks and sizes that providers need, and turns a fully known result into a constant.
"""

import contextlib
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortcore.contract.types import Array
from ortcore.graph.nodes import attributes, constant, dims, input_at, static_shape
from ortcore.graph.types import Dims

# Stands for an unknown entry. The operators below only move entries, so their kernels carry it.
_HOLE = np.iinfo(np.int64).min + 1009
_MOVERS = frozenset({"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Cast"})
_MAX_ENTRIES = 64


class ShapeValues:
    def __init__(self, evaluate: Callable[[ir.Node, list[Array | None]], list[Array] | None]):
        self._evaluate = evaluate
        self._partial: dict[ir.Value, Array] = {}

    def track(self, node: ir.Node) -> Array | None:
        """Note what is known of the node's output, and return it if that is everything."""
        result = None if node.domain else self._compute(node)
        if result is None:
            return None
        if (result != _HOLE).all():
            return result
        self._partial[node.outputs[0]] = result
        return None

    def _compute(self, node: ir.Node) -> Array | None:
        first, output = input_at(node, 0), node.outputs[0]
        if node.op_type == "Shape" and (sizes := dims(first)) is not None:
            part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            return np.array([_HOLE if size is None else size for size in sizes[part]], np.int64)
        if node.op_type == "Size" and (shape := static_shape(first)) is not None:
            return np.array(np.prod(shape, dtype=np.int64))
        if output.dtype != ir.DataType.INT64 or not _is_short(output):
            return None
        if node.op_type == "Concat":
            operands = [self._entries(value) for value in node.inputs]
        elif node.op_type in _MOVERS and first in self._partial:
            operands = [self._entries(first), *map(constant, node.inputs[1:])]
        else:
            return None
        if any(array is None and value is not None for array, value in zip(operands, node.inputs)):
            return None
        results = self._evaluate(node, operands)
        return results[0] if results else None

    def _entries(self, value: ir.Value | None) -> Array | None:
        if value is None or not _is_short(value):
            return None
        known = self._partial.get(value, constant(value))
        return np.full(static_shape(value) or (), _HOLE) if known is None else known

    def output_dims(self, node: ir.Node) -> Dims | None:
        """The first output's dimensions, where a partly known operand says more than ONNX."""
        if node.domain:
            return None
        if node.op_type == "Slice":
            return _slice_dims(node)
        if node.op_type not in ("Reshape", "Expand", "ConstantOfShape"):
            return None
        entries = self._entries(node.inputs[-1]) if input_at(node, 0) else None
        if entries is None or entries.ndim != 1 or entries.dtype != np.int64:
            return None
        target = [size if size >= 0 else None for size in entries.tolist()]
        source = dims(node.inputs[0])
        if node.op_type == "Reshape" and not node.attributes.get_int("allowzero"):
            copied = [*(source or ()), *[None] * len(target)]
            return tuple(old if size == 0 else size for size, old in zip(target, copied))
        if node.op_type == "Expand":
            return None if source is None else _broadcast(source, tuple(target))
        return tuple(target)


def _is_short(value: ir.Value) -> bool:
    shape = static_shape(value)
    return shape is not None and len(shape) <= 1 and sum(shape) <= _MAX_ENTRIES


def _broadcast(first: Dims, second: Dims) -> Dims:
    rank = max(len(first), len(second))
    pairs = zip(*((1,) * (rank - len(side)) + side for side in (first, second)))
    return tuple(b if a == 1 or (a is None and b != 1) else a for a, b in pairs)


def _slice_dims(node: ir.Node) -> Dims | None:
    """Axes that are not sliced keep their size, whatever the bounds."""
    source, given = dims(node.inputs[0]), input_at(node, 3)
    axes = attributes(node).get("axes") if given is None else constant(given)
    if source is None or axes is None:
        return None
    sizes = list(source)
    with contextlib.suppress(IndexError, TypeError):
        for axis in axes:
            sizes[axis] = None
        return tuple(sizes)
    return None
