"""Splitting stages so that work on different hosts waits only for what it reads."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ortcore.plan import IndexedGraph

# A host's number, and its sorted nodes.
Wave: TypeAlias = tuple[int, list[int]]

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
    waves = list(waves)
    at = 0
    while at < len(waves):
        host, nodes = waves[at]
        for early, freed in _splits(waves, at, sources):
            if 0 < len(early) < len(nodes) and sum(seconds[node] for node in freed) >= least:
                waves[at : at + 1] = [(host, sorted(early)), (host, sorted({*nodes} - early))]
                break
        else:
            at += 1
    return waves


def _splits(
    waves: Sequence[Wave], at: int, sources: Sequence[Sequence[int]]
) -> Iterator[tuple[set[int], set[int]]]:
    """Nodes that could go first, each with the nodes that would then overlap another host's."""
    host, nodes = waves[at]
    wave_of = {node: wave for wave, (_, members) in enumerate(waves) for node in members}
    # For each wave, itself and all that it waits for.
    awaits: list[set[int]] = []
    for wave, (_, members) in enumerate(waves):
        read = {wave_of[source] for node in members for source in sources[node]} - {wave}
        awaits.append({wave}.union(*(awaits[other] for other in read)))

    for other, (other_host, _) in enumerate(waves):
        if other_host != host and other in awaits[at]:
            late: set[int] = set()
            for node in nodes:
                outer = (wave_of[source] for source in sources[node] if wave_of[source] != at)
                if not late.isdisjoint(sources[node]) or any(other in awaits[w] for w in outer):
                    late.add(node)
            yield {*nodes} - late, {*nodes} - late
        elif other_host != host and at in awaits[other]:
            readers = (node for w in awaits[other] if w > at for node in waves[w][1])
            needed = {source for node in readers for source in sources[node]}
            for node in reversed(nodes):
                if node in needed:
                    needed.update(sources[node])
            yield needed.intersection(nodes), {*nodes} - needed
