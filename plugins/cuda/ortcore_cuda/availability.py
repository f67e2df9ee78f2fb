"""Whether this machine can run CUDA, and if not, why, in plain words."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any

from ortcore_cuda.native.library import INSTALL

# CUDA 13.0, which came with version 580 of the driver.
_LEAST_DRIVER = 13000
_NO_DEVICE = 100
_NO_GPU = "the NVIDIA driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."


def driver_version() -> int:
    """The newest CUDA that the driver supports, such as 13000, or 0 if there is no driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    return 0 if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def why_unavailable() -> str | None:
    """What can be told without starting CUDA, after which a forked child could not use it."""
    if "cupy" not in sys.modules and importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed; {INSTALL}."
    version = driver_version()
    if not version:
        return "this machine has no NVIDIA driver. With a GPU, install version 580 or later."
    if version < _LEAST_DRIVER:
        return (
            f"the NVIDIA driver supports CUDA {_dotted(version)}, which is too old. "
            "Install version 580 or later of the driver."
        )
    return _NO_GPU if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else None


def why_not_starting() -> str | None:
    """As `why_unavailable`, but this imports CuPy and starts CUDA."""
    if reason := why_unavailable():
        return reason
    try:
        import cupy
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip(" =")]
        return f"CuPy cannot be imported ({(lines or [type(error).__name__])[-1]}); {INSTALL}."
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else _NO_GPU
    except RuntimeError as error:
        has_none = getattr(error, "status", None) == _NO_DEVICE
        return _NO_GPU if has_none else f"CUDA did not start: {error}."


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def details() -> Mapping[str, Any]:
    if why_not_starting():
        return {}
    import cupy

    runtime = cupy.cuda.runtime
    properties = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return {
        "version": f"CuPy {cupy.__version__}, driver for CUDA {_dotted(driver_version())}",
        "devices": [card["name"].decode() for card in properties],
    }
