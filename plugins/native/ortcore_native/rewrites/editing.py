"""What every rewrite does."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortcore_native.lowering.table import FUSED


def replace_with(
    last: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Node:
    """Put a fused node in place of `last`. The nodes that only `last` needed are dropped later."""
    assert last.graph is not None
    outputs = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in last.outputs]
    listed = ir.convenience.convert_attributes(attributes)
    node = ir.Node(FUSED, op_type, inputs, listed, outputs=outputs, version=1, name=last.name)
    last.graph.insert_after(last, node)
    ir.convenience.replace_all_uses_with(last.outputs, outputs, replace_graph_outputs=True)
    return node
