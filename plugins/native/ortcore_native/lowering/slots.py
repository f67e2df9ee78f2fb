"""Sharing memory among buffers whose sizes are not known yet.

A slot is one allocation that grows to fit its buffers, one after another. Unlike offsets in an
arena, that needs no size before its buffer's first use, so sizes may depend on data or on a branch.
"""

import bisect
from collections.abc import Iterator

from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.steps import Block, Nested, Repeat, Step
from ortcore_native.lowering.tensors import Buffer

# A guess at each unknown size, to put buffers of like sizes together.
_TYPICAL_SIZE = 16


def all_steps(block: Block) -> Iterator[Step]:
    for step in block.steps:
        for inner in step.blocks if isinstance(step, Nested) else ():
            yield from all_steps(inner)
        yield step


def behind(buffer: Buffer) -> Iterator[Buffer]:
    """The buffer, or after an If or within a Loop, each that it may be."""
    if not buffer.either:
        yield buffer
    for inner in buffer.either:
        yield from behind(inner)


def assign_slots(block: Block) -> dict[Buffer, int]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for step in all_steps(block):
        start = step.blocks[0].start if isinstance(step, Repeat) else step.time
        for buffer in (real for used in step.buffers for real in behind(used) if real.is_slot):
            first, _ = lifetimes.get(buffer, (start, start))
            lifetimes[buffer] = min(first, start), step.time
    # Each slot's busy times, as sorted bounds. The largest buffers choose first.
    busy: list[list[int]] = []
    slots = {}
    for buffer in sorted(lifetimes, key=lambda buffer: -_guess(buffer.size)):
        first, last = lifetimes[buffer]
        free = (n for n in reversed(range(len(busy))) if _is_free(busy[n], first, last))
        if (slot := next(free, len(busy))) == len(busy):
            busy.append([])
        at = bisect.bisect(busy[slot], first)
        busy[slot][at:at] = first, last
        slots[buffer] = slot
    return slots


def _is_free(bounds: list[int], first: int, last: int) -> bool:
    at = bisect.bisect_left(bounds, first)
    return at % 2 == 0 and (at == len(bounds) or bounds[at] > last)


def _guess(size: Dim) -> int:
    terms = size.terms.items() if isinstance(size, Size) else [((), size)]
    return sum(abs(factor) * _TYPICAL_SIZE ** len(atoms) for atoms, factor in terms)
