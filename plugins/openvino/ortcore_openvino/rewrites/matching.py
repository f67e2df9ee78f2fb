"""Reading and editing a graph, as every rewrite does."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import add_constant, constant, dims
from ortcore_openvino.table import FUSED

# The version of each standard operator that rewrites make.
_VERSIONS = {"Gelu": 20, "Slice": 13, "Transpose": 13, "Where": 16}


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of these standard operators."""
    node = value.producer() if value is not None else None
    is_wanted = node and node.op_type in op_types and not node.domain and not node.doc_string
    return node if is_wanted else None


def only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def feeds_only(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """As `made_by`, for a value that one node reads, and so disappears with a fusion."""
    return made_by(value, *op_types) if value is not None and only_reader(value) else None


def either_order(node: ir.Node) -> Iterator[tuple[Any, Any]]:
    if len(node.inputs) == 2:
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def scalar(value: ir.Value | None, beside: ir.Value | None) -> float | None:
    """A finite constant of one element, which would not add axes to `beside`."""
    array = constant(value)
    if array is None or array.size != 1 or array.ndim > (rank(beside) or 0):
        return None
    number = float(array.item())
    return number if math.isfinite(number) else None


def operand_or_attribute(node: ir.Node, position: int, name: str) -> list[int] | None:
    if name in node.attributes:
        return list(node.attributes[name].value)
    array = constant(node.inputs[position]) if position < len(node.inputs) else None
    return None if array is None else array.ravel().tolist()


def insert(
    before: ir.Node,
    op_type: str,
    inputs: Sequence[Any],
    *,
    named_after: ir.Node | None = None,
    **attributes: Any,
) -> ir.Value:
    """A new node's output. Inputs may be arrays. An operator not in `_VERSIONS` is our own."""
    graph = before.graph
    assert graph is not None
    operands = [add_constant(graph, x) if isinstance(x, np.ndarray) else x for x in inputs]
    node = ir.Node(
        "" if op_type in _VERSIONS else FUSED,
        op_type,
        operands,
        ir.convenience.convert_attributes(attributes),
        version=_VERSIONS.get(op_type, 1),
        name=(named_after or before).name,
    )
    graph.insert_before(before, node)
    return node.outputs[0]


def replace(old: ir.Value, new: ir.Value) -> None:
    """Have everything that reads `old` read `new`."""
    if new.type is None:
        new.type = old.type
    if dims(new) is None:
        new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
