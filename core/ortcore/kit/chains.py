"""Grouping elementwise operations, so that one kernel computes them and stores only the last."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import onnx_ir as ir

from ortcore.graph.nodes import dims

Term = TypeVar("Term", bound=Hashable)

# These bound a kernel's registers, and the number of buffers that it binds.
_MAX_STEPS, _MAX_INPUTS = 32, 8


class Chain(Generic[Term]):
    """The terms that one kernel loads (`inputs`) and computes in order (`steps`) to get `result`.

    `operands(term)` gives the operands of a term that the kernel should compute, and None for one
    that it should load. Each term is listed once, however often it is read.
    """

    def __init__(self, result: Term, operands: Callable[[Term], Sequence[Term] | None]) -> None:
        self.inputs: list[Term] = []
        self.steps: list[Term] = []
        seen = set()

        def visit(term: Term) -> None:
            if term in seen:
                return
            seen.add(term)
            read = operands(term)
            for operand in read or ():
                visit(operand)
            (self.inputs if read is None else self.steps).append(term)

        visit(result)

    @property
    def is_too_large(self) -> bool:
        return len(self.steps) > _MAX_STEPS or len(self.inputs) > _MAX_INPUTS


def elementwise_chains(
    nodes: Sequence[ir.Node], is_elementwise: Callable[[ir.Node], bool]
) -> list[Chain[ir.Value]]:
    """Sorted nodes' elementwise ones as chains, each to run in the place of its last node.

    `is_elementwise` may accept only nodes with one output. A value is fused into a chain if nothing
    else needs it, and if the chain does not broadcast it, which would compute it many times.
    """
    chains: dict[ir.Value, Chain[ir.Value]] = {}
    results: dict[ir.Node, ir.Value] = {}
    for node in filter(is_elementwise, reversed(nodes)):
        (value,) = node.outputs
        targets = {results.get(reader) for reader in value.consumers()}
        result = targets.pop() if len(targets) == 1 else None
        if result is not None and not value.is_graph_output() and dims(value) == dims(result):
            longer = _chain_of(result, {value, *chains[result].steps})
            if not longer.is_too_large:
                results[node], chains[result] = result, longer
                continue
        results[node], chains[value] = value, _chain_of(value, {value})
    return list(chains.values())[::-1]


def _chain_of(result: ir.Value, computed: set[ir.Value]) -> Chain[ir.Value]:
    def operands(value: ir.Value) -> list[ir.Value] | None:
        node = value.producer() if value in computed else None
        return None if node is None else [x for x in node.inputs if x is not None]

    return Chain(result, operands)
