"""Memory for machine code: aligned arrays, and the registers and buffers of one call."""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array
from ortcore_native.runtime.layout import Header
from ortcore_native.runtime.loader import python_function

ALIGNMENT = BUFFER_ALIGNMENT = 64
_MIN_SHARED_BYTES, _HUGE_PAGE, _SLAB_BYTES = 2**14, 2**21, 2**24
_RECYCLED_BYTES = 2**17
# C's malloc and free, by a name that every system has.
ALLOCATOR = python_function("PyMem_RawMalloc"), python_function("PyMem_RawFree")


def aligned_empty(shape: Sequence[int], dtype: Any) -> Array:
    """An array for weights, which starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    is_shared = _MIN_SHARED_BYTES <= size <= _SLAB_BYTES // 4
    raw = _slab.take(size) if is_shared else _aligned_bytes(size)
    return raw.view(dtype).reshape(shape)


def _aligned_bytes(size: int) -> Array:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size]


class _Slab(threading.local):
    """Holds arrays that are too small for NumPy to ask for huge pages, which are faster to read."""

    # Weak, so that the slab is freed with its last array.
    memory: "Callable[[], Array | None]" = staticmethod(lambda: None)
    used = 0

    def take(self, size: int) -> Array:
        if (slab := self.memory()) is None or self.used + size > len(slab):
            slab = np.empty(_SLAB_BYTES + _HUGE_PAGE, np.uint8)
            self.memory, self.used = weakref.ref(slab), -slab.ctypes.data % _HUGE_PAGE
        start, self.used = self.used, self.used + size + -size % ALIGNMENT
        return slab[start : start + size]


_slab = _Slab()


def contiguous(array: Array) -> Array:
    return np.require(array, None, ["C", "A"])


def aligned_zeros(count: int) -> Array:
    raw = np.zeros(count + ALIGNMENT // 8, np.int64)
    return raw[-raw.ctypes.data % ALIGNMENT // 8 :][:count]


class Workspace:
    """Serves one call at a time, and keeps its buffers for the next."""

    def __init__(
        self, registers: Array, header: Mapping[Header, int], slots: Sequence[int], arguments: int
    ) -> None:
        words = aligned_zeros(len(registers) + arguments)
        words[: len(registers)] = registers
        words[list(header)] = list(header.values())
        words[Header.ALLOCATE], words[Header.FREE] = ALLOCATOR
        words[Header.ALIGNMENT], words[Header.ARRAY_TYPE] = BUFFER_ALIGNMENT, id(np.ndarray)
        words[Header.ARGUMENTS] = words[len(registers) :].ctypes.data
        self.registers = words.data
        self.address = ctypes.c_void_p(words.ctypes.data)
        # Not at exit: a daemon thread may still be inside a call.
        weakref.finalize(self, _free, words, slots).atexit = False


def _free(words: Array, slots: Sequence[int]) -> None:
    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(words[Header.FREE]))
    for slot in slots:
        free(int(words[slot]))


def output_maker() -> Callable[[Sequence[int], np.dtype[Any]], Array]:
    """`np.empty` for one output, but a large array takes the memory of one that has been dropped.

    The C library would give that memory back to the system, and faulting it in again takes longer
    than filling it.
    """
    idle = deque[mmap.mmap](maxlen=2)

    def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if not _RECYCLED_BYTES <= size < sys.maxsize // 2:
            return np.empty(shape, dtype)
        try:
            while not size <= len(block := idle.pop()) <= 2 * size:
                pass
        except IndexError:
            block = _private_pages(size + size // 8)
        array = np.ndarray(shape, dtype, block)
        # Its views keep it alive.
        weakref.finalize(array, idle.append, block).atexit = False
        return array

    return empty


def _private_pages(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(str(error)) from None
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
