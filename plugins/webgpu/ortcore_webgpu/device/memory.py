"""Arrays in a device's memory, and copies to and from them."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortcore.plugin import Array, Fail, InvalidArgument, Memory, Value
from ortcore_webgpu.device.commands import Submission, wait, write
from ortcore_webgpu.device.gpu import Gpu
from ortcore_webgpu.device.pool import Lease

# WebGPU has no addresses, so a block's serial number, shifted by so much, stands for one.
_ADDRESS_SHIFT = 36


@dataclass
class Demand:
    """Whether the host has asked for an output since the last call, and so will again."""

    is_wanted: bool = True


@dataclass(eq=False)
class GpuArray:
    """A packed array with NumPy's bytes. With a `base`, it is the first elements along its axes."""

    gpu: Gpu
    lease: Lease
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    base: "GpuArray | None" = None
    demand: Demand | None = None
    # A copy that the call which computed the array has read back already.
    on_host: Array | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: tuple[slice, ...]) -> "GpuArray":
        """Slices of the leading axes, each from 0."""
        kept = [len(range(size)[part]) for size, part in zip(self.shape, index)]
        shape = *kept, *self.shape[len(kept) :]
        return GpuArray(self.gpu, self.lease, shape, self.dtype, self.base or self)

    def from_bytes(self, data: Array) -> Array:
        return data.view(self.dtype).reshape(self.shape)


_addressed = weakref.WeakValueDictionary[int, GpuArray]()


class GpuMemory(Memory):
    """Each feature level is a device of its own to wgpu. Arrays pass between those by the host."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.device = gpu, gpu.place

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuArray:
        """Of any contents. Only while the GPU is active."""
        if dtype.kind in "OUST":
            raise InvalidArgument("Strings cannot be kept on a GPU.")
        size = math.prod(shape) * dtype.itemsize
        if size > self.gpu.max_buffer:
            raise Fail(
                f"{self.gpu.name} has no memory for a tensor of {size:,} bytes: its buffers hold "
                f"at most {self.gpu.max_buffer:,}. Use a smaller batch."
            )
        return GpuArray(self.gpu, self.gpu.storage.lease(size), shape, dtype)

    def is_packed(self, tensor: Value) -> bool:
        """Whether a plan on this device can read it as it is."""
        return type(tensor) is GpuArray and tensor.gpu is self.gpu and tensor.base is None

    def packed(self, tensor: Value) -> GpuArray:
        """An array from anywhere, copied unless it `is_packed`."""
        if self.is_packed(tensor):
            return tensor
        if isinstance(tensor, GpuArray) and tensor.gpu is self.gpu and _has_word_rows(tensor):
            with self.gpu.active():
                return self._rows_copied(tensor)
        return self.upload(tensor if isinstance(tensor, np.ndarray) else self.download(tensor))

    def _rows_copied(self, part: GpuArray) -> GpuArray:
        copy, commands = self.new_array(part.shape, part.dtype), Submission(self.gpu)
        count, size, pitch = _rows(part)
        for row in range(count):
            commands.copy(part.lease.block, row * pitch, copy.lease.block, row * size, size)
        commands.submit()
        return copy

    def holds(self, tensor: Value) -> bool:
        return type(tensor) is GpuArray and tensor.gpu.place == self.device

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Value:
        with self.gpu.active():
            array, commands = self.new_array(tuple(shape), np.dtype(dtype)), Submission(self.gpu)
            commands.clear(array.lease.block)
            commands.submit()
            return array

    def upload(self, array: Array) -> GpuArray:
        with self.gpu.active():
            tensor = self.new_array(array.shape, array.dtype.newbyteorder("="))
            write(self.gpu, tensor.lease.block, array)
            return tensor

    def download(self, tensor: GpuArray) -> Array:
        if tensor.base is not None:
            return self.download(tensor.base)[tuple(map(slice, tensor.shape))].copy()
        if tensor.demand:
            tensor.demand.is_wanted = True
        with tensor.gpu.active():
            ready, tensor.on_host = tensor.on_host, None
            if ready is not None:
                return ready
            (data,) = Submission(tensor.gpu).submit([(tensor.lease.block, tensor.nbytes)])
            return tensor.from_bytes(data)

    def synchronize(self) -> None:
        with self.gpu.active():
            wait(self.gpu)

    def copy(self, tensor: Value) -> Value:
        with self.gpu.active():
            copy = self.new_array(tensor.shape, tensor.dtype)
        self.copy_into(copy, tensor)
        return copy

    def copy_into(self, target: GpuArray, source: Value) -> None:
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise InvalidArgument(
                f"A {source.dtype} array of shape {list(source.shape)} cannot overwrite a "
                f"{target.dtype} one of shape {list(target.shape)}."
            )
        source = GpuMemory(target.gpu).packed(source)
        with target.gpu.active():
            target.on_host = None
            if source.lease is not target.lease:
                commands = Submission(target.gpu)
                commands.copy(source.lease.block, 0, target.lease.block, 0, source.nbytes)
                commands.submit()

    def address(self, tensor: GpuArray) -> int:
        address = tensor.lease.block.serial << _ADDRESS_SHIFT
        _addressed.setdefault(address, tensor)
        return address

    def from_pointer(self, address: int, shape: tuple[int, ...], dtype: Any) -> Value:
        owner = _addressed.get(address)
        if owner and self.holds(owner):
            array = GpuArray(owner.gpu, owner.lease, tuple(shape), np.dtype(dtype))
            if array.nbytes <= owner.nbytes:
                return array
        raise InvalidArgument(
            f"{address:#x} is not the data_ptr() of an OrtValue on {self.device} that holds shape "
            f"{list(shape)}. WebGPU has no other pointers."
        )


def _rows(part: GpuArray) -> tuple[int, int, int]:
    """A part that is short along one axis as rows of bytes: their number, size and pitch."""
    assert part.base is not None
    short = [axis for axis, size in enumerate(part.shape) if size != part.base.shape[axis]]
    count = math.prod(part.shape[: short[0] if short else 0])
    return count, part.nbytes // max(count, 1), part.base.nbytes // max(count, 1)


def _has_word_rows(part: GpuArray) -> bool:
    _, size, pitch = _rows(part)
    return size % 4 == pitch % 4 == 0
