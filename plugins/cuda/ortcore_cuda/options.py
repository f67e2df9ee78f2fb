"""The provider's options, under ONNX Runtime's names."""

from dataclasses import dataclass
from typing import Literal

from ortcore.plugin import ProviderOptions

NO_LIMIT = 2**64 - 1


@dataclass(frozen=True, kw_only=True)
class CudaOptions(ProviderOptions):
    device_id: int = 0
    gpu_mem_limit: int = NO_LIMIT
    arena_extend_strategy: Literal["kNextPowerOfTwo", "kSameAsRequested"] = "kNextPowerOfTwo"
    # ONNX Runtime has this on.
    use_tf32: bool = False
    enable_cudnn: bool = True
    # ONNX Runtime has EXHAUSTIVE, which chooses by timing and may choose inexact algorithms.
    cudnn_conv_algo_search: Literal["EXHAUSTIVE", "HEURISTIC", "DEFAULT"] = "DEFAULT"
    cudnn_conv_use_max_workspace: bool = True
    prefer_nhwc: bool = False
    enable_cuda_graph: bool = False
    min_num_runs_before_cuda_graph_capture: int = 2
    # The address of a cudaStream_t. As in ONNX Runtime, giving one is enough to have it used.
    user_compute_stream: int = 0
    has_user_compute_stream: bool = False

    # Not ONNX Runtime's: where compiled kernels are kept. None is the user's cache folder.
    kernel_cache_dir: str | None = None

    # Accepted, and without effect: they choose among ONNX Runtime's own mechanisms.
    do_copy_in_default_stream: bool = True
    fuse_conv_bias: bool = False
    sdpa_kernel: int = 0
    cudnn_conv1d_pad_to_nc1d: bool = False
    use_ep_level_unified_stream: bool = False
    tunable_op_enable: bool = False
    tunable_op_tuning_enable: bool = False
    tunable_op_max_tuning_duration_ms: int = 0
    enable_skip_layer_norm_strict_mode: bool = False
    external_data_loader_reading_threads: int = 4
    gpu_external_alloc: int = 0
    gpu_external_free: int = 0
    gpu_external_empty_cache: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.gpu_mem_limit <= NO_LIMIT:
            raise ValueError(f"gpu_mem_limit is {self.gpu_mem_limit}, but must be a positive size.")
        for name in ("device_id", "user_compute_stream", "min_num_runs_before_cuda_graph_capture"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} is {getattr(self, name)}, but cannot be negative.")
