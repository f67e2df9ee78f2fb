"""ONNX Runtime's descriptions of devices and allocators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortcore.api.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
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
_Type, _Vendor = OrtMemoryInfoDeviceType, OrtDeviceVendorId
_PREFERRED = {
    _Policy.PREFER_GPU: _Hardware.GPU,
    _Policy.MAX_PERFORMANCE: _Hardware.GPU,
    _Policy.PREFER_NPU: _Hardware.NPU,
    _Policy.MAX_EFFICIENCY: _Hardware.NPU,
    _Policy.MIN_OVERALL_POWER: _Hardware.NPU,
}
# The type and vendor that each of ONNX Runtime's device names stands for.
_NAMED_DEVICES = {
    "cpu": (_Type.CPU, _Vendor.NONE),
    "cuda": (_Type.GPU, _Vendor.NVIDIA),
    "dml": (_Type.GPU, _Vendor.MICROSOFT),
    "cann": (_Type.NPU, _Vendor.HUAWEI),
    "webgpu": (_Type.GPU, _Vendor.NONE),
    "fpga": (_Type.FPGA, _Vendor.NONE),
    "npu": (_Type.NPU, _Vendor.NONE),
}
# What `OrtDevice.dml()` gives, which is no type of its own.
_DML = 4


@dataclass(init=False)
class OrtDevice:
    """Both of ONNX Runtime's classes of this name: the public one, and the one in `capi`."""

    _device: Device
    _vendor_id: int
    _memory_type: int

    def __init__(self, _device: "Device | OrtDevice | int", _vendor_id: int = 0, *ids: int) -> None:
        """Takes another OrtDevice; a device and its vendor; or numbers, as the one in `capi`."""
        if isinstance(_device, OrtDevice):
            vars(self).update(vars(_device))
        elif isinstance(_device, Device):
            self._device, self._vendor_id = _device, _vendor_id
            self._memory_type = self.default_memory()
        else:
            self._set_from_numbers(_device, _vendor_id, *ids)

    def _set_from_numbers(self, device_type: int, memory_type: int, *ids: int) -> None:
        """`ids` are the device's, or the vendor's and then the device's."""
        if len(ids) not in (1, 2):
            raise TypeError("OrtDevice takes a type, a memory type, perhaps a vendor, and an id.")
        given = _NAMED_DEVICES["dml"] if device_type == _DML else (device_type, *ids[:-1])
        names = [name for name, known in _NAMED_DEVICES.items() if known[: len(given)] == given]
        name = names[0] if names else _Type(device_type).name
        self._device, self._memory_type = device_named(name, ids[-1]), int(memory_type)
        self._vendor_id = int(given[1] if len(given) > 1 else _NAMED_DEVICES[name][1])

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        kind, vendor = _NAMED_DEVICES.get(ort_device_name.lower(), (_Type.GPU, _Vendor.NONE))
        vendor_id = int(vendor) if vendor_id < 0 else vendor_id
        if ort_device_name.lower() == "gpu":  # That names a device only by its vendor.
            return OrtDevice(kind, 0, vendor_id, device_id)
        return OrtDevice(device_named(ort_device_name, device_id), vendor_id)

    cpu = staticmethod(lambda: int(_Type.CPU))
    cuda = gpu = webgpu = staticmethod(lambda: int(_Type.GPU))
    fpga = staticmethod(lambda: int(_Type.FPGA))
    npu = cann = staticmethod(lambda: int(_Type.NPU))
    dml = staticmethod(lambda: _DML)
    default_memory = staticmethod(lambda: int(OrtDeviceMemoryType.DEFAULT))

    def device_id(self) -> int:
        return self._device.id

    def device_type(self) -> int:
        return int(_NAMED_DEVICES.get(self._device.kind, [_Type.GPU])[0])

    def device_vendor_id(self) -> int:
        return self._vendor_id

    def device_mem_type(self) -> int:
        return self._memory_type

    vendor_id, mem_type = device_vendor_id, device_mem_type

    def _get_c_device(self) -> "OrtDevice":
        return self

    def __hash__(self) -> int:
        return hash(self._device)


def device_of(device: str | OrtDevice, number: int = 0) -> Device:
    return device._device if isinstance(device, OrtDevice) else device_named(device, number)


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
