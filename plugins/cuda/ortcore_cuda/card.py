"""What all sessions on one GPU share: a stream, and the compiled kernels."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ortcore.plugin import BlobCache, EPFail, InvalidArgument, cache_key, code_digest
from ortcore_cuda.kernels import Source
from ortcore_cuda.native import driver, nvrtc

_MAX_CACHE_BYTES = 256 * 2**20
# NVRTC 12 knows older GPUs, but cuDNN has dropped them.
_MIN_CAPABILITY = 75


class Card:
    def __init__(self, device_id: int) -> None:
        import cupy

        runtime = cupy.cuda.runtime
        count = runtime.getDeviceCount()
        if not 0 <= device_id < count:
            raise InvalidArgument(
                f"device_id is {device_id}, but CUDA sees {count} GPU{'s' * (count != 1)}, "
                "numbered from 0."
            )
        properties = runtime.getDeviceProperties(device_id)
        self.cupy, self.id = cupy, device_id
        self.name: str = properties["name"].decode()
        self.capability: int = properties["major"] * 10 + properties["minor"]
        self.processors: int = properties["multiProcessorCount"]
        if self.capability < _MIN_CAPABILITY:
            raise EPFail(
                f"GPU {device_id} ({self.name}) has compute capability {self.capability / 10}, "
                f"and {_MIN_CAPABILITY / 10} or more is needed."
            )
        with self.current():
            # A blocking stream is ordered with the default one, where CuPy and PyTorch work.
            self.stream = cupy.cuda.Stream(non_blocking=False)
        self._functions: dict[Source, Any] = {}
        self._lock = threading.Lock()
        # Waiting for the whole GPU is an error while any of its streams captures a graph.
        self.capture_lock = threading.Lock()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's GPU, then go back to the previous one if that is in use.

        Selecting a GPU opens a CUDA context on it, and a new thread starts on GPU 0. So
        `cupy.cuda.Device`, which always goes back, would take memory there in every process.
        """
        runtime = self.cupy.cuda.runtime
        previous = runtime.getDevice()
        runtime.setDevice(self.id)
        try:
            yield
        finally:
            if previous != self.id and driver.has_context(previous):
                runtime.setDevice(previous)

    @functools.cached_property
    def compiler(self) -> nvrtc.Compiler:
        return nvrtc.Compiler(self.capability)

    def function(self, source: Source, cache: BlobCache | None) -> Any:
        """The kernel, compiled and loaded once. This GPU must be the current one."""
        with self._lock:
            if source not in self._functions:
                module = self.cupy.cuda.Module()
                module.load(self._binary(source, cache))
                self._functions[source] = module.get_function(source.name)
            return self._functions[source]

    def _binary(self, source: Source, cache: BlobCache | None) -> bytes:
        compiler = self.compiler
        key = cache_key(
            source.text, compiler.options(source), compiler.version, code_digest("ortcore_cuda")
        )
        if cache and (known := cache.get(key)) is not None:
            return bytes(known)
        binary = compiler.compile(source)
        if cache:
            cache.put(key, binary)
        return binary


_opening = threading.Lock()
_cards: dict[int, Card] = {}


def open_card(device_id: int) -> Card:
    with _opening:
        if device_id not in _cards:
            _cards[device_id] = Card(device_id)
        return _cards[device_id]


def kernel_cache(folder: str | None) -> BlobCache | None:
    """The cache in `folder`, else in the user's cache folder if there is a home directory."""
    if folder is None:
        base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        if not os.path.isabs(base):
            return None
        folder = str(Path(base, "ortcore", "cuda-kernels"))
    return BlobCache(folder, _MAX_CACHE_BYTES)
