"""Copying nodes out of a graph, and removing them from one."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from ortcore.graph.collector import collector_paused
from ortcore.graph.nodes import bodies, inconsistency, reads, walk, with_inconsistency


@collector_paused()
def extract(
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value] | None = None,
    inputs: Sequence[ir.Value] | None = None,
) -> ir.Graph:
    """A closed copy of sorted `nodes`, which shares their weights and keeps all names.

    By default its outputs are the values that anything else reads, and its inputs are the values
    that it reads from elsewhere, in order of first use.
    """
    produced = {value for node in nodes for value in node.outputs}
    outer = dict.fromkeys(v for node in nodes for v in reads(node) if v not in produced)
    if inputs is None:
        inputs = [value for value in outer if value.const_value is None]
    if outputs is None:
        outputs = _read_elsewhere(nodes)
    copies = {value: copy_value(value) for value in (*outer, *inputs)}
    for value in inputs:
        copies[value].const_value = None
    constants = [copy for copy in copies.values() if copy.const_value is not None]
    source = nodes[0].graph
    return ir.Graph(
        [copies[value] for value in inputs],
        nodes=(copied := [_copy_node(node, copies) for node in nodes]),
        outputs=[copies[value] for value in outputs],
        initializers=constants,
        opset_imports=dict(source.opset_imports) if source is not None else {},
        name=copied[0].name,
    )


def _read_elsewhere(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside = set(walk(nodes))
    return [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or any(use.node not in inside for use in value.uses())
    ]


def copy_value(value: ir.Value) -> ir.Value:
    kind = ir.TensorType(value.type.dtype) if type(value.type) is ir.TensorType else value.type
    return ir.Value(name=value.name, type=kind, shape=value.shape, const_value=value.const_value)


def _copy_node(node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Node:
    attributes = dict(node.attributes.data)
    for name, body in bodies(node).items():
        copies.update((value, copy_value(value)) for value in body.inputs)
        nodes = [_copy_node(inner, copies) for inner in body]
        copy = ir.Graph(
            [copies[value] for value in body.inputs],
            [copies[value] for value in body.outputs],
            nodes=nodes,
            opset_imports=dict(body.opset_imports),
            name=body.name,
        )
        attributes[name] = ir.AttrGraph(name, copy)
    outputs = [copy_value(value) for value in node.outputs]
    copies.update(zip(node.outputs, outputs))
    copied = ir.Node(
        node.domain,
        node.op_type,
        [None if value is None else copies[value] for value in node.inputs],
        list(attributes.values()),
        outputs=outputs,
        version=node.version,
        name=node.name,
    )
    return with_inconsistency(copied, inconsistency(node))


def detach(nodes: Iterable[ir.Node]) -> None:
    """Stop discarded nodes from counting as uses of their inputs."""
    for node in walk(nodes):
        for position in range(len(node.inputs)):
            node.replace_input_with(position, None)


def live_nodes(
    nodes: Sequence[ir.Node], outputs: Iterable[ir.Value]
) -> tuple[list[ir.Node], Collection[ir.Value]]:
    """The nodes that `outputs` depend on, and the values those read. The rest are detached."""
    needed = dict.fromkeys(outputs)
    live = []
    for node in reversed(nodes):
        if any(value in needed for value in node.outputs):
            live.append(node)
            needed.update(dict.fromkeys(reads(node)))
        else:
            detach([node])
    return live[::-1], needed


def remove_dead_nodes(graph: ir.Graph) -> None:
    """Drop the nodes and initializers that no output of a sorted graph depends on."""
    nodes = list(graph)
    live, needed = live_nodes(nodes, graph.outputs)
    graph.remove(set(nodes).difference(live))
    for name in [name for name, value in graph.initializers.items() if value not in needed]:
        del graph.initializers[name]
