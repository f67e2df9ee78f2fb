"""What one session owns on a GPU: its weights, its arenas and its fault flag."""

import contextlib
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ortcore.plugin import Array, Buffer, EPFail
from ortcore_webgpu.device.commands import wait, write
from ortcore_webgpu.device.gpu import Gpu
from ortcore_webgpu.device.memory import GpuMemory
from ortcore_webgpu.device.pool import Lease

# Kernels index with i32, and add such indices.
MAX_INDEX = 2**30
# Uploads wait in the driver's memory until a submission, so one is made after so many bytes.
_MAX_STAGED = 2**26


class Constant:
    """An array that is uploaded when a plan first reads it: in parts, if no buffer holds it."""

    def __init__(self, array: Array) -> None:
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self.array: Array | None = array
        # By their first byte and their size.
        self.parts: dict[tuple[int, int], Lease] = {}


class Workspace:
    """All of a session's work goes to one queue, so its arenas serve every partition and thread."""

    def __init__(self, gpu: Gpu, max_binding: int = 0) -> None:
        self.gpu, self.memory = gpu, GpuMemory(gpu)
        most = min(max_binding or MAX_INDEX, gpu.max_binding, MAX_INDEX)
        self.max_binding = most // Buffer.ALIGNMENT * Buffer.ALIGNMENT
        self._weights: dict[Hashable, tuple[Constant, Sequence[Array]]] = {}
        self._arenas: dict[int, Lease] = {}
        self._fault: Lease | None = None
        self._staged = 0

    def weight(self, *arrays: Array, arrange: Callable[..., Array] | None = None) -> Constant:
        key = arrange, *((a.ctypes.data, a.shape, a.strides, a.dtype) for a in arrays)
        if key not in self._weights:
            # The arrays are kept so that no other can come to have their addresses.
            self._weights[key] = Constant(arrange(*arrays) if arrange else arrays[0]), arrays
        return self._weights[key][0]

    def locate(self, constant: Constant, start: int, size: int) -> tuple[Lease, int]:
        """Where those bytes of the constant are on the device."""
        is_whole = constant.nbytes <= self.gpu.max_buffer
        part = (0, constant.nbytes) if is_whole else (start, size)
        if part not in constant.parts:
            assert constant.array is not None
            data = np.ascontiguousarray(constant.array).reshape(-1).view(np.uint8)
            lease = self.gpu.storage.lease(part[1], is_exact=True)
            write(self.gpu, lease.block, data[part[0] : sum(part)])
            constant.parts[part], constant.array = lease, None if is_whole else data
            self._staged += part[1]
            if self._staged > _MAX_STAGED:
                self._staged = 0
                wait(self.gpu)
        return constant.parts[part], start - part[0]

    def arena(self, number: int, size: int) -> Lease:
        """Of at least `size` bytes. It is another block once it has grown."""
        if number not in self._arenas or self._arenas[number].block.size < size:
            if self._arenas.pop(number, None):
                self.gpu.storage.trim(0)
            self._arenas[number] = self.gpu.storage.lease(size)
        return self._arenas[number]

    def fault(self) -> Lease:
        """The word that a kernel sets when it meets bad data."""
        self._fault = self._fault or self.gpu.storage.lease(4)
        return self._fault

    def close(self) -> None:
        self._weights, self._arenas, self._fault = {}, {}, None
        # A GPU that has failed has nothing left to give back.
        with contextlib.suppress(EPFail), self.gpu.active():
            self.gpu.release_unused()
