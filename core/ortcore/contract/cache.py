"""A size-bounded folder of checksummed blobs that several processes may share."""

import contextlib
import functools
import importlib.metadata
import json
import mmap
import os
import struct
import sys
import time
import uuid
from pathlib import Path

import xxhash

from ortcore.contract.errors import warn

# The session config entry that names a cache folder, as the provider option `cache_dir` does.
CACHE_ENTRY = "session.cache_dir"
FORMAT_VERSION = 1
DEFAULT_MAX_BYTES = 4 * 2**30

_MAGIC = b"ortcblob"
# The trailer follows the payload, so that the payload starts on a page boundary when mapped.
_TRAILER = struct.Struct("<16sI8s")
_SUFFIX, _PARTIAL = ".ortcore-blob", ".ortcore-partial"
_ABANDONED_AFTER_SECONDS = 3600
_WINDOW_BYTES = 2**23


def cache_key(*parts: object) -> str:
    """A file-safe key for JSON-like `parts`: put in all that the blob depends on."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


@functools.cache
def code_digest(package: str) -> str:
    """A digest of an imported package's files and of the core's, for a cache's keys.

    With it, a cache never serves what another version of the code built.
    """
    state = xxhash.xxh3_128(importlib.metadata.version("ortcore").encode())
    for name in ("ortcore", package):
        for folder in map(Path, sys.modules[name].__path__):
            for path in sorted(folder.rglob("*")):
                inner = path.relative_to(folder)
                if "__pycache__" not in inner.parts and path.is_file():
                    state.update(inner.as_posix().encode())
                    state.update(xxhash.xxh3_128_digest(path.read_bytes()))
    return state.hexdigest()


class BlobCache:
    """Writes are atomic, damage is a miss, and the least recently used blobs go first."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        self.max_bytes = max_bytes

    def _path(self, key: str) -> Path:
        return self.folder / (cache_key(key) + _SUFFIX)

    def get(self, key: str) -> memoryview | None:
        """The blob as a read-only mapping, or None if it is absent or damaged."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                fd = file.fileno()
                size = os.fstat(fd).st_size - _TRAILER.size
                checksum = xxhash.xxh3_128(key.encode())
                # Checking through short-lived mappings keeps unused pages out of memory.
                for at in range(0, size, _WINDOW_BYTES):
                    length = min(_WINDOW_BYTES, size - at)
                    with mmap.mmap(fd, length, access=mmap.ACCESS_READ, offset=at) as part:
                        checksum.update(part)
                file.seek(size)
                if file.read() != _TRAILER.pack(checksum.digest(), FORMAT_VERSION, _MAGIC):
                    return None
                blob = memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ))[:size]
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return blob

    def put(self, key: str, blob: bytes | memoryview) -> None:
        """Store the blob. A cache that cannot be written only warns."""
        if len(blob) + _TRAILER.size > self.max_bytes:
            return
        checksum = xxhash.xxh3_128(key.encode())
        checksum.update(blob)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # Not from `tempfile`, whose files ignore the umask and so shut out other users.
            partial = self.folder / (uuid.uuid4().hex + _PARTIAL)
            try:
                with partial.open("xb") as file:
                    file.write(blob)
                    file.write(_TRAILER.pack(checksum.digest(), FORMAT_VERSION, _MAGIC))
                os.replace(partial, self._path(key))
            finally:
                partial.unlink(missing_ok=True)
            self._evict()
        except OSError as error:
            warn(f"Could not write to the cache in {self.folder}: {error}")

    def _evict(self) -> None:
        blobs = []
        for path in self.folder.iterdir():
            # Another process may remove a file first, and Windows will not remove a mapped one.
            with contextlib.suppress(OSError):
                status = path.stat()
                if path.suffix == _SUFFIX:
                    blobs.append((status.st_mtime_ns, status.st_size, path))
                elif path.suffix == _PARTIAL:  # noqa: SIM102
                    if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                        path.unlink()
        total = 0
        for _, size, path in sorted(blobs, reverse=True):
            total += size
            if total > self.max_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()
