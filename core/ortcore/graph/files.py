"""Files that a model refers to, which must stay within its folder."""

import mmap
import posixpath
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np

from ortcore.errors import InvalidGraph, NoSuchFile
from ortcore.graph.nodes import Array

# A mapping holds a file descriptor, and some models keep each tensor in a file of its own.
_MAX_MAPPED_FILES = 128
_MIN_MAPPED_BYTES = 2**20

LFS_POINTER = b"version https://git-lfs"


def confined_path(folder: Path, location: str) -> Path:
    """The file at `location`, which may leave `folder` only as a model hub's cache does."""
    forms = PurePosixPath(location), PureWindowsPath(location)
    if not location or "\0" in location or any(form.anchor for form in forms):
        raise InvalidGraph(f"External data location {location!r} is not a relative path.")
    folder = folder.resolve()
    try:
        path = (folder / location).resolve()
        inside = path.is_relative_to(folder) or (
            not any(".." in form.parts for form in forms) and _is_hub_blob(folder, path)
        )
        exists = inside and path.is_file()
    except (OSError, RuntimeError) as error:
        raise NoSuchFile(f"External data file {location!r} cannot be opened: {error}") from None
    if not inside:
        raise InvalidGraph(f"External data location {location!r} is outside the model's folder.")
    if not exists:
        raise NoSuchFile(f"External data file {location!r} is missing from {folder}.")
    return path


def _is_hub_blob(folder: Path, path: Path) -> bool:
    """A hub keeps REPOSITORY/snapshots/REVISION/NAME as a link to REPOSITORY/blobs/HASH."""
    return any(
        parent.name == "snapshots" and path.parent == parent.parent / "blobs"
        for parent in folder.parents
    )


def release_pages(arrays: Iterable[Array]) -> None:
    """Give back the pages of the read-only mapped files that these lie in, until next read."""
    for mapping in set(filter(None, map(_mapping, arrays))):
        if hasattr(mapping, "madvise") and memoryview(mapping).readonly:
            mapping.madvise(mmap.MADV_DONTNEED)


def _mapping(owner: object) -> mmap.mmap | None:
    while isinstance(owner, np.ndarray):
        owner = owner.base
    owner = owner.obj if isinstance(owner, memoryview) else owner
    return owner if isinstance(owner, mmap.mmap) else None


class ExternalFiles:
    """The bytes of a model's external data. Each file is opened once."""

    def __init__(self, folder: Path | None, in_memory: Mapping[str, bytes] | None = None) -> None:
        self._folder = folder
        self._in_memory = {posixpath.normpath(k): v for k, v in (in_memory or {}).items()}
        self._contents: dict[str, Array] = {}
        self._by_path: dict[Path, Array] = {}
        self._mapped = 0

    def contents(self, location: str) -> Array:
        if (given := self._in_memory.get(posixpath.normpath(location))) is not None:
            return np.frombuffer(given, np.uint8)
        if location not in self._contents:
            if self._folder is None:
                raise InvalidGraph(
                    f"The model keeps data in {location!r}, but was not loaded from a path. Pass "
                    "its path, or set the session config entry "
                    "'session.model_external_initializers_file_folder_path'."
                )
            path = confined_path(self._folder, location)
            if path not in self._by_path:
                self._by_path[path] = self._open(path, location)
            self._contents[location] = self._by_path[path]
        return self._contents[location]

    def _open(self, path: Path, location: str) -> Array:
        try:
            with path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise InvalidGraph(
                        f"External data file {location!r} is a Git LFS pointer: run `git lfs pull`."
                    )
                if path.stat().st_size < _MIN_MAPPED_BYTES or self._mapped >= _MAX_MAPPED_FILES:
                    file.seek(0)
                    return np.frombuffer(file.read(), np.uint8)
                self._mapped += 1
                return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            raise NoSuchFile(f"External data file {location!r} cannot be read: {error}") from None
