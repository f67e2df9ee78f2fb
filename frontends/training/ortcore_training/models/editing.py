"""Small edits of an ONNX model as protobuf."""

import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ortcore.frontend import Misuse

# Shape inference reads no constant that is larger.
_SMALL_ELEMENTS = 1024
# Weights beyond this go into a file of their own, well before protobuf's limit.
_MAX_INLINE_BYTES = 2**30


def is_standard(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in ("", "ai.onnx")


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def set_attribute(node: onnx.NodeProto, name: str, value: Any) -> None:
    kept = [a for a in node.attribute if a.name != name]
    replace_all(node.attribute, [*kept, onnx.helper.make_attribute(name, value)])


def replace_all(field: Any, items: Sequence[Any]) -> None:
    """Set a repeated field, whose present members may be among the items."""
    del field[:]
    field.extend(items)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Those in bodies too."""
    for node in graph.node:
        yield node
        for body in bodies(node):
            yield from all_nodes(body)


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and every name that its bodies read."""
    yield from filter(None, node.input)
    for body in bodies(node):
        yield from (name for inner in body.node for name in reads(inner))
        yield from (value.name for value in body.output)


def value_names(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in (*graph.input, *graph.initializer)}
    return names.union(name for node in all_nodes(graph) for name in node.output)


class Nodes:
    """Appends nodes to a model, under names that it does not have yet."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        # Where new nodes go.
        self.target: Any = model.graph.node
        self._taken = value_names(model.graph) | {node.name for node in model.graph.node}
        self._numbers = itertools.count(1)
        self._constants: dict[tuple[Any, ...], str] = {}

    def name(self, stem: str) -> str:
        names = (f"onnx::{stem}::{number}" for number in self._numbers)
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def initializer(self, array: Any, stem: str = "initializer") -> str:
        tensor = onnx.numpy_helper.from_array(np.asarray(array), self.name(stem))
        self.model.graph.initializer.append(tensor)
        return tensor.name

    def __call__(self, op_type: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """The name of a new node's output. An input is a name, or a NumPy number or array."""
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        output = output or self.name(f"{op_type.lower()}_output")
        node = onnx.helper.make_node(op_type, names, [output], self.name(op_type), **attributes)
        self.target.append(node)
        return output

    def _constant(self, array: Any) -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.initializer(array)
        return self._constants[key]


def port_of(tensor: onnx.TensorProto, name: str = "") -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name or tensor.name, tensor.data_type, tensor.dims)


def with_inputs_for(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """A copy in which these initializers are the last inputs, and no others can be fed."""
    graph = model.graph
    copy = onnx.ModelProto(**_fields(model, "graph"))
    copy.graph.MergeFrom(onnx.GraphProto(**_fields(graph, "initializer", "input")))
    constants = {tensor.name for tensor in graph.initializer}
    copy.graph.input.extend(value for value in graph.input if value.name not in constants)
    for tensor in graph.initializer:
        if tensor.name in names:
            copy.graph.input.append(port_of(tensor))
        else:
            copy.graph.initializer.add().CopyFrom(tensor)
    # From this version on, an initializer need not be listed as an input.
    copy.ir_version = max(copy.ir_version, 4)
    return copy


def _fields(message: Any, *left_out: str) -> dict[str, Any]:
    return {
        field.name: value for field, value in message.ListFields() if field.name not in left_out
    }


def described(model: onnx.ModelProto, names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    """Copies of these values' types and shapes: as declared, or else as far as ONNX infers them."""
    graph = model.graph
    if unknown := set(names) - value_names(graph):
        raise Misuse(f"The model has no value named {min(unknown)!r}.")
    known = {v.name: v for v in (*graph.value_info, *graph.input, *graph.output)}
    if not all(name in known and known[name].type.tensor_type.HasField("shape") for name in names):
        large = {t.name for t in graph.initializer if np.prod(t.dims) > _SMALL_ELEMENTS}
        graph = onnx.shape_inference.infer_shapes(with_inputs_for(model, large)).graph
        known = {v.name: v for v in (*graph.value_info, *graph.input, *graph.output)}
    found = [onnx.ValueInfoProto(name=name) for name in names]
    for value in found:
        value.MergeFrom(known.get(value.name, onnx.ValueInfoProto()))
    return found


def set_outputs(model: onnx.ModelProto, names: Sequence[str]) -> None:
    """The former outputs' types and shapes stay on record."""
    graph, outputs = model.graph, described(model, names)
    known = {value.name: value for value in (*graph.value_info, *graph.output)}
    replace_all(graph.value_info, [value for name, value in known.items() if name not in names])
    replace_all(graph.output, outputs)


def prune(graph: onnx.GraphProto) -> set[str]:
    """Drop the nodes and initializers that no output needs, and give the names that are needed."""
    producers = {name: at for at, node in enumerate(graph.node) for name in node.output}
    needed, kept, waiting = set(), set(), [value.name for value in graph.output]
    while waiting:
        needed.add(name := waiting.pop())
        if name in producers and producers[name] not in kept:
            kept.add(producers[name])
            waiting += reads(graph.node[producers[name]])
    for at in reversed(range(len(graph.node))):
        if at not in kept:
            del graph.node[at]
    for field in (graph.initializer, graph.value_info):
        for at in reversed(range(len(field))):
            if field[at].name not in needed:
                del field[at]
    return needed


def write_model(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """Large weights move out of the model, into NAME.data beside it."""
    data = Path(f"{os.fspath(path)}.data")
    is_large = sum(len(t.raw_data) for t in model.graph.initializer) > _MAX_INLINE_BYTES
    if is_large:
        data.unlink(missing_ok=True)
    onnx.save(model, path, "protobuf", save_as_external_data=is_large, location=data.name)
