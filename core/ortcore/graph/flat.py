"""A prepared graph as nested tuples, which pickle and hash. Weights travel apart."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import xxhash

from ortcore.contract.cache import release_pages
from ortcore.contract.types import Array, dtype_of
from ortcore.graph.collector import collector_paused
from ortcore.graph.nodes import constant, dims, inconsistency, numpy_dtype, with_inconsistency
from ortcore.graph.tensors import as_tensor, constant_value
from ortcore.graph.types import Dims, new_value, parse_type, type_name

_Kind = ir.AttributeType
# Mapped weights of this size leave memory once hashed: on a cache hit they are never read again.
_RELEASE_FROM_BYTES = 2**20


class FlatValue(NamedTuple):
    name: str
    type: str
    dims: Dims | None


class FlatNode(NamedTuple):
    domain: str
    op_type: str
    version: int | None
    name: str | None
    inputs: tuple[str | None, ...]
    outputs: tuple[FlatValue, ...]
    attributes: tuple[tuple[str, int, Any], ...]
    inconsistency: str | None


class FlatGraph(NamedTuple):
    inputs: tuple[FlatValue, ...]
    outputs: tuple[str, ...]
    nodes: tuple[FlatNode, ...]
    weights: tuple[FlatValue, ...]
    opsets: tuple[tuple[str, int], ...]

    def weight_layouts(self) -> dict[str, tuple[list[int], Any]]:
        """The shape and NumPy type of each weight."""
        return {w.name: ([n or 0 for n in w.dims or ()], dtype_of(w.type)) for w in self.weights}


def flatten(graph: ir.Graph) -> FlatGraph:
    return FlatGraph(
        tuple(map(_flat_value, graph.inputs)),
        tuple(str(value.name) for value in graph.outputs),
        tuple(map(_flat_node, graph)),
        tuple(map(_flat_value, graph.initializers.values())),
        tuple(sorted(graph.opset_imports.items())),
    )


def weights_of(graph: ir.Graph) -> dict[str, Array]:
    found = ((name, constant(value)) for name, value in graph.initializers.items())
    return {name: array for name, array in found if array is not None}


def unflatten(flat: FlatGraph, weights: Mapping[str, Array]) -> ir.Graph:
    values = {name: constant_value(name, weights[name]) for name, _, _ in flat.weights}
    return _graph(flat, values)


@collector_paused()
def digest(graph: ir.Graph) -> str:
    """A fingerprint of the graph's structure, types, shapes and weights."""
    state = xxhash.xxh3_128(repr(flatten(graph)).encode())
    for array in weights_of(graph).values():
        text = array.dtype == object
        state.update(repr(array.tolist()).encode() if text else array.ravel().view(np.uint8).data)
        if array.nbytes >= _RELEASE_FROM_BYTES:
            release_pages([array])
    return state.hexdigest()


def flat_attributes(node: ir.Node) -> tuple[tuple[str, int, Any], ...]:
    return tuple([(a.name, int(a.type), _flat_attribute(a)) for a in node.attributes.data.values()])


def _flat_value(value: ir.Value) -> FlatValue:
    return FlatValue(value.name or "", type_name(value.type), dims(value))


def _flat_node(node: ir.Node) -> FlatNode:
    return FlatNode(
        node.domain,
        node.op_type,
        node.version,
        node.name,
        tuple([None if value is None else value.name for value in node.inputs]),
        tuple(map(_flat_value, node.outputs)),
        flat_attributes(node),
        inconsistency(node),
    )


def _flat_attribute(attribute: ir.Attr) -> Any:
    kind, value = attribute.type, attribute.value
    if kind == _Kind.GRAPH:
        return flatten(value)
    if kind == _Kind.TENSOR:
        array = value.numpy()
        data = tuple(array.flat) if array.dtype == object else array.tobytes()
        return int(value.dtype), array.shape, data
    if kind == _Kind.TYPE_PROTO:
        return type_name(value.type)
    return tuple(value) if isinstance(value, list) else value


def _graph(flat: FlatGraph, values: dict[str, ir.Value]) -> ir.Graph:
    def define(value: FlatValue) -> ir.Value:
        values[value.name] = new_value(value.name, (parse_type(value.type), value.dims))
        return values[value.name]

    inputs = [define(value) for value in flat.inputs]
    nodes = [
        ir.Node(
            node.domain,
            node.op_type,
            [None if name is None else values[name] for name in node.inputs],
            [_attribute(*attribute, values) for attribute in node.attributes],
            outputs=[define(value) for value in node.outputs],
            version=node.version,
            name=node.name,
        )
        for node in flat.nodes
    ]
    for node, (*_, reason) in zip(nodes, flat.nodes):
        with_inconsistency(node, reason)
    return ir.Graph(
        inputs,
        [values[name] for name in flat.outputs],
        nodes=nodes,
        initializers=[values[weight.name] for weight in flat.weights],
        opset_imports=dict(flat.opsets),
    )


def _attribute(name: str, kind: int, value: Any, values: dict[str, ir.Value]) -> ir.Attr:
    if kind == _Kind.GRAPH:
        value = _graph(value, values)
    elif kind == _Kind.TENSOR:
        dtype, shape, data = value
        text = dtype == ir.DataType.STRING
        array = np.array(data, object) if text else np.frombuffer(data, numpy_dtype(dtype))
        value = as_tensor(array.reshape(shape))
    elif kind == _Kind.TYPE_PROTO:
        value = ir.TypeAndShape(parse_type(value), None)
    return ir.Attr(name, _Kind(kind), value)
