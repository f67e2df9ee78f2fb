"""The GPU providers: how each is opened, checked and timed, and its targets."""

from typing import NamedTuple

import numpy as np

from ortcore.errors import EPFail
from ortcore.testing import open_session
from ortcore_cuda.provider import CudaProvider
from ortcore_webgpu.provider import WebGpuProvider

# Times the peer's speed: on every float workload, and with a graph at batch 1 and in decoding.
TARGET, GRAPH_TARGET = 1.0, 1.5
DTYPES = {"FP32": np.float32, "TF32": np.float32, "FP16": np.float16}


class Backend(NamedTuple):
    # Also the name of its plugin, of its tests' folder and of its kind of device.
    key: str
    title: str
    provider: type
    precisions: tuple[str, ...]
    chat_precisions: tuple[str, ...]
    # The options for each way to run it.
    modes: dict[str, dict]
    # Groups of test files that run on the real device.
    checks: dict[str, list[str]]

    def options(self, precision, rehearses):
        if self.key == "cuda":
            return {"use_tf32": precision == "TF32"}
        return {"allow_software_adapter": rehearses}

    def why_absent(self, rehearses):
        if reason := self.provider.unavailable():
            return reason
        try:
            self.provider(self.provider.Options(**self.options("FP32", rehearses))).close()
        except EPFail as error:
            return str(error)
        return None

    def sessions(self, model, precision, rehearses):
        """One for each mode. They are strict, so a node or a call that is handed on is an error."""
        options = self.options(precision, rehearses)
        return {
            mode: open_session(model, [(self.provider.name, options | more)], strict=True)
            for mode, more in self.modes.items()
        }

    def targets(self, batch):
        if batch == 1 and "graph" in self.modes:
            return {"eager": TARGET, "graph": GRAPH_TARGET}
        return {"eager": TARGET}


CUDA = Backend(
    "cuda",
    "CUDA",
    CudaProvider,
    ("FP32", "TF32", "FP16"),
    # ONNX Runtime's CUDA provider has GroupQueryAttention only for 16-bit floats.
    ("FP16",),
    {"eager": {}, "graph": {"enable_cuda_graph": True}},
    {
        "contract suite": ["contract", "interop"],
        "kernels": ["kernels"],
        "matrix multiplications and convolutions": ["matmul", "windows"],
        "exactness and large sizes": ["exactness", "sizes"],
        "language models": ["language", "decoding"],
        "random graphs": ["random_graphs"],
    },
)
WEBGPU = Backend(
    "webgpu",
    "WebGPU",
    WebGpuProvider,
    ("FP32", "FP16"),
    ("FP32", "FP16"),
    {"eager": {}},
    {
        "contract suite": ["contract"],
        "kernels": ["kernels", "arithmetic"],
        "language models": ["language"],
        "generated graphs": ["generated"],
    },
)
BACKENDS = {backend.key: backend for backend in (CUDA, WEBGPU)}
