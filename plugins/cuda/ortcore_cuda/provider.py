"""The provider. It imports the rest only when a session starts it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortcore.plugin import (
    Claim,
    Context,
    Device,
    EPFail,
    Executable,
    Memory,
    Partition,
    Provider,
    Refusal,
)
from ortcore_cuda import availability
from ortcore_cuda.options import CudaOptions

if TYPE_CHECKING:
    import onnx_ir as ir


class CudaProvider(Provider):
    name = "CUDAExecutionProvider"
    Options = CudaOptions
    hardware = "GPU"

    def __init__(self, options: CudaOptions) -> None:
        from ortcore_cuda.gpu import SessionGpu

        super().__init__(options)
        if reason := availability.why_not_starting():
            raise EPFail(reason)
        self._gpu = SessionGpu(options)
        self.memory = self._gpu.memory
        self.device = f"GPU {options.device_id} ({self._gpu.card.name})"
        # Values kept on the host. `claim` finds them, since `compile` sees only one partition.
        self._on_host: set[str] = set()

    @classmethod
    def unavailable(cls) -> str | None:
        return availability.why_unavailable()

    @classmethod
    def details(cls) -> Mapping[str, Any]:
        return availability.details()

    @classmethod
    def operators(cls) -> Collection[tuple[str, str]]:
        from ortcore_cuda import borrowed, operators

        own = {(kernel.domain, kernel.op_type) for kernel in operators.kernels}
        return own | {("", op_type) for op_type in borrowed.OPERATORS}

    @classmethod
    def tunings(cls) -> Sequence[Mapping[str, Any]]:
        graphs = {"enable_cuda_graph": True}
        searched = {**graphs, "cudnn_conv_algo_search": "EXHAUSTIVE"}
        return [
            graphs,
            searched,
            {**searched, "use_tf32": True},
            {**searched, "use_tf32": True, "prefer_nhwc": True},
        ]

    @classmethod
    def memory_for(cls, device: Device) -> Memory | None:
        if device.kind != "cuda":
            return None
        if reason := availability.why_not_starting():
            raise EPFail(f"Device {device} is not available: {reason}")
        return _memory_outside_sessions(device.id)

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        from ortcore.plugin import host_values
        from ortcore_cuda.lowering import find_kernel

        self._on_host |= host_values(graph, self._on_host)
        for node in free:
            found = find_kernel(node)
            yield found if isinstance(found, Refusal) else Claim(node)

    def compile(self, part: Partition, context: Context) -> Executable:
        from ortcore_cuda.lowering import lower

        return lower(self._gpu, part.graph, self._on_host, context)

    def close(self) -> None:
        self._gpu.close()


@functools.cache
def _memory_outside_sessions(device_id: int) -> Memory:
    from ortcore_cuda.memory import SynchronousMemory

    return SynchronousMemory(device_id)
