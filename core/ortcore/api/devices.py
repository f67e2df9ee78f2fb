"""ONNX Runtime's descriptions of devices and allocators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortcore.api.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDeviceType,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from ortcore.api.errors import Unsupported
from ortcore.api.memories import device_named
from ortcore.contract.memory import HOST, Device
from ortcore.planning.discovery import catalog, why_unavailable
from ortcore.planning.selection import CPU

_Policy, _Hardware = OrtExecutionProviderDevicePolicy, OrtHardwareDeviceType
_PREFERRED = {
    _Policy.PREFER_GPU: _Hardware.GPU,
    _Policy.MAX_PERFORMANCE: _Hardware.GPU,
    _Policy.PREFER_NPU: _Hardware.NPU,
    _Policy.MAX_EFFICIENCY: _Hardware.NPU,
    _Policy.MIN_OVERALL_POWER: _Hardware.NPU,
}


@dataclass(frozen=True)
class OrtDevice:
    _device: Device
    _vendor_id: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        return OrtDevice(device_named(ort_device_name, device_id), max(vendor_id, 0))

    def device_id(self) -> int:
        return self._device.id

    def device_type(self) -> int:
        kinds = OrtMemoryInfoDeviceType
        return int(kinds.__members__.get(self._device.kind.upper(), kinds.GPU))

    def device_vendor_id(self) -> int:
        return self._vendor_id

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        memory_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
        /,
    ) -> "OrtMemoryInfo":
        return OrtMemoryInfo(
            name, allocator_type, device_id, OrtMemType.DEFAULT, memory_type, vendor_id
        )


def memory_info(device: Device) -> OrtMemoryInfo:
    arena = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    return OrtMemoryInfo(device.kind.capitalize(), arena, device.id, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """Kept and read back. Each provider manages its own memory."""

    max_mem = 0
    arena_extend_strategy = -1
    initial_chunk_size_bytes = -1
    max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = -1
    max_power_of_two_extend_bytes = -1

    def __init__(self, *settings: Any) -> None:
        """Takes a dict of the attributes, or the first four in order."""
        names = [name for name in vars(OrtArenaCfg) if not name.startswith("_")]
        vars(self).update(settings[0] if len(settings) == 1 else zip(names, settings))


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    """A provider on its default device. Options such as `device_id` choose another."""

    ep_name: str
    device: OrtHardwareDevice
    ep_vendor: str = "ortcore"
    ep_metadata: Mapping[str, str] = field(default_factory=dict)
    ep_options: Mapping[str, str] = field(default_factory=dict)

    def memory_info(self, memory_type: OrtDeviceMemoryType, /) -> OrtMemoryInfo:
        """Always the host's memory: every provider takes tensors from there."""
        return memory_info(HOST)

    def create_sync_stream(self) -> None:
        raise Unsupported("Providers own their streams; pass yours in the provider's options.")


def ep_device(name: str) -> OrtEpDevice:
    kind = catalog().providers.get(name)
    return OrtEpDevice(name, OrtHardwareDevice(_Hardware[kind.hardware if kind else "CPU"]))


def get_ep_devices() -> list[OrtEpDevice]:
    usable = [name for name, kind in catalog().providers.items() if not why_unavailable(kind)]
    return [ep_device(name) for name in (CPU, *usable)]


def _listed(hardware: OrtHardwareDeviceType) -> list[str]:
    kinds = [kind for kind in catalog().providers.values() if kind.hardware == hardware.name]
    return [kind.name for kind in kinds if not why_unavailable(kind) and not kind.unlisted()]


def get_device() -> str:
    """Gives "GPU" if a provider for one can run here, else "CPU"."""
    return "GPU" if _listed(_Hardware.GPU) else "CPU"


def providers_for_policy(policy: OrtExecutionProviderDevicePolicy) -> Sequence[str]:
    return _listed(_PREFERRED[policy]) if policy in _PREFERRED else ()
