"""Elements that OpenVINO cannot compute, and that matter only if a later Where keeps them.

T5 casts the logarithm of every distance to an integer, and then discards that of zero.
"""

import copy
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import forbid
from ortcore_openvino.building.tensor import Doubt, Tensor

# Each element of their result comes from the same element of their operands.
_ELEMENTWISE = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg", "Abs", "Clip", "Cast", "Where"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not"),
    }
)
# These move the elements of their first operand about.
_MOVING = frozenset(
    {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice"}
)


def inherited(
    node: ir.Node, operands: Sequence[Tensor | None], lower: Callable[..., Tensor]
) -> list[Doubt]:
    """The doubts that pass to the node's result. The operands' others are checked now."""
    kind, passed = None if node.domain else node.op_type, []
    for position, operand in enumerate(operands):
        if operand is None or not operand.doubts or kind in ("Shape", "Size"):
            continue
        if kind == "Where" and position and (condition := operands[0]):
            kept = condition if position == 1 else ~condition
            passed += [doubt._replace(elements=doubt.elements & kept) for doubt in operand.doubts]
        elif kind in _ELEMENTWISE:
            passed += operand.doubts
        elif kind in _MOVING and not position:
            for doubt in operand.doubts:
                elements = shapes.broadcast(doubt.elements, shapes.shape_of(operand))
                passed.append(doubt._replace(elements=lower(elements, *operands[1:])))
        else:
            forbid_all(operand.doubts)
    return passed


def with_doubts(result: Tensor, doubts: Sequence[Doubt]) -> Tensor:
    result = copy.copy(result)  # A lowering may return its operand.
    result.doubts = tuple(dict.fromkeys([*result.doubts, *doubts]))
    return result


def forbid_all(doubts: Sequence[Doubt]) -> None:
    for elements, subject, fault in doubts:
        forbid(elements, fault, subject=subject)
