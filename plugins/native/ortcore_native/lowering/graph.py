"""Lowering a graph node by node, and the bodies of If, Loop and Scan within it."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from ortcore.plugin import (
    CompileError,
    Refusal,
    Unsupported,
    bodies,
    captures,
    constant,
    dims,
    elementwise_chains,
    is_read,
    walk,
)
from ortcore_native.lowering import loops, sizes, strings, trials
from ortcore_native.lowering.nodes import lower_node
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Block, Branch
from ortcore_native.lowering.table import CACHES, ELEMENTWISE, registry
from ortcore_native.lowering.tensors import Buffer, Lazy, Tensor, View, packed_strides

Values: TypeAlias = MutableMapping[ir.Value, Tensor]


def lower_partition(p: Program, graph: ir.Graph) -> None:
    """Raises `CompileError` for the node that cannot be lowered."""
    axes = _cache_axes(graph)
    values: Values = {}
    for value in graph.inputs:
        if vectorizer := strings.vectorizer_of(value):
            values[value] = strings.vectorized_input(p, vectorizer)
            continue
        if (shape := dims(value)) is None:
            raise CompileError(f"the rank of {value.name!r} is not known", value.consumers())
        if value.dtype == ir.DataType.STRING:
            p.conversions.string_inputs.append(len(p.inputs))
            axes.pop(value, None)
        values[value] = p.input(strings.held_type(value), shape, axes.get(value))
    _lower_graph(p, graph, values, dict(enumerate(range(len(graph.outputs)))))


def _cache_axes(graph: ir.Graph) -> dict[ir.Value, int]:
    """The inputs that some output continues."""
    axes = {}
    for node in walk(graph):
        find = CACHES.get((node.domain, node.op_type))
        for read, written, axis in find(node) if find else ():
            if read < len(node.inputs) and written < len(node.outputs):
                past = node.inputs[read]
                if past in graph.inputs and node.outputs[written].is_graph_output():
                    axes[past] = axis
    return axes  # type: ignore[return-value]


def _lower_graph(p: Program, graph: ir.Graph, values: Values, outputs: Mapping[int, int]) -> None:
    """`outputs` gives, for each of the graph's that is the partition's too, its position there."""
    absorbed = _absorbed(graph)
    positions: dict[ir.Value, list[int]] = {}
    for own, outer in outputs.items():
        positions.setdefault(graph.outputs[own], []).append(outer)
    for node in graph:
        try:
            with p.at(node):
                if node.op_type == "If" and not node.domain:
                    _lower_if(p, node, values, positions)
                    continue
                operands = [operand(p, v, values) for v in node.inputs]
                if is_loop(node):
                    values.update(zip(node.outputs, _lower_loop(p, node, operands, values)))
                    continue
                results = lower_node(p, node, operands)
                for value, result in zip(node.outputs, results):
                    if result is not None and is_read(value):
                        is_needed = isinstance(result, Lazy) and value not in absorbed
                        stored = p.packed if value.is_graph_output() else p.view
                        values[value] = stored(result) if is_needed else result
        except (Unsupported, ValueError, CompileError) as error:
            raise CompileError(str(error), [node]) from error
    for value, places in positions.items():
        with p.at(value.producer()):
            for position in places:
                strings.output(p, position, value, values[value])


def is_loop(node: ir.Node) -> bool:
    """Whether its body is lowered. The Scan that computes distances has a kernel instead."""
    is_scan = node.op_type == "Scan" and isinstance(registry.find(node), Refusal)
    return not node.domain and (node.op_type == "Loop" or is_scan)


def operand(p: Program, value: ir.Value | None, values: Values) -> Tensor | None:
    if value is not None and value not in values and (array := constant(value)) is not None:
        values[value] = strings.held_constant(p, array)
    return None if value is None else values[value]


def _absorbed(graph: ir.Graph) -> set[ir.Value]:
    """The values that may stay lazy, since one node or one elementwise chain alone reads each."""
    chains = elementwise_chains(list(graph), lambda n: not n.domain and n.op_type in ELEMENTWISE)
    chain_of = {value.producer(): chain for chain in chains for value in chain.steps}
    found = set()
    for node in graph:
        for value in node.outputs:
            # Shape reads no elements.
            readers = [n for n in value.consumers() if n.op_type not in ("Shape", "Size")]
            is_local = all(reader.graph is graph for reader in readers)
            users = {chain_of.get(reader, reader) for reader in readers}
            if is_local and len(users) <= 1 and not value.is_graph_output():
                found.add(value)
    return found


def _store_captures(p: Program, node: ir.Node, values: Values) -> None:
    for value in captures(node):
        if isinstance(outer := values.get(value), Lazy):
            values[value] = p.view(outer)


def _lower_loop(
    p: Program, node: ir.Node, operands: Sequence[Tensor | None], values: Values
) -> list[View]:
    body = bodies(node)["body"]

    def lower_body(inputs: Sequence[Tensor]) -> list[Tensor]:
        inner = ChainMap(dict(zip(body.inputs, inputs)), values)
        _lower_graph(p, body, inner, {})
        return [x for value in body.outputs if (x := operand(p, value, inner)) is not None]

    _store_captures(p, node, values)
    lower = loops.lower_loop if node.op_type == "Loop" else loops.lower_scan
    return lower(p, node, operands, lower_body)


def _lower_if(
    p: Program, node: ir.Node, values: Values, positions: dict[ir.Value, list[int]]
) -> None:
    """A result that is only an output is written by the branch, and leaves `positions`."""
    flag = operand(p, node.inputs[0], values)
    assert flag is not None
    (condition,) = p.integers(p.reshape(flag, ()))
    _store_captures(p, node, values)
    if trials.may_change_rank(node) and (viable := trials.only_viable_branch(node, p.target)):
        is_taken = condition if viable.branch == "then_branch" else 1 - condition
        p.require(is_taken, "a later node cannot take the ranks that this branch gives")
        body = bodies(node)[viable.branch]
        _lower_graph(p, body, values, {})
        values.update((own, values[result]) for own, result in zip(node.outputs, body.outputs))
        return
    direct = {
        own: positions.pop(value)[0]
        for own, value in enumerate(node.outputs)
        if len(positions.get(value, ())) == 1 and not value.uses()
    }
    merged = [own for own, v in enumerate(node.outputs) if own not in direct and is_read(v)]
    sides: list[tuple[Block, list[View]]] = []
    for name in ("then_branch", "else_branch"):
        body, inner = bodies(node)[name], ChainMap({}, values)
        with p.branch() as block:
            _lower_graph(p, body, inner, direct)
            sides.append((block, [p.packed(inner[body.outputs[own]]) for own in merged]))
    (first, firsts), (second, seconds) = sides
    time = p.now()

    def joined(a: Dim, b: Dim) -> Dim:
        if a == b and sizes.time_of([a]) < first.start:
            return a
        variable = sizes.variable(time)
        first.results.append((variable, a))
        second.results.append((variable, b))
        return variable

    for own, a, b in zip(merged, firsts, seconds):
        if a.rank != b.rank:
            raise Unsupported("its branches give tensors of different ranks", "shape")
        shape = tuple(map(joined, a.shape, b.shape))
        buffer = Buffer(0, sizes.variable(time), either=(a.buffer, b.buffer))
        first.results.append((buffer.address, a.address))
        second.results.append((buffer.address, b.address))
        values[node.outputs[own]] = View(a.dtype, shape, buffer, packed_strides(shape))
    held = [view.buffer for view in (*firsts, *seconds)]
    p.block.steps.append(Branch(time, node, held, condition, (first, second)))
