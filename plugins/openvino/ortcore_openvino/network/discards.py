"""Elements that OpenVINO cannot compute, and that matter only if a later Where keeps them.

T5 casts the logarithm of every distance to an integer, and then discards that of zero.
"""

import copy
from collections.abc import Sequence

import onnx_ir as ir

from ortcore_openvino.network.tensor import Doubt, Tensor

# Each element of their result comes from the same element of their operands.
_ELEMENTWISE = frozenset({"Add", "Sub", "Mul", "Min", "Max", "Neg", "Abs", "Clip", "Cast", "Where"})


def inherited(node: ir.Node, operands: Sequence[Tensor | None]) -> list[Doubt]:
    """The doubts that pass to the node's result. The operands' others are checked now."""
    passed = []
    for position, operand in enumerate(operands):
        doubts = operand.doubts if operand else ()
        if node.domain or node.op_type not in _ELEMENTWISE:
            forbid(doubts)
        elif doubts and node.op_type == "Where" and position and (condition := operands[0]):
            kept = condition if position == 1 else ~condition
            passed += [doubt._replace(elements=doubt.elements & kept) for doubt in doubts]
        else:
            passed += doubts
    return passed


def with_doubts(result: Tensor, doubts: Sequence[Doubt]) -> Tensor:
    result = copy.copy(result)  # A lowering may return its operand.
    result.doubts = tuple(dict.fromkeys([*result.doubts, *doubts]))
    return result


def forbid(doubts: Sequence[Doubt]) -> None:
    for elements, subject, fault in doubts:
        elements.checks.forbid(elements, fault, subject=subject)
