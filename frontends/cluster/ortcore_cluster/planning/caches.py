"""Finding a decoder's key-value cache in its graph, so that no cut separates it from attention."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import onnx_ir as ir

from ortcore.frontend import IndexedGraph, moves_data, reads

_PRODUCTS = "MatMul", "Einsum"


class Caches(NamedTuple):
    # The values that are as long as the context, from the past up to attention's result.
    growing: Collection[ir.Value]
    # The nodes that only turn a grown cache into the graph's output, such as a Cast.
    endings: Collection[int]


def reads_only_shapes(node: ir.Node) -> bool:
    return not node.domain and node.op_type in ("Shape", "Size")


def find_caches(indexed: IndexedGraph) -> Caches:
    """A cache is an input that a Concat or an attention operator continues into an output."""
    growing: set[ir.Value] = set()
    endings: set[int] = set()
    for output in indexed.graph.outputs:
        *converted, present = _lineage(output)
        node = present.producer()
        if node is None or not (node.op_type == "Concat" or _is_attention(node)):
            continue
        for operand in filter(None, node.inputs):
            *between, past = _lineage(operand)
            if past.is_graph_input() and _is_like_a_cache(past):
                growing.update([past, *between, present])
                endings.update(indexed.producer[value] for value in converted)
    for node in indexed.nodes:
        if _passes_on_length(node, growing):
            growing.update(node.outputs)
    return Caches(growing, endings)


def _lineage(value: ir.Value) -> Iterator[ir.Value]:
    """The value, and those that it is a mere conversion or part of."""
    yield value
    while (node := value.producer()) and _converts(node) and (source := node.inputs[0]):
        yield (value := source)


def _converts(node: ir.Node) -> bool:
    moves = moves_data(node) and node.op_type != "Concat" and not reads_only_shapes(node)
    return moves or node.op_type == "Cast"


def _is_attention(node: ir.Node) -> bool:
    return "Attention" in node.op_type


def _is_like_a_cache(value: ir.Value) -> bool:
    """It has a batch, a length that is free, and a width."""
    shape = value.shape
    return shape is not None and len(shape) > 2 and any(map(shape.is_dynamic, range(1, len(shape))))


def _passes_on_length(node: ir.Node, growing: Collection[ir.Value]) -> bool:
    """Attention sums over the context, in one node or in its product of weights and values."""
    operands = [*reads(node)]
    count = sum(value in growing for value in operands)
    if not count or reads_only_shapes(node) or _is_attention(node):
        return False
    if any(name in node.op_type for name in _PRODUCTS):
        return count == 1 and all(value.const_value is None for value in operands)
    return True
