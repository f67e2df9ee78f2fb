"""Building an onnx_ir graph from protobuf: sorted, functions inlined and constants lifted."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortcore.contract.errors import InvalidGraph
from ortcore.contract.types import Array
from ortcore.graph import limits
from ortcore.graph.functions import LocalFunctions, opset_imports, standard_domain
from ortcore.graph.gradients import with_body
from ortcore.graph.names import Names
from ortcore.graph.nodes import identity
from ortcore.graph.ordering import sort_nodes
from ortcore.graph.schemas import find_schema, newest_opsets
from ortcore.graph.tensors import as_tensor, constant_value
from ortcore.graph.types import dims_from_proto, shape_of, type_from_proto
from ortcore.graph.validate import check_node
from ortcore.graph.weights import WeightReader

_Kind = ir.AttributeType
_CONSTANT_TYPES: Mapping[int, Any] = {
    **dict.fromkeys((_Kind.FLOAT, _Kind.FLOATS), np.float32),
    **dict.fromkeys((_Kind.INT, _Kind.INTS), np.int64),
    **dict.fromkeys((_Kind.STRING, _Kind.STRINGS), object),
}


@dataclass(frozen=True)
class Scope:
    """What names mean within one graph or one call of a function."""

    values: ChainMap[str, ir.Value | None]
    opsets: Mapping[str, int]
    # The final names of those values that may not take a fresh one.
    reserved: Mapping[str, str] = field(default_factory=dict)
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    # The calling node's attributes, each with the scope that it was written in.
    arguments: Mapping[str, tuple[onnx.AttributeProto, "Scope"]] = field(default_factory=dict)
    prefix: str = ""
    nesting: int = 0


class GraphReader:
    """The constants of every scope become initializers of the outermost graph."""

    def __init__(self, weights: WeightReader, functions: LocalFunctions, names: Names) -> None:
        self.constants: list[ir.Value] = []
        self._weights = weights
        self._functions = functions
        self._names = names
        self._count = 0
        # A function's tensors are read once however often it is called.
        self._tensors: dict[int, tuple[onnx.AttributeProto, Array]] = {}

    def graph(
        self, proto: onnx.GraphProto, scope: Scope, given: Mapping[str, Array] | None = None
    ) -> ir.Graph:
        """`given` has the outermost graph's initializers that have been read already."""
        outermost = scope.nesting == 0
        declared = {v.name: v.type for v in (*proto.value_info, *proto.output, *proto.input)}
        scope = replace(scope, values=scope.values.new_child(), declared=declared)
        for tensor in proto.initializer:
            known = given.get(tensor.name) if given else None
            array = self._weights.dense(tensor) if known is None else known
            self._constant(tensor.name, array, scope)
        for sparse in proto.sparse_initializer:
            self._constant(sparse.values.name, self._weights.sparse(sparse), scope)
        initialized = set(scope.values.maps[0])
        inputs = [self._define(v.name, scope) for v in proto.input if v.name not in initialized]

        nodes: list[ir.Node] = []
        self._nodes(sort_nodes(proto.node, scope.values), scope, nodes)
        local = {*inputs, *(value for node in nodes for value in node.outputs)}
        outputs = []
        for name in (output.name for output in proto.output):
            value = scope.values.get(name) if name else None
            if value is None:
                raise InvalidGraph(f"Graph output {name!r} is undefined: nothing produces it.")
            if value.name != name if outermost else value not in local:
                final = name if outermost else self._names.fresh(name)
                nodes.append(identity(value, final, scope.opsets))
                value = scope.values[name] = nodes[-1].outputs[0]
                local.add(value)
            outputs.append(value)
        return ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=self.constants if outermost else (),
            opset_imports=dict(scope.opsets),
            name=str(proto.name),
        )

    def inline(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, scope: Scope, into: list[ir.Node]
    ) -> None:
        """Append the nodes that `call` stands for, and define its outputs in `scope`."""
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise InvalidGraph(
                f"Node {call.name!r} has more inputs or outputs than function {function.name!r}."
            )
        operands: dict[str, ir.Value | None] = dict.fromkeys(function.input)
        operands.update(zip(function.input, (scope.values.get(name) for name in call.input)))
        results = [
            (formal, actual) for formal, actual in zip(function.output, call.output) if actual
        ]
        arguments = {default.name: (default, scope) for default in function.attribute_proto}
        arguments.update(self._resolved_attributes(call, scope))
        inner = Scope(
            # A standard function may splice in the nodes of a body, with what those capture.
            scope.values.new_child(operands),
            {**scope.opsets, **opset_imports(function.opset_import)},
            {formal: self._final_name(actual, scope) for formal, actual in results},
            {value.name: value.type for value in function.value_info},
            arguments,
            self._node_name(call, scope) + "/",
            scope.nesting,
        )
        self._nodes(self._functions.sorted_nodes(function, inner.values), inner, into)
        for formal, actual in results:
            if inner.values.maps[0].get(formal) is None:
                raise InvalidGraph(f"Function {function.name!r} does not produce {formal!r}.")
            self._bind(actual, inner.values[formal], scope)

    def _nodes(self, protos: Sequence[onnx.NodeProto], scope: Scope, into: list[ir.Node]) -> None:
        for proto in protos:
            domain = standard_domain(proto.domain)
            if function := self._functions.called_by(proto):
                self.inline(function, proto, scope, into)
            elif proto.op_type == "Constant" and not domain:
                self._constant_node(proto, scope)
            else:
                into.append(self._node(with_body(proto, protos), domain, scope))

    def _node(self, proto: onnx.NodeProto, domain: str, scope: Scope) -> ir.Node:
        name, op_type = self._node_name(proto, scope), _text(proto.op_type)
        # ONNX Runtime's optimizer can leave its own domain unimported, and ONNX Runtime loads that.
        opset = scope.opsets.get(domain, None if domain in newest_opsets() else 1)
        if opset is None:
            raise InvalidGraph(
                f"{op_type} node {name!r} is of domain {domain!r}, for which the model imports "
                "no opset."
            )
        schema = find_schema(domain, op_type, opset)
        inputs = [scope.values[value] if value else None for value in proto.input]
        attributes = [
            self._attribute(key, *found, name, scope.nesting)
            for key, found in self._resolved_attributes(proto, scope)
        ]
        outputs = list(proto.output)
        if not any(outputs):
            outputs = outputs[:1] or [""]
        if not (schema and schema.variadic):
            _trim(inputs, 0)
            _trim(outputs, schema.output_range[0] if schema else 1)
        node = ir.Node(
            domain,
            op_type,
            inputs,
            attributes,
            outputs=[self._define(output, scope) for output in outputs],
            version=schema.version if schema else opset,
            name=name,
        )
        if schema:
            check_node(node, schema)
        return node

    def _node_name(self, proto: onnx.NodeProto, scope: Scope) -> str:
        self._count += 1
        if scope.prefix:
            self._functions.count_inlined_node()
        return scope.prefix + _text(proto.name or f"{proto.op_type}_{self._count - 1}")

    def _resolved_attributes(
        self, proto: onnx.NodeProto, scope: Scope
    ) -> Iterable[tuple[str, tuple[onnx.AttributeProto, Scope]]]:
        for attribute in proto.attribute:
            name = _text(attribute.name)
            if not attribute.ref_attr_name:
                if not name.startswith("__"):  # Reserved for tools' own notes.
                    yield name, (attribute, scope)
            elif attribute.ref_attr_name in scope.arguments:
                yield name, scope.arguments[attribute.ref_attr_name]

    def _attribute(
        self, name: str, proto: onnx.AttributeProto, scope: Scope, node: str, nesting: int
    ) -> ir.Attr:
        kind: int = proto.type
        value: Any
        if kind == _Kind.GRAPH:
            if nesting >= limits.MAX_NESTING:
                raise InvalidGraph(
                    f"Graphs nest deeper than the limit of {limits.MAX_NESTING} at node {node!r}."
                )
            value = self.graph(proto.g, replace(scope, reserved={}, nesting=nesting + 1))
        elif kind in (_Kind.TENSOR, _Kind.SPARSE_TENSOR):
            kind, value = _Kind.TENSOR, as_tensor(self._tensor(proto))
        elif kind == _Kind.TYPE_PROTO:
            value = ir.TypeAndShape(type_from_proto(proto.tp), None)
        elif kind == _Kind.STRING:
            value = _decoded(proto.s)
        elif kind == _Kind.STRINGS:
            value = tuple(map(_decoded, proto.strings))
        elif kind in _CONSTANT_TYPES:
            value = onnx.helper.get_attribute_value(proto)
        else:
            raise InvalidGraph(f"Attribute {name!r} of node {node!r} has no supported type.")
        return ir.Attr(name, _Kind(kind), value)

    def _tensor(self, proto: onnx.AttributeProto) -> Array:
        if id(proto) not in self._tensors:
            dense = proto.type == proto.TENSOR
            array = (
                self._weights.dense(proto.t) if dense else self._weights.sparse(proto.sparse_tensor)
            )
            self._tensors[id(proto)] = proto, array
        return self._tensors[id(proto)][1]

    def _constant_node(self, proto: onnx.NodeProto, scope: Scope) -> None:
        name = self._node_name(proto, scope)
        found = [source for _, source in self._resolved_attributes(proto, scope)]
        if len(found) != 1 or len(proto.output) != 1 or found[0][0].HasField("g"):
            raise InvalidGraph(f"Constant node {name!r} must have one value and one output.")
        attribute = found[0][0]
        if attribute.type in _CONSTANT_TYPES:
            value = self._attribute("value", attribute, scope, name, scope.nesting).value
            array = np.array(value, _CONSTANT_TYPES[attribute.type])
        else:
            array = self._tensor(attribute)
        if proto.output[0]:
            self._constant(proto.output[0], array, scope)

    def _constant(self, name: str, array: Array, scope: Scope) -> None:
        if not name:
            raise InvalidGraph("An initializer has no name.")
        self.constants.append(constant_value(self._final_name(name, scope), array))
        self._bind(name, self.constants[-1], scope)

    def _define(self, name: str, scope: Scope) -> ir.Value:
        if not name:
            return ir.Value(name="")
        value = ir.Value(name=self._final_name(name, scope))
        if (declared := scope.declared.get(name)) is not None:
            value.type, value.shape = type_from_proto(declared), shape_of(dims_from_proto(declared))
        self._bind(name, value, scope)
        return value

    def _bind(self, name: str, value: ir.Value | None, scope: Scope) -> None:
        if name in scope.values.maps[0]:
            raise InvalidGraph(f"Value {name!r} is defined twice in one graph.")
        scope.values[name] = value

    def _final_name(self, name: str, scope: Scope) -> str:
        return _text(scope.reserved.get(name) or self._names.fresh(scope.prefix + _text(name)))


def _trim(items: list[Any], fewest: int) -> None:
    while len(items) > fewest and not items[-1]:
        items.pop()


def _text(name: str | bytes) -> str:
    # Protobuf hands back bytes for a string field that is not UTF-8.
    if isinstance(name, bytes):
        raise InvalidGraph(f"The name {name!r} is not valid UTF-8.")
    return name


def _decoded(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
