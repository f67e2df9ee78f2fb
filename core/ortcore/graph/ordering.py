"""Sorting serialised nodes so that each follows those it reads."""

from collections.abc import Container, Iterator, Sequence

import onnx

from ortcore.contract.errors import InvalidGraph


def sort_nodes(nodes: Sequence[onnx.NodeProto], known: Container[str]) -> list[onnx.NodeProto]:
    """Nodes that are in order already keep it. `known` has the names defined outside them."""
    pending: set[str] = set()
    for node in nodes:
        for name in filter(None, node.output):
            if name in pending:
                raise InvalidGraph(f"Value {name!r} is produced twice, last by {_label(node)}.")
            pending.add(name)
    local = frozenset(pending)

    ordered: list[onnx.NodeProto] = []
    waiting: dict[str, list[int]] = {}
    missing: dict[int, set[str]] = {}
    for position, node in enumerate(nodes):
        for name in read_names(node):
            if name in pending:
                if name not in missing.setdefault(position, set()):
                    missing[position].add(name)
                    waiting.setdefault(name, []).append(position)
            elif name not in local and name not in known:
                raise InvalidGraph(
                    f"{_label(node)} reads the undefined value {name!r}, which is not a graph "
                    "input, an initializer or the output of a node."
                )
        ready = [] if position in missing else [node]
        for done in ready:
            ordered.append(done)
            for name in done.output:
                pending.discard(name)
                for waiter in waiting.pop(name, ()):
                    missing[waiter].remove(name)
                    if not missing[waiter]:
                        del missing[waiter]
                        ready.append(nodes[waiter])
    if missing:
        raise InvalidGraph(f"The graph has a cycle through {_label(_on_cycle(nodes, missing))}.")
    return ordered


def _on_cycle(nodes: Sequence[onnx.NodeProto], missing: dict[int, set[str]]) -> onnx.NodeProto:
    producers = {name: position for position in missing for name in nodes[position].output}
    position, seen = next(iter(missing)), set()
    while position not in seen:
        seen.add(position)
        position = producers[next(iter(missing[position]))]
    return nodes[position]


def read_names(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            body = attribute.g
            local = {value.name for value in (*body.input, *body.initializer)}
            local.update(sparse.values.name for sparse in body.sparse_initializer)
            local.update(name for inner in body.node for name in inner.output)
            used = [name for inner in body.node for name in read_names(inner)]
            used += [value.name for value in body.output]
            yield from (name for name in used if name not in local)


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"
