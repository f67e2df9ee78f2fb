"""Compiling in the background, within a session's budget of memory."""

import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


@functools.cache
def _worker(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One thread for all sessions, so that compiling takes at most one core from the calls."""
    return concurrent.futures.ThreadPoolExecutor(1, "ortcore-openvino")


class Job(Generic[_Result]):
    """At most one piece of work at a time."""

    def __init__(self) -> None:
        self._future: concurrent.futures.Future[_Result] | None = None

    def start(self, work: Callable[[], _Result]) -> bool:
        if self._future and not self._future.done():
            return False
        try:
            self._future = _worker(os.getpid()).submit(work)
        except RuntimeError:  # The interpreter is shutting down.
            return False
        return True

    def wait(self) -> _Result | None:
        return self._future.result() if self._future and not self._future.cancelled() else None

    def cancel(self) -> None:
        if self._future:
            self._future.cancel()


class Budget:
    """The bytes that one session may spend on models for fixed shapes."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        self._lock = threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._left
            self._left -= size if fits else 0
            return fits

    def give(self, size: int) -> None:
        with self._lock:
            self._left += size
