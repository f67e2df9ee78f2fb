"""Wrong elements that void a call only if they are used.

Models compute both sides of a Where. T5 casts the logarithm of zero to an integer on the side that
it then discards, and a provider that cannot compute that element need not decline the call.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

# Reasons by mask. A mask is a provider's tensor, with `&` and `~`, that is true at wrong elements.
Faults: TypeAlias = dict[Any, str]


class DeferredFaults:
    """Follows masks through a graph while its nodes are lowered in order.

    `forbid(mask, reason)` adds the check that declines a call in which the mask is true anywhere.
    """

    def __init__(self, forbid: Callable[[Any, str], None]) -> None:
        self._forbid = forbid
        self._by_value: dict[ir.Value | None, Faults] = {}

    def of(self, value: ir.Value | None) -> Faults:
        """The value's unchecked faults, to which the caller may add."""
        return self._by_value.setdefault(value, {})

    def pass_through(self, node: ir.Node, operands: Sequence[Any]) -> None:
        """Give an elementwise node's result the faults of its operands, less those it discards."""
        faults = self.of(node.outputs[0])
        for position, value in enumerate(node.inputs):
            for mask, reason in self.of(value).items():
                if node.op_type == "Where" and position:
                    mask = mask & (operands[0] if position == 1 else ~operands[0])
                faults[mask] = reason

    def use(self, *values: ir.Value | None) -> None:
        """Any element of these values may be used, so check their faults now."""
        for value in values:
            for mask, reason in self._by_value.pop(value, {}).items():
                self._forbid(mask, reason)
