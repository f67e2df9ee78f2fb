"""Editing a graph, as every rewrite does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import add_constant, dims
from ortcore_openvino.table import FUSED

# The version of each standard operator that rewrites make.
_VERSIONS = {"Gelu": 20, "Transpose": 13, "Where": 16}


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
