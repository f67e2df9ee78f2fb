"""The nodes that define a standard operator which ONNX gives as a function."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ortcore.graph.external import ExternalData
from ortcore.graph.files import ExternalFiles
from ortcore.graph.functions import LocalFunctions
from ortcore.graph.names import Names
from ortcore.graph.nodes import dims, reads
from ortcore.graph.reader import GraphReader, Scope
from ortcore.graph.schemas import Schema
from ortcore.graph.serialize import node_to_proto
from ortcore.graph.types import type_to_proto
from ortcore.graph.weights import WeightReader


class Expansion(NamedTuple):
    nodes: list[ir.Node]
    # The values that `nodes` read in place of each value that the original node read.
    stand_ins: dict[ir.Value, ir.Value]
    outputs: list[ir.Value | None]


def expand_function(
    node: ir.Node,
    schema: Schema,
    operands: Sequence[ir.Value | None],
    opsets: Mapping[str, int],
    names: Names,
) -> Expansion | None:
    """`operands` carry the inferred types of the node's inputs, on which some bodies depend."""
    call = node_to_proto(node)
    for name, attribute in schema.definition.attributes.items():
        if attribute.default_value.type and name not in node.attributes:
            call.attribute.append(attribute.default_value)
    function = _function(schema.definition, call, operands, opsets.get(node.domain, schema.version))
    if function is None:
        return None
    stand_ins = {value: ir.Value(name=value.name) for value in reads(node)}
    values = ChainMap[str, ir.Value | None]({}, {str(v.name): v for v in stand_ins.values()})
    scope = Scope(values, opsets, reserved={name: name for name in call.output})
    nodes: list[ir.Node] = []
    reader = GraphReader(WeightReader(ExternalData(ExternalFiles(None))), LocalFunctions(), names)
    reader.inline(function, call, scope, nodes)
    return Expansion(nodes, stand_ins, [values.get(name) for name in call.output])


def _function(
    definition: Any,  # An OpSchema, whose stubs lack these members.
    call: onnx.NodeProto,
    operands: Sequence[ir.Value | None],
    opset: int,
) -> onnx.FunctionProto | None:
    fixed = definition.function_opset_versions
    versions = sorted(fixed or definition.context_dependent_function_opset_versions)
    version = max((v for v in versions if v <= opset), default=versions[0])
    if fixed:
        data = definition.get_function_with_opset_version(version)
    else:
        types = [type_to_proto(v and v.type, dims(v)).SerializeToString() for v in operands]
        try:
            data = definition.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        except (RuntimeError, ValueError, onnx.checker.ValidationError):
            return None
    function = onnx.FunctionProto.FromString(data)
    return function if function.node else None
