"""A provider made of a kernel registry: claiming is a lookup, compiling binds kernels.

Its functions import what needs ONNX, so that such a provider can be listed without that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ortcore.contract.errors import Declined, Fail, InvalidArgument, OrtcoreError, RuntimeException
from ortcore.contract.executable import Executable
from ortcore.contract.operators import Operator
from ortcore.contract.provider import Claim, Context, Partition, Provider, Refusal
from ortcore.contract.text import escape_causes
from ortcore.runtime.schedule import Instruction, Schedule

if TYPE_CHECKING:
    import onnx_ir as ir

    from ortcore.kit.registry import KernelRegistry


def node_error(node: str, error: Exception) -> Exception:
    """A kernel's exception as the user sees it. `node` comes from `describe`.

    Kernels raise IndexError or ValueError for bad inputs and attributes, and an
    ArithmeticError for integer division by zero.
    """
    escape_causes(error)
    message = f"{node} failed: {error}"
    if isinstance(error, OrtcoreError):
        return type(error)(f"{node}: {error}" if isinstance(error, Declined) else message)
    if isinstance(error, IndexError | ValueError):
        return InvalidArgument(message)
    if isinstance(error, ArithmeticError | MemoryError):
        return Fail(message)
    return RuntimeException(f"{node} failed: {type(error).__name__}: {error}")


def node_instruction(node: ir.Node, function: Callable[..., Any], provider: str) -> Instruction:
    """An instruction that runs `function` for `node`, and names the node if it fails."""
    from ortcore.graph.nodes import describe, node_name

    return Instruction(
        function,
        [None if value is None else value.name for value in node.inputs],
        [value.name or None for value in node.outputs],
        explain_error=functools.partial(node_error, describe(node)),
        category="node",
        name=node_name(node),
        op_type=node.op_type,
        provider=provider,
    )


class KernelProvider(Provider):
    """Set `kernels`, and `memory` if the kernels work on a device's arrays."""

    kernels: KernelRegistry

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        for node in free:
            found = self.kernels.find(node)
            yield found if isinstance(found, Refusal) else Claim(node)

    @classmethod
    def operators(cls) -> Collection[tuple[str, str]]:
        return {(kernel.domain, kernel.op_type) for kernel in cls.kernels}

    def add_operators(self, operators: Iterable[Operator]) -> None:
        """Run the `custom_op` functions among these too. The core asks this of the last resort."""
        from ortcore.kit.custom_kernels import custom_kernels

        if custom := custom_kernels(operators):
            self.kernels = self.kernels.extended(
                {(k.domain, k.op_type): k for k in custom}.values()
            )

    def knows(self, domain: str, op_type: str) -> bool:
        return self.kernels.knows(domain, op_type)

    def bind(self, node: ir.Node) -> Callable[..., Any]:
        """The function that computes `node` from its inputs."""
        from ortcore.graph.nodes import describe

        kernel = self.kernels.find(node)
        if isinstance(kernel, Refusal):
            raise Fail(f"{self.name} cannot run {describe(node)}: {kernel.detail}")
        try:
            return kernel.bind(node)
        except Exception as error:
            raise node_error(describe(node), error) from error

    def compile(self, part: Partition, context: Context) -> Executable:
        from ortcore.graph.nodes import constant

        graph = part.graph
        weights = {name: constant(value) for name, value in graph.initializers.items()}
        if self.memory:
            weights = {name: self.memory.upload(array) for name, array in weights.items()}
        return Schedule(
            [str(value.name) for value in graph.inputs],
            weights,
            [node_instruction(node, self.bind(node), self.name) for node in graph],
            [str(value.name) for value in graph.outputs],
        )
