"""A graph under construction, in which every value has its type and shape."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.frontend import Names, StandardInference, constant_value, find_schema, live_nodes
from ortcore.plugin import Array, Unsupported, bodies, is_read
from ortcore_training.gradients.shapes import Shapes
from ortcore_training.gradients.tensor import Tensor, concat

# Outputs that cost time, or a provider's support, unless they are left out.
_OPTIONAL_OUTPUTS = "Dropout", "LayerNormalization", "SoftmaxCrossEntropyLoss"


class Builder:
    def __init__(
        self, opsets: Mapping[str, int], reserved: Iterable[str], simplify: Callable[..., ir.Graph]
    ) -> None:
        self.opsets = dict(opsets)
        self.simplify = simplify
        self.shapes = Shapes()
        # Those of the innermost graph, in order.
        self.nodes: list[ir.Node] = []
        self._prefix = ""
        self._value_names, self._node_names = Names(reserved), Names()
        self._infer = StandardInference(self.opsets)
        self._constants: dict[Hashable, ir.Value] = {}
        self._measured: dict[Hashable, Tensor] = {}

    def new_value(self, name: str | None, kind: Any = None, shape: Any = None) -> Tensor:
        name = self._value_names.fresh(name or "value")
        shape = None if shape is None else ir.Shape(shape)
        return Tensor(self, ir.Value(name=name, type=kind, shape=shape))

    def constant(self, array: Array, original: ir.Value | None = None) -> Tensor:
        """One initializer for each small array, or for each constant of any graph."""
        key = original or (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = self._value_names.fresh(str(original.name) if original else "gradients/constant")
            value = self._constants[key] = constant_value(name, array)
            self._constants[value] = value
        return Tensor(self, self._constants[key])

    def tensor(self, operand: Any, like: Tensor | None = None) -> Tensor:
        """An array keeps its type, a number takes that of `like`, and sizes become a vector."""
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(np.array(operand))
        if isinstance(operand, int | float):
            if like is not None and like.dtype is not None:
                return self.constant(np.array(operand, like.dtype.numpy()))
            number = self.constant(np.array(operand, np.float64))
            return number if like is None else number.cast_like(like)
        parts: list[Tensor] = []
        for is_tensor, run in itertools.groupby(operand, lambda size: isinstance(size, Tensor)):
            sizes = list(run)
            parts += sizes if is_tensor else [self.constant(np.array(sizes, np.int64))]
        return concat(parts, 0) if parts else self.constant(np.zeros(0, np.int64))

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        """The result of a new node. None leaves out an operand or an attribute."""
        if op_type != "Shape":
            return self.ops(op_type, 1, *operands, **attributes)[0]
        key = operands[0].value, *attributes.items()
        if key not in self._measured:
            (self._measured[key],) = self.ops(op_type, 1, *operands, **attributes)
        return self._measured[key]

    def ops(
        self, op_type: str, count: int, *operands: Any, domain: str = "", **attributes: Any
    ) -> list[Tensor]:
        """The `count` results of a new node."""
        typed = (x for x in operands if isinstance(x, Tensor) and x.dtype != ir.DataType.BOOL)
        like = next(typed, None)
        inputs = [None if x is None else self.tensor(x, like) for x in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = self._prefix + op_type
        outputs = [self.new_value(name) for _ in range(count)]
        given = [_attribute(key, value) for key, value in attributes.items() if value is not None]
        node = self._node(domain, op_type, name, inputs, given, outputs)
        schema = find_schema(domain, op_type, node.version or 0)
        if schema and not bodies(node):
            for value, (kind, shape) in zip(node.outputs, self._infer(node, schema).outputs):
                value.type, value.shape = kind, None if shape is None else ir.Shape(shape)
        self.shapes.follow(node)
        return outputs

    def copy(
        self, source: ir.Node, inputs: Sequence[Tensor | None], attributes: Iterable[ir.Attr]
    ) -> list[Tensor]:
        """Add a node like `source`, whose types and shapes still hold."""
        outputs = [self.new_value(value.name, value.type, value.shape) for value in source.outputs]
        schema = find_schema(source.domain, source.op_type, source.version or 0)
        for old, new in zip(source.outputs, outputs):
            # A rule may need the shape of any of a Split's or a Loop's outputs.
            if not old.name and not (schema and schema.variadic):
                new.value.name = ""
        node = self._node(source.domain, source.op_type, source.name, inputs, attributes, outputs)
        self.shapes.follow(node)
        return outputs

    def version(self, domain: str, op_type: str) -> int:
        opset = self.opsets.setdefault(domain, 1)
        schema = find_schema(domain, op_type, opset)
        return schema.version if schema else opset

    def _node(
        self,
        domain: str,
        op_type: str,
        name: str | None,
        inputs: Sequence[Tensor | None],
        attributes: Iterable[ir.Attr],
        outputs: Sequence[Tensor],
    ) -> ir.Node:
        version = self.version(domain, op_type)
        schema = find_schema(domain, op_type, version)
        node = ir.Node(
            domain,
            op_type,
            [x.value if x else None for x in inputs],
            [_as_defined(a, schema.attribute_types) if schema else a for a in attributes],
            outputs=[y.value for y in outputs],
            version=version,
            name=self._node_names.fresh(name or op_type),
        )
        self.nodes.append(node)
        return node

    @contextlib.contextmanager
    def named(self, prefix: str) -> Iterator[None]:
        """Name new nodes after the one that they stand for, so that errors and profiles do."""
        outer, self._prefix = self._prefix, f"{prefix}/"
        try:
            yield
        finally:
            self._prefix = outer

    def body(self, inputs: Sequence[Tensor], build: Callable[[], Sequence[Tensor]]) -> ir.Graph:
        """A nested graph of the nodes that `build` adds, with its results as outputs."""
        outer = self.nodes, self._measured, self.shapes.is_certain
        self.nodes, self._measured, self.shapes.is_certain = [], {}, False
        try:
            outputs = [y.op("Identity") for y in build()]
            name = self._node_names.fresh(f"{self._prefix}body")
            return self._graph(inputs, outputs, name, is_outermost=False)
        finally:
            self.nodes, self._measured, self.shapes.is_certain = outer

    def finish(
        self, inputs: Sequence[Tensor], outputs: Sequence[tuple[str, Tensor]], name: str | None
    ) -> ir.Graph:
        """The outermost graph. The outputs' names must have been reserved."""
        named: dict[str, Tensor] = {}
        for wanted, y in outputs:
            if wanted not in named and y.value.name != wanted:
                if y.value.producer() is None or y.value.name in named:
                    y = y.op("Identity")
                y.value.name = wanted
            named.setdefault(wanted, y)
        return self._graph(inputs, [named[n] for n, _ in outputs], name, is_outermost=True)

    def _graph(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        name: str | None,
        *,
        is_outermost: bool,
    ) -> ir.Graph:
        results = [y.value for y in outputs]
        nodes, needed = live_nodes(self.nodes, results)
        graph = ir.Graph(
            [x.value for x in inputs],
            results,
            nodes=_measuring_early(nodes),
            initializers=[v for v in needed if is_outermost and v.const_value is not None],
            opset_imports=self.opsets,
            name=name,
        )
        for node in graph:
            is_optional = node.op_type in _OPTIONAL_OUTPUTS and not node.domain
            if is_optional and not any(map(is_read, node.outputs[1:])):
                node.resize_outputs(1)
        return graph


def _attribute(name: str, value: Any) -> ir.Attr:
    if isinstance(value, np.ndarray):
        return ir.AttrTensor(name, ir.Tensor(value))
    return ir.convenience.convert_attribute(name, list(value) if type(value) is range else value)


def _as_defined(attribute: ir.Attr, types: Mapping[str, ir.AttributeType]) -> ir.Attr:
    if attribute.name not in types:
        raise Unsupported(f"the newer opset has no attribute {attribute.name!r}")
    if types[attribute.name] == ir.AttributeType.FLOAT:
        return ir.AttrFloat32(attribute.name, float(attribute.value))
    return attribute


def _measuring_early(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Each Shape straight after its operand, which then need not live until the backward pass."""
    position = {node: n for n, node in enumerate(nodes)}

    def place(node: ir.Node) -> tuple[int, int]:
        value = node.inputs[0] if node.op_type in ("Shape", "Size") and not node.domain else None
        source = value.producer() if value else None
        if source is None or source not in position:
            return position[node], 0
        first, depth = place(source)
        return first, depth + 1

    return sorted(nodes, key=place)
