"""ONNX Runtime's Python inference API. `ortcore` itself has each of these names."""

from typing import TYPE_CHECKING

from ortcore.api.binding import IOBinding, SessionIOBinding
from ortcore.api.compiler import ModelCompiler
from ortcore.api.devices import (
    OrtArenaCfg,
    OrtDevice,
    OrtEpDevice,
    OrtHardwareDevice,
    OrtMemoryInfo,
    get_device,
    get_ep_devices,
)
from ortcore.api.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtCompileApiFlags,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDeviceType,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from ortcore.api.environment import (
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    register_execution_provider_library,
    set_global_thread_pool_sizes,
    set_seed,
    unregister_execution_provider_library,
)
from ortcore.api.errors import DeviceReset, ModelLoadCanceled, ModelRequiresCompilation, NotFound
from ortcore.api.left_out import LEFT_OUT
from ortcore.api.logs import (
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ortcore.api.metadata import ModelMetadata, NodeArg, OrtEpAssignedNode, OrtEpAssignedSubgraph
from ortcore.api.options import RunOptions, SessionOptions
from ortcore.api.session import InferenceSession
from ortcore.api.values import OrtValue, copy_tensors
from ortcore.api.vectors import OrtValueVector
from ortcore.contract.errors import (
    EngineError,
    EPFail,
    Fail,
    FallbackWarning,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    OrtcoreError,
    OrtcoreWarning,
    RuntimeException,
    StateLost,
)

# Not in `__all__`, where it would hide Python's own NotImplemented from `import *`.
from ortcore.contract.errors import NotImplemented as NotImplemented

__all__ = [
    "DeviceReset", "EPFail", "EngineError", "ExecutionMode", "ExecutionOrder", "Fail",
    "FallbackWarning", "GraphOptimizationLevel", "IOBinding", "InferenceSession", "InvalidArgument",
    "InvalidGraph", "InvalidProtobuf", "ModelCompiler", "ModelLoadCanceled", "ModelLoaded",
    "ModelMetadata", "ModelRequiresCompilation", "NoModel", "NoSuchFile", "NodeArg", "NotFound",
    "OrtAllocatorType", "OrtArenaCfg", "OrtCompileApiFlags", "OrtDevice", "OrtDeviceMemoryType",
    "OrtDeviceVendorId", "OrtEpAssignedNode", "OrtEpAssignedSubgraph", "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy", "OrtHardwareDevice", "OrtHardwareDeviceType", "OrtMemType",
    "OrtMemoryInfo", "OrtMemoryInfoDeviceType", "OrtValue", "OrtValueVector", "OrtcoreError",
    "OrtcoreWarning", "RunOptions", "RuntimeException", "SessionIOBinding", "SessionOptions",
    "StateLost", "copy_tensors", "create_and_register_allocator",
    "create_and_register_allocator_v2", "disable_telemetry_events", "enable_telemetry_events",
    "get_all_providers", "get_available_providers", "get_build_info", "get_device",
    "get_ep_devices", "get_version_string", "has_collective_ops", "preload_dlls",
    "print_debug_info", "register_execution_provider_library", "set_default_logger_callback",
    "set_default_logger_severity", "set_default_logger_verbosity", "set_global_thread_pool_sizes",
    "set_seed", "unregister_execution_provider_library",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name):
        reason = f": {LEFT_OUT[name]}" if name in LEFT_OUT else ""
        raise AttributeError(f"module 'ortcore' has no attribute {name!r}{reason}")
