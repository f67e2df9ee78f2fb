"""Running a finished trace launch by launch."""

from collections.abc import Sequence
from typing import Any

from ortcore.plugin import (
    Buffer,
    Launch,
    Output,
    RunContext,
    Value,
    View,
    buffer_users,
    greatest,
    lay_out_arena,
    needed_launches,
    output_views,
    present,
    varies,
)
from ortcore_cuda.planning.launches import Call, KernelWork, LibraryWork
from ortcore_cuda.planning.table import ArgumentTable
from ortcore_cuda.planning.trace import Trace

Lives = dict[Buffer, tuple[int, int]]


class Plan:
    """Reads its inputs where they are, and writes each output straight into its array.

    A kernel whose sizes vary, or that touches a cache, has its arguments in a table. Any other
    launch is bound again when an address or a size of its own changes.
    """

    def __init__(
        self, trace: Trace, inputs: Sequence[View | None], outputs: Sequence[Output]
    ) -> None:
        self.outputs, self.can_fault = outputs, trace.can_fault
        self._gpu, self._memory = trace.gpu, trace.gpu.memory
        results = {at: view.buffer for at, view in output_views(outputs).items()}
        self._launches = needed_launches(trace.launches, results.values())
        users = buffer_users(self._launches)
        self._read = {at: v.buffer for at, v in enumerate(inputs) if v and v.buffer in users}
        self._written = {at: buffer for at, buffer in results.items() if buffer in users}
        self._caches = {*trace.rooms, *trace.continuations}
        self.is_general = any(varies(buffer.size) for buffer in users)

        works = dict(enumerate(launch.work for launch in self._launches))
        tabled = {at: work for at, work in works.items() if self._is_tabled(self._launches[at])}
        self._table = ArgumentTable(self._memory, tabled, users) if tabled else None
        self._tabled = set(tabled)
        self._functions = {
            at: self._gpu.function(work.source.with_args_in_memory if at in tabled else work.source)
            for at, work in works.items()
            if type(work) is KernelWork
        }
        # The launches to bind again when a buffer moves, and when the length changes.
        self._bound_to = {buffer: set(ats) - self._tabled for buffer, ats in users.items()}
        routines = {at: work for at, work in works.items() if type(work) is LibraryWork}
        self._resized = {at for at, work in routines.items() if any(map(varies, work.sizes))}
        sizes = {id(n): n for work in routines.values() for n in work.sizes if varies(n)}
        self._library_sizes = list(sizes.values())

        inside = self._in_arena({buffer: (ats[0], ats[-1]) for buffer, ats in users.items()})
        extents = [greatest(buffer.size) for buffer in inside]
        offsets, self.arena_size = lay_out_arena(extents, list(inside.values()), Buffer.ALIGNMENT)
        self._offsets = dict(zip(inside, offsets))
        self._addresses: dict[Buffer, int] = {}
        self._base: int | None = None
        self._present_sizes: tuple[int, ...] = ()
        self._answered: set[tuple[int, ...]] = set()
        self._calls: list[Any] = [None] * len(self._launches)
        self._stale: set[int] = set()

    @property
    def has_answered(self) -> bool:
        """At the last call's sizes. Its routines then stay: others would give other last bits."""
        return self._present_sizes in self._answered

    def _is_tabled(self, launch: Launch) -> bool:
        if type(launch.work) is not KernelWork:
            return False
        return any(
            word.buffer in self._caches or varies(word.offset)
            if type(word) is View
            else varies(word)
            for word in launch.work.words
        )

    def _in_arena(self, lives: Lives) -> Lives:
        outside = {*self._read.values(), *self._written.values()}
        return {buffer: life for buffer, life in lives.items() if buffer not in outside}

    def _locate(self, view: View | None) -> int:
        if view is None:
            return 0
        array = view.buffer.array
        start = self._addresses.get(view.buffer, 0) if array is None else array.data.ptr
        return int(start and start + present(view.offset) * view.dtype.itemsize)

    def _bind(self, at: int, stream: Any) -> Call:
        work: KernelWork | LibraryWork = self._launches[at].work
        if isinstance(work, LibraryWork):
            return work.bind(self._locate, stream)
        if self._table and at in self._tabled:
            return work.call(self._functions[at], self._table.argument(at), stream)
        return work.bind(self._functions[at], self._locate, stream)

    def _place(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        """Give every buffer its address for this call, and note the launches that this makes stale.

        They are noted first, so that an interruption leaves none bound to an old address.
        """
        if (base := self._gpu.arena(self.arena_size)) != self._base:
            self._stale.update(range(len(self._launches)))
            self._addresses.update((buffer, base + at) for buffer, at in self._offsets.items())
            self._base = base
        for buffers, arrays in ((self._read, inputs), (self._written, outputs)):
            for at, buffer in buffers.items():
                address = arrays[at].data.ptr
                if self._addresses.get(buffer) != address and buffer not in self._offsets:
                    self._stale.update(self._bound_to[buffer])
                    self._addresses[buffer] = address
        if (sizes := tuple(map(present, self._library_sizes))) != self._present_sizes:
            self._stale.update(self._resized)
            self._present_sizes = sizes
        if self._table:
            self._table.upload(self._addresses)

    def _launch_each(self) -> None:
        for at in self._stale:
            self._calls[at] = self._bind(at, self._memory.stream)
        self._stale.clear()
        for call in self._calls:
            call()

    def __call__(self, inputs: Sequence[Value], outputs: Sequence[Value], run: RunContext) -> None:
        self._place(inputs, outputs)
        self._run(inputs, outputs, run)
        self._answered.add(self._present_sizes)

    def _run(self, inputs: Sequence[Value], outputs: Sequence[Value], run: RunContext) -> None:
        self._launch_each()
