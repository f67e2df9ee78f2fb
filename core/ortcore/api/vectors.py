"""OrtValueVector: the list that ONNX Runtime's lower layer takes and returns."""

from collections.abc import Callable, Sequence
from typing import Any

from ortcore.api.devices import OrtDevice
from ortcore.api.errors import Misuse
from ortcore.api.memories import memory_of
from ortcore.api.values import OrtValue, value_at


class OrtValueVector(list[OrtValue]):
    def push_back(self, value: Any) -> None:
        """Takes an OrtValue, or shares a tensor's memory through DLPack."""
        self.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value))

    def push_back_batch(
        self,
        tensors: Sequence[object],
        addresses: Sequence[int],
        element_types: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        devices: Sequence[OrtDevice],
    ) -> None:
        """Shares the memory at these addresses. The `tensors` that own it must outlive its use."""
        if len({*map(len, (tensors, addresses, element_types, shapes, devices))}) != 1:
            raise Misuse("Each tensor needs an address, an element type, a shape and a device.")
        for address, element_type, shape, device in zip(addresses, element_types, shapes, devices):
            memory = memory_of(device._device)
            self.append(value_at(f"Tensor {len(self)}", memory, element_type, shape, address))

    def element_type_at(self, idx: int) -> int:
        return self[idx].element_type()

    def dlpack_at(self, idx: int) -> Any:
        return self[idx].to_dlpack()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None) -> list[Any]:
        capsules = [value.to_dlpack() for value in self]
        return capsules if to_tensor is None else list(map(to_tensor, capsules))

    def reserve(self, length: int) -> None:
        """Accepted. A list grows by itself."""

    def shrink_to_fit(self) -> None:
        """Accepted. A list shrinks by itself."""
