"""The digest of a file's contents, remembered so that a large model is not read at every start."""

import os
import time
from pathlib import Path

import xxhash

from ortcore.contract.cache import BlobCache, cache_key

# Some file systems keep times this coarsely, so a younger file could change unseen.
_OLD_NANOSECONDS = 3 * 10**9
_CHUNK_BYTES = 2**20


def is_settled(status: os.stat_result) -> bool:
    """Whether a later change must show in the file's times. On Windows, a copy can keep both."""
    age = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)
    return os.name == "posix" and age > _OLD_NANOSECONDS


def file_digest(path: Path, cache: BlobCache) -> str:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        can_remember = is_settled(status)
        times = status.st_mtime_ns, status.st_ctime_ns
        key = cache_key(
            "digest", path.resolve(), status.st_dev, status.st_ino, status.st_size, times
        )
        if (known := cache.get(key)) is not None:
            return bytes(known).decode()
        state, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
        while count := file.readinto(chunk):
            state.update(chunk[:count])
    if can_remember:
        cache.put(key, state.hexdigest().encode())
    return state.hexdigest()
