"""Copying a prepared graph into a builder, in the builder's opset."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from ortcore import errors
from ortcore.frontend import find_schema
from ortcore.plugin import Unsupported, bodies, constant, describe, is_read, walk
from ortcore_training.gradients.builder import Builder
from ortcore_training.gradients.fusion import fusions
from ortcore_training.gradients.old_versions import upgrade
from ortcore_training.gradients.table import DEFINITIONS, RULES, Tensors, apply
from ortcore_training.gradients.tensor import Tensor

# The oldest opset of a backward graph. It has DequantizeLinear in blocks.
_OPSET = 21
# Before it, ONNX infers a window too many for some pools that round up.
_CEILING_OPSET = 22


def copied(
    source: ir.Graph, reserved: Iterable[str], simplify: Callable[..., ir.Graph]
) -> tuple[Builder, list[Tensor], list[Tensor]]:
    """A builder with the nodes of an outermost graph, and the copies of its inputs and outputs.

    Inputs keep their names, and no other value takes one that is `reserved`.
    """
    opsets = dict(source.opset_imports)
    opsets[""] = max([_OPSET, opsets.get("", 0), *map(_opset_for, walk(source))])
    graph = Builder(opsets, [*reserved, *(str(value.name) for value in source.inputs)], simplify)
    values = (ir.Value(name=v.name, type=v.type, shape=v.shape) for v in source.inputs)
    inputs = [Tensor(graph, value) for value in values]
    return graph, inputs, Copier(graph).run(source, inputs)


def _opset_for(node: ir.Node) -> int:
    """A function may import a later opset than its model."""
    if node.domain:
        return 0
    return max(node.version or 0, _CEILING_OPSET * node.attributes.get_int("ceil_mode", 0))


class Copier:
    """Copies a graph. A body that the builder made may be copied again, and keeps its captures."""

    def __init__(self, graph: Builder) -> None:
        self.graph = graph
        self._copies: dict[ir.Value, Tensor] = {}

    def run(self, source: ir.Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Add the nodes of `source`, on these inputs, and return its outputs."""
        self._copies.update(zip(source.inputs, inputs, strict=True))
        fused = fusions(source)
        for node in source:
            try:
                with self.graph.named(str(node.name)):
                    outputs = [fused[node](self.copy_of)] if node in fused else self.node(node)
            except Unsupported as reason:
                raise errors.NotImplemented(
                    f"{describe(node)} cannot be written in opset {self.graph.opsets['']}, "
                    f"which gradients need: {reason}."
                ) from None
            for old, new in zip(node.outputs, outputs):
                if new is not None:
                    self._copies[old] = _with_types_of(old, new)
        return list(map(self.copy_of, source.outputs))

    def copy_of(self, value: ir.Value) -> Tensor:
        if (array := constant(value)) is not None:
            return self.graph.constant(array, value)
        return self._copies.get(value) or Tensor(self.graph, value)

    def node(self, node: ir.Node) -> Tensors:
        inputs = [self.copy_of(value) if value else None for value in node.inputs]
        if (outputs := upgrade(node, inputs) or self._in_standard_operators(node, inputs)) is None:
            attributes = dict(node.attributes.data)
            for name, body in bodies(node).items():
                attributes[name] = ir.AttrGraph(name, self._body(body))
            outputs = self.graph.copy(node, inputs, attributes.values())
        return outputs

    def _body(self, source: ir.Graph) -> ir.Graph:
        inputs = [self.graph.new_value(v.name, v.type, v.shape) for v in source.inputs]
        return self.graph.body(inputs, lambda: self.run(source, inputs))

    def _in_standard_operators(self, node: ir.Node, inputs: Tensors) -> Tensors | None:
        """A node that its definition refuses stays, and is an error only if it needs a gradient."""
        key = node.domain, node.op_type
        is_standard = not node.domain and find_schema(*key, self.graph.opsets[""])
        if key in DEFINITIONS and key not in RULES and not is_standard:
            with contextlib.suppress(Unsupported):
                outputs = apply(DEFINITIONS[key], node, *inputs)
                given = [*outputs, *[None] * len(node.outputs)]
                if not any(y is None and is_read(value) for y, value in zip(given, node.outputs)):
                    return outputs
        return None


def _with_types_of(old: ir.Value, new: Tensor) -> Tensor:
    """Loading infers some things that the builder cannot, such as a custom operator's types."""
    new.value.type = new.value.type or old.type
    if new.value.shape is None:
        new.value.shape = old.shape
    return new
