"""The provider. It imports the rest only when a session starts it."""

from __future__ import annotations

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
from ortcore_webgpu import availability
from ortcore_webgpu.options import WebGpuOptions

if TYPE_CHECKING:
    import onnx_ir as ir


class WebGpuProvider(Provider):
    name = "WebGpuExecutionProvider"
    Options = WebGpuOptions
    hardware = "GPU"
    alternative_to = ("DmlExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider")

    def __init__(self, options: WebGpuOptions) -> None:
        from ortcore_webgpu.device.adapters import choose_adapter, open_gpu
        from ortcore_webgpu.device.workspace import Workspace
        from ortcore_webgpu.self_check import check_arithmetic

        super().__init__(options)
        gpu = open_gpu(choose_adapter(options), is_baseline=options.feature_level == "baseline")
        check_arithmetic(gpu)
        self._workspace = Workspace(gpu, options.maxStorageBufferBindingSize)
        self.memory = self._workspace.memory
        self.device = gpu.name
        # Values kept on the host. `claim` finds them, since `compile` sees only one partition.
        self._on_host: set[str] = set()

    @classmethod
    def unavailable(cls) -> str | None:
        return availability.why_unavailable()

    @classmethod
    def unlisted(cls) -> str | None:
        return availability.why_no_gpu()

    @classmethod
    def details(cls) -> Mapping[str, Any]:
        import importlib.metadata

        from ortcore_webgpu.device.adapters import adapter_name, adapters

        version = f"wgpu {importlib.metadata.version('wgpu')}"
        return {"version": version, "devices": [*map(adapter_name, adapters())]}

    @classmethod
    def operators(cls) -> Collection[tuple[str, str]]:
        from ortcore_webgpu.operators import kernels

        return {(kernel.domain, kernel.op_type) for kernel in kernels}

    @classmethod
    def memory_for(cls, device: Device) -> Memory | None:
        if device.kind != "webgpu":
            return None
        from ortcore_webgpu.device.adapters import open_gpu
        from ortcore_webgpu.device.memory import GpuMemory

        try:
            return GpuMemory(open_gpu(device.id, is_baseline=False))
        except EPFail as error:
            raise EPFail(f"Device {device} is not available: {error}") from None

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        from ortcore.plugin import host_values
        from ortcore_webgpu.operators import refusal_of

        self._on_host |= host_values(graph, self._on_host)
        forced = set(filter(None, self.options.forceCpuNodeNames.splitlines()))
        for node in free:
            if node.name in forced:
                yield Refusal(node, "excluded", "forceCpuNodeNames names it")
            else:
                yield refusal_of(node) or Claim(node)

    def compile(self, part: Partition, context: Context) -> Executable:
        from ortcore.plugin import node_steps
        from ortcore_webgpu.executable import WebGpuExecutable
        from ortcore_webgpu.operators import kernels

        steps, on_host = node_steps(part.graph, self._on_host, context, kernels)
        return WebGpuExecutable(self._workspace, part.graph, list(steps.values()), on_host)

    def close(self) -> None:
        self._workspace.close()
