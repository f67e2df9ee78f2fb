"""Running a segment's plans, and trying again when memory runs out or a library refuses."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ortcore.plugin import Fail, Output, Room, RunContext, Segment, Stretch, Value, View
from ortcore_cuda.faults import FaultFlag
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.native.library import LibraryOutOfMemory, RoutineRefused
from ortcore_cuda.planning.graph_plan import GraphPlan
from ortcore_cuda.planning.plan import Plan
from ortcore_cuda.primitives import CudaTrace


class CudaSegment(Segment[Plan]):
    serves_many_lengths = True

    def __init__(self, stretch: Stretch, gpu: SessionGpu, fault: FaultFlag) -> None:
        super().__init__(stretch)
        self._gpu, self._fault = gpu, fault

    def new_trace(self, weights: Collection[int]) -> CudaTrace:
        return CudaTrace(self._gpu, weights, self._fault.address)

    def new_plan(
        self, trace: CudaTrace, inputs: Sequence[View | None], outputs: Sequence[Output]
    ) -> Plan:
        kind = GraphPlan if self._gpu.options.enable_cuda_graph else Plan
        return kind(trace, inputs, outputs)

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        memory = self._gpu.memory
        rooms = self.rooms.of(inputs, run, memory.is_packed)
        inputs = [
            x if at in rooms and rooms[at].shape else self._placed(x, self.needs_host[at])
            for at, x in enumerate(inputs)
        ]
        try:
            return self._run(inputs, rooms, run)
        except LibraryOutOfMemory:
            # The libraries allocate outside the pool, and cannot have its free blocks.
            memory.release_unused()
        try:
            return self._run(inputs, rooms, run)
        except LibraryOutOfMemory as error:
            raise memory.out_of_memory(str(error)) from None

    def _run(
        self, inputs: Sequence[Value], rooms: Mapping[int, Room], run: RunContext
    ) -> Sequence[Value]:
        while True:
            plan = self.plan_for(inputs, rooms)
            outputs = self.new_outputs(plan.outputs, inputs, self._gpu.memory.new_array)
            if run.buffers and any(room.is_shared for room in rooms.values()):
                if not self.fit_buffers(outputs, run):
                    rooms = {}
                    continue
                self.has_overwritten = True
            self._fault.may_be_set |= plan.can_fault
            # A plan writes only what it would write again, so another can start over.
            try:
                plan(inputs, outputs, run)
            except RoutineRefused as error:
                if plan.has_answered:
                    raise
                self.forget_plan(plan)
                error.retire()
            except Fail:
                if not plan.is_general or self._gpu.has_arena(plan.arena_size):
                    raise
                # Its arena is for its greatest length, and one for this length may fit.
                self.forget_plan(plan)
                self.serves_many_lengths = False
            else:
                return outputs

    def _placed(self, value: Value, needs_host: bool) -> Value:
        memory = self._gpu.memory
        if isinstance(value, np.ndarray):
            return value if needs_host else memory.upload(value)
        # Only a shape that depends on data is downloaded. It is the one reason to wait mid-run.
        return memory.download(value) if needs_host else memory.packed(value)
