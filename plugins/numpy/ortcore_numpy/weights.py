"""Work that depends only on a node's weights, done once when they are constants."""

from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir

from ortcore.plugin import input_at

Prepared = TypeVar("Prepared")


def once_if_constant(
    prepare: Callable[..., Prepared], node: ir.Node, *positions: int
) -> Callable[..., Prepared]:
    """`prepare`, which keeps its first result if the inputs at `positions` never change.

    It waits for the first call, so it works on the arrays of whichever device runs the node.
    """
    values = (input_at(node, position) for position in positions)
    if any(value is not None and value.const_value is None for value in values):
        return prepare
    kept: list[Prepared] = []

    def first_result(*arguments: Any) -> Prepared:
        if not kept:
            kept[:] = [prepare(*arguments)]
        return kept[0]

    return first_result
