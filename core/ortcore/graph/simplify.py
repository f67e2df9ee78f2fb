"""Copying a graph with types inferred, constants folded, old nodes upgraded, dead ones dropped."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortcore.contract.errors import NeedsShapes
from ortcore.contract.operators import Operator
from ortcore.contract.provider import Shapes
from ortcore.contract.types import Array
from ortcore.graph.body_types import check_counts, info, type_bodies
from ortcore.graph.cut import copy_value, detach, live_nodes
from ortcore.graph.expansion import Expansion, expand_function
from ortcore.graph.folding import ConstantFolder, Kernels, evaluate
from ortcore.graph.inference import KEEP_TYPE, Inferred, StandardInference, infer_custom
from ortcore.graph.names import Names, value_names
from ortcore.graph.nodes import (
    bodies,
    constant,
    dims,
    identity,
    inconsistency,
    walk,
    weight_bytes,
    with_inconsistency,
)
from ortcore.graph.old_opsets import OLDEST_OPSET, is_outdated, upgrade
from ortcore.graph.schemas import Schema, find_schema
from ortcore.graph.shape_values import ShapeValues
from ortcore.graph.tensors import constant_value
from ortcore.graph.types import UNKNOWN, Info, new_value, shape_of

# Each attempt at a loop's shapes rebuilds the loops within it, so deep ones get none.
_ATTEMPTS_BY_DEPTH = (3, 2, 1)


@dataclass(frozen=True)
class Simplifier:
    """The contract's `Simplify`."""

    kernels: Kernels
    operators: Mapping[tuple[str, str], Operator]

    def __call__(
        self,
        graph: ir.Graph,
        shapes: Shapes | None = None,
        values: Mapping[str, Array] | None = None,
        *,
        expand: Callable[[ir.Node], bool] | None = None,
    ) -> ir.Graph:
        rebuild = _Rebuild(self, graph, expand)
        result = rebuild.run(shapes or {}, values or {})
        for replace_nodes in rebuild.expansions:
            with contextlib.suppress(NeedsShapes):
                result = _Rebuild(self, replace_nodes(result, self), expand).run({}, {})
        return result

    def bind(self, node: ir.Node) -> Callable[..., Any]:
        return self.kernels.bind(node)

    def evaluate(self, node: ir.Node, operands: list[Array | None]) -> list[Array] | None:
        return evaluate(self.kernels, node, operands)


def expansions_for(
    nodes: Iterable[ir.Node], operators: Mapping[tuple[str, str], Operator]
) -> list[Callable[[ir.Graph, Simplifier], ir.Graph]]:
    used = dict.fromkeys((node.domain, node.op_type) for node in walk(nodes) if node.domain)
    return [found.expand for key in used if (found := operators.get(key)) and found.expand]


