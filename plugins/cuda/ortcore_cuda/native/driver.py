"""The two driver calls that CuPy does not offer. Neither creates a CUDA context."""

import ctypes
import functools
import sys


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def version() -> int:
    """The newest CUDA that the driver supports, such as 13000, or 0 if there is no driver."""
    found = ctypes.c_int()
    try:
        return 0 if _driver().cuDriverGetVersion(ctypes.byref(found)) else found.value
    except OSError:
        return 0


def has_context(device_id: int) -> bool:
    """Whether this process has opened the GPU's primary context."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    _driver().cuDevicePrimaryCtxGetState(device_id, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)
