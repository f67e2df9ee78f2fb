"""Placing buffers in one block of memory, so that those with disjoint lifetimes share it."""

from collections.abc import Sequence


def lay_out_arena(
    sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]], alignment: int
) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size, all multiples of `alignment`.

    A lifetime is the first and the last step that touch the buffer. The largest buffers go first,
    each into the lowest gap that those alive with it leave.
    """
    rounded = [-(-size // alignment) * alignment for size in sizes]
    offsets = [0] * len(sizes)
    conflicts = _conflicts(lifetimes)
    spans: dict[int, tuple[int, int]] = {}
    for buffer in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size, offset = rounded[buffer], 0
        for start, end in sorted(filter(None, map(spans.get, conflicts[buffer]))):
            if start >= offset + size:
                break
            if end > offset:
                offset = end
        offsets[buffer], spans[buffer] = offset, (offset, offset + size)
    return offsets, max((end for _, end in spans.values()), default=0)


def _conflicts(lifetimes: Sequence[tuple[int, int]]) -> list[list[int]]:
    """For each buffer, the others that are alive with it. One sweep visits only those pairs."""
    conflicts: list[list[int]] = [[] for _ in lifetimes]
    alive: list[int] = []
    for buffer in sorted(range(len(lifetimes)), key=lifetimes.__getitem__):
        now = lifetimes[buffer][0]
        alive = [other for other in alive if lifetimes[other][1] >= now]
        for other in alive:
            conflicts[other].append(buffer)
        conflicts[buffer] += alive
        alive.append(buffer)
    return conflicts
