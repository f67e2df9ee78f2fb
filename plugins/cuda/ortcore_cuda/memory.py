"""A GPU's memory: CuPy arrays from a private pool, moved on one stream."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ortcore.plugin import Array, Buffer, Device, EPFail, Fail, InvalidArgument, Memory, Value
from ortcore_cuda.card import open_card
from ortcore_cuda.options import NO_LIMIT

# The same status code in CUDA's runtime and in its driver.
_OUT_OF_MEMORY = 2


class _ForeignStream(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class CudaMemory(Memory):
    """`user_stream` is the address of a stream to work on, or 0 for the card's own."""

    def __init__(self, device_id: int, limit: int = NO_LIMIT, user_stream: int = 0) -> None:
        self.card = open_card(device_id)
        self.cupy = self.card.cupy
        self.device = Device("cuda", device_id)
        self.limit = limit
        cuda = self.cupy.cuda
        self.device_errors = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError
        self.stream = self.card.stream
        if user_stream:
            self.stream = cuda.Stream.from_external(_ForeignStream(user_stream))
        self._pool = cuda.MemoryPool()
        if limit != NO_LIMIT:
            with self.card.current():
                self._pool.set_limit(size=limit)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Point CuPy at this GPU, stream and pool, and put its errors in plain words.

        Events order a user's stream with the card's shared stream, so other sessions on this GPU
        need to wait only for the shared one.
        """
        cuda, shared = self.cupy.cuda, self.card.stream
        try:
            with self.card.current(), self._on_stream(), cuda.using_allocator(self.allocate):
                if self.stream is shared:
                    yield
                    return
                self.stream.wait_event(shared.record(cuda.Event(disable_timing=True)))
                try:
                    yield
                finally:
                    shared.wait_event(self.stream.record(cuda.Event(disable_timing=True)))
        except self.device_errors as error:
            # EPFail would move the session to the CPU for good, though memory may be freed.
            if error.status == _OUT_OF_MEMORY:
                raise self.out_of_memory(str(error)) from None
            raise EPFail(f"GPU {self.device.id} ({self.card.name}) failed: {error}") from None

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        previous = self.cupy.cuda.get_current_stream()
        try:
            with self.stream:
                yield
        finally:
            # CuPy goes back to the stream of the enclosing `with`, and forgets one set by `use`.
            previous.use()

    def allocate(self, size: int) -> Any:
        """A CuPy memory pointer. Only while `active`."""
        try:
            return self._pool.malloc(size)
        except (MemoryError, OverflowError):
            held = self._pool.used_bytes()
            raise self.out_of_memory(
                f"{size:,} more bytes are needed, and this session holds {held:,}"
            ) from None

    def out_of_memory(self, detail: str) -> Fail:
        cure = "free the GPU's memory"
        if self.limit != NO_LIMIT:
            cure = f"raise gpu_mem_limit from {self.limit:,}"
        return Fail(
            f"GPU {self.device.id} ({self.card.name}) is out of memory: {detail}. "
            f"Use a smaller batch, or {cure}."
        )

    def release_unused(self) -> None:
        """Give the pool's free blocks back to the driver. Only while `active`."""
        self._pool.free_all_blocks()

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Value:
        """As `empty`, while `active`."""
        return self.cupy.ndarray(shape, dtype, self.allocate(math.prod(shape) * dtype.itemsize))

    def packed(self, tensor: Value) -> Value:
        """`tensor` laid out as a new array is, copied if need be. Only while `active`.

        Strides and alignment select kernels, so they would otherwise change a result's last bits.
        """
        return tensor if self.is_packed(tensor) else _bits(tensor).copy().view(tensor.dtype)

    @staticmethod
    def is_packed(tensor: Value) -> bool:
        return bool(tensor.flags.c_contiguous and not tensor.data.ptr % Buffer.ALIGNMENT)

    def holds(self, tensor: Value) -> bool:
        return isinstance(tensor, self.cupy.ndarray) and tensor.data.device_id == self.device.id

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Value:
        with self.active():
            return self.new_array(tuple(shape), _numeric(dtype))

    def upload(self, array: Array) -> Value:
        with self.active():
            tensor = self.new_array(array.shape, _numeric(array.dtype))
            tensor.set(array)
            return tensor

    def download(self, tensor: Value) -> Value:
        with self.active():
            return self.packed(tensor).get()

    def synchronize(self) -> None:
        with self.active():
            self.stream.synchronize()

    def synchronize_device(self) -> None:
        with self.card.capture_lock, self.active():
            self.cupy.cuda.runtime.deviceSynchronize()

    def copy_into(self, target: Value, source: Value) -> None:
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise InvalidArgument(
                f"A {source.dtype} array of shape {list(source.shape)} cannot overwrite a "
                f"{target.dtype} one of shape {list(target.shape)}."
            )
        with self.active():
            if self.holds(source):
                self.cupy.copyto(_bits(target), _bits(source))
                return
            if target.flags.c_contiguous:
                target.set(source)
            else:
                self.cupy.copyto(_bits(target), _bits(self.upload(source)))
            # A copy from pinned memory is still under way, and the caller may reuse the source.
            self.stream.synchronize()

    def address(self, tensor: Value) -> int:
        return int(tensor.data.ptr)

    def from_pointer(self, address: int, shape: tuple[int, ...], dtype: Any) -> Value:
        dtype, cuda = _numeric(dtype), self.cupy.cuda
        size = math.prod(shape) * dtype.itemsize
        if size and (not address or address % dtype.itemsize):
            raise InvalidArgument(f"{address:#x} cannot be the address of a {dtype} array.")
        with self.active():
            memory = cuda.UnownedMemory(address, size, None, self.device.id)
            return self.cupy.ndarray(tuple(shape), dtype, cuda.MemoryPointer(memory, 0))

    def from_dlpack(self, producer: Any) -> Value:
        # CuPy passes its current stream to the producer, which makes it wait for the data.
        with self.active():
            return self.cupy.from_dlpack(producer)


class SynchronousMemory(CudaMemory):
    """For values outside a session, which their owner may hand to any stream at once."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with super().active():
            yield
            self.stream.synchronize()


def _numeric(dtype: Any) -> np.dtype[Any]:
    dtype = np.dtype(dtype)
    if dtype.kind in "OUST":
        raise InvalidArgument("Strings cannot be kept on a GPU.")
    return dtype


def _bits(tensor: Value) -> Value:
    """The same memory as a type that CuPy can copy, which float8 and the like are not."""
    return tensor if tensor.dtype.itemsize > 2 else tensor.view(f"u{tensor.dtype.itemsize}")
