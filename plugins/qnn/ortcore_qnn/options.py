"""The provider's options, under ONNX Runtime's names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ortcore.plugin import ProviderOptions

# ONNX Runtime's options that are accepted so that programs start, and why each does nothing.
_WITHOUT_EFFECT = {
    "htp_arch": "the architecture follows from soc_model",
    "device_id": "only the first NPU is used",
    "qnn_context_priority": "contexts have the normal priority",
    "enable_htp_fp16_precision": "the NPU always computes floats in float16",
    "enable_htp_shared_memory_allocator": "tensors are passed in ordinary memory",
    "enable_htp_spill_fill_buffer": "contexts share no spill buffer",
    "qnn_saver_path": "only the HTP back end is loaded",
}


@dataclass(frozen=True, kw_only=True)
class QnnOptions(ProviderOptions):
    backend_path: str | None = None
    backend_type: Literal["htp", "cpu", "gpu", "saver", "ir"] | None = None
    # 0 is the SoC that the process runs on, and 60 on the simulator.
    soc_model: int = 0
    htp_performance_mode: Literal[
        "default",
        "burst",
        "sustained_high_performance",
        "high_performance",
        "balanced",
        "low_balanced",
        "high_power_saver",
        "power_saver",
        "low_power_saver",
        "extreme_power_saver",
    ] = "default"
    vtcm_mb: int = 0
    htp_graph_finalization_optimization_mode: Literal[0, 1, 2, 3] = 0
    rpc_control_latency: int = 0
    profiling_level: Literal["off", "basic", "detailed"] = "off"
    profiling_file_path: str | None = None
    offload_graph_io_quantization: bool = True
    qnn_context_cache_enable: bool = False
    qnn_context_cache_path: str | None = None

    htp_arch: int = 0
    device_id: int = 0
    qnn_context_priority: Literal["low", "normal", "normal_high", "high"] = "normal"
    enable_htp_fp16_precision: bool = True
    enable_htp_shared_memory_allocator: bool = False
    enable_htp_spill_fill_buffer: bool = False
    qnn_saver_path: str | None = None

    def __post_init__(self) -> None:
        if self.backend_path and self.backend_type:
            raise ValueError("give backend_path or backend_type, not both.")
        for name in ("soc_model", "vtcm_mb", "rpc_control_latency"):
            if not 0 <= getattr(self, name) < 2**32:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be 0 to {2**32 - 1}.")

    def without_effect(self, *, simulated: bool) -> Iterator[tuple[str, str]]:
        """Each option that was set and cannot take effect, with the reason."""
        reasons = dict(_WITHOUT_EFFECT)
        if simulated:
            reasons["htp_performance_mode"] = "the simulator has no clocks to set"
            reasons["rpc_control_latency"] = "the simulator is called directly"
        if self.profiling_level == "off":
            reasons["profiling_file_path"] = "profiling_level is off"
        if not self.profiling_file_path:
            reasons["profiling_level"] = "profiling_file_path is not set"
        if not self.qnn_context_cache_enable:
            reasons["qnn_context_cache_path"] = "qnn_context_cache_enable is not set"
        defaults = QnnOptions()
        return ((k, why) for k, why in reasons.items() if getattr(self, k) != getattr(defaults, k))
