"""Deciding which of a session's providers runs each node."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from ortcore.contract import errors
from ortcore.contract.executable import Compiled
from ortcore.contract.provider import Context
from ortcore.contract.text import multiline
from ortcore.graph.nodes import describe, is_control_flow
from ortcore.graph.schemas import find_schema
from ortcore.planning.claims import CORE, Group, IndexedGraph, Refused, Step
from ortcore.planning.partitioner import narrow_cuts
from ortcore.planning.selection import StartedProvider

_MOVES_DATA = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Shape", "Size", "Concat", "Split", "Slice", "Expand"),
}


def place(
    indexed: IndexedGraph,
    started: Sequence[StartedProvider],
    context: Context,
    barred: Collection[Refused] = (),
    *,
    nested: bool = False,
) -> tuple[tuple[Step, ...], list[Refused]]:
    """Ask the providers in order, and cut the graph. A step's owner is a position in `started`.

    Args:
        barred: nodes that the first provider is known to fail on.
        nested: the graph is a body, so even a lone partition costs a hand-over.
    """
    owners, refusals, free = gather_claims(indexed, started, context, barred)
    if stuck := [node for node in free if not is_control_flow(indexed.nodes[node])]:
        first, *others = (indexed.nodes[node] for node in stuck)
        raise unplaceable(first, [r for r in refusals if r.node == stuck[0]], context, others)
    owners.update({(node,): CORE for node in free})

    steps = indexed.cut(owners)
    if (len(steps) > 1 or nested) and started and started[-1].provider.last_resort:
        handed = _hand_over_small_steps(indexed, steps, started, context, owners)
        if handed:
            steps, refusals = indexed.cut(owners), refusals + handed
    steps = _cut_large_steps(indexed, steps, started, owners)
    by_core = set(free)
    return steps, [r for r in refusals if r.node not in by_core]


def gather_claims(
    indexed: IndexedGraph,
    started: Sequence[StartedProvider],
    context: Context,
    barred: Collection[Refused] = (),
) -> tuple[dict[Group, int], list[Refused], list[int]]:
    """Ask the providers in order: each claimed group's owner, the refusals, and the nodes left."""
    owners: dict[Group, int] = {}
    refusals = list(barred)
    free = list(range(len(indexed.nodes)))
    for owner, (provider, _) in enumerate(started):
        skipped = {refusal.node for refusal in barred} if owner == 0 else set()
        offered = [node for node in free if node not in skipped]
        groups, refused = indexed.ask(provider, offered, context, list(owners))
        owners.update(dict.fromkeys(groups, owner))
        refusals += refused
        claimed = {node for group in groups for node in group}
        free = [node for node in free if node not in claimed]
    return owners, refusals, free


def _hand_over_small_steps(
    indexed: IndexedGraph,
    steps: Sequence[Step],
    started: Sequence[StartedProvider],
    context: Context,
    owners: dict[Group, int],
) -> list[Refused]:
    """Give the last provider the steps that cost more to reach than they save."""
    last = len(started) - 1
    groups: Mapping[int, Group] = {node: group for group in owners for node in group}
    handed = []
    for step in steps:
        if step.owner in (CORE, last):
            continue
        provider, listed = started[step.owner]
        nodes = [indexed.nodes[node] for node in step.nodes]
        if not context.strict and all(moves_data(node) for node in nodes):
            detail = "its partition would only move data"
        elif not listed and not provider.worthwhile(nodes):
            detail = "its partition is too small to pay for the hand-over"
        else:
            continue
        _, refused = indexed.ask(started[last].provider, step.nodes, context)
        if not refused:
            owners.update({groups[node]: last for node in step.nodes})
            handed += [Refused(node, provider.name, "small", detail) for node in step.nodes]
    return handed


def _cut_large_steps(
    indexed: IndexedGraph,
    steps: tuple[Step, ...],
    started: Sequence[StartedProvider],
    groups: Collection[Group],
) -> tuple[Step, ...]:
    waves = []
    for step in steps:
        limit = None if step.owner == CORE else started[step.owner].provider.max_partition_nodes
        ends = [len(step.nodes)]
        if limit and len(step.nodes) > limit:
            ends = narrow_cuts(_crossings(indexed, step.nodes, groups), limit)
        waves += [(step.owner, step.nodes[a:b]) for a, b in itertools.pairwise([0, *ends])]
    return steps if len(waves) == len(steps) else indexed.steps(waves)


def _crossings(
    indexed: IndexedGraph, nodes: Sequence[int], groups: Collection[Group]
) -> list[int | None]:
    """How many values a cut before each node would hand over; None within a claimed group."""
    rank = {node: position for position, node in enumerate(nodes)}
    last_read = {value: rank[node] for node in nodes for value in indexed.reads[node]}
    values, within = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    for value, last in last_read.items():
        if (first := rank.get(indexed.producer.get(value, -1))) is not None:
            values[first + 1] += 1
            values[last + 1] -= 1
    for group in groups:
        if group[0] in rank:
            within[rank[group[0]] + 1] += 1
            within[rank[group[-1]] + 1] -= 1
    totals = zip(itertools.accumulate(values[:-1]), itertools.accumulate(within))
    return [None if grouped else count for count, grouped in totals]


def moves_data(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _MOVES_DATA


def unplaceable(
    node: ir.Node, refusals: Sequence[Refused], context: Context, others: Sequence[ir.Node] = ()
) -> Exception:
    reasons = [f"  {refusal.provider}: {refusal.detail}" for refusal in refusals]
    # A node of unknown input type is stuck only because of one before it.
    typed = (other for other in others if all(value.type for value in other.inputs if value))
    if counts := Counter(other.op_type for other in typed).most_common(20):
        reasons.append("Also not taken: " + ", ".join(f"{n} {op_type}" for op_type, n in counts))
    if compiled := Compiled.of(node):
        source = compiled.attributes.get("source", "an unnamed provider")
        message = (
            f"{describe(node)} was compiled by {source}, and no provider of this session can "
            "load it. The original nodes are not in this model."
        )
        return errors.NotImplemented(multiline(message, *reasons))
    defined = (node.domain, node.op_type) in context.simplify.operators
    if not defined and not find_schema(node.domain, node.op_type, node.version or 0):
        message = (
            f"{describe(node)} has an unknown operator: opset {node.version} of "
            f"{node.domain or 'ai.onnx'} does not define it, nor does any plugin."
        )
        return errors.InvalidGraph(multiline(message, *reasons))
    if context.strict:
        message = (
            f"No listed provider takes {describe(node)}, and fallback to the CPU is disabled by "
            "session.disable_cpu_ep_fallback."
        )
        return errors.Fail(multiline(message, *reasons))
    return errors.NotImplemented(multiline(f"No provider can run {describe(node)}.", *reasons))
