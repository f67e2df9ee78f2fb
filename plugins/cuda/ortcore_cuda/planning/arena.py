"""Dropping launches that nothing needs, and giving buffers their places in the arena."""

import bisect
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from ortcore_cuda.planning.launches import Launch
from ortcore_cuda.planning.views import ALIGNMENT, Buffer

# The first and last launch that touch a buffer.
Lifetime: TypeAlias = tuple[int, int]


def needed_launches(launches: Sequence[Launch], outputs: Collection[Buffer]) -> list[Launch]:
    """Those that lead to an output, with each offer either turned into a write or dropped."""
    needed, kept = set(outputs), []
    for launch in reversed(launches):
        writes = [*launch.writes, *(view for view in launch.offers if view.buffer in needed)]
        if any(view.buffer in needed for view in writes):
            needed.update(view.buffer for view in launch.reads)
            kept.append(Launch(launch.bind, launch.reads, writes))
    return kept[::-1]


def lifetimes(launches: Sequence[Launch]) -> dict[Buffer, Lifetime]:
    found: dict[Buffer, Lifetime] = {}
    for time, launch in enumerate(launches):
        for view in (*launch.reads, *launch.writes):
            if view.buffer.array is None:
                found[view.buffer] = found.get(view.buffer, (time,))[0], time
    return found


def lay_out(lives: Mapping[Buffer, Lifetime]) -> tuple[dict[Buffer, int], int]:
    """Offsets at which buffers that live at the same time never overlap, and the total size.

    The largest go first, each into the lowest gap that its contemporaries leave.
    """
    offsets: dict[Buffer, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for buffer in sorted(lives, key=lambda buffer: -buffer.size):
        birth, death = lives[buffer]
        size, offset = -(-buffer.size // ALIGNMENT) * ALIGNMENT, 0
        for start, end, other_birth, other_death in placed:
            if start >= offset + size:
                break
            if other_birth <= death and birth <= other_death:
                offset = max(offset, end)
        bisect.insort(placed, (offset, offset + size, birth, death))
        offsets[buffer] = offset
    return offsets, max((end for _, end, _, _ in placed), default=0)
