"""What can be said without starting a driver, which is slow and does not survive a fork."""

import ctypes
import glob
import importlib.util
import sys

DRIVER_CURE = (
    "Install your GPU's driver; on Linux, its Vulkan driver and the Vulkan loader, such as "
    "Debian's mesa-vulkan-drivers and libvulkan1."
)
# Mesa's and AMD's drivers, NVIDIA's, WSL's, and Arm's.
_DEVICE_FILES = ("/dev/dri/renderD*", "/dev/nvidia[0-9]*", "/dev/dxg", "/dev/mali*")


def why_unavailable() -> str | None:
    if importlib.util.find_spec("wgpu") is None:
        return "wgpu is not installed; install ortcore's `webgpu` extra."
    if sys.platform == "linux":
        try:
            ctypes.CDLL("libvulkan.so.1")
        except OSError:
            return f"this machine has no Vulkan loader. {DRIVER_CURE}"
    return None


def why_no_gpu() -> str | None:
    """Only Linux shows this without a driver being started."""
    if sys.platform == "linux" and not any(map(glob.glob, _DEVICE_FILES)):
        return "this machine has no GPU, so at best a software adapter would run it"
    return None
