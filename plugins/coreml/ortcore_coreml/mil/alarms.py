"""Alarms that wait to see whether their elements are used.

Models compute both sides of a Where. T5 casts the logarithm of zero to an integer on the side
that it then discards, and that must not decline the call.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ortcore_coreml.mil.tensor import Tensor, draft

# Each element of the result depends only on the operands' elements at the same place.
_ELEMENTWISE = frozenset(
    {"Cast", "CastLike", "Identity", "Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Where"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not"}
)


class PendingAlarms:
    def __init__(self) -> None:
        # By value: masks of its wrong elements, each with its fault.
        self._by_value: dict[ir.Value | None, dict[Tensor, str]] = {}

    def follow(self, node: ir.Node, operands: Sequence[Tensor | None], first_new: int) -> None:
        """Call after building `node`, whose own alarms are the draft's from `first_new` on."""
        if node.op_type not in _ELEMENTWISE:
            for value in node.inputs:
                self.arm(value)
            return
        alarms = draft().alarms
        pending = self._by_value[node.outputs[0]] = dict(alarms[first_new:])
        del alarms[first_new:]
        condition = operands[0] if node.op_type == "Where" else None
        for position, value in enumerate(node.inputs):
            for bad, fault in self._by_value.get(value, {}).items():
                if condition and position:
                    pending[bad & (condition if position == 1 else ~condition)] = fault
                else:
                    pending[bad] = fault

    def arm(self, value: ir.Value | None) -> None:
        """All elements of `value` are used."""
        draft().alarms += self._by_value.pop(value, {}).items()
