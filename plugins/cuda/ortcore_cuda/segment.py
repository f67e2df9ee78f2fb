"""Running a segment's plans, and trying again when a library runs out of memory or refuses."""

from collections.abc import Collection, Sequence

import numpy as np

from ortcore.plugin import Array, RunContext, Segment, Stretch, Value, View
from ortcore_cuda.faults import FaultFlag
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.native.library import LibraryOutOfMemory, RoutineRefused
from ortcore_cuda.planning.plan import GraphPlan, Plan
from ortcore_cuda.primitives import CudaTrace


class CudaSegment(Segment[Plan]):
    def __init__(self, stretch: Stretch, gpu: SessionGpu, fault: FaultFlag) -> None:
        super().__init__(stretch)
        self._gpu, self._fault = gpu, fault

    def new_trace(self, weights: Collection[int]) -> CudaTrace:
        return CudaTrace(self._gpu, weights, self._fault.address)

    def new_plan(
        self, trace: CudaTrace, inputs: Sequence[View | None], outputs: Sequence[View | Array]
    ) -> Plan:
        kind = GraphPlan if self._gpu.options.enable_cuda_graph else Plan
        return kind(trace, inputs, outputs)

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        inputs = list(map(self._placed, inputs, self.needs_host))
        try:
            return self._run(inputs, run)
        except LibraryOutOfMemory:
            # The libraries allocate outside the pool, and cannot have its free blocks.
            self._gpu.memory.release_unused()
        try:
            return self._run(inputs, run)
        except LibraryOutOfMemory as error:
            raise self._gpu.memory.out_of_memory(str(error)) from None

    def _run(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        while True:
            plan = self.plan_for(inputs)
            self._fault.may_be_set |= plan.can_fault
            try:
                outputs = plan(inputs, run)
            except RoutineRefused as error:
                if plan.has_answered:
                    raise
                # A plan never writes to its inputs, so the next best algorithm can start over.
                self.forget_plan(inputs)
                error.retire()
            else:
                plan.has_answered = True
                return outputs

    def _placed(self, value: Value, needs_host: bool) -> Value:
        memory = self._gpu.memory
        if isinstance(value, np.ndarray):
            return value if needs_host else memory.upload(value)
        # Only a shape that depends on data is downloaded. It is the one reason to wait mid-run.
        return memory.download(value) if needs_host else memory.packed(value)
