"""From a path, bytes or a ModelProto to a parsed model and its inline weights."""

import contextlib
import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from ortcore.cache import BlobCache
from ortcore.errors import InvalidProtobuf, NoSuchFile
from ortcore.graph.files import LFS_POINTER
from ortcore.graph.inline import Read, read_weights
from ortcore.graph.limits import MAX_NESTING
from ortcore.graph.nodes import Array
from ortcore.graph.wire import Extent, split_weights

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

        def copy(extent: Extent, target: Array) -> None:
            target.data[:] = view[extent.offset : extent.offset + extent.length]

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


def _parse_file(subject: str, file: BinaryIO, cache: BlobCache | None) -> Parsed:
    # Inline weights are read, not left mapped: programs replace and delete their model files.
    def read(extent: Extent, target: Array) -> None:
        file.seek(extent.offset)
        if file.readinto(target.data) != extent.length:  # type: ignore[attr-defined]
            raise InvalidProtobuf(f"{subject} changed while it was being read.")

    with contextlib.ExitStack() as stack:
        try:
            data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (ValueError, OSError):  # An empty file, or a pipe.
            whole = file.read()
            return parse(whole) if whole else _parse(subject, whole, read, None)
        return _parse(subject, data, read, cache)


def _parse(subject: str, data: Any, read: Read, cache: BlobCache | None) -> Parsed:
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
    return model, read_weights(extents, read, cache)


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
