"""The CUDA plugin: NVIDIA GPUs through CuPy, NVRTC, cuBLASLt and cuDNN. See docs/cuda.md."""

from collections.abc import Iterable

from ortcore.plugin import Provider, hookimpl
from ortcore_cuda.provider import CudaProvider


@hookimpl
def ortcore_providers() -> Iterable[type[Provider]]:
    return [CudaProvider]
