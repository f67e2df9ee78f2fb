"""Reading nodes and values of a prepared graph.

In a prepared graph, nodes are sorted, functions are inlined, value names are unique across all
scopes, and `node.version` is the version of the operator's definition. Constants are
initializers of the outermost graph, never Constant nodes. Types and shapes are inferred from the
graph's inputs and may be None. A static dimension can be trusted; a dimension's name cannot,
because callers may give two dimensions of one name different sizes.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortcore.contract.types import Array
from ortcore.graph.schemas import find_schema

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
_INCONSISTENCY = "ortcore.inconsistency"
_GRAPH = ir.AttributeType.GRAPH

# The inputs whose values decide the shape of an output.
_SHAPE_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split"), (1,)),
    **dict.fromkeys(("TopK", "OneHot", "Upsample", "CenterCropPad", "AffineGrid"), (1,)),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 3),
    "Resize": (1, 2, 3),
    "Range": (0, 1, 2),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "STFT": (1, 3),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
}


def shape_operands(node: ir.Node) -> tuple[int, ...]:
    """Positions of the inputs whose values, not only shapes, decide an output's shape."""
    if node.domain:
        return ()
    positions = (1,) if node.op_type.startswith("Reduce") else _SHAPE_OPERANDS.get(node.op_type, ())
    return tuple(i for i in positions if input_at(node, i) is not None)


def input_at(node: ir.Node, position: int) -> ir.Value | None:
    """The node's input, or None if that optional input is left out."""
    return node.inputs[position] if position < len(node.inputs) else None


def constant(value: ir.Value | None) -> Array | None:
    """The value's read-only data, if it is known before a run."""
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def dims(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """The shape with None for each dynamic dimension, or None if even the rank is unknown."""
    if value is None or value.shape is None:
        return None
    return tuple([dim if type(dim) is int else None for dim in value.shape.dims])


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape, if every dimension is known."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def tensor_dtype(value: ir.Value | None) -> ir.DataType | None:
    """The element type of a tensor; None for sequences, maps, optionals and unknown types."""
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None


def numpy_dtype(dtype: int) -> np.dtype[Any]:
    """The NumPy type that holds an ONNX element type. Sub-byte types take a byte each."""
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(int(dtype)))


def is_read(value: ir.Value) -> bool:
    """Whether anything needs the value, which an optional output may lack."""
    return bool(value.uses()) or value.is_graph_output()


def attributes(node: ir.Node, *, defaults: bool = True) -> dict[str, Any]:
    """Attributes as ints, floats, strings, tuples and arrays, with the standard's defaults."""
    schema = find_schema(node.domain, node.op_type, node.version or 0) if defaults else None
    found = dict(schema.defaults) if schema else {}
    for name, attribute in node.attributes.items():
        value = attribute.value
        if attribute.type == ir.AttributeType.TENSOR:
            value = value.numpy()
        found[name] = tuple(value) if isinstance(value, list) else value
    return found


def bodies(node: ir.Node) -> dict[str, ir.Graph]:
    """The node's nested graphs, by attribute name."""
    # Every pass asks this of every node, and the plain dict is several times quicker to read.
    own = node.attributes.data
    return {name: a.value for name, a in own.items() if a.type == _GRAPH} if own else {}


def captures(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's bodies read, each once, in order of first use."""
    found: dict[ir.Value, None] = {}
    for body in bodies(node).values():
        local = set(body.inputs)
        for inner in body:
            found.update((value, None) for value in reads(inner) if value not in local)
            local.update(inner.outputs)
    return list(found)


def reads(node: ir.Node) -> list[ir.Value]:
    """Every value that the node depends on: its inputs, then what its bodies capture."""
    return [value for value in node.inputs if value is not None] + captures(node)


def walk(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes, each followed by those in its bodies."""
    for node in nodes:
        yield node
        for body in bodies(node).values():
            yield from walk(body)


def identity(value: ir.Value, name: str, opsets: Mapping[str, int]) -> ir.Node:
    """A node that gives `value` a second name."""
    schema = find_schema("", "Identity", opsets.get("", 1))
    output = ir.Value(name=name, type=value.type, shape=value.shape)
    version = schema.version if schema else 1
    return ir.Node("", "Identity", [value], outputs=[output], version=version, name=name)


def inconsistency(node: ir.Node) -> str | None:
    """Why shape inference expects the node to fail. It may lie in a branch that never runs."""
    return node.meta.get(_INCONSISTENCY)


def with_inconsistency(node: ir.Node, reason: str | None) -> ir.Node:
    if reason:
        node.meta[_INCONSISTENCY] = reason
    return node


def is_control_flow(node: ir.Node) -> bool:
    return not node.domain and node.op_type in CONTROL_FLOW


def node_name(node: ir.Node) -> str:
    return node.name or ""


def describe(node: ir.Node) -> str:
    """The node as messages name it: `Gather node 'embed'`."""
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"{operator} node {node_name(node)!r}"


def weight_bytes(graph: ir.Graph) -> int:
    return sum(map(constant_bytes, graph.initializers.values()))


def constant_bytes(value: ir.Value) -> int:
    array = constant(value)
    return 0 if array is None else array.nbytes
