"""Indices made from the rows' places, which are harmless if each row reads only itself."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ortcore.frontend import attributes
from ortcore_serve.independence.facts import ONE, ROWS, Fact, NotProven, Numbering, Size

_VIEWS = ("Identity", "Unsqueeze", "Reshape", "Expand")


def counted(operands: Sequence[Fact]) -> Fact | None:
    """The result of Range, if it counts from 0 to a size."""
    start, limit, step = (operand.only_entry for operand in operands)
    if (start, step) != (Size(0), ONE) or limit is None:
        return None
    if limit == ROWS:
        return Fact((ROWS,), 0, numbering=Numbering(ONE))
    return None if limit.degree else Fact((limit,), below=limit)


def bound_of(node: ir.Node, operands: Sequence[Fact]) -> Size | None:
    """What the output's elements stay below, for a node that reads no rows."""
    if _keeps_values(node):
        return operands[0].below
    if (node.domain, node.op_type) == ("", "Add"):
        for bounded, other in (operands, operands[::-1]):
            if other.only_entry == Size(0):
                return bounded.below
    return None


def _keeps_values(node: ir.Node) -> bool:
    is_widening = node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.INT64
    return not node.domain and (node.op_type in _VIEWS or is_widening)


def numbering_of(node: ir.Node, operands: Sequence[Fact]) -> Numbering:
    """That of the output, for a node that reads a numbering."""
    numbered, *more = [operand for operand in operands if operand.numbering]
    others = [operand for operand in operands if not operand.numbering]
    own = numbered.numbering
    if own and own.stride and not (more or own.is_tuple or node.domain):
        if _keeps_values(node) and numbered is operands[0]:
            return own
        if own.below == ONE and node.op_type == "Mul" and (factor := others[0].only_entry):
            return Numbering(own.stride * factor)
        if own.below == ONE and node.op_type == "Add" and others[0].below:
            return replace(own, below=others[0].below)
        if own == Numbering(ONE) and node.op_type == "Concat" and numbered is operands[0]:
            is_last = attributes(node)["axis"] in (-1, numbered.rank - 1)
            if is_last and numbered.sizes[-1] == ONE:
                return replace(own, is_tuple=True)
    return Numbering(None)


def own_rows(node: ir.Node, data: Fact, indices: Fact) -> list[Fact]:
    """The operands of a Gather or GatherND in which each row reads itself, as a plain lookup."""
    given, own = attributes(node), indices.numbering
    is_on_first_axis = not given.get("axis") and not given.get("batch_dims")
    if not (
        own
        and own.stride
        and own.is_tuple == (node.op_type == "GatherND")
        and own.below in (ONE, own.stride)
        and is_on_first_axis
        and (data.axis, data.numbering) == (0, None)
        and data.sizes[0] == ROWS * own.stride
    ):
        raise NotProven("may read other rows than its own")
    return [Fact((own.stride, *data.sizes[1:])), replace(indices, numbering=None)]
