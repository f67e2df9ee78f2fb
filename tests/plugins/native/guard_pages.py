"""Memory that ends at an unreadable page, so that a kernel which strays past a tensor crashes."""

import ctypes
import math
import mmap
import weakref

import numpy as np

from ortcore_native.runtime import memory
from ortcore_native.runtime.executable import NativeExecutable

_PAGE = mmap.PAGESIZE
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value
_mappings = {}


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
def _allocate(size):
    usable = -(-size // _PAGE) * _PAGE
    start = _libc.mmap(None, usable + 2 * _PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if start == _FAILED or _libc.mprotect(start + _PAGE, usable, mmap.PROT_READ | mmap.PROT_WRITE):
        return None
    address = start + _PAGE + usable - size
    # NaN as a float, and far out of range as an index, for a kernel that reads before it writes.
    ctypes.memset(address, 0xFF, min(size, 2**26))
    _mappings[address] = start, usable + 2 * _PAGE
    return address


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _free(address):
    if address:
        _libc.munmap(*_mappings.pop(address))


def empty(shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not size or size > 2**32:
        return np.empty(shape, dtype)
    if not (address := _allocate(size)):
        raise MemoryError
    block = (ctypes.c_char * size).from_address(address)
    weakref.finalize(block, _free, address).atexit = False
    return np.ndarray(shape, dtype, block)


def _guarded(array):
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def install(patch):
    """For inputs, outputs, packed weights, buffers and scratch memory."""
    addresses = tuple(ctypes.cast(f, ctypes.c_void_p).value for f in (_allocate, _free))
    patch.setattr(memory, "ALLOCATOR", addresses)
    patch.setattr(memory, "BUFFER_ALIGNMENT", 1)
    patch.setattr(memory, "aligned_empty", empty)
    patch.setattr(memory, "contiguous", _guarded)
    patch.setattr(memory, "output_maker", lambda: empty)
    call = NativeExecutable.__call__

    def guarded_call(self, inputs, run):
        if not (run.buffers or run.carried):
            inputs = [_guarded(x) if x.dtype.kind in "biufV" else x for x in inputs]
        return call(self, inputs, run)

    patch.setattr(NativeExecutable, "__call__", guarded_call)
