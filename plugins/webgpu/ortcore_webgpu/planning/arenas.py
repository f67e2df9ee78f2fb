"""Placing a plan's intermediate tensors in a few arenas.

One would not do: a dispatch cannot read a buffer that it also writes, even at another range, and a
buffer has a greatest size.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ortcore.plugin import Buffer, Launch, buffer_users, greatest, lay_out_arena


class Layout(NamedTuple):
    sizes: list[int]
    # Each buffer's arena, and its offset there.
    places: dict[Buffer, tuple[int, int]]


def lay_out(launches: Sequence[Launch], outside: Collection[Buffer], max_size: int) -> Layout:
    users = {b: ats for b, ats in buffer_users(launches).items() if b not in outside}
    pending, layout = _kept_apart(launches, users)[::-1], Layout([], {})
    while pending:
        buffers = pending.pop()
        sizes = [max(greatest(buffer.size), 1) for buffer in buffers]
        lives = [(users[buffer][0], users[buffer][-1]) for buffer in buffers]
        offsets, size = lay_out_arena(sizes, lives, Buffer.ALIGNMENT)
        if size > max_size and len(buffers) > 1:
            pending += buffers[1::2], buffers[::2]
            continue
        layout.places.update((b, (len(layout.sizes), at)) for b, at in zip(buffers, offsets))
        layout.sizes.append(size)
    return layout


def _kept_apart(launches: Sequence[Launch], buffers: Collection[Buffer]) -> list[list[Buffer]]:
    """Groups in which no launch reads one buffer and writes another."""
    rivals: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in buffers}
    for launch in launches:
        for read, written in itertools.product(launch.reads, launch.writes):
            if read.buffer in rivals and written.buffer in rivals:
                rivals[read.buffer].append(written.buffer)
                rivals[written.buffer].append(read.buffer)
    numbers: dict[Buffer, int] = {}
    groups: dict[int, list[Buffer]] = {}
    for buffer in buffers:
        taken = set(map(numbers.get, rivals[buffer]))
        numbers[buffer] = next(number for number in itertools.count() if number not in taken)
        groups.setdefault(numbers[buffer], []).append(buffer)
    return list(groups.values())
