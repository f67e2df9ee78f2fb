"""Finding this machine's adapters, and choosing one."""

import contextlib
import functools
import os
import threading
from typing import Any

from ortcore.plugin import EPFail, InvalidArgument
from ortcore_webgpu.availability import DRIVER_CURE
from ortcore_webgpu.device.gpu import FORKED, Gpu
from ortcore_webgpu.options import WebGpuOptions

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
# Direct3D's shader compiler is the slowest, so it comes last. OpenGL is not used.
_BACKENDS = ("Metal", "Vulkan", "D3D12")

_lock = threading.RLock()
_gpus: dict[tuple[int, bool], Gpu] = {}


def adapter_name(adapter: Any) -> str:
    return f"{adapter.info['device']} ({adapter.info['backend_type']})"


def adapters() -> list[Any]:
    """Each GPU once, the fastest kind first. A `deviceId` is a position in this list."""
    with _lock:
        found, process = _enumerated()
    if process != os.getpid():
        raise EPFail(FORKED)
    return found


@functools.cache
def _enumerated() -> tuple[list[Any], int]:
    try:
        from wgpu.backends import wgpu_native
    except Exception as error:
        raise EPFail(f"wgpu cannot be imported: {error}") from None
    # A program that already uses wgpu has chosen the backends itself.
    with contextlib.suppress(RuntimeError):
        wgpu_native.extras.set_instance_extras(backends=["Primary"])
    offered = wgpu_native.gpu.enumerate_adapters_sync()
    found: list[Any] = []
    for backend in _BACKENDS:
        known = set(map(_model, found))
        own = (adapter for adapter in offered if adapter.info["backend_type"] == backend)
        found += [adapter for adapter in own if _model(adapter) not in known]
    return sorted(found, key=_rank), os.getpid()


def _model(adapter: Any) -> tuple[int, int]:
    return adapter.info["vendor_id"], adapter.info["device_id"]


def _rank(adapter: Any) -> int:
    kind = adapter.info["adapter_type"]
    return _KINDS.index(kind if kind in _KINDS else "Unknown")


def _adapter(number: int) -> Any:
    found = adapters()
    if not found:
        raise EPFail(f"no driver offers a GPU. {DRIVER_CURE}")
    if not 0 <= number < len(found):
        listed = ", ".join(f"{at} is {adapter_name(each)}" for at, each in enumerate(found))
        raise InvalidArgument(f"WebGPU has no GPU {number}: {listed}.")
    return found[number]


def choose_adapter(options: WebGpuOptions) -> int:
    number = options.deviceId
    if not number and options.powerPreference == "low-power":
        kinds = [adapter.info["adapter_type"] for adapter in adapters()]
        number = kinds.index("IntegratedGPU") if "IntegratedGPU" in kinds else 0
    adapter = _adapter(number)
    if adapter.info["adapter_type"] == "CPU" and not options.allow_software_adapter:
        raise EPFail(
            f"{adapter_name(adapter)} is a software adapter, which is far slower than the CPU "
            f"provider. Set allow_software_adapter to use it anyway. {DRIVER_CURE}"
        )
    return number


def open_gpu(number: int, *, is_baseline: bool) -> Gpu:
    """The process's one device for an adapter and a feature level. A lost one is replaced."""
    adapter, key = _adapter(number), (number, is_baseline)
    with _lock:
        if key not in _gpus or _gpus[key].loss:
            _gpus[key] = Gpu(adapter, number, adapter_name(adapter), is_baseline=is_baseline)
        return _gpus[key]
