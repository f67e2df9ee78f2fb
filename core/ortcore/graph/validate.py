"""Checking a node's form against its operator's definition."""

import onnx_ir as ir

from ortcore.contract.errors import InvalidGraph
from ortcore.contract.operators import Operator
from ortcore.graph.gradients import BODY, GRADIENT
from ortcore.graph.nodes import describe, input_at
from ortcore.graph.schemas import Schema


def check_node(node: ir.Node, definition: Schema | Operator) -> None:
    if fault := _missing_part(node, definition) or (
        isinstance(definition, Schema) and _unknown_part(node, definition)
    ):
        raise InvalidGraph(f"{describe(node)} is invalid: {fault}.")


def _missing_part(node: ir.Node, definition: Schema | Operator) -> str | None:
    for position in definition.required_inputs:
        if input_at(node, position) is None:
            return f"it lacks input {position}"
    for name in definition.required_attributes:
        if name not in node.attributes:
            return f"it lacks the attribute {name!r}"
    return None


def _unknown_part(node: ir.Node, schema: Schema) -> str | None:
    operator = f"version {schema.version} of {node.op_type}"
    for side, count, (fewest, most) in (
        ("inputs", len(node.inputs), schema.input_range),
        ("outputs", len(node.outputs), schema.output_range),
    ):
        if not fewest <= count <= most:
            bound = f"at least {fewest}" if count < fewest else f"at most {most}"
            return f"it has {count} {side}, and {operator} takes {bound}"
    for name, attribute in node.attributes.items():
        expected = schema.attribute_types.get(name)
        if (node.domain, node.op_type) == GRADIENT and name == BODY:
            expected = ir.AttributeType.GRAPH
        if expected is None:
            valid = ", ".join(sorted(schema.attribute_types)) or "none"
            return f"{operator} has no attribute {name!r} (it has {valid})"
        if attribute.type != expected:
            return f"attribute {name!r} is {attribute.type.name} and must be {expected.name}"
        if isinstance(attribute.value, bytes):
            return f"attribute {name!r} is not valid UTF-8"
    return None
