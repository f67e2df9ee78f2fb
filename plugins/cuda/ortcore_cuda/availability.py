"""Whether this machine can run CUDA, and if not, why, in plain words."""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any

from ortcore_cuda.native import driver
from ortcore_cuda.native.library import INSTALL

# The version of the driver that each major version of CUDA came with.
_FIRST_DRIVERS = {12: 525, 13: 580}
_NO_DEVICE = 100
_NO_GPU = "the NVIDIA driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."


def _needed_cuda() -> int:
    """The major version of CUDA that CuPy's wheel needs. Any other build is taken to need 12."""
    return 13 if any(importlib.metadata.distributions(name="cupy-cuda13x")) else 12


def why_unavailable() -> str | None:
    """A reason found without starting CUDA, which would leave it unusable in a forked child."""
    if "cupy" not in sys.modules and importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed; {INSTALL}."
    version, needed = driver.version(), _needed_cuda()
    cure = f"version {_FIRST_DRIVERS[needed]} or later"
    if not version:
        return f"this machine has no NVIDIA driver. With a GPU, install {cure}."
    if version // 1000 < needed:
        other = ", or the `cuda12` extra in place of `cuda`" if version // 1000 == 12 else ""
        return (
            f"the NVIDIA driver supports CUDA {_dotted(version)}, which is too old. "
            f"Install {cure} of the driver{other}."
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
        "version": f"CuPy {cupy.__version__}, driver for CUDA {_dotted(driver.version())}",
        "devices": [card["name"].decode() for card in properties],
    }
