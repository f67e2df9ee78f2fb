"""OrtValue: a tensor, sequence or map that may live on a device."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.api.devices import OrtDevice, OrtMemoryInfo, device_of
from ortcore.api.errors import Misuse, Unsupported
from ortcore.api.memories import HOST_MEMORY, dlpack_device, element_dtype, memory_of
from ortcore.contract.memory import HOST, Memory
from ortcore.contract.types import ELEMENT_NUMBERS, Array, Value, element_name, split_type
from ortcore.runtime.feeds import Located

_NO_SPARSE = "ortcore has no SparseTensor: feed dense arrays. Sparse weights in models do load."
_UNDER_A_BYTE = re.compile(r"u?int[24]$|float[46]e")


class OrtValue(Located):
    """Made by the class methods and by sessions. Tensors are contiguous."""

    def __init__(self, value: Value, memory: Memory = HOST_MEMORY, kind: str = "") -> None:
        super().__init__(value, memory)
        self._kind = kind

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: Array,
        /,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        """On the CPU it shares the array's memory, unless the array's layout needs a copy."""
        if not isinstance(numpy_obj, np.ndarray) or numpy_obj.dtype.kind in "OUST":
            raise Misuse("An OrtValue can be made only from a NumPy array of numbers.")
        dtype = numpy_obj.dtype if numpy_obj.dtype.isnative else numpy_obj.dtype.newbyteorder("=")
        _onnx_type(dtype)
        array = np.require(numpy_obj, dtype, ["C", "A", "E"])
        memory = memory_of(device_of(device_type, device_id))
        return cls(array if memory is HOST_MEMORY else memory.upload(array), memory)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: Array, /, onnx_element_type: int
    ) -> "OrtValue":
        """The array's bits as another type of the same size, such as uint16 as bfloat16."""
        dtype = element_dtype(onnx_element_type)
        if dtype.hasobject or dtype.itemsize != data.itemsize:
            raise Misuse(f"An array of {data.dtype} cannot be viewed as {dtype}: sizes differ.")
        return cls(cls.ortvalue_from_numpy(data).numpy().view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> "OrtValue":
        if memory_info is not None:
            device_type, device_id = memory_info.name, memory_info.device_id
        memory = memory_of(device_of(device_type, device_id))
        return cls(memory.empty(checked_shape(shape), element_dtype(element_type)), memory)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        """Shares the memory of an object with `__dlpack__`, or of a capsule on the CPU."""
        memory = memory_of(dlpack_device(data))
        tensor = memory.from_dlpack(data)
        if not getattr(getattr(tensor, "flags", None), "c_contiguous", True):
            raise Misuse("An OrtValue can share only a contiguous tensor's memory.")
        return cls(tensor, memory)

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: object) -> "OrtValue":
        raise Unsupported(_NO_SPARSE)

    def as_sparse_tensor(self) -> None:
        raise Unsupported(_NO_SPARSE)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return hasattr(self._value, "shape")

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and self.data_type().startswith("seq(tensor")

    def device_name(self) -> str:
        return self._memory.device.kind

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        if self.is_tensor():
            return f"tensor({_onnx_type(self._value.dtype)})"
        outer, inner = split_type(self._kind)
        return inner if outer == "optional" and self.has_value() else self._kind

    def element_type(self) -> int:
        return ELEMENT_NUMBERS[_onnx_type(self._tensor().dtype)]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._tensor().dtype.itemsize

    def data_ptr(self) -> int:
        return self._memory.address(self._tensor())

    def numpy(self) -> Array:
        """A view of a tensor on the CPU, and a copy of one on a device."""
        tensor = self._tensor()
        return tensor.view() if self._memory.device == HOST else self._memory.download(tensor)

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Overwrite the tensor, which keeps its address, with as many elements of its type."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError("data must be a numpy.ndarray or an OrtValue.")
        source = data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)
        target, given = self._tensor(), source._tensor()
        if given.dtype != target.dtype or math.prod(given.shape) != math.prod(target.shape):
            raise Misuse(f"{source!r} does not match the type and size of {self!r}.")
        if source._memory.device != self._memory.device:
            given = source.numpy()
        if given.shape != target.shape:
            given = given.reshape(target.shape)
        self._memory.copy_into(target, given)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def _get_c_value(self) -> "OrtValue":
        """ONNX Runtime wraps a value of its C++ layer, and libraries reach for that."""
        return self

    _ortvalue = property(_get_c_value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        return self._tensor().__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()

    def __repr__(self) -> str:
        shape = f" {self.shape()}" if self.is_tensor() else ""
        return f"<OrtValue {self.data_type() or 'empty'}{shape} on {self._memory.device}>"

    def _tensor(self) -> Value:
        if not self.is_tensor():
            raise Misuse(f"{self!r} does not hold a tensor.")
        return self._value


def value_at(
    subject: str, memory: Memory, element_type: Any, shape: Sequence[int], address: int
) -> OrtValue:
    dtype, sizes = element_dtype(element_type), checked_shape(shape)
    if dtype.kind in "OUST" or _UNDER_A_BYTE.match(element_name(dtype)):
        raise Misuse(f"{subject} is of {dtype}, which cannot be bound by its address.")
    if 0 in sizes:
        return OrtValue(memory.empty(sizes, dtype), memory)
    if address <= 0:
        raise Misuse(f"{subject} is bound to a null pointer.")
    return OrtValue(memory.from_pointer(address, sizes, dtype), memory)


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(int, shape))
    if any(size < 0 for size in sizes):
        raise Misuse(f"The shape {list(sizes)} has a negative size.")
    return sizes


def _onnx_type(dtype: np.dtype[Any]) -> str:
    if (name := element_name(dtype)) not in ELEMENT_NUMBERS:
        raise Misuse(f"ONNX has no element type for NumPy's {dtype}.")
    return name


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise Misuse(f"There are {len(src)} sources for {len(dst)} destinations.")
    for source, target in zip(src, dst):
        target.update_inplace(source)
