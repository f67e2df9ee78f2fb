"""Devices, and moving values between them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from ortcore.contract.errors import EPFail
from ortcore.contract.types import Value


class Device(NamedTuple):
    """Where a tensor lives. Providers that name the same device exchange tensors uncopied."""

    kind: str
    id: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.id}"


HOST = Device("cpu")


class Memory(ABC):
    """A device's memory. Its arrays have NumPy's `shape` and `dtype` attributes."""

    device: Device

    @abstractmethod
    def holds(self, tensor: Value) -> bool:
        """Whether `tensor` is an array on this device."""

    @abstractmethod
    def upload(self, array: Value) -> Value:
        """A copy of a NumPy array on this device."""

    @abstractmethod
    def download(self, tensor: Value) -> Value:
        """A NumPy copy of `tensor`, once the work that produces it has finished."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work that was queued through this memory and its provider."""

    def synchronize_device(self) -> None:
        """Wait for all work on the device, including what other libraries have queued."""
        self.synchronize()

    # The rest serves OrtValue and I/O binding, and may be left out.

    def copy_into(self, target: Value, source: Value) -> None:
        """Overwrite `target`, on this device, with an array from this device or the host."""
        raise self._lacks("overwrite an array")

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Value:
        raise self._lacks("allocate an array")

    def address(self, tensor: Value) -> int:
        raise self._lacks("give an array's address")

    def from_pointer(self, address: int, shape: tuple[int, ...], dtype: Any) -> Value:
        """An array over memory that the caller owns and keeps alive."""
        raise self._lacks("wrap a pointer")

    def from_dlpack(self, producer: Any) -> Value:
        """An array that shares the memory of an object with `__dlpack__`."""
        raise self._lacks("import DLPack tensors")

    def copy(self, tensor: Value) -> Value:
        """A contiguous copy on this device, made there if `empty` and `copy_into` allow."""
        try:
            copy = self.empty(tuple(tensor.shape), tensor.dtype)
            self.copy_into(copy, tensor)
        except EPFail:
            return self.upload(self.download(tensor))
        return copy

    def _lacks(self, ability: str) -> Exception:
        return EPFail(f"The provider of device {self.device} cannot {ability}.")


class Transfers:
    """Moves values among the host and the devices of one session."""

    def __init__(self, memories: Iterable[Memory]) -> None:
        self.memories: dict[Device, Memory] = {}
        for memory in memories:
            self.memories.setdefault(memory.device, memory)

    def locate(self, tensor: Value) -> Device:
        for device, memory in self.memories.items():
            if memory.holds(tensor):
                return device
        return HOST

    def move(self, value: Value, target: Device) -> Value:
        """`value` on `target`: the same object if it is there already."""
        if isinstance(value, list):
            items = [self.move(item, target) for item in value]
            return value if all(new is old for new, old in zip(items, value)) else items
        if value is None or isinstance(value, dict):
            return value
        source = self.locate(value)
        if source == target:
            return value
        if source != HOST:
            value = self.memories[source].download(value)
        return value if target == HOST else self.memories[target].upload(value)
