"""Splitting stages so that work on different hosts waits only for what it reads."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from ortcore.frontend import Edges, IndexedGraph

# A host's number, and its sorted nodes.
Wave: TypeAlias = tuple[int, list[int]]
# The nodes to run first, and two lots of work that could then run at the same time.
Split: TypeAlias = tuple[set[int], set[int], set[int]]

# A further call to an actor must free at least this share of the model's work.
_WORTH_A_CALL = 0.05


def split_branches(
    indexed: IndexedGraph, seconds: Sequence[float], waves: list[Wave]
) -> list[Wave]:
    """A stage starts when all its inputs are there, and hands over all its outputs at its end.

    So the part that needs nothing from another host's stage is moved ahead of the rest, and so is
    the part that another host is waiting for.
    """
    sources = indexed.sources([(node,) for node in range(len(indexed.nodes))])
    least = _WORTH_A_CALL * sum(seconds)

    def is_much(nodes: Iterable[int]) -> bool:
        return sum(seconds[node] for node in nodes) >= least

    waves = list(waves)
    for splits in (_before_inputs, _before_the_rest):
        at = 0
        while at < len(waves):
            host, nodes = waves[at]
            for early, *overlapping in splits(waves, at, sources) if is_much(nodes) else ():
                if 0 < len(early) < len(nodes) and all(map(is_much, overlapping)):
                    waves[at : at + 1] = [(host, sorted(early)), (host, sorted({*nodes} - early))]
                    break
            else:
                at += 1
    return waves


def _before_inputs(waves: Sequence[Wave], at: int, sources: Edges) -> Iterator[Split]:
    """For each value from another host, the nodes that could run while it is being computed."""
    host, nodes = waves[at]
    remote = {node for other, members in waves[:at] if other != host for node in members}
    for producer in sorted({source for node in nodes for source in sources[node]} & remote):
        late = {producer}
        for node in range(producer, nodes[-1] + 1):
            if not late.isdisjoint(sources[node]):
                late.add(node)
        early = {*nodes} - late
        yield early, early, remote & _ancestors([producer], sources) - _ancestors(early, sources)


def _before_the_rest(waves: Sequence[Wave], at: int, sources: Edges) -> Iterator[Split]:
    """For each other host's stage, the nodes that it needs; the rest could run beside it."""
    host, nodes = waves[at]
    for other, members in waves[at + 1 :]:
        if other != host:
            needed = _ancestors(members, sources).intersection(nodes)
            yield needed, {*nodes} - needed, {*members}


def _ancestors(nodes: Iterable[int], sources: Edges) -> set[int]:
    found = {*nodes}
    for node in range(max(found, default=-1), -1, -1):
        if node in found:
            found.update(sources[node])
    return found
