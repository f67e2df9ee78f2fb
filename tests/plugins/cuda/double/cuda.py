"""The double of `cupy.cuda`: devices, streams, graphs, pools and modules."""

import contextlib
import ctypes
import itertools
import struct
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from tests.plugins.cuda import shim
from tests.plugins.cuda.double import machine
from tests.plugins.cuda.double.machine import CUDADriverError, CUDARuntimeError

_stream_addresses = itertools.count(0x1000, 0x10)


class OutOfMemoryError(MemoryError):
    pass


class CompileException(Exception):
    pass


class Device:
    def __init__(self, device=None):
        self.id = machine.current.thread.device if device is None else device

    def __enter__(self):
        self._previous = machine.current.thread.device
        machine.current.set_device(self.id)
        return self

    def __exit__(self, *error):
        machine.current.set_device(self._previous)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.stream = None


class Graph:
    def __init__(self, nodes):
        self._nodes = nodes

    def launch(self, stream=None):
        # A graph keeps no memory alive, so its addresses are checked at each launch.
        touches = [touched for _, ranges in self._nodes for touched in ranges]
        work = lambda: [run() for run, _ in self._nodes]  # noqa: E731
        machine.current.submit("graph", work, stream and stream.ptr, touches)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_stream_addresses)
        self.device_id = -1 if null else machine.current.thread.device
        self.is_non_blocking, self.captured = non_blocking, None
        machine.current.streams[self.ptr] = self

    @classmethod
    def from_external(cls, obj):
        version, address = obj.__cuda_stream__()
        assert (version, type(address)) == (0, int)
        return machine.current.streams[address]

    def use(self):
        thread = machine.current.thread
        if self.device_id not in (-1, thread.device):
            raise RuntimeError("the stream's device does not match the current device")
        thread.chosen[thread.device] = self
        return self

    def __enter__(self):
        thread = machine.current.thread
        thread.entered[thread.device].append(self.use())
        return self

    def __exit__(self, *error):
        """As in CuPy, a stream that was chosen with `use` does not come back."""
        thread = machine.current.thread
        entered = thread.entered[thread.device]
        entered.pop()
        thread.chosen[thread.device] = entered[-1] if entered else None

    def synchronize(self):
        machine.current.wait("wait", self)

    def record(self, event=None):
        event = event or Event()
        event.stream = self
        return event

    def wait_event(self, event):
        machine.current.log.append(("fence", event.stream.ptr, self.ptr))

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self.captured is not None or "begin_capture" in machine.current.failing:
            raise CUDARuntimeError(401, "cudaErrorIllegalState")
        self.captured = []

    def end_capture(self):
        nodes, self.captured = self.captured, None
        if nodes is None:
            raise CUDARuntimeError(401, "cudaErrorIllegalState")
        machine.current.log.append("capture")
        return Graph(nodes)


def get_current_stream():
    return machine.current.current_stream()


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        assert device_id >= 0
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class _PooledMemory:
    def __init__(self, pool, block):
        self.ptr, self.size, self.device_id = block.ptr, block.size, block.device_id
        self._pool, self._block = pool, block

    def __del__(self):
        self._block.is_live = False
        self._pool._used -= self.size
        self._pool._free[self.size, self.device_id].append(self._block)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


class MemoryPool:
    """Hands a freed block out again at once, as CuPy's does."""

    def __init__(self):
        self._machine = machine.current
        self._free, self._used, self._limits = defaultdict(list), 0, {}

    def set_limit(self, size=None, fraction=None):
        self._limits[self._machine.thread.device] = size

    def used_bytes(self):
        return self._used

    def malloc(self, size):
        device = self._machine.thread.device
        if not 0 <= size < 2**64:
            raise OverflowError("the value does not fit size_t")
        if not size:
            return MemoryPointer(UnownedMemory(0, 0, None, device), 0)
        with self._machine.lock:
            if self._used + size > min(self._limits.get(device, np.inf), self._machine.capacity):
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
            free = self._free[size, device]
            block = free.pop(0) if free else self._machine.new_block(size, device)
            block.is_live = True
            self._used += size
            self._machine.submit(None, block.poison)
            return MemoryPointer(_PooledMemory(self, block), 0)

    def free_all_blocks(self, stream=None):
        with self._machine.lock:
            for blocks in list(self._free.values()):
                while blocks:
                    self._machine.drop_block(blocks.pop())


@contextlib.contextmanager
def using_allocator(allocator=None):
    thread = machine.current.thread
    previous, thread.allocator = thread.allocator, allocator
    try:
        yield
    finally:
        thread.allocator = previous


