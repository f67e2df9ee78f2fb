"""Choosing the nodes whose values a session dumps."""

import fnmatch
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ortcore.contract.errors import InvalidArgument
from ortcore.graph.nodes import node_name, walk
from ortcore.runtime.observers.dump import NODES_ENTRY, OPS_ENTRY, DumpedNode, DumpPlan


def plan_dump(graph: ir.Graph, config: Mapping[str, str]) -> DumpPlan:
    """Adds the chosen nodes' values to the outputs of `graph`."""
    patterns, op_types = (
        [item.strip() for item in config.get(entry, "").split(",") if item.strip()]
        for entry in (NODES_ENTRY, OPS_ENTRY)
    )
    chosen = [
        node
        for node in walk(graph)
        if not (patterns or op_types)
        or node.op_type in op_types
        or any(node.name == p or fnmatch.fnmatchcase(node_name(node), p) for p in patterns)
    ]
    if not chosen:
        raise InvalidArgument(f"No node matches the dump's filters {patterns + op_types}.")
    outer = [node for node in chosen if node.graph is graph]
    touched = (v for node in outer for v in (*node.inputs, *node.outputs) if v and v.name)
    added = list(dict.fromkeys(touched))
    graph.outputs.extend(added)
    return DumpPlan(
        [DumpedNode(node_name(n), n.op_type, _names(n.inputs), _names(n.outputs)) for n in outer],
        _names(added),
        {(node_name(node), node.op_type) for node in chosen if node.graph is not graph},
    )


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [value.name for value in values if value and value.name]
