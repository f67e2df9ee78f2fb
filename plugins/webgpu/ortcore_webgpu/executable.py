"""A compiled partition: segments, between which a shape depends on the GPU's data."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from ortcore.plugin import (
    HOST,
    Declined,
    Executable,
    InvalidArgument,
    RunContext,
    Step,
    Stretch,
    Value,
    schedule_steps,
)
from ortcore_webgpu.device.workspace import Workspace
from ortcore_webgpu.segment import WebGpuSegment


class WebGpuExecutable(Executable):
    """`on_host` names the inputs and results of shape arithmetic."""

    def __init__(
        self, workspace: Workspace, graph: ir.Graph, steps: Sequence[Step], on_host: Collection[str]
    ) -> None:
        self._workspace = workspace
        self._segments: list[WebGpuSegment] = []
        device = workspace.memory.device
        self.input_devices = [HOST if value.name in on_host else device for value in graph.inputs]
        self._schedule = schedule_steps(graph, steps, on_host, self._segment)

    def _segment(self, stretch: Stretch) -> WebGpuSegment:
        self._segments.append(WebGpuSegment(stretch, self._workspace))
        return self._segments[-1]

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        with self._workspace.gpu.active():
            for segment in self._segments:
                segment.has_overwritten = False
            try:
                outputs = self._schedule(inputs, run)
            except Declined as error:
                if any(segment.has_overwritten for segment in self._segments):
                    # No other provider can repeat a call whose inputs may have changed.
                    raise InvalidArgument(f"{error}. The bound caches may have changed.") from None
                raise
            if run.observer:
                # Otherwise the profile would show how long encoding took.
                self._workspace.memory.synchronize()
        return outputs

    def close(self) -> None:
        for segment in self._segments:
            segment.close()