def alloc(size):
    return (machine.current.thread.allocator or machine.current.default_pool.malloc)(size)


def alloc_pinned_memory(size):
    block = machine.current.new_block(size, None)
    block.poison()
    pinned = type("PinnedMemoryPointer", (ctypes.c_char * size,), {"ptr": block.ptr})
    return pinned.from_address(block.ptr)


class Function:
    def __init__(self, source):
        # Only Turing takes other paths, so the later GPUs share the shim's builds.
        architecture = 750 if machine.current.capability < 80 else 800
        self._kernel = shim.load(f"#define __CUDA_ARCH__ {architecture}\n{source.text}")
        self._source = source
        self._is_pointer = [f.is_pointer for f in source.fields for _ in range(f.length)]
        self._device = machine.current.thread.device

    def __call__(
        self, grid, block, args, shared_mem=0, stream=None, enable_cooperative_groups=False
    ):
        if not all(type(part) is tuple for part in (grid, block)):
            raise TypeError("grid and block must be tuples")
        (blocks,), (threads,), (argument,) = grid, block, args
        if not isinstance(argument, np.ndarray) or argument.size != 1:
            raise TypeError("Only numpy.ndarrays of size one can be passed by value")
        is_valid = 0 < blocks <= machine.current.max_blocks and 0 < threads <= 1024
        if not is_valid or argument.nbytes > 4096 or self._device != machine.current.thread.device:
            raise CUDADriverError(1, "CUDA_ERROR_INVALID_VALUE: invalid argument")
        if "launch" in machine.current.failing:
            raise CUDADriverError(719, "CUDA_ERROR_LAUNCH_FAILED: unspecified launch failure")
        if enable_cooperative_groups and blocks > machine.current.processors:
            raise CUDADriverError(720, "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE")
        packed, size = argument.tobytes(), 8 * len(self._is_pointer)
        table = "ARGS_IN_MEMORY" in dict(self._source.macros) and struct.unpack("q", packed)[0]

        def work():
            for touched in self._touches(ctypes.string_at(table, size)) if table else ():
                machine.current.check_allocated(*touched)
            self._kernel(blocks, threads, packed, enable_cooperative_groups)

        touches = [(table, size)] if table else self._touches(packed)
        machine.current.submit(self._source.name, work, stream and stream.ptr, touches)

    def _touches(self, packed):
        words = struct.unpack(f"{len(self._is_pointer)}q", packed)
        return [
            (word, 0) for word, is_pointer in zip(words, self._is_pointer) if is_pointer and word
        ]


class Module:
    def load(self, cubin):
        assert type(cubin) is bytes
        if "load" in machine.current.failing:
            raise CUDADriverError(2, "CUDA_ERROR_OUT_OF_MEMORY: out of memory")
        self._source = next(s for s in machine.current.sources if s.text.encode() == cubin)

    def get_function(self, name):
        if name != self._source.name:
            raise CUDADriverError(500, "CUDA_ERROR_NOT_FOUND: named symbol not found")
        return Function(self._source)


def _device_count():
    if machine.current.start_error:
        raise CUDARuntimeError(machine.current.start_error)
    return machine.current.device_count


def _properties(device):
    major, minor = divmod(machine.current.capability, 10)
    count = machine.current.processors
    return {"name": b"Test double", "major": major, "minor": minor, "multiProcessorCount": count}


def _copy_on_device(dst, src, size, kind, stream):
    assert kind == runtime.memcpyDeviceToDevice
    touches = [(dst, size), (src, size)] if size else []
    machine.current.submit("device copy", lambda: ctypes.memmove(dst, src, size), stream, touches)


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    memcpyDeviceToDevice=3,
    memcpyAsync=_copy_on_device,
    getDeviceCount=_device_count,
    getDeviceProperties=_properties,
    getDevice=lambda: machine.current.thread.device,
    setDevice=lambda device: machine.current.set_device(device),
    deviceSynchronize=lambda: machine.current.wait_for_device(),
)
driver = SimpleNamespace(CUDADriverError=CUDADriverError)
compiler = SimpleNamespace(CompileException=CompileException)

EXPORTS = (
    *("Device", "Event", "Graph", "Stream", "UnownedMemory", "MemoryPointer", "MemoryPool"),
    *("Module", "Function", "using_allocator", "alloc", "alloc_pinned_memory", "runtime", "driver"),
    *("compiler", "get_current_stream"),
)
