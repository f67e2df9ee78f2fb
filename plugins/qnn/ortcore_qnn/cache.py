"""The file of `qnn_context_cache_path`: the compiled partitions of one model, with a checksum."""

import json
import struct
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path

import xxhash

from ortcore.plugin import Compiled, warn

FORMAT_VERSION = 1

_MAGIC = b"ortc-qnn"
# The magic, the version, a checksum of all that follows, and the length of the JSON index.
_HEADER = struct.Struct("<8sI16sQ")
# Each new shape adds a partition. Past either bound the oldest go.
_MAX_ENTRIES, _MAX_BYTES = 256, 2**30


class _Unusable(Exception):
    """Why a cache file must not be used."""


class ContextCache:
    """`origin` has all that the entries depend on, each under the name that a warning gives it."""

    def __init__(self, path: Path, origin: Mapping[str, str]) -> None:
        self.path = path
        self._origin = dict(origin)
        self._lock = threading.Lock()
        self._complained = False

    def get(self, key: str) -> Compiled | None:
        with self._lock:
            return self._entries().get(key)

    def put(self, key: str, compiled: Compiled) -> None:
        """The file is read again, since other processes may have added to it."""
        with self._lock:
            entries = self._entries()
            entries.pop(key, None)
            size = len(compiled.data) + sum(len(entry.data) for entry in entries.values())
            while entries and (len(entries) >= _MAX_ENTRIES or size > _MAX_BYTES):
                size -= len(entries.pop(next(iter(entries))).data)
            try:
                self._write(entries | {key: compiled})
            except OSError as error:
                warn(f"The QNN context cache {self.path} cannot be written: {error}")

    def complain(self, reason: str) -> None:
        if not self._complained:
            warn(f"The QNN context cache {self.path} is being rebuilt: {reason}.")
        self._complained = True

    def _entries(self) -> dict[str, Compiled]:
        try:
            return self._parse(memoryview(self.path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.complain(f"it cannot be read ({error.strerror})")
        except _Unusable as error:
            self.complain(str(error))
        return {}

    def _parse(self, data: memoryview) -> dict[str, Compiled]:
        if data[: len(_MAGIC)] != _MAGIC:
            kept = f", so it is kept as {self._backup().name}" if data else ""
            raise _Unusable(f"it is damaged or is not a cache of ortcore's{kept}")
        if len(data) < _HEADER.size:
            raise _Unusable("it is damaged: it is cut short")
        _, version, checksum, length = _HEADER.unpack_from(data)
        body = data[_HEADER.size :]
        if version != FORMAT_VERSION:
            raise _Unusable(f"it has format version {version}, not {FORMAT_VERSION}")
        if checksum != xxhash.xxh3_128(body, seed=length).digest():
            raise _Unusable("it is damaged: it fails its checksum")
        index = json.loads(bytes(body[:length]))
        for name, value in self._origin.items():
            if (found := index["origin"].get(name)) != value:
                raise _Unusable(f"it was made for another {name} ({found}, not {value})")
        entries, start = {}, length
        for key, size, attributes in index["entries"]:
            entries[key] = Compiled(bytes(body[start : start + size]), attributes)
            start += size
        return entries

    def _write(self, entries: Mapping[str, Compiled]) -> None:
        listed = [(key, len(entry.data), dict(entry.attributes)) for key, entry in entries.items()]
        index = json.dumps({"origin": self._origin, "entries": listed}).encode()
        chunks = [index, *(entry.data for entry in entries.values())]
        checksum = xxhash.xxh3_128(seed=len(index))
        for chunk in chunks:
            checksum.update(chunk)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("xb") as file:
                file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, checksum.digest(), len(index)))
                file.writelines(chunks)
            if self._is_foreign():
                self.path.replace(self._backup())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def _is_foreign(self) -> bool:
        """Whether the path has a file that may be the user's own."""
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return file.read(len(_MAGIC)) not in (_MAGIC, b"")

    def _backup(self) -> Path:
        return self.path.with_name(f"{self.path.name}.replaced")
