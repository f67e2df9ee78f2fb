"""Nodes, alone or fused, as steps of a trace."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortcore.graph.nodes import describe
from ortcore.kit.kernel_provider import node_error
from ortcore.kit.tracing.caches import Cache
from ortcore.kit.tracing.trace import Trace


@dataclass(frozen=True)
class Step:
    """`function(trace, *inputs)` gives a tensor or a tuple of them.

    A fused step's function gives None for shapes that it does not handle. Its `members` are
    then traced one by one, so a fusion never has to prove anything about shapes beforehand.

    A function raises `Declined` for operands that it cannot take, and the next provider decides
    whether they are bad. Any other exception ends the call, so that no bug passes for a refusal.
    """

    function: Callable[..., Any]
    inputs: Sequence[str | None]
    outputs: Sequence[str | None]
    label: str
    members: Sequence["Step"] = ()
    # The inputs whose values must be known on the host.
    host_inputs: Sequence[str] = ()
    # Its function takes and returns the device's arrays, and no trace.
    is_eager: bool = False
    caches: Sequence[Cache] = ()

    @property
    def reads(self) -> list[str]:
        if not self.members:
            return [name for name in self.inputs if name]
        made = {name for member in self.members for name in member.outputs}
        return [name for member in self.members for name in member.reads if name not in made]

    def trace(self, trace: Trace, values: MutableMapping[str | None, Any]) -> None:
        try:
            result = self.function(trace, *[values[name] for name in self.inputs])
        except trace.device_errors:
            raise
        except Exception as error:
            raise node_error(self.label, error) from error
        if result is None:
            for member in self.members:
                member.trace(trace, values)
            return
        for name, value in zip(self.outputs, result if isinstance(result, tuple) else (result,)):
            if name:
                values[name] = value


def names(values: Sequence[ir.Value | None]) -> list[str | None]:
    return [(value.name or None) if value is not None else None for value in values]


def node_step(node: ir.Node, function: Callable[..., Any], **facts: Any) -> Step:
    return Step(function, names(node.inputs), names(node.outputs), describe(node), **facts)
