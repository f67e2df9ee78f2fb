"""Finding a device's memory by its name, with the host as one more device."""

from typing import Any

import numpy as np

from ortcore.api.errors import Misuse
from ortcore.contract.memory import HOST, Device, Memory
from ortcore.contract.types import Array, Value
from ortcore.graph.nodes import numpy_dtype
from ortcore.planning.discovery import catalog, why_unavailable
from ortcore.runtime import forks

# DLPack's numbers for device types. Pinned memory, 3, is the host's.
_DLPACK_KINDS = {1: HOST.kind, 2: "cuda", 3: HOST.kind, 10: "rocm", 13: "cuda"}


class _Span:
    """Bytes at an address, in the form that NumPy wraps without a copy."""

    def __init__(self, address: int, length: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (length,),
            "typestr": "|u1",
        }


class _Capsule:
    """A bare DLPack capsule, as the producer object that NumPy asks for."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule


class HostMemory(Memory):
    device = HOST

    def holds(self, tensor: Value) -> bool:
        return isinstance(tensor, np.ndarray)

    def upload(self, array: Value) -> Value:
        return np.array(array, order="C")

    def download(self, tensor: Value) -> Value:
        return np.array(tensor, order="C")

    def copy_into(self, target: Value, source: Value) -> None:
        np.copyto(target, source)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Value:
        return np.full(shape, "", object) if np.dtype(dtype).hasobject else np.zeros(shape, dtype)

    def address(self, tensor: Value) -> int:
        return tensor.ctypes.data

    def from_pointer(
        self, address: int, shape: tuple[int, ...], dtype: Any, owner: object = None
    ) -> Array:
        length = int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
        if not length:
            return np.empty(shape, dtype)
        return np.asarray(_Span(address, length, owner)).view(dtype).reshape(shape)

    def from_dlpack(self, producer: Any) -> Value:
        if hasattr(producer, "__dlpack__"):
            return np.from_dlpack(producer)
        array = np.from_dlpack(_Capsule(producer))  # type: ignore[arg-type]
        if not array.flags.c_contiguous:
            return array
        # Old capsules cannot say that they are writable, and NumPy assumes that they are not.
        return self.from_pointer(self.address(array), array.shape, array.dtype, array)


HOST_MEMORY = HostMemory()


def device_named(kind: str, number: int) -> Device:
    return HOST if kind.lower() == HOST.kind else Device(kind.lower(), number or 0)


def dlpack_device(producer: Any) -> Device:
    if not hasattr(producer, "__dlpack_device__"):
        return HOST
    kind, number = producer.__dlpack_device__()
    return device_named(_DLPACK_KINDS.get(kind, f"dlpack type {int(kind)}"), number)


def memory_of(device: Device) -> Memory:
    if device == HOST:
        return HOST_MEMORY
    reasons = []
    for kind in catalog().providers.values():
        if reason := why_unavailable(kind):
            if catalog().plugins[kind.name] == device.kind:
                reasons.append(f" {kind.name} is not available: {reason}")
        elif memory := kind.memory_for(device):
            forks.note_started(kind)
            return memory
    raise Misuse(f"No provider here has memory on device {device}.{''.join(reasons)}")


def element_dtype(element_type: Any) -> np.dtype[Any]:
    """The NumPy type for an ONNX element type's number, or for anything `np.dtype` takes."""
    try:
        if isinstance(element_type, int):
            return numpy_dtype(element_type)
        return np.dtype(element_type)
    except (KeyError, TypeError):
        raise Misuse(f"{element_type!r} is neither a NumPy nor an ONNX element type.") from None
