"""Running a finished trace: launch by launch, or as a captured CUDA graph."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.plugin import (
    Array,
    Buffer,
    FallbackWarning,
    RunContext,
    Value,
    View,
    buffer_users,
    lay_out_arena,
    needed_launches,
    warn,
)
from ortcore_cuda.native.library import LibraryError, RoutineRefused
from ortcore_cuda.planning.launches import Call
from ortcore_cuda.planning.trace import Trace


class Plan:
    """Reads its inputs where they are, and writes each output straight into a new array.

    `inputs` are packed, with None for each on the host. An output is a packed view that is the
    whole of a buffer, or a NumPy array that the shapes alone decide.
    """

    def __init__(
        self, trace: Trace, inputs: Sequence[View | None], outputs: Sequence[View | Array]
    ) -> None:
        self.can_fault = trace.can_fault
        # Once a plan has answered it keeps its kernels: others would give other last bits.
        self.has_answered = False
        self._gpu, self._memory = trace.gpu, trace.gpu.memory
        self._outputs = outputs
        results = {at: view.buffer for at, view in enumerate(outputs) if isinstance(view, View)}
        self._launches = needed_launches(trace.launches, results.values())
        self._users = buffer_users(self._launches)
        lives = {buffer: (users[0], users[-1]) for buffer, users in self._users.items()}
        self._read = {at: v.buffer for at, v in enumerate(inputs) if v and v.buffer in lives}
        self._written = {at: buffer for at, buffer in results.items() if buffer in lives}
        self._addresses: dict[Buffer, int] = {}
        self._base: int | None = None
        self._calls: list[Call] = []
        inside = self._in_arena(lives)
        sizes = [buffer.size for buffer in inside]
        offsets, self.arena_size = lay_out_arena(sizes, list(inside.values()), Buffer.ALIGNMENT)
        self._offsets = dict(zip(inside, offsets))

    def _in_arena(self, lives: dict[Buffer, tuple[int, int]]) -> dict[Buffer, tuple[int, int]]:
        outside = {*self._read.values(), *self._written.values()}
        return {buffer: life for buffer, life in lives.items() if buffer not in outside}

    def _locate(self, view: View | None) -> int:
        if view is None:
            return 0
        array = view.buffer.array
        start = self._addresses.get(view.buffer, 0) if array is None else array.data.ptr
        return int(start and start + view.offset * view.dtype.itemsize)

    def _new_outputs(self) -> list[Value]:
        new = self._memory.new_array
        return [x if isinstance(x, np.ndarray) else new(x.shape, x.dtype) for x in self._outputs]

    def _bind_to_arena(self, base: int) -> None:
        self._addresses.update((buffer, base + offset) for buffer, offset in self._offsets.items())
        self._calls = self._bind_all(self._memory.stream)
        self._base = base

    def _bind_all(self, stream: Any) -> list[Call]:
        return [launch.work(self._locate, stream) for launch in self._launches]

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> list[Value]:
        outputs, base = self._new_outputs(), self._gpu.arena(self.arena_size)
        # Until binding is complete, an interruption must leave the plan to be bound afresh.
        bound_to, self._base = self._base, None
        stale: set[int] = set()
        for buffers, arrays in ((self._read, inputs), (self._written, outputs)):
            for at, buffer in buffers.items():
                if self._addresses.get(buffer) != arrays[at].data.ptr:
                    self._addresses[buffer] = arrays[at].data.ptr
                    stale.update(self._users[buffer])
        if base != bound_to:
            self._bind_to_arena(base)
        else:
            for at in stale:
                self._calls[at] = self._launches[at].work(self._locate, self._memory.stream)
            self._base = base
        for call in self._calls:
            call()
        return outputs


class GraphPlan(Plan):
    """A graph's addresses are fixed, so inputs and outputs have places in the arena too.

    They are copied in and out on the device.
    """

    def __init__(
        self, trace: Trace, inputs: Sequence[View | None], outputs: Sequence[View | Array]
    ) -> None:
        super().__init__(trace, inputs, outputs)
        self._graph: Any = None
        # A first run lets the libraries load what they need, which they cannot while capturing.
        self._runs_left = max(self._gpu.options.min_num_runs_before_cuda_graph_capture, 1)
        self._can_capture = bool(self._launches)

    def _in_arena(self, lives: dict[Buffer, tuple[int, int]]) -> dict[Buffer, tuple[int, int]]:
        end = len(self._launches)
        return {
            **lives,
            **{buffer: (0, lives[buffer][1]) for buffer in self._read.values()},
            **{buffer: (lives[buffer][0], end) for buffer in self._written.values()},
        }

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> list[Value]:
        outputs = self._new_outputs()
        stream, runtime = self._memory.stream, self._gpu.cupy.cuda.runtime
        if (base := self._gpu.arena(self.arena_size)) != self._base:
            self._graph = None
            self._bind_to_arena(base)
        # ONNX Runtime's way to run one call without the graph.
        is_wanted = run.config.get("gpu_graph_id") != "-1"
        if is_wanted and self._graph is None and self._can_capture and not self._runs_left:
            self._capture()

        on_device = runtime.memcpyDeviceToDevice, stream.ptr
        for at, buffer in self._read.items():
            runtime.memcpyAsync(
                self._addresses[buffer], inputs[at].data.ptr, buffer.size, *on_device
            )
        if is_wanted and self._graph is not None:
            self._graph.launch(stream)
        else:
            for call in self._calls:
                call()
            self._runs_left = max(self._runs_left - 1, 0)
        for at, buffer in self._written.items():
            runtime.memcpyAsync(
                outputs[at].data.ptr, self._addresses[buffer], buffer.size, *on_device
            )
        return outputs

    def _capture(self) -> None:
        # On a stream of its own, where no other thread's work can spoil it or be caught in it.
        stream = self._gpu.capture_stream
        calls = self._bind_all(stream)
        failures: tuple[Any, ...] = (LibraryError, RoutineRefused, *self._memory.device_errors)
        try:
            with self._gpu.card.capture_lock:
                stream.begin_capture()
                try:
                    for call in calls:
                        call()
                except BaseException:
                    with contextlib.suppress(*self._memory.device_errors):
                        stream.end_capture()
                    raise
                self._graph = stream.end_capture()
        except failures as error:
            self._can_capture = False
            warn(
                f"CUDA graph capture failed ({error}), so kernels are launched one by one.",
                FallbackWarning,
            )
