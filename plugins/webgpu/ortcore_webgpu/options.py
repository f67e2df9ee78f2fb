"""The provider's options, under ONNX Runtime's names."""

from dataclasses import dataclass
from typing import Literal

from ortcore.plugin import ProviderOptions

_LEAST_BINDING = 1024


@dataclass(frozen=True, kw_only=True)
class WebGpuOptions(ProviderOptions):
    deviceId: int = 0
    powerPreference: Literal["high-performance", "low-power"] = "high-performance"
    # Names of nodes, one on each line.
    forceCpuNodeNames: str = ""
    # 0 is as much as the device allows.
    maxStorageBufferBindingSize: int = 0

    # Not ONNX Runtime's.
    allow_software_adapter: bool = False
    # "baseline" uses only the features and limits that the standard guarantees.
    feature_level: Literal["device", "baseline"] = "device"

    # Accepted, and without effect: they choose among ONNX Runtime's own mechanisms.
    preferredLayout: Literal["NCHW", "NHWC"] = "NCHW"
    enableGraphCapture: bool = False
    enableInt64: bool = True
    enableRobustness: bool = True
    enablePIXCapture: bool = False
    preserveDevice: bool = True
    validationMode: str = ""
    dawnBackendType: str = ""
    maxNumPendingDispatches: int = 0
    storageBufferCacheMode: str = ""
    uniformBufferCacheMode: str = ""
    queryResolveBufferCacheMode: str = ""
    defaultBufferCacheMode: str = ""
    sessionBufferPoolGenerations: int = 0

    def __post_init__(self) -> None:
        if self.deviceId < 0:
            raise ValueError(f"deviceId is {self.deviceId}, but cannot be negative.")
        size = self.maxStorageBufferBindingSize
        if size and size < _LEAST_BINDING:
            raise ValueError(
                f"maxStorageBufferBindingSize is {size}, but must be at least {_LEAST_BINDING}."
            )
