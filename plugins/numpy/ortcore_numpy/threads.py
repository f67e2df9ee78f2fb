"""Limiting the threads of NumPy's BLAS, whose one pool serves the whole process."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any


@functools.cache
def _libraries() -> list[Any]:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


class BlasThreads:
    """While calls overlap the lowest limit holds, and the last to end restores the program's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limits: list[int] = []
        self._original: list[int] = []

    @contextlib.contextmanager
    def limited_to(self, limit: int) -> Iterator[None]:
        with self._lock:
            if not self._limits:
                self._original = [library.get_num_threads() for library in _libraries()]
            self._limits.append(limit)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                self._limits.remove(limit)
                self._apply()

    def _apply(self) -> None:
        for library, original in zip(_libraries(), self._original):
            library.set_num_threads(min(self._limits, default=original))

    def after_fork(self) -> None:
        """The calls that held the lock or a limit do not exist in the child."""
        self._lock = threading.Lock()
        if self._limits:
            self._limits.clear()
            self._apply()


blas_threads = BlasThreads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=blas_threads.after_fork)