class _Rebuild:
    def __init__(
        self, simplifier: Simplifier, source: ir.Graph, expand: Callable[[ir.Node], bool] | None
    ) -> None:
        self.source = source
        self.kernels, self.operators = simplifier.kernels, simplifier.operators
        self.expand = expand
        self.opsets = dict(source.opset_imports)
        if self.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET and any(map(is_outdated, walk(source))):
            self.opsets[""] = OLDEST_OPSET
        self.infer_standard = StandardInference(self.opsets)
        self.folder = ConstantFolder(self.kernels, weight_bytes(source))
        self.shape_values = ShapeValues(functools.partial(evaluate, self.kernels))
        self.copies: dict[ir.Value, ir.Value] = {}
        self.depth = 0
        # The `expand` of each operator in the result that has one.
        self.expansions: list[Callable[[ir.Graph, Simplifier], ir.Graph]] = []

    @functools.cached_property
    def names(self) -> Names:
        return Names(value_names(self.source))

    def run(self, shapes: Shapes, values: Mapping[str, Array]) -> ir.Graph:
        source = self.source
        freed = [source.initializers[name] for name in shapes if name in source.initializers]
        inputs = []
        for old in (*source.inputs, *freed):
            name, new = str(old.name), copy_value(old)
            new.const_value = None
            if name in shapes:
                shape = shapes[name]
                new.shape = None if shape is None else shape_of(tuple(shape))
            inputs.append(new)
            self.copies[old] = new
            if name in values:
                self.copies[old] = constant_value(self.names.fresh(name), values[name])

        nodes: list[ir.Node] = []
        self.visit(source, nodes)
        for old in source.outputs:
            new = self.copy_of(old)
            if new.name != old.name and not old.is_graph_input():
                self.copies[old] = self.renamed(new, str(old.name), nodes)
        outputs = [self.copy_of(value) for value in source.outputs]
        nodes, needed = live_nodes(nodes, outputs)
        for node in nodes:
            if node.domain not in self.opsets:
                self.opsets[node.domain] = node.version or 1
        self.expansions = expansions_for(nodes, self.operators)
        return ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=[value for value in needed if value.const_value is not None],
            opset_imports=self.opsets,
            name=source.name,
        )

    def renamed(self, value: ir.Value, name: str, nodes: list[ir.Node]) -> ir.Value:
        if (array := constant(value)) is not None:
            return constant_value(name, array)
        nodes.append(identity(value, name, self.opsets))
        return nodes[-1].outputs[0]

    def copy_of(self, value: ir.Value) -> ir.Value:
        if value not in self.copies:  # A constant, at its first use.
            self.copies[value] = copy_value(value)
        return self.copies[value]

    def visit_body(self, body: ir.Graph, given: Sequence[Info]) -> ir.Graph:
        inputs = [new_value(value.name, known) for value, known in zip(body.inputs, given)]
        self.copies.update(zip(body.inputs, inputs))
        nodes: list[ir.Node] = []
        self.depth += 1
        self.visit(body, nodes)
        self.depth -= 1
        local = {*inputs, *(value for node in nodes for value in node.outputs)}
        outputs = []
        for value in map(self.copy_of, body.outputs):
            if value not in local:
                nodes.append(identity(value, self.names.fresh(str(value.name)), self.opsets))
            outputs.append(value if value in local else nodes[-1].outputs[0])
        nodes, _ = live_nodes(nodes, outputs)
        return ir.Graph(inputs, outputs, nodes=nodes, opset_imports=self.opsets, name=body.name)

    def visit(self, nodes: Iterable[ir.Node], into: list[ir.Node]) -> None:
        for old in nodes:
            inputs = [None if value is None else self.copy_of(value) for value in old.inputs]
            if is_outdated(old):
                self.splice(old, upgrade(old, inputs, self.names), into)
                continue
            schema = find_schema(old.domain, old.op_type, old.version or 0)
            function = schema if schema and schema.is_function else None
            must_expand = function and not self.kernels.knows(old.domain, old.op_type)
            if function and must_expand and self.inline_function(old, function, inputs, into):
                continue
            if schema and old.op_type == "If" and self.inline_branch(old, inputs[0], into):
                continue
            node = self.typed_copy(old, inputs, schema)
            if (results := self.constant_results(node)) is not None:
                detach([node])
                for value, array in zip(old.outputs, results):
                    self.copies[value] = constant_value(value.name or "", array)
            elif (
                function
                and self.expand
                and self.expand(node)
                and self.inline_function(old, function, inputs, into)
            ):
                detach([node])
            else:
                into.append(node)
                self.copies.update(zip(old.outputs, node.outputs))

    def constant_results(self, node: ir.Node) -> list[Array] | None:
        if inconsistency(node) or bodies(node):
            return None
        if (results := self.folder.fold(node)) is not None:
            return results
        known = self.shape_values.track(node)
        return None if known is None else [known]

    def inline_branch(self, node: ir.Node, condition: ir.Value | None, into: list[ir.Node]) -> bool:
        known = constant(condition)
        if known is None or known.size != 1:
            return False
        branch = bodies(node)["then_branch" if known.item() else "else_branch"]
        check_counts(node, branch, 0, len(node.outputs))
        self.visit(branch, into)
        self.copies.update(zip(node.outputs, [self.copy_of(value) for value in branch.outputs]))
        return True

    def inline_function(
        self, node: ir.Node, schema: Schema, inputs: list[ir.Value | None], into: list[ir.Node]
    ) -> bool:
        expansion = expand_function(node, schema, inputs, self.opsets, self.names)
        if expansion is not None:
            self.splice(node, expansion, into)
        return expansion is not None

    def splice(self, node: ir.Node, expansion: Expansion, into: list[ir.Node]) -> None:
        self.copies.update({new: self.copy_of(old) for old, new in expansion.stand_ins.items()})
        self.visit(expansion.nodes, into)
        for old, result in zip(node.outputs, expansion.outputs):
            self.copies[old] = ir.Value(name="") if result is None else self.copy_of(result)

    def typed_copy(
        self, old: ir.Node, inputs: list[ir.Value | None], schema: Schema | None
    ) -> ir.Node:
        attributes = dict(old.attributes.data)
        inferred = None
        if bodies(old):
            attempts = _ATTEMPTS_BY_DEPTH[self.depth] if self.depth < len(_ATTEMPTS_BY_DEPTH) else 0
            rebuilt, outputs = type_bodies(old, list(map(info, inputs)), self.visit_body, attempts)
            attributes.update((name, ir.AttrGraph(name, body)) for name, body in rebuilt.items())
            inferred = Inferred(outputs)
        node = ir.Node(
            old.domain,
            old.op_type,
            inputs,
            list(attributes.values()),
            outputs=[ir.Value(name=value.name) for value in old.outputs],
            version=old.version,
            name=old.name,
        )
        inferred = inferred or self.infer(old, node, schema)
        with_inconsistency(node, inferred.inconsistency)
        for value, declared, (kind, shape) in zip(node.outputs, old.outputs, inferred.outputs):
            value.type, value.shape = kind or declared.type, shape_of(shape)
        better = None if inferred.inconsistency else self.shape_values.output_dims(node)
        if better is not None:
            known = dims(node.outputs[0]) or (None,) * len(better)
            if len(known) == len(better):
                merged = tuple(b if a is None else a for a, b in zip(known, better))
                node.outputs[0].shape = shape_of(merged)
        return node

    def infer(self, old: ir.Node, node: ir.Node, schema: Schema | None) -> Inferred:
        operator = self.operators.get((node.domain, node.op_type))
        if schema is None or (operator and operator.overrides_standard):
            for value, declared in zip(node.outputs, old.outputs):
                value.type = declared.type
            # Declared shapes go stale, so they count only where nothing else is known.
            return infer_custom(node, operator) if operator else Inferred([*map(info, old.outputs)])
        definition = schema.definition
        if (
            schema.is_function
            and node.op_type not in KEEP_TYPE
            and (definition.deprecated or not definition.has_type_and_shape_inference_function)
        ):
            scratch: list[ir.Node] = []
            if self.inline_function(old, schema, list(node.inputs), scratch):
                detach(scratch)
                return Inferred([info(self.copies[v]) if v.name else UNKNOWN for v in old.outputs])
        return self.infer_standard(node, schema)
