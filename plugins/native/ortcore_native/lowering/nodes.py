"""Lowering one node that has no bodies."""

from collections.abc import Sequence

import onnx_ir as ir

from ortcore.plugin import Refusal, Unsupported, element_type, inconsistency, is_read
from ortcore_native.lowering import known, strings
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import registry
from ortcore_native.lowering.tensors import Tensor


def lower_node(
    p: Program, node: ir.Node, inputs: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    if reason := inconsistency(node):
        raise Unsupported(reason, "shape")
    found = registry.find(node)
    if isinstance(found, Refusal):
        raise Unsupported(found.detail, found.code)
    results = known.evaluate(p, node, inputs) or found.bind(node)(p, *inputs)
    results = results if isinstance(results, tuple) else (results,)
    for position, value in enumerate(node.outputs):
        result = results[position] if position < len(results) else None
        if is_read(value) and result is None:
            raise Unsupported(f"it does not compute output {position}")
        if result is None or isinstance(result, strings.Maps) or not is_read(value):
            continue
        if result.dtype != strings.held_type(value):
            raise TypeError(f"{node.op_type} gave {result.dtype} for {element_type(value)}")
    return results
