"""A size-bounded folder of checksummed blobs that several processes may share."""

import contextlib
import functools
import importlib.util
import json
import mmap
import os
import stat
import struct
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import platformdirs
import xxhash

from ortcore.contract.errors import warn
from ortcore.contract.types import Array

# The session config entry that names a cache folder, as the provider option `cache_dir` does.
CACHE_ENTRY = "session.cache_dir"
CACHE_VARIABLE = "ORTCORE_CACHE_DIR"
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
def code_digest(*packages: str) -> str:
    """A digest of these packages' files and of the core's, for a cache's keys.

    With it, a cache never serves what another version of the code built.
    """
    import importlib.metadata

    state = xxhash.xxh3_128(importlib.metadata.version("ortcore").encode())
    for path in package_files(*packages):
        state.update(os.path.basename(path).encode())
        with open(path, "rb", buffering=0) as file:
            state.update(xxhash.xxh3_128_digest(file.read()))
    return state.hexdigest()


def package_files(*packages: str) -> Iterator[str]:
    """The paths of the core's files and of these packages', in a fixed order."""
    for spec in filter(None, map(importlib.util.find_spec, ("ortcore", *packages))):
        folders = spec.submodule_search_locations or ()
        paths = [] if folders else [str(spec.origin)]
        for parent, children, names in (entry for top in folders for entry in os.walk(top)):
            children[:] = sorted(set(children) - {"__pycache__"})
            paths += [os.path.join(parent, name) for name in sorted(names)]
        yield from filter(os.path.isfile, paths)


def release_pages(arrays: Iterable[Array | bytes | memoryview]) -> None:
    """Give back the pages of the read-only mapped files that these lie in, until next read."""
    for mapping in set(filter(None, map(_mapping, arrays))):
        if hasattr(mapping, "madvise") and memoryview(mapping).readonly:
            mapping.madvise(mmap.MADV_DONTNEED)


def _mapping(owner: object) -> mmap.mmap | None:
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner if isinstance(owner, mmap.mmap) else None


class BlobCache:
    """Writes are atomic, damage is a miss, and the least recently used blobs go first."""

    # The user named its folder.
    is_chosen = True
    # Before the umask. Files follow that, so that a folder can be shared.
    _folder_mode, _file_mode = 0o755, 0o666

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        self.max_bytes = max_bytes

    def _path(self, key: str) -> Path:
        return self.folder / (cache_key(key) + _SUFFIX)

    @property
    def is_private(self) -> bool:
        """Whether no other user can write to it. Load no code from it otherwise."""
        try:
            status = self.folder.stat()
        except OSError:
            return False
        if not hasattr(os, "getuid"):  # Windows has access lists, which are the user's to set.
            return True
        is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return status.st_uid in (0, os.getuid()) and not is_shared

    def get(self, key: str) -> memoryview | None:
        """The blob as a read-only mapping, or None if it is absent or damaged."""
        checked = self.get_unchecked(key)
        return checked() if checked else None

    def get_unchecked(self, key: str) -> Callable[[], memoryview | None] | None:
        """As `get`, in two steps: this maps the blob, and its result checks it when called."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)

        def checked() -> memoryview | None:
            blob, checksum = memoryview(mapping)[: -_TRAILER.size], xxhash.xxh3_128(key.encode())
            for at in range(0, len(blob), _WINDOW_BYTES):
                checksum.update(blob[at : at + _WINDOW_BYTES])
                if hasattr(mapping, "madvise"):  # Pages that are never used again take no memory.
                    mapping.madvise(mmap.MADV_DONTNEED, at, _WINDOW_BYTES)
            if mapping[len(blob) :] == _TRAILER.pack(checksum.digest(), FORMAT_VERSION, _MAGIC):
                return blob
            with contextlib.suppress(OSError):
                path.unlink()
            return None

        return checked

    def put(self, key: str, *pieces: bytes | memoryview) -> None:
        """Store the pieces as one blob. A cache that cannot be written only warns."""
        if sum(map(len, pieces)) + _TRAILER.size > self.max_bytes:
            return
        checksum = xxhash.xxh3_128(key.encode())
        try:
            self._make_folder()
            partial = self.folder / (os.urandom(16).hex() + _PARTIAL)
            try:
                opener = functools.partial(os.open, mode=self._file_mode)
                with open(partial, "xb", opener=opener) as file:
                    for piece in pieces:
                        checksum.update(piece)
                        file.write(piece)
                        release_pages([piece])
                    file.write(_TRAILER.pack(checksum.digest(), FORMAT_VERSION, _MAGIC))
                os.replace(partial, self._path(key))
            finally:
                partial.unlink(missing_ok=True)
            self.evict(self.max_bytes)
        except OSError as error:
            self._report(error)

    def temporary_file(self) -> IO[bytes]:
        """A file on the cache's disk, which goes when it is closed and unmapped."""
        self._make_folder()
        return tempfile.TemporaryFile(dir=self.folder)

    def _make_folder(self) -> None:
        self.folder.mkdir(self._folder_mode, parents=True, exist_ok=True)

    def _report(self, error: OSError) -> None:
        warn(f"Could not write to the cache in {self.folder}: {error}")

    def entries(self) -> list[tuple[int, int, str]]:
        """Each blob's time of use, size and path, the latest first. Clears up abandoned writes."""
        blobs = []
        for entry in list(os.scandir(self.folder)) if self.folder.is_dir() else ():
            # Another process may remove a file first.
            with contextlib.suppress(OSError):
                status = entry.stat()
                is_old = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
                if entry.name.endswith(_SUFFIX):
                    blobs.append((status.st_mtime_ns, status.st_size, entry.path))
                elif entry.name.endswith(_PARTIAL) and is_old:
                    os.unlink(entry)
        return sorted(blobs, reverse=True)

    def evict(self, max_bytes: int) -> None:
        total = 0
        for _, size, path in self.entries():
            total += size
            if total > max_bytes:
                with contextlib.suppress(OSError):  # Windows will not remove a mapped file.
                    os.unlink(path)


class _DefaultCache(BlobCache):
    """The user did not ask for it, so it is private, and fails in silence."""

    is_chosen = False
    # The folder may have been there already, and readable by all.
    _folder_mode, _file_mode = 0o700, 0o600

    def _make_folder(self) -> None:
        super()._make_folder()
        if not self.is_private:
            raise PermissionError

    def _report(self, error: OSError) -> None:
        pass


def default_cache() -> BlobCache | None:
    folder = os.environ.get(CACHE_VARIABLE, platformdirs.user_cache_dir("ortcore"))
    return _DefaultCache(folder) if folder else None
