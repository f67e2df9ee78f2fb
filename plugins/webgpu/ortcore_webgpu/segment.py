"""Running a segment's plan as one submission, which also reads back what the host will want."""

from collections.abc import Collection, Sequence

import numpy as np

from ortcore.plugin import Declined, Output, RunContext, Segment, Stretch, Value, View
from ortcore_webgpu.device.memory import Demand, GpuArray
from ortcore_webgpu.device.workspace import Workspace
from ortcore_webgpu.planning.plan import Plan
from ortcore_webgpu.primitives import WebGpuTrace


class WebGpuSegment(Segment[Plan]):
    serves_many_lengths = True

    def __init__(self, stretch: Stretch, workspace: Workspace) -> None:
        super().__init__(stretch)
        self._workspace = workspace
        self._demands = [Demand() for _ in stretch.outputs]

    def new_trace(self, weights: Collection[int]) -> WebGpuTrace:
        return WebGpuTrace(self._workspace, weights)

    def new_plan(
        self, trace: WebGpuTrace, inputs: Sequence[View | None], outputs: Sequence[Output]
    ) -> Plan:
        return Plan(trace, inputs, outputs)

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        memory = self._workspace.memory
        rooms = self.rooms.of(inputs, run, memory.is_packed)
        inputs = [
            x if at in rooms and rooms[at].shape else self._placed(x, self.needs_host[at])
            for at, x in enumerate(inputs)
        ]
        plan = self.plan_for(inputs, rooms)
        outputs = self.new_outputs(plan.outputs, inputs, memory.new_array)
        if any(room.is_shared for room in rooms.values()):
            if self.fit_buffers(outputs, run):
                self.has_overwritten = True
            else:
                plan = self.plan_for(inputs)
                outputs = self.new_outputs(plan.outputs, inputs, memory.new_array)
        wanted = self._wanted(outputs, run)
        blocks = [(array.lease.block, array.nbytes) for array in wanted]
        if plan.can_fault:
            blocks.append((self._workspace.fault().block, 4))
        results = plan.encode(inputs, outputs).submit(blocks)
        if plan.can_fault and results[-1].any():
            raise Declined("an index is out of range, or an integer is divided by zero")
        for array, data in zip(wanted, results):
            array.on_host = array.from_bytes(data)
        return outputs

    def _placed(self, value: Value, needs_host: bool) -> Value:
        memory = self._workspace.memory
        if not needs_host:
            return memory.packed(value)
        # Only a shape that depends on data is downloaded. It is the one reason to wait mid-run.
        return value if isinstance(value, np.ndarray) else memory.download(value)

    def _wanted(self, outputs: Sequence[Value], run: RunContext) -> list[GpuArray]:
        """The outputs that were downloaded after the last call, as far as one buffer holds them."""
        wanted, room = [], self._workspace.gpu.max_buffer - 8
        for name, demand, array in zip(self.stretch.outputs, self._demands, outputs):
            if type(array) is not GpuArray or name in run.carried or name in run.buffers:
                continue
            if demand.is_wanted and array.nbytes + 8 <= room:
                wanted.append(array)
                room -= array.nbytes + 8
            array.demand, demand.is_wanted = demand, False
        return wanted
