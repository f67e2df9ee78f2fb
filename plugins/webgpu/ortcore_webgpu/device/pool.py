"""Buffers that are used again, so that calls keep finding the bind groups of earlier ones."""

import itertools
from collections import deque
from typing import Any, NamedTuple

from ortcore.plugin import Buffer

_MAX_IDLE_BYTES = 2**28

_serials = itertools.count(1)


class Block(NamedTuple):
    # No other block has had this number, so a bind group that is filed under it is never stale.
    serial: int
    size: int
    handle: Any


class Lease:
    """The use of a block, for as long as anything refers to this."""

    __slots__ = ("_returns", "block")

    def __init__(self, block: Block, returns: deque[Block]) -> None:
        self.block, self._returns = block, returns

    def __del__(self) -> None:
        # Any thread may get here, so it only leaves the block for the pool to find.
        self._returns.append(self.block)


class Pool:
    """The queue runs in order, so a block may be leased again while work on it is still queued."""

    def __init__(self, device: Any, usage: int, max_size: int) -> None:
        self._device, self._usage, self._max_size = device, usage, max_size
        self._returns: deque[Block] = deque()
        self._idle: dict[int, list[Block]] = {}
        self._idle_bytes = 0
        # Otherwise a buffer could be finalized with a garbage cycle that holds its lease.
        self._blocks: dict[int, Block] = {}

    def lease(self, size: int, *, is_exact: bool = False) -> Lease:
        """Unless it `is_exact`, up to a quarter more, so that growing tensors share blocks."""
        step = Buffer.ALIGNMENT if is_exact else max(1 << size.bit_length() >> 3, Buffer.ALIGNMENT)
        size = max(min(-(-size // step) * step, self._max_size), size, Buffer.ALIGNMENT)
        self.trim(_MAX_IDLE_BYTES)
        if self._idle.get(size):
            self._idle_bytes -= size
            return Lease(self._idle[size].pop(), self._returns)
        handle = self._device.create_buffer(size=size, usage=self._usage)
        block = Block(next(_serials), size, handle)
        self._blocks[block.serial] = block
        return Lease(block, self._returns)

    def destroy(self, block: Block) -> None:
        """Its memory is freed once queued work is done, even if a bind group still names it."""
        self._blocks.pop(block.serial).handle.destroy()

    def trim(self, most: int) -> None:
        """Destroy idle blocks, of the sizes that came back longest ago, down to so many bytes."""
        while self._returns:
            block = self._returns.popleft()
            if block.serial in self._blocks:
                self._idle[block.size] = [*self._idle.pop(block.size, ()), block]
                self._idle_bytes += block.size
        while self._idle_bytes > most:
            for block in self._idle.pop(next(iter(self._idle))):
                self._idle_bytes -= block.size
                self.destroy(block)
