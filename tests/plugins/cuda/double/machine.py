"""The double's GPUs: host memory, a queue of work that runs only when waited for, and counters."""

import bisect
import contextvars
import ctypes
import threading
from collections import Counter, defaultdict

import numpy as np

_GUARD, _POISON, _CANARY = 512, 0xFF, 0xA5


class CUDARuntimeError(RuntimeError):
    def __init__(self, status, text="cudaError"):
        super().__init__(f"{text}: status {status}")
        self.status = status


class CUDADriverError(RuntimeError):
    def __init__(self, status, text):
        super().__init__(text)
        self.status = status


class Block:
    """An allocation between guard bytes. As on a GPU it starts out as rubbish: here, NaN."""

    def __init__(self, size, device_id):
        self._storage = np.empty(size + 3 * _GUARD, np.uint8)
        start = _GUARD + -self._storage.ctypes.data % _GUARD
        self.ptr, self.size, self.device_id = self._storage.ctypes.data + start, size, device_id
        self.bytes = self._storage[start : start + size]
        self._guards = self._storage[start - _GUARD : start], self._storage[start + size :]
        self._storage[:] = _CANARY
        self.is_live = True

    def poison(self):
        self.bytes[:] = _POISON

    def check_guards(self):
        assert all((guard == _CANARY).all() for guard in self._guards), "a write out of bounds"


class _PerThread(threading.local):
    def __init__(self):
        self.device, self.allocator = 0, None
        # For each device: the streams of the enclosing `with` blocks, and the current one.
        self.entered, self.chosen = defaultdict(list), {}


class Machine:
    def __init__(self, device_count=2, capacity=2**33):
        self.device_count, self.capacity = device_count, capacity
        self.driver_version, self.start_error = 13000, None
        self.needed_cuda, self.capability, self.processors = 13, 90, 3
        # The most blocks on a grid's first axis. Tests lower it, since they cannot reach it.
        self.max_blocks = 2**31 - 1
        self.thread = _PerThread()
        # The devices on which the process has a context, which takes memory there.
        self.contexts = set()
        self.lock = threading.RLock()
        # Streams by address, and the addresses that were given work.
        self.streams, self.used_streams = {}, set()
        # What was asked for, in order: "upload", "download", "wait", "graph", kernels' names...
        self.log = []
        # The functions of the libraries that fail. Each has a function of its arguments that gives
        # a status's name, or nothing for success.
        self.failing = {}
        self.sources = set()
        # Work that another library queued on a stream that nothing of ours is ordered with.
        self.foreign_work = []
        self._queue, self._starts, self._blocks = [], [], {}

    def counts(self):
        """Count the log and clear it."""
        counts, self.log = Counter(self.log), []
        return counts

    @property
    def allocated(self):
        return sum(block.size for block in self._blocks.values() if block.is_live)

    def new_block(self, size, device_id):
        with self.lock:
            self.contexts.add(self.thread.device)
            block = Block(size, device_id)
            bisect.insort(self._starts, block.ptr)
            self._blocks[block.ptr] = block
            return block

    def drop_block(self, block):
        """As cudaFree, this waits for the device."""
        with self.lock:
            self.drain()
            block.check_guards()
            self._starts.remove(block.ptr)
            del self._blocks[block.ptr]

    def check_allocated(self, start, size):
        """The block. Work that is already queued may use one that has gone back to its pool."""
        with self.lock:
            at = bisect.bisect_right(self._starts, start) - 1
            block = self._blocks[self._starts[at]] if at >= 0 else None
        if not (block and start + size <= block.ptr + block.size):
            raise CUDARuntimeError(700, "cudaErrorIllegalAddress")
        return block

    def check_range(self, start, size, device_id):
        """`device_id` None stands for pinned host memory, which every GPU can reach."""
        block = self.check_allocated(start, size)
        if not (block.is_live and block.device_id in (None, device_id)):
            raise CUDARuntimeError(700, "cudaErrorIllegalAddress")

    def current_stream(self):
        return self.thread.chosen.get(self.thread.device) or self.streams[0]

    def set_device(self, device):
        """Since CUDA 12 this also creates the device's context."""
        if not 0 <= device < self.device_count:
            raise CUDARuntimeError(101, "cudaErrorInvalidDevice")
        self.thread.device = device
        self.contexts.add(device)

    def wait_for_device(self):
        if any(stream.captured is not None for stream in list(self.streams.values())):
            raise CUDARuntimeError(900, "cudaErrorStreamCaptureUnsupported")
        self.wait("wait for the device")
        while self.foreign_work:
            self.foreign_work.pop(0)()

    def submit(self, label, work, stream=None, touches=()):
        """Queue `work`, or add it to the stream's capture. `touches` has (address, size) pairs."""
        stream = self.streams[self.current_stream().ptr if stream is None else stream]
        if stream.device_id not in (-1, self.thread.device):
            raise CUDARuntimeError(400, "cudaErrorInvalidResourceHandle")
        for start, size in touches:
            self.check_range(start, size, self.thread.device)
        with self.lock:
            if stream.captured is not None:
                stream.captured.append((work, touches))
                return
            self.used_streams.add(stream.ptr)
            self._queue.append(work)
            if label:
                self.log.append(label)

    def drain(self):
        # Finalizers come here. Python 3.11 crashes if one sets a context variable, as errstate
        # does, in a context that the garbage collector interrupted while it was being set.
        contextvars.Context().run(self._run_queue)

    def _run_queue(self):
        with self.lock, np.errstate(all="ignore"):
            while self._queue:
                self._queue.pop(0)()

    def wait(self, label, stream=None):
        """The host waits for a stream, which is an error while it captures."""
        if (stream or self.current_stream()).captured is not None:
            raise CUDARuntimeError(900, "cudaErrorStreamCaptureUnsupported")
        self.log.append(label)
        self.drain()

    def check_guards(self):
        self.drain()
        for block in list(self._blocks.values()):
            block.check_guards()


def extent(address, shape, strides, itemsize):
    """The first address and the size of what a strided array covers."""
    if 0 in shape:
        return address, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return address + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + itemsize


def host_view(address, shape, strides, dtype):
    """The NumPy array at an address. Strides count bytes."""
    dtype = np.dtype(dtype)
    start, size = extent(address, shape, strides, dtype.itemsize)
    if not size:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * size).from_address(start)
    return np.ndarray(shape, dtype, memory, address - start, strides)


# Replaced for each test.
current = Machine()
