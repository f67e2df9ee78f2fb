"""Files and folders, on this machine or in a store that `pyarrow.fs` knows."""

import contextlib
import os
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from ortcore.errors import InvalidArgument

PathLike: TypeAlias = "str | os.PathLike[str]"

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
# People type spaces and accents as they are. These characters keep their meaning in a URI.
_URI_SYNTAX = "%/:@?&=+"


class Stamp(NamedTuple):
    """What changes when a file does."""

    size: int
    modified: int


@dataclass(frozen=True)
class Location:
    filesystem: fs.FileSystem = field(compare=False)
    # Absolute, with forward slashes.
    path: str
    # Such as "s3://". Empty for this machine's own file system.
    scheme: str = ""

    @classmethod
    def parse(cls, given: PathLike) -> "Location":
        text = os.fsdecode(given)
        if not (scheme := _SCHEME.match(text)):
            path = os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
            return cls(fs.LocalFileSystem(), path)
        uri = quote(text, _URI_SYNTAX)
        try:
            filesystem, path = fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError, ImportError) as error:
            # The URI may hold a secret key.
            reason = re.sub(r"//.*@", "//", str(error).replace(uri, "..."))
            raise InvalidArgument(f"A {scheme[0]} URI cannot be opened: {reason}") from None
        is_local = isinstance(filesystem, fs.LocalFileSystem)
        return cls(filesystem, path.rstrip("/"), "" if is_local else scheme[0])

    def __str__(self) -> str:
        """Without the URI's keys and options."""
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> "Location":
        return replace(self, path=path)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return not self.scheme

    def resolved(self) -> str:
        """One name for all the links to a file."""
        return os.path.realpath(self.path).replace(os.sep, "/") if self.is_local else str(self)

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def entries(self, *, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return self.filesystem.get_file_info(selector)

    def stamp(self, info: fs.FileInfo) -> Stamp:
        """A store may give milliseconds in a listing, and only seconds for a single file."""
        return Stamp(info.size, (info.mtime_ns or 0) // (1 if self.is_local else 10**9))

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write(self, data: "bytes | pa.Buffer") -> None:
        """Returns once the data would survive a power cut."""
        if self.is_local:
            with open(self.path, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        else:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)

    def move(self, target: "Location") -> None:
        """The target appears whole or not at all. A store with no rename copies on its side."""
        self.filesystem.move(self.path, target.path)

    def make_folder(self) -> None:
        self.filesystem.create_dir(self.path)

    def delete(self) -> None:
        """A file, or a folder with all that is in it."""
        with contextlib.suppress(FileNotFoundError):
            if self.info().type == fs.FileType.Directory:
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)
