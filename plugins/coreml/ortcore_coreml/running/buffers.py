"""The arrays that Core ML reads a prediction's inputs from.

coremltools wraps an array without copying it, and needs it to be writable. Core ML releases the
wrapper about a second after the prediction, on a thread of its own and without the GIL. If that
frees the array, the interpreter's heap is corrupted. So inputs are copied into buffers that are
reused, and a buffer is freed only once Core ML has released it.
"""

import ctypes
import sys
import threading

import numpy as np

from ortcore.plugin import Array

# Every buffer that may be in use. The first is never fed: its reference count is that of a buffer
# that only this list holds.
_buffers: list[Array] = [np.empty(0)]
_lock = threading.RLock()
# Core ML's thread may outlive the interpreter, so the list must not be freed at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_buffers))


def _free_released() -> None:
    with _lock:
        buffers = _buffers.copy()  # The garbage collector may close a model meanwhile.
        counts = list(map(sys.getrefcount, buffers))
        _buffers[1:] = [buffer for buffer, count in zip(buffers, counts) if count > counts[0]]


class InputBuffers:
    """One model's buffers, by input name. Predictions must take turns with them."""

    def __init__(self) -> None:
        self._latest: dict[str, Array] = {}

    def filled(self, name: str, array: Array, dtype: str) -> Array:
        buffer = self._latest.get(name)
        if buffer is None or buffer.shape != array.shape:
            buffer = self._latest[name] = np.empty(array.shape, dtype)
            with _lock:
                _free_released()
                _buffers.append(buffer)
        np.copyto(buffer, array, casting="unsafe")
        return buffer

    def close(self) -> None:
        self._latest.clear()
        _free_released()
