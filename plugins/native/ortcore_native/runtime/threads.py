"""The process's one pool of worker threads. `kernels/pool.py` is what they run."""

import contextlib
import ctypes
import math
import os
import threading
from pathlib import Path

from ortcore_native.runtime.layout import Pool, Thread
from ortcore_native.runtime.loader import python_function
from ortcore_native.runtime.memory import aligned_zeros

MAX_THREADS = 256

_POINTER = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_POINTER)(python_function("PyThread_allocate_lock"))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(
    python_function("PyThread_acquire_lock")
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _POINTER, _POINTER)(
    python_function("PyThread_start_new_thread")
)


def usable_cores() -> int:
    """The cores that the process's affinity and its container's quota allow."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *_quotas())


def _quotas(root: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """In whole cores, of Linux's control groups in both versions. Other systems have none."""
    folders = [root, root / "cpu"]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own = Path(controllers, group.lstrip("/"))
            folders += [root / folder for folder in (own, *own.parents)]
    found = []
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # "max" and -1 stand for no limit.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                found += [math.ceil(quota / period)] if quota > 0 else []
    return found


def _held_lock() -> int:
    _acquire(lock := _new_lock(), 0)
    return lock


class ThreadPool:
    """Its workers know nothing of Python, so they never hold the GIL or delay the exit."""

    def __init__(self) -> None:
        self._fields = aligned_zeros(Pool.RECORDS + MAX_THREADS * Thread.SIZE)
        # Workers read it until the process ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._fields))
        self.address = self._fields.ctypes.data
        self._worker = 0
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._fields[:] = 0
        self._fields[Pool.ACQUIRE_LOCK] = python_function("PyThread_acquire_lock_timed")
        self._fields[Pool.RELEASE_LOCK] = python_function("PyThread_release_lock")
        self._fields[Pool.HELD_LOCK] = _held_lock()

    def _after_fork(self) -> None:
        threads = int(self._fields[Pool.WORKERS]) + 1
        self._reset()
        self.grow(threads, self._worker)

    def grow(self, threads: int, worker: int) -> None:
        """Have enough workers for a call on `threads` threads. They run the code at `worker`."""
        with self._lock:
            self._worker = worker
            for number in range(self._fields[Pool.WORKERS] + 1, threads):
                record = self._fields[Pool.RECORDS + number * Thread.SIZE :]
                record[Thread.LOCK], record[Thread.NUMBER] = _held_lock(), number
                record[Thread.POOL] = self.address
                if _start_thread(worker, record.ctypes.data) == -1:
                    return  # Calls run on the threads that there are.
                self._fields[Pool.WORKERS] = number


pool = ThreadPool()
