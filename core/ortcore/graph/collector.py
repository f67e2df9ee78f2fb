"""Keeping Python's garbage collector out of graph building."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator


class _Pauses:
    """The collector is the process's: the first pause stops it, and the last to end restores it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._active: set[object] = set()
        self._was_enabled = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the collector for a block: building a graph makes many objects, little garbage."""
        pause = object()
        try:
            with self._lock:
                if not self._active:
                    self._was_enabled = gc.isenabled()
                self._active.add(pause)
                gc.disable()
            yield
        finally:
            with self._lock:
                if self._was_enabled and self._active == {pause}:
                    gc.enable()
                self._active.discard(pause)
                is_overdue = self._was_enabled and bool(self._active)
            # Pauses that overlap might never all end, and garbage would pile up.
            if is_overdue:
                gc.collect(1)

    def after_fork(self) -> None:
        """The threads that held the lock or a pause do not exist in the child."""
        self._lock = threading.RLock()
        if self._active and self._was_enabled:
            gc.enable()
        self._active.clear()


_pauses = _Pauses()
collector_paused = _pauses.paused
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pauses.after_fork)
