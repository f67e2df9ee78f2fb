"""A digest of the installed code that could have shaped a plan, for the session cache's keys.

Reading every package's metadata and hashing the plugins takes longer than opening a cached session,
so the digest is remembered for as long as no file's size or time has changed.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator

from ortcore.contract.cache import BlobCache, cache_key, code_digest, package_files
from ortcore.contract.hooks import ENTRY_POINT_GROUP
from ortcore.graph.digests import is_settled

_digest = ""


def installation_digest(cache: BlobCache) -> str:
    """The same throughout a process, whose code does not change with its files."""
    global _digest
    _digest = _digest or _remembered(cache)
    return _digest


def _remembered(cache: BlobCache) -> str:
    key = cache_key("installation", sys.version, sorted(_distributions()))
    if cache.is_private and (stored := cache.get(key)) is not None:
        packages, stamp, digest = json.loads(bytes(stored))
        if stamp == _stamp(packages):
            return digest

    import importlib.metadata

    entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    packages = sorted({entry.module.partition(".")[0] for entry in entries})
    libraries = [importlib.metadata.version(name) for name in ("numpy", "onnx")]
    stamp = _stamp(packages)
    digest = cache_key(sys.version, libraries, code_digest(*packages))
    if stamp:
        cache.put(key, json.dumps([packages, stamp, digest]).encode())
    return digest


def _distributions() -> Iterator[tuple[str, int]]:
    for folder in sys.path:
        with contextlib.suppress(OSError), os.scandir(folder or os.curdir) as entries:
            for entry in entries:
                if entry.name.endswith((".dist-info", ".egg-info")):
                    yield entry.path, entry.stat().st_mtime_ns


def _stamp(packages: list[str]) -> str | None:
    """None if a file could still change without its times showing it."""
    files = {path: os.stat(path) for path in package_files(*packages)}
    if not all(map(is_settled, files.values())):
        return None
    return cache_key([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files.items()])
