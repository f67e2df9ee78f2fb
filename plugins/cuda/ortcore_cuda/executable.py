"""A compiled partition: planned segments, with any borrowed kernels between them."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Declined,
    RunContext,
    Step,
    TracedExecutable,
    Value,
    node_error,
)
from ortcore_cuda.faults import FaultFlag
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.segment import CudaSegment


class CudaExecutable(TracedExecutable):
    """Runs a partition's steps. `on_host` names the inputs and results of shape arithmetic."""

    def __init__(
        self, gpu: SessionGpu, graph: ir.Graph, steps: Sequence[Step], on_host: Collection[str]
    ) -> None:
        self._gpu = gpu
        self._fault = FaultFlag(gpu.memory)
        self.notes = _notes(gpu, steps)
        borrowed = functools.partial(self._borrowed, constants=set(graph.initializers))
        segment = functools.partial(CudaSegment, gpu=gpu, fault=self._fault)
        super().__init__(graph, steps, on_host, gpu.memory.device, segment, borrowed)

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
            outputs = super().__call__(inputs, run)
            if run.observer:
                # Otherwise the profile would show how long queueing took.
                memory.stream.synchronize()
        return outputs

    def run_steps(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        try:
            return super().run_steps(inputs, run)
        finally:
            # The flag is read after an error too, since bad data may have caused that error.
            if self._fault.take():
                raise Declined("an index is out of range, or an integer is divided by zero")


def _notes(gpu: SessionGpu, steps: Sequence[Step]) -> list[str]:
    notes = []
    if gpu.options.use_tf32:
        notes.append("float32 matrix multiplications and convolutions may use TF32")
    if borrowed := sum(step.is_eager for step in steps):
        notes.append(f"nodes that run NumPy's kernels on CuPy, unfused and uncaptured: {borrowed}")
    return notes
