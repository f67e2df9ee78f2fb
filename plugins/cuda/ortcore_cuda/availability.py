"""Whether this machine can run CUDA, and if not, why, in plain words."""

import ctypes
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

from ortcore_cuda.native.library import INSTALL

_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100
_NO_DRIVER = (
    "this machine has no NVIDIA driver. On one with an NVIDIA GPU, install version 580 or later."
)


def why_unavailable() -> str | None:
    if "cupy" not in sys.modules:
        if importlib.util.find_spec("cupy") is None:
            return f"CuPy is not installed; {INSTALL}."
        # Importing CuPy takes over a second, which every list of providers would pay.
        if not _has_driver():
            return _NO_DRIVER
    try:
        import cupy
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip(" =")]
        return (
            f"CuPy cannot be imported ({lines[-1] if lines else type(error).__name__}); {INSTALL}."
        )
    return _why_no_device(cupy.cuda.runtime)


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _why_no_device(runtime: Any) -> str | None:
    try:
        if runtime.getDeviceCount():
            return None
    except RuntimeError as error:
        status = getattr(error, "status", None)
        if status == _INSUFFICIENT_DRIVER:
            version = runtime.driverGetVersion()
            if not version:
                return _NO_DRIVER
            return (
                f"the NVIDIA driver supports CUDA {_version(version)}, which is too old for this "
                "CuPy. Install driver version 580 or later."
            )
        if status != _NO_DEVICE:
            return f"CUDA did not start: {error}."
    return "the NVIDIA driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def details() -> Mapping[str, Any]:
    if why_unavailable():
        return {}
    import cupy

    runtime = cupy.cuda.runtime
    properties = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return {
        "version": f"CuPy {cupy.__version__}, CUDA driver {_version(runtime.driverGetVersion())}",
        "devices": [card["name"].decode() for card in properties],
    }
