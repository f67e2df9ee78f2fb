"""A compiled partition: segments, between which a shape depends on the GPU's data."""

import functools
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ortcore.plugin import RunContext, Step, TracedExecutable, Value
from ortcore_webgpu.device.workspace import Workspace
from ortcore_webgpu.segment import WebGpuSegment


class WebGpuExecutable(TracedExecutable):
    def __init__(
        self, workspace: Workspace, graph: ir.Graph, steps: Sequence[Step], on_host: Collection[str]
    ) -> None:
        self._workspace = workspace
        segment = functools.partial(WebGpuSegment, workspace=workspace)
        super().__init__(graph, steps, on_host, workspace.memory.device, segment)

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        with self._workspace.gpu.active():
            outputs = super().__call__(inputs, run)
            if run.observer:
                # Otherwise the profile would show how long encoding took.
                self._workspace.memory.synchronize()
        return outputs
