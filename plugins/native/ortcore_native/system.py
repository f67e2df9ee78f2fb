"""The code that every program needs: the driver and the thread pool."""

from ortcore.plugin import BlobCache
from ortcore_native.compiler import Kernel, machine_code
from ortcore_native.kernels import driver, pool
from ortcore_native.runtime.loader import MachineCode
from ortcore_native.target import host


def system_code(cache: BlobCache | None) -> list[MachineCode]:
    """It is the host's own, since all sessions share it."""
    functions = driver.drive, pool.dispatch, pool.work
    return machine_code([(Kernel(function), host()) for function in functions], cache)
