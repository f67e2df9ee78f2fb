"""A compiled partition: planned segments, with any borrowed kernels between them."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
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
    node_error,
    schedule_steps,
)
from ortcore_cuda.faults import FaultFlag
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.segment import CudaSegment


class CudaExecutable(Executable):
    """Runs a partition's steps. `on_host` names the inputs and results of shape arithmetic."""

    def __init__(
        self, gpu: SessionGpu, graph: ir.Graph, steps: Sequence[Step], on_host: Collection[str]
    ) -> None:
        self._gpu = gpu
        self._fault = FaultFlag(gpu.memory)
        self._segments: list[CudaSegment] = []
        self.input_devices = [
            HOST if value.name in on_host else gpu.memory.device for value in graph.inputs
        ]
        self.notes = _notes(gpu, steps)
        borrowed = functools.partial(self._borrowed, constants=set(graph.initializers))
        self._schedule = schedule_steps(graph, steps, on_host, self._segment, borrowed)

    def _segment(self, stretch: Stretch) -> CudaSegment:
        self._segments.append(CudaSegment(stretch, self._gpu, self._fault))
        return self._segments[-1]

    def _borrowed(self, step: Step, constants: Collection[str]) -> Callable[..., Any]:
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

        return kernel

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        memory = self._gpu.memory
        with self._gpu.lock, memory.active():
            for segment in self._segments:
                segment.has_overwritten = False
            try:
                outputs = self._checked_run(inputs, run)
            except Declined as error:
                if any(segment.has_overwritten for segment in self._segments):
                    # No other provider can repeat a call whose inputs may have changed.
                    raise InvalidArgument(f"{error}. The bound caches may have changed.") from None
                raise
            if run.observer:
                # Otherwise the profile would show how long queueing took.
                memory.stream.synchronize()
        return outputs

    def _checked_run(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        try:
            return self._schedule(inputs, run)
        finally:
            # The flag is read after an error too, since bad data may have caused that error.
            if self._fault.take():
                raise Declined("an index is out of range, or an integer is divided by zero")

    def close(self) -> None:
        for segment in self._segments:
            segment.close()


def _notes(gpu: SessionGpu, steps: Sequence[Step]) -> list[str]:
    notes = []
    if gpu.options.use_tf32:
        notes.append("float32 matrix multiplications and convolutions may use TF32")
    if borrowed := sum(step.is_eager for step in steps):
        notes.append(f"nodes that run NumPy's kernels on CuPy, unfused and uncaptured: {borrowed}")
    return notes
