"""Cutting an acyclic graph into few single-owner partitions, in linear time.

Units are numbered from 0, and `sources[u]` lists the units that `u` reads.
"""

from collections.abc import Sequence
from typing import TypeAlias

Edges: TypeAlias = Sequence[Sequence[int]]


def partition(owners: Sequence[int], sources: Edges) -> list[list[int]]:
    """Waves of units with one owner each. A unit reads only its own wave and earlier ones."""
    readers = _reverse(sources)
    order = _topological(sources, readers)

    # The most changes of owner on any path from a unit to an output.
    depth = [0] * len(owners)
    for unit in reversed(order):
        depth[unit] = max(
            (depth[r] + (owners[r] != owners[unit]) for r in readers[unit]), default=0
        )

    wave_of, wave_owners = _drain_deepest_first(owners, sources, readers, depth)
    _delay(owners, readers, order, wave_of, wave_owners)
    waves: list[list[int]] = [[] for _ in wave_owners]
    for unit, wave in enumerate(wave_of):
        waves[wave].append(unit)

    merged: list[list[int]] = []
    for units in filter(None, waves):
        if merged and owners[merged[-1][0]] == owners[units[0]]:
            merged[-1] += units
        else:
            merged.append(units)
    return merged


def tangled(sources: Edges) -> set[int]:
    """The units that lie on a cycle or between two."""
    readers = _reverse(sources)
    free = {*_topological(sources, readers), *_topological(readers, sources)}
    return set(range(len(sources))) - free


def _reverse(edges: Edges) -> list[list[int]]:
    reversed_edges: list[list[int]] = [[] for _ in edges]
    for unit, others in enumerate(edges):
        for other in others:
            reversed_edges[other].append(unit)
    return reversed_edges


def _topological(sources: Edges, readers: Edges) -> list[int]:
    waiting = [len(found) for found in sources]
    order = [unit for unit, count in enumerate(waiting) if not count]
    for unit in order:
        for reader in readers[unit]:
            waiting[reader] -= 1
            if not waiting[reader]:
                order.append(reader)
    return order


def _drain_deepest_first(
    owners: Sequence[int], sources: Edges, readers: Edges, depth: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Kahn's sort that stays with one owner for as long as it has a ready unit."""
    waiting = [len(found) for found in sources]
    ready: dict[int, list[int]] = {}
    deepest: dict[int, int] = {}

    def release(unit: int) -> None:
        owner = owners[unit]
        ready.setdefault(owner, []).append(unit)
        deepest[owner] = max(deepest.get(owner, 0), depth[unit])

    for unit, count in enumerate(waiting):
        if not count:
            release(unit)
    wave_of = [0] * len(owners)
    wave_owners: list[int] = []
    while ready:
        owner = max(ready, key=lambda candidate: (deepest[candidate], -candidate))
        for unit in ready[owner]:
            wave_of[unit] = len(wave_owners)
            for reader in readers[unit]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    release(reader)
        del ready[owner], deepest[owner]
        wave_owners.append(owner)
    return wave_of, wave_owners


def _delay(
    owners: Sequence[int],
    readers: Edges,
    order: Sequence[int],
    wave_of: list[int],
    wave_owners: Sequence[int],
) -> None:
    """Move each unit as near to its first reader as its owner allows: fewer values then cross."""
    latest: list[dict[int, int]] = []
    for wave, owner in enumerate(wave_owners):
        latest.append({**(latest[-1] if latest else {}), owner: wave})
    for unit in reversed(order):
        if readers[unit]:
            wave_of[unit] = latest[min(wave_of[r] for r in readers[unit])][owners[unit]]


def narrow_cuts(crossings: Sequence[int | None], limit: int) -> list[int]:
    """Where the pieces of a sequence end, if each should have at most `limit` items.

    `crossings` has the cost of a cut before each item, or None where none is allowed; a piece is
    longer than the limit only for that reason.
    """
    ends = [0]
    while (left := len(crossings) - ends[-1]) > limit:
        # Even shares leave no stub at the end; the cheapest cut near that size is taken.
        share = -(-left // -(-left // limit))
        window = range(ends[-1] + min(share * 5 // 4, limit), ends[-1] + share * 3 // 4, -1)
        allowed = [end for end in window if crossings[end] is not None]
        later = (end for end in range(window[0], len(crossings)) if crossings[end] is not None)
        end = min(allowed, key=lambda end: crossings[end] or 0) if allowed else next(later, None)
        if end is None:
            break
        ends.append(end)
    return [*ends[1:], len(crossings)]
