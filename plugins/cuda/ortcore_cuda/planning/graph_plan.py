"""Running a finished trace as a captured CUDA graph."""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ortcore.plugin import FallbackWarning, Output, RunContext, Value, View, present, warn
from ortcore_cuda.native.library import LibraryError, RoutineRefused
from ortcore_cuda.planning.plan import Lives, Plan
from ortcore_cuda.planning.trace import Trace

_MAX_GRAPHS = 128


@dataclass
class _Recording:
    runs_left: int
    graph: Any = None
    # The arena's address when it was captured.
    base: int | None = None


class GraphPlan(Plan):
    """A graph's addresses are fixed, so inputs and outputs, caches aside, are in the arena too.

    They are copied in and out on the device. One graph serves all the plan's lengths and caches,
    unless a library's routine depends on those: it has no table of arguments.
    """

    def __init__(
        self, trace: Trace, inputs: Sequence[View | None], outputs: Sequence[Output]
    ) -> None:
        super().__init__(trace, inputs, outputs)
        self._can_capture = bool(self._launches)
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._library_caches = [buffer for buffer in self._caches if self._bound_to.get(buffer)]
        self._copied_in, self._copied_out = (
            {at: buffer for at, buffer in buffers.items() if buffer not in self._caches}
            for buffers in (self._read, self._written)
        )

    def _in_arena(self, lives: Lives) -> Lives:
        end = len(self._launches)
        lives = {
            **lives,
            **{buffer: (0, lives[buffer][1]) for buffer in self._read.values()},
            **{buffer: (lives[buffer][0], end) for buffer in self._written.values()},
        }
        return {buffer: life for buffer, life in lives.items() if buffer not in self._caches}

    def _run(self, inputs: Sequence[Value], outputs: Sequence[Value], run: RunContext) -> None:
        stream, runtime = self._memory.stream, self._gpu.cupy.cuda.runtime
        recording = self._recording()
        # ONNX Runtime's way to run one call without the graph.
        is_wanted = run.config.get("gpu_graph_id") != "-1"
        if is_wanted and recording.graph is None and self._can_capture and not recording.runs_left:
            recording.graph, recording.base = self._capture(), self._base

        on_device = runtime.memcpyDeviceToDevice, stream.ptr
        for at, buffer in self._copied_in.items():
            source, size = inputs[at].data.ptr, present(buffer.size)
            runtime.memcpyAsync(self._addresses[buffer], source, size, *on_device)
        if is_wanted and recording.graph is not None:
            recording.graph.launch(stream)
        else:
            self._launch_each()
            recording.runs_left = max(recording.runs_left - 1, 0)
        for at, buffer in self._copied_out.items():
            target, size = outputs[at].data.ptr, present(buffer.size)
            runtime.memcpyAsync(target, self._addresses[buffer], size, *on_device)

    def _recording(self) -> _Recording:
        key = self._present_sizes, *map(self._addresses.get, self._library_caches)
        if key not in self._recordings:
            # A first run lets the libraries load what they need, which they cannot while capturing.
            runs = max(self._gpu.options.min_num_runs_before_cuda_graph_capture, 1)
            self._recordings[key] = _Recording(runs)
            if len(self._recordings) > _MAX_GRAPHS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        recording = self._recordings[key]
        if recording.base != self._base:
            recording.graph = None
        return recording

    def _capture(self) -> Any:
        # On a stream of its own, where no other thread's work can spoil it or be caught in it.
        stream = self._gpu.capture_stream
        calls = [self._bind(at, stream) for at in range(len(self._launches))]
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
                return stream.end_capture()
        except failures as error:
            self._can_capture = False
            warn(
                f"CUDA graph capture failed ({error}), so kernels are launched one by one.",
                FallbackWarning,
            )
            return None
