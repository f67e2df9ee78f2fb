"""From a path, bytes or a ModelProto to a parsed model and its inline weights."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from ortcore.contract.cache import BlobCache
from ortcore.contract.errors import InvalidProtobuf, NoSuchFile
from ortcore.contract.types import Array
from ortcore.graph.files import LFS_POINTER, stamp
from ortcore.graph.limits import MAX_NESTING
from ortcore.graph.storage import Piece, read_weights
from ortcore.graph.wire import split_weights

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"
# The model, and the raw data that was left out of it, by initializer position.
Parsed: TypeAlias = tuple[onnx.ModelProto, dict[int, Array]]


def parse(source: Source, cache: BlobCache | None = None) -> Parsed:
    """With a `cache`, large inline weights are mapped from a copy that is kept there."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise InvalidProtobuf("The model has no graph.")
        return source, {}
    if isinstance(source, bytes | bytearray | memoryview):
        view = memoryview(source).cast("B")

        def copy(offset: int, target: Array) -> None:
            target.data[:] = view[offset : offset + target.size]

        return _parse("The model given as bytes", view, copy, cache)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Unable to load from type '{type(source)}'")
    path = Path(source)
    if "\0" in str(path):
        raise NoSuchFile(f"Model file {str(path)[:200]!r} does not exist: its name has a NUL.")
    try:
        with path.open("rb") as file:
            return _parse_file(f"Model file {str(path)!r}", file, cache)
    except FileNotFoundError:
        raise NoSuchFile(f"Model file {str(path)!r} does not exist.") from None
    except OSError as error:
        reason = "it is a folder" if os.path.isdir(path) else error.strerror
        raise NoSuchFile(f"Model file {str(path)!r} cannot be read: {reason}.") from None


class _ModelFile:
    """A file that is indexed as bytes are. Truncating a mapped one would kill the process."""

    def __init__(self, subject: str, file: BinaryIO) -> None:
        self._subject = subject
        self._file = file
        self._stamp = stamp(file)

    def __len__(self) -> int:
        return self._stamp[0]

    def __getitem__(self, index: int | slice) -> int | bytes:
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self))
            self._file.seek(start)
            return self._file.read(stop - start)
        self._file.seek(index)
        return int.from_bytes(self._file.read(1))

    def read(self, offset: int, target: Array) -> None:
        self._file.seek(offset)
        self.check(self._file.readinto(target.data) == target.size)  # type: ignore[attr-defined]

    def check(self, complete: bool = True) -> None:
        if not complete or stamp(self._file) != self._stamp:
            raise InvalidProtobuf(f"{self._subject} changed while it was being read.")


def _parse_file(subject: str, file: BinaryIO, cache: BlobCache | None) -> Parsed:
    if not file.seekable():  # A pipe.
        return parse(file.read(), cache)
    data = _ModelFile(subject, file)
    try:
        return _parse(subject, data, data.read, cache)
    finally:
        data.check()


def _parse(
    subject: str, data: Any, read: Callable[[int, Array], None], cache: BlobCache | None
) -> Parsed:
    try:
        skeleton, extents = split_weights(data)
        model = onnx.ModelProto.FromString(skeleton)
        if not model.HasField("graph"):
            raise ValueError("it has no graph")
    except (ValueError, DecodeError) as error:
        reason = _what_it_is(bytes(data[:512])) or f"protobuf parsing failed: {error}"
        if isinstance(error, DecodeError):
            reason += f" (damaged, or graphs nest deeper than the limit of {MAX_NESTING})"
        raise InvalidProtobuf(f"{subject} is not a valid ONNX model: {reason}.") from None
    pieces = [Piece(read, *extent) for extent in extents.values()]
    return model, dict(zip(extents, read_weights(pieces, cache)))


def _what_it_is(head: bytes) -> str | None:
    """Name the things that people mistake for a model."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "it is empty"
    if head.startswith(LFS_POINTER):
        return "it is a Git LFS pointer; run `git lfs pull` to fetch the model"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        return "it is an HTML page; download the raw file instead"
    if head.startswith(b"PK\x03\x04"):
        return "it is a zip archive, such as a PyTorch checkpoint; unpack or export it"
    if head.startswith(b"\x1f\x8b"):
        return "it is a gzip archive; unpack it"
    if head[4:8] == b"ORTM":
        return "it is in ONNX Runtime's own .ort format; use the .onnx file it was made from"
    if text.startswith(b"{") or head[8:10] == b'{"':
        return "it is JSON or safetensors"
    return None
