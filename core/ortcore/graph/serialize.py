"""Writing a graph as ONNX protobuf, for libraries and files that want that."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ortcore.contract.types import Array
from ortcore.graph.nodes import constant
from ortcore.graph.types import type_to_proto

_Kind = ir.AttributeType


def to_proto(
    graph: ir.Graph, *, inline_bytes: int | None = None
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The graph as a model, and by name the weights left out of it.

    A weight of more than `inline_bytes` is declared as an input, after the graph's own, so that
    the caller can pass it by reference. With None, all weights are copied into the model.
    """
    opsets = [onnx.helper.make_opsetid(*entry) for entry in graph.opset_imports.items()]
    model = onnx.ModelProto(
        ir_version=onnx.IR_VERSION, opset_import=opsets, producer_name="ortcore"
    )
    _write_graph(graph, model.graph)
    apart = {}
    for name, value in graph.initializers.items():
        array = constant(value)
        assert array is not None
        if inline_bytes is not None and array.nbytes > inline_bytes:
            apart[name] = array
            model.graph.input.append(_value_info(value))
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model, apart


def node_to_proto(
    node: ir.Node, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> onnx.NodeProto:
    if inputs is None:
        inputs = ["" if value is None else value.name or "" for value in node.inputs]
    if outputs is None:
        outputs = [value.name or "" for value in node.outputs]
    proto = onnx.NodeProto(
        op_type=node.op_type, domain=node.domain, name=node.name, input=inputs, output=outputs
    )
    for attribute in node.attributes.values():
        _write_attribute(attribute, proto.attribute.add())
    return proto


def _write_graph(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    proto.name = graph.name or "graph"
    proto.input.extend(map(_value_info, graph.inputs))
    proto.output.extend(map(_value_info, graph.outputs))
    for node in graph:
        proto.node.append(node_to_proto(node))
        inner = (v for v in node.outputs if v.name and v.type and not v.is_graph_output())
        proto.value_info.extend(map(_value_info, inner))


def _value_info(value: ir.Value) -> onnx.ValueInfoProto:
    shape = value.shape
    sizes = None if shape is None else [d if isinstance(d, int) else d.value for d in shape]
    return onnx.ValueInfoProto(name=value.name, type=type_to_proto(value.type, sizes))


def _write_attribute(attribute: ir.Attr, proto: onnx.AttributeProto) -> None:
    name, kind, value = attribute.name, attribute.type, attribute.value
    if kind == _Kind.GRAPH:
        proto.name, proto.type = name, onnx.AttributeProto.GRAPH
        _write_graph(value, proto.g)
        return
    if kind == _Kind.TENSOR:
        value = onnx.numpy_helper.from_array(value.numpy())
    elif kind == _Kind.TYPE_PROTO:
        value = type_to_proto(value.type)
    proto.CopyFrom(onnx.helper.make_attribute(name, value, attr_type=int(kind)))
