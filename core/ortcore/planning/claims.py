"""Asking a provider for its claims, and cutting a graph by them.

A node is given by its index in the graph.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from ortcore.contract.errors import Fail
from ortcore.contract.provider import Context, Provider, Refusal
from ortcore.graph.nodes import describe, inconsistency, reads, walk
from ortcore.planning.partitioner import partition, tangled

# The owner of an If, Loop or Scan that no provider takes whole.
CORE = -1

Group: TypeAlias = tuple[int, ...]


class Refused(NamedTuple):
    node: int
    provider: str
    code: str
    detail: str


class Step(NamedTuple):
    """One partition. Its inputs and outputs are value names; constants are not among them."""

    owner: int
    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class IndexedGraph:
    """A prepared graph with its nodes numbered."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.nodes = list(graph)
        self.reads = [[v for v in reads(node) if v.const_value is None] for node in self.nodes]
        self.producer = {v: at for at, node in enumerate(self.nodes) for v in node.outputs}

    @functools.cached_property
    def values(self) -> Mapping[str, ir.Value]:
        found = (*self.producer, *(value for values in self.reads for value in values))
        return {str(value.name): value for value in found}

    def ask(
        self, provider: Provider, free: Iterable[int], context: Context, taken: Sequence[Group] = ()
    ) -> tuple[list[Group], list[Refused]]:
        """Offer the `free` nodes. A claim that forms a cycle with `taken` groups is refused."""
        refusals: list[Refused] = []
        offered: dict[ir.Node, int] = {}
        for position in free:
            if reason := _withheld(provider, self.nodes[position]):
                refusals.append(Refused(position, provider.name, *reason))
            else:
                offered[self.nodes[position]] = position

        groups: list[Group] = []
        reasons: dict[ir.Node, Refusal] = {}
        for reply in provider.claim(self.graph, list(offered), context) if offered else ():
            if isinstance(reply, Refusal):
                reasons.setdefault(reply.node, reply)
                continue
            for node in reply.nodes:
                if node not in offered:
                    raise Fail(f"{provider.name} claimed {describe(node)}, which was not free.")
            if reply.nodes:
                groups.append(tuple(sorted(offered.pop(node) for node in set(reply.nodes))))
        for node, position in offered.items():
            refusal = reasons.get(node) or Refusal(node, "unanswered", "it gave no answer")
            refusals.append(Refused(position, provider.name, refusal.code, refusal.detail))

        if cyclic := self._cyclic(groups, taken):
            detail = "its group of nodes would have to run both before and after another node"
            refusals += [Refused(n, provider.name, "cycle", detail) for g in cyclic for n in g]
        return [group for group in groups if group not in cyclic], refusals

    def _cyclic(self, groups: Sequence[Group], taken: Sequence[Group]) -> set[Group]:
        large = [group for group in groups if len(group) > 1]
        if not large:
            return set()
        units = [*large, *(group for group in taken if len(group) > 1)]
        grouped = {node for group in units for node in group}
        units += [(node,) for node in range(len(self.nodes)) if node not in grouped]
        return {large[unit] for unit in tangled(self.sources(units)) if unit < len(large)}

    def sources(self, units: Sequence[Group]) -> list[list[int]]:
        """For each of the groups that cover the graph, the others that it reads."""
        unit_of = {node: unit for unit, group in enumerate(units) for node in group}
        producer = self.producer
        return [
            list(
                {unit_of[producer[v]] for n in group for v in self.reads[n] if v in producer}
                - {unit}
            )
            for unit, group in enumerate(units)
        ]

    def cut(self, owners: Mapping[Group, int]) -> tuple[Step, ...]:
        """Partition groups that cover the graph. A node that the core runs is a step alone."""
        units = sorted(owners)
        waves: list[tuple[int, list[int]]] = []
        for wave in partition([owners[group] for group in units], self.sources(units)):
            owner = owners[units[wave[0]]]
            nodes = sorted(node for unit in wave for node in units[unit])
            waves += [(CORE, [node]) for node in nodes] if owner == CORE else [(owner, nodes)]
        return self.steps(waves)

    def steps(self, waves: Sequence[tuple[int, Sequence[int]]]) -> tuple[Step, ...]:
        """A step for each wave (a partition's owner and sorted nodes), given in running order."""
        wave_of = {node: wave for wave, (_, nodes) in enumerate(waves) for node in nodes}
        born = {value: wave_of[node] for value, node in self.producer.items()}
        # Boundaries follow the graph's own order, so that a lone step is called as the graph is.
        rank = {value: position for position, value in enumerate(self.graph.inputs)}
        outputs: list[dict[ir.Value, None]] = [{} for _ in waves]
        inputs = []
        for wave, (_, nodes) in enumerate(waves):
            outer = dict.fromkeys(v for n in nodes for v in self.reads[n] if born.get(v) != wave)
            inputs.append(sorted(outer, key=lambda value: rank.get(value, len(rank))))
        for value in (*self.graph.outputs, *(value for values in inputs for value in values)):
            if value in born:
                outputs[born[value]][value] = None
        return tuple(
            Step(owner, tuple(nodes), _names(read), _names(written))
            for (owner, nodes), read, written in zip(waves, inputs, outputs)
        )


def _names(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(str(value.name) for value in values)


def _withheld(provider: Provider, node: ir.Node) -> tuple[str, str] | None:
    """Why the provider is not even asked about the node."""
    options = provider.options
    if options.exclude_ops or options.exclude_nodes:
        for inner in walk([node]):
            if inner.op_type in options.exclude_ops:
                return "excluded", f"{inner.op_type} is in exclude_ops"
            if inner.name in options.exclude_nodes:
                return "excluded", "the node is in exclude_nodes"
    if (reason := inconsistency(node)) and not provider.last_resort:
        return "shape", f"its shapes or attributes do not fit together: {reason}"
    return None
