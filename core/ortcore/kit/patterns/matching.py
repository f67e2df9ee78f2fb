"""Stepping from a node to its neighbours, as every pattern does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortcore.graph.nodes import constant, inconsistency


@dataclass(frozen=True)
class Pattern:
    """Sorted `nodes` that compute the last one's output from `x` and constants.

    Others may read the values between them; `is_closed` tells.
    """

    nodes: Sequence[ir.Node]
    x: ir.Value

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def is_operator(node: ir.Node, *op_types: str) -> bool:
    """Whether it is one of these standard operators, and is not expected to fail."""
    return node.op_type in op_types and not node.domain and not inconsistency(node)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and is_operator(node, *op_types) else None


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs `value`, perhaps as several operands."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def feeds_only(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """As `made_by`, for a value that one node reads, and so disappears with a fusion."""
    return made_by(value, *op_types) if value is not None and only_reader(value) else None


def read_only_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The only reader, if it is one of these standard operators."""
    node = only_reader(value)
    return node if node is not None and is_operator(node, *op_types) else None


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    """The two operands of a commutative node, both ways round."""
    if len(node.inputs) == 2:
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def other_operand(node: ir.Node, known: ir.Value | None) -> ir.Value | None:
    """What a commutative node combines `known` with."""
    return next((other for first, other in either_order(node) if first is known), None)


def scalar(value: ir.Value | None, max_rank: int | None) -> float | None:
    """A finite constant of one element, which adds no axes to a tensor of rank `max_rank`."""
    array = constant(value)
    if array is None or array.size != 1 or array.ndim > (max_rank or 0):
        return None
    number = float(array.item())
    return number if math.isfinite(number) else None


def is_closed(nodes: Sequence[ir.Node]) -> bool:
    """Whether only the last node's results are needed outside `nodes`."""
    members = set(nodes)
    return all(
        not value.is_graph_output() and members.issuperset(value.consumers())
        for node in nodes[:-1]
        for value in node.outputs
    )


def nodes_between(x: ir.Value, last: ir.Node) -> list[ir.Node]:
    """The sorted nodes of a pattern, all of whose operands lead back to `x` or to constants."""
    found: dict[ir.Node, None] = {}

    def visit(node: ir.Node) -> None:
        for value in node.inputs:
            source = None if value is None or value is x else value.producer()
            if source is not None and source not in found:
                visit(source)
        found[node] = None

    visit(last)
    return list(found)


def before_idle_casts(value: ir.Value | None) -> ir.Value | None:
    """`value` before any casts that change nothing."""
    while value is not None and (cast := made_by(value, "Cast")) is not None:
        if (source := cast.inputs[0]) is None or source.dtype != value.dtype:
            break
        value = source
    return value


def after_idle_casts(value: ir.Value) -> ir.Value:
    """`value` after any casts that change nothing, and that alone read it."""
    while (cast := read_only_by(value, "Cast")) and cast.outputs[0].dtype == value.dtype:
        value = cast.outputs[0]
    return value
