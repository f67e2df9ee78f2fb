"""Graphs on which OpenVINO's CPU compiler would crash, and the property that avoids it."""

from collections.abc import Iterable
from typing import Any

_ENDS_THE_KERNEL = frozenset(
    {"Result", "Concat", "Gather", "Slice", "ShapeOf", "MVN", "Convolution", "GroupConvolution"}
)


def safe_properties(nodes: Iterable[Any]) -> dict[str, str]:
    """Its kernel generator dies merging attention's kernel with another operand's."""
    pending = [(node, False) for node in nodes if node.get_type_name() == "Softmax"]
    seen = set()
    while pending:
        node, is_attended = pending.pop()
        for port in node.output(0).get_target_inputs():
            reader = port.get_node()
            kind, operands = reader.get_type_name(), reader.input_values()
            computed = sum(value.get_node().get_type_name() != "Constant" for value in operands)
            if kind in _ENDS_THE_KERNEL or (kind in ("MatMul", "Reshape") and is_attended):
                continue
            if is_attended and computed > 1:
                return {"SNIPPETS_MODE": "DISABLE"}
            if (state := (reader.get_instance_id(), is_attended)) not in seen:
                seen.add(state)
                pending.append((reader, is_attended or kind == "MatMul"))
    return {}
