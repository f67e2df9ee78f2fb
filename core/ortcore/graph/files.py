"""Files that a model refers to, which must stay within its folder."""

import contextlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

import numpy as np

from ortcore.contract.errors import InvalidGraph, NoSuchFile
from ortcore.contract.types import Array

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


def stamp(file: BinaryIO) -> tuple[int, int]:
    """What changes when a file is written or replaced."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class DataFile:
    """Opened for each read, since some models keep each of thousands of tensors in its own."""

    def __init__(self, path: Path, location: str) -> None:
        self._path = path
        self._subject = f"External data file {location!r}"
        self.stamp: tuple[int, int] | None = None
        with self._opened() as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise InvalidGraph(f"{self._subject} is a Git LFS pointer: run `git lfs pull`.")
            self.size = file.seek(0, os.SEEK_END)

    def read(self, offset: int, target: Array) -> None:
        with self._opened() as file:
            file.seek(offset)
            if file.readinto(target.data) != target.size:  # type: ignore[attr-defined]
                raise self._changed()

    def contents(self) -> bytes:
        with self._opened() as file:
            return file.read()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("rb") as file:
                self.stamp = self.stamp or stamp(file)
                yield file
                if stamp(file) != self.stamp:
                    raise self._changed()
        except OSError as error:
            raise NoSuchFile(f"{self._subject} cannot be read: {error}") from None

    def _changed(self) -> Exception:
        return InvalidGraph(f"{self._subject} changed while it was being read.")


class ExternalFiles:
    """A model's data files, by the locations that it gives."""

    def __init__(self, folder: Path | None, in_memory: Mapping[str, bytes] | None = None) -> None:
        self._folder = folder
        self._in_memory = {posixpath.normpath(k): v for k, v in (in_memory or {}).items()}
        self._by_location: dict[str, DataFile] = {}
        self._by_path: dict[Path, DataFile] = {}

    def stamps(self) -> dict[str, tuple[int, int]]:
        """Of each file that has been opened, by location."""
        return {at: file.stamp for at, file in self._by_location.items() if file.stamp}

    def in_memory(self, location: str) -> Array | None:
        """The contents that the caller gave in place of the file."""
        given = self._in_memory.get(posixpath.normpath(location))
        return None if given is None else np.frombuffer(given, np.uint8)

    def contents(self, location: str) -> bytes:
        given = self.in_memory(location)
        return self.file(location).contents() if given is None else given.tobytes()

    def file(self, location: str) -> DataFile:
        if location not in self._by_location:
            if self._folder is None:
                raise InvalidGraph(
                    f"The model keeps data in {location!r}, but was not loaded from a path. Pass "
                    "its path, or set the session config entry "
                    "'session.model_external_initializers_file_folder_path'."
                )
            path = confined_path(self._folder, location)
            if path not in self._by_path:
                self._by_path[path] = DataFile(path, location)
            self._by_location[location] = self._by_path[path]
        return self._by_location[location]
