"""What all sessions on one GPU share: a stream, and the compiled kernels."""

import functools
import os
import threading
from pathlib import Path
from typing import Any

from ortcore.plugin import BlobCache, InvalidArgument, cache_key
from ortcore_cuda.kernels import Source
from ortcore_cuda.native import nvrtc

_MAX_CACHE_BYTES = 256 * 2**20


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
        self.cupy = cupy
        self.name: str = properties["name"].decode()
        self.capability: int = properties["major"] * 10 + properties["minor"]
        with cupy.cuda.Device(device_id):
            # A blocking stream is ordered with the default one, where CuPy and PyTorch work.
            self.stream = cupy.cuda.Stream(non_blocking=False)
        self._functions: dict[Source, Any] = {}
        self._lock = threading.Lock()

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
        key = cache_key(source.text, self.compiler.options(source), self.compiler.version)
        if cache and (known := cache.get(key)) is not None:
            return bytes(known)
        binary = self.compiler.compile(source)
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
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        if not os.path.isabs(base):
            return None
        folder = str(Path(base, "ortcore", "cuda-kernels"))
    return BlobCache(folder, _MAX_CACHE_BYTES)
