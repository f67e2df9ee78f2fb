"""A compiled partition: planned segments, with any borrowed kernels between them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    HOST,
    Array,
    Declined,
    Executable,
    Instruction,
    RunContext,
    Schedule,
    Value,
    constant,
    node_error,
)
from ortcore_cuda.faults import FaultFlag
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.segment import Segment
from ortcore_cuda.steps import Step


class CudaExecutable(Executable):
    """Runs a partition's steps. `on_host` names the inputs and results of shape arithmetic."""

    def __init__(
        self, gpu: SessionGpu, graph: ir.Graph, steps: Sequence[Step], on_host: Collection[str]
    ) -> None:
        self._gpu = gpu
        self._fault = FaultFlag(gpu.memory)
        self._segments: list[Segment] = []
        inputs = [str(value.name) for value in graph.inputs]
        outputs = [str(value.name) for value in graph.outputs]
        self.input_devices = [HOST if name in on_host else gpu.memory.device for name in inputs]
        constants: dict[str, Any] = {n: constant(value) for n, value in graph.initializers.items()}

        instructions, wanted = [], set(outputs)
        for run in reversed(list(_groups(steps, on_host))):
            if run[0].is_borrowed:
                instructions.append(self._borrowed(run[0], constants))
            else:
                instructions.append(self._planned(run, wanted, constants, on_host))
            wanted.update(filter(None, instructions[-1].inputs))
        self.notes = _notes(gpu, steps)
        self._schedule = Schedule(inputs, constants, instructions[::-1], outputs)

    def _planned(
        self,
        steps: Sequence[Step],
        wanted: Collection[str],
        constants: Mapping[str, Array],
        on_host: Collection[str],
    ) -> Instruction:
        made = dict.fromkeys(name for step in steps for name in step.outputs if name)
        read = dict.fromkeys(name for step in steps for name in step.reads)
        inputs = [name for name in read if name not in made and name not in constants]
        outputs = [name for name in made if name in wanted]
        segment = Segment(self._gpu, steps, inputs, outputs, constants, on_host, self._fault)
        self._segments.append(segment)
        return Instruction(segment, inputs, outputs, takes_run=True)

    def _borrowed(self, step: Step, constants: Collection[str]) -> Instruction:
        gpu = self._gpu

        def placed(name: str | None, value: Value) -> Value:
            is_on_host = value is None or isinstance(value, np.ndarray)
            if name in step.host_inputs:
                return value if is_on_host else gpu.memory.download(value)
            if value is None:
                return None
            if not is_on_host:
                return gpu.memory.packed(value)
            return gpu.weight(value) if name in constants else gpu.memory.upload(value)

        def kernel(*inputs: Value) -> Any:
            try:
                return step.function(*map(placed, step.inputs, inputs))
            except gpu.memory.device_errors:
                raise
            except (NotImplementedError, gpu.cupy.cuda.compiler.CompileException) as error:
                raise Declined(f"{step.label}: CuPy cannot run this: {error}") from error
            except Exception as error:
                # Bad input fails as it does in the same kernel on NumPy, and so does a bug.
                raise node_error(step.label, error) from error

        return Instruction(kernel, step.inputs, step.outputs)

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        memory = self._gpu.memory
        with self._gpu.lock, memory.active():
            try:
                outputs = self._schedule(inputs, run)
            finally:
                # The flag is read after an error too, since bad data may have caused that error.
                if self._fault.take():
                    raise Declined("an index is out of range, or an integer is divided by zero")
            if run.observer:
                # Otherwise the profile would show how long queueing took.
                memory.stream.synchronize()
        return outputs

    def close(self) -> None:
        for segment in self._segments:
            segment.close()


def _notes(gpu: SessionGpu, steps: Sequence[Step]) -> list[str]:
    notes = []
    if gpu.options.use_tf32:
        notes.append("float32 matrix multiplications and convolutions may use TF32")
    if borrowed := sum(step.is_borrowed for step in steps):
        notes.append(f"nodes that run NumPy's kernels on CuPy, unfused and uncaptured: {borrowed}")
    return notes


def _groups(steps: Sequence[Step], on_host: Collection[str]) -> Iterator[list[Step]]:
    """Split the steps around each borrowed kernel, and where a shape depends on GPU data."""
    run: list[Step] = []
    computed: set[str | None] = set()
    for step in steps:
        if run and (step.is_borrowed or run[0].is_borrowed or computed & {*step.host_inputs}):
            yield run
            run, computed = [], set()
        run.append(step)
        computed.update(name for name in step.outputs if name not in on_host)
    if run:
        yield run
