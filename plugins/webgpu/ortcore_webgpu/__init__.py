"""The WebGPU plugin: any GPU, through wgpu on Vulkan, Direct3D 12 or Metal. See docs/webgpu.md."""

from collections.abc import Iterable

from ortcore.plugin import Provider, hookimpl
from ortcore_webgpu.provider import WebGpuProvider


@hookimpl
def ortcore_providers() -> Iterable[type[Provider]]:
    return [WebGpuProvider]
