"""Text files, compressed or not: decoding them, and reading a row from each line."""

import io
import json
import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.inputs.source import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    Chunk,
    Contents,
    Mark,
    Request,
    Rows,
    Source,
)
from ortcore_cluster.jobs.storage import Location

CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
# In characters. A longer line is a bad row, and a file with a far longer one has no lines at all.
MAX_LINE = 2**26
_HOPELESS_LINES = 8

# Python's objects take several times the memory of the text that they were parsed from.
_BYTES_PER_CHARACTER = 4
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    # With its line end.
    text: str
    # Why it cannot be a row, or empty.
    fault: str


class _Bytes(io.BufferedIOBase):
    """A file's bytes after decompression. In a compressed one, seeking takes reading."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._codec = next(
            (c for end, c in CODECS.items() if file.name.lower().endswith(end)), None
        )
        self._stream: pa.NativeFile | None = None
        self._position = 0

    def _open(self) -> pa.NativeFile:
        raw = self._file.open()
        if self._position:
            raw.seek(min(self._position, raw.size()))
        buffered = pa.BufferedInputStream(raw, CHUNK_BYTES)
        return pa.CompressedInputStream(buffered, self._codec) if self._codec else buffered

    def read(self, size: int | None = -1) -> bytes:
        if self._stream is None:
            self._stream = self._open()
        data = self._stream.read(None if size == -1 else size)
        self._position += len(data)
        return data

    read1 = read

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset < self._position or (offset > self._position and not self._codec):
            self._drop_stream()
            self._position = 0 if self._codec else offset
        while self._position < offset and self.read(min(offset - self._position, CHUNK_BYTES)):
            pass
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _drop_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None

    def close(self) -> None:
        self._drop_stream()
        super().close()


def open_text(file: Location, encoding: str | None) -> "io.TextIOWrapper[Any]":
    """Bytes that do not decode become surrogates, so that they spoil their own line alone."""
    data: Any = _Bytes(file)
    encoding = encoding or json.detect_encoding(data.read(4))
    data.seek(0)
    return io.TextIOWrapper(data, encoding, "surrogateescape", newline="")


class TextSource(Source):
    """A format whose rows are parsed one after another. Each becomes a record."""

    def __init__(self, file: Location, request: Request, contents: Contents | None) -> None:
        super().__init__(file, request, contents)
        self.text = open_text(file, request.encoding)
        self._line_number = 0

    @abstractmethod
    def records(self) -> Iterator[tuple[Any, int]]:
        """Each row from the current position on, with its length in characters."""

    def tell(self) -> Any:
        """The position of the next row, or None if reading could not start there."""
        return self.text.tell(), self._line_number

    def seek(self, position: Any) -> None:
        """None is the start of the file."""
        cookie, self._line_number = position or (0, 0)
        self.text.seek(cookie)

    def chunks(self, mark: Mark) -> Iterator[Chunk]:
        self.seek(mark.position)
        first, size = mark.row, 0
        records: list[Any] = []
        for record, length in self.records():
            records.append(record)
            size += length * _BYTES_PER_CHARACTER
            if len(records) == CHUNK_ROWS or size >= CHUNK_BYTES:
                yield Chunk(first, records, size, mark)
                first, records, size = first + len(records), [], 0
                if (position := self.tell()) is not None:
                    mark = Mark(first, position)
        if records:
            yield Chunk(first, records, size, mark)

    def next_line(self) -> Line | None:
        if not (text := self.text.readline(MAX_LINE + 1)):
            return None
        self._line_number += 1
        fault = ""
        if len(text) > MAX_LINE:
            self._skip_rest_of(text)
            text, fault = text[:100], f"is longer than the limit of {MAX_LINE:,} characters"
        elif not text.isascii():
            # Files that were joined end to end have byte-order marks within.
            text, fault = text.lstrip("\ufeff"), self.decoding_fault(text)
        return Line(self._line_number, text, fault and self.line_fault(self._line_number, fault))

    def _skip_rest_of(self, text: str) -> None:
        length = len(text)
        while text and not text.endswith(("\n", "\r")):
            text = self.text.readline(CHUNK_BYTES)
            if (length := length + len(text)) > _HOPELESS_LINES * MAX_LINE:
                raise self.fault(
                    f"has no end to line {self._line_number}, and the limit for a line is "
                    f"{MAX_LINE:,} characters"
                )

    def decoding_fault(self, text: str) -> str:
        if not _UNDECODED.search(text):
            return ""
        return (
            f"is not {self.text.encoding.upper().removesuffix('-SIG')}. Save the file as UTF-8, "
            "or name its encoding, as in --encoding cp1252"
        )

    def line_fault(self, number: int, fault: str) -> str:
        return f"Line {number} of {self.file.name} {fault}."

    def lines(self) -> Iterator[Line]:
        """Those that are not blank."""
        return (line for line in iter(self.next_line, None) if line.fault or line.text.strip())

    def close(self) -> None:
        self.text.close()


class LinesSource(TextSource):
    """Each line is a row, with the one column `text`."""

    COLUMN = "text"

    def __init__(self, file: Location, request: Request, contents: Contents | None) -> None:
        super().__init__(file, request, contents)
        self.find_columns([self.COLUMN], has_rows=any(self.lines()))

    def records(self) -> Iterator[tuple[Line, int]]:
        return ((line, len(line.text)) for line in self.lines())

    def describe(self, chunks: Iterable[Chunk]) -> Contents:
        fields = [(self.COLUMN, types.TEXT)] if self.passes(self.COLUMN) else []
        contents = Contents(pa.schema(fields))
        for chunk in chunks:
            contents.count_faults([line.fault for line in chunk.data if line.fault])
        return contents

    def decode(self, data: list[Line], as_text: Collection[str]) -> Rows:
        texts = [line.text.rstrip("\r\n") for line in data]
        columns = {self.COLUMN: types.as_text(texts)} if self.passes(self.COLUMN) else {}
        faults = {at: line.fault for at, line in enumerate(data) if line.fault}
        return Rows(len(data), dict.fromkeys(self.read, texts), columns, faults)
