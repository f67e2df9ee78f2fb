"""Reading JSON: an object on each line, or the items of one array."""

import json
import math
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeAlias

import pyarrow as pa

from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.inputs.json_types import Observed, json_column
from ortcore_cluster.jobs.inputs.source import (
    CHUNK_BYTES,
    Chunk,
    Contents,
    Request,
    Rows,
    Source,
)
from ortcore_cluster.jobs.inputs.text import MAX_LINE, Line, TextSource, open_text
from ortcore_cluster.jobs.storage import Location

MAX_DEPTH = 200
# Holds a row's keys as one JSON object, where too many of them are rare to be columns.
OTHER_KEYS = "other_keys"

# A row, or the reason why it is none.
Record: TypeAlias = dict[str, Any] | str

_TOO_DEEP = f"is nested beyond the limit of {MAX_DEPTH} levels"
_ARRAY = re.compile(r"[\ufeff\s]*\[")
_INDENTED_OBJECT = re.compile(r'[\ufeff\s]*\{[ \t]*[\r\n]\s*"')
# Within one document, an object follows only a comma, a colon or a bracket.
_NEXT_LINES_OBJECT = re.compile(r"[^,:\[\s][ \t]*[\r\n]\s*\{")
_SPACE = re.compile(r"[\ufeff\s]*")
# A number that ends this near the end of the buffer may go on.
_LOOKAHEAD = 8


def json_source(file: Location, request: Request, contents: Contents | None) -> Source:
    with open_text(file, request.encoding) as text:
        head = text.read(2**16)
    is_array = _ARRAY.match(head) and not _NEXT_LINES_OBJECT.search(head)
    is_document = is_array or _INDENTED_OBJECT.match(head)
    return (JsonArraySource if is_document else JsonLinesSource)(file, request, contents)


def _is_too_deep(value: Any, text: str) -> bool:
    """Python's own limit depends on the caller's stack, so it differs between processes."""
    level = [value] if text.count("[") + text.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        inner = (c for v in level for c in (v.values() if type(v) is dict else v))
        if not (level := [child for child in inner if type(child) in (list, dict)]):
            return False
    return True


class _JsonSource(TextSource):
    def describe(self, chunks: Iterable[Chunk]) -> Contents:
        contents, observed = Contents(pa.schema([])), Observed()
        unwritten = set(self.request.read) - self.request.kept
        for chunk in chunks:
            contents.count_faults([record for record in chunk.data if isinstance(record, str)])
            rows = [record for record in chunk.data if isinstance(record, dict)]
            observed.add([row | dict.fromkeys(unwritten & row.keys()) for row in rows])
        self.find_columns(list(observed.fields), has_rows=bool(observed.fields))
        keys, are_all = observed.regular_keys()
        keys = [key for key in dict.fromkeys([*keys, *self.read.values()]) if self.passes(key)]
        fields = {key: observed.fields[key].arrow_type() for key in keys}
        others = "" if are_all else OTHER_KEYS
        while others and others in observed.fields:
            others += "_"
        if others:
            fields[others] = types.TEXT
            contents.warnings.append(f"has many rare keys, which are kept as JSON in {others!r}")
        contents.schema, contents.settings = pa.schema(fields), (self.read, others)
        return contents

    def decode(self, data: list[Record], as_text: Collection[str]) -> Rows:
        assert self.contents is not None
        read, others = self.contents.settings
        rows = [{} if isinstance(record, str) else record for record in data]
        cells = {wanted: [row.get(key) for row in rows] for wanted, key in read.items()}
        for wanted in self.request.numeric & read.keys():
            # JSON has no NaN, so writers put null for it.
            cells[wanted] = [
                math.nan if cell is None and read[wanted] in row else cell
                for cell, row in zip(cells[wanted], rows)
            ]
        columns = {}
        known = {*self.contents.schema.names, *read.values()} - {others}
        for field in self.contents.schema:
            if others and field.name == others:
                values = [{k: v for k, v in row.items() if k not in known} or None for row in rows]
            else:
                values = [row.get(field.name) for row in rows]
            kind = types.TEXT if field.name in as_text else field.type
            columns[field.name] = json_column(values, kind)
        faults = {at: record for at, record in enumerate(data) if isinstance(record, str)}
        return Rows(len(data), cells, columns, faults)


class JsonLinesSource(_JsonSource):
    def records(self) -> Iterator[tuple[Record, int]]:
        return ((line.fault or self._record(line), len(line.text)) for line in self.lines())

    def _record(self, line: Line) -> Record:
        try:
            value = json.loads(line.text.strip())
        except RecursionError:
            fault = _TOO_DEEP
        except ValueError as error:
            fault = f"is not valid JSON: {str(error).replace('line 1 ', '')}"
        else:
            if not isinstance(value, dict):
                fault = "is not a JSON object"
            elif _is_too_deep(value, line.text):
                fault = _TOO_DEEP
            else:
                return value
        return self.line_fault(line.number, f"{fault}: {line.text.strip()[:200]!r}")


class JsonArraySource(_JsonSource):
    """Items are parsed one at a time. Objects that follow each other with no array are read too."""

    # The position in the buffer, and how many items have been begun.
    _at: int
    _items: int
    _is_array: bool

    def seek(self, position: Any) -> None:
        cookie, self._at, self._items, self._is_array = position or (0, 0, 0, False)
        self.text.seek(cookie)
        self._buffer = ""
        # Where each of the reads that are in the buffer began, and its length.
        self._reads: deque[tuple[int, int]] = deque()
        self._read_more(self._at)
        if position is None:
            self._is_array = self._take("[")

    def tell(self) -> Any:
        return self._reads[0][0], self._at, self._items, self._is_array

    def _read_more(self, length: int = 0) -> bool:
        while len(self._reads) > 1 and self._reads[0][1] <= self._at:
            _, used = self._reads.popleft()
            self._buffer, self._at = self._buffer[used:], self._at - used
        cookie, text = self.text.tell(), self.text.read(max(length, CHUNK_BYTES // 4))
        self._reads.append((cookie, len(text)))
        self._buffer += text
        return bool(text)

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while (space := _SPACE.match(self._buffer, self._at)) and space.end() == len(self._buffer):
            self._at = space.end()
            if not self._read_more():
                return ""
        self._at = space.end() if space else self._at
        return self._buffer[self._at]

    def _take(self, character: str) -> bool:
        is_next = self._peek() == character
        self._at += is_next
        return is_next

    def records(self) -> Iterator[tuple[Record, int]]:
        while self._peek() not in ("", "]"):
            self._items += 1
            value, text = self._item()
            if self._is_array and not self._take(",") and self._peek() not in ("", "]"):
                raise self._invalid("is followed by neither ',' nor ']'")
            yield self._record(value, text), len(text)
        if self._take("]") != self._is_array:
            raise self._invalid(
                "is the last, and the brackets do not match. Is the file cut short?"
            )
        if self._peek():
            raise self._invalid("ends the array, and more follows")

    def _item(self) -> tuple[Any, str]:
        decoder, has_more = json.JSONDecoder(), True
        while True:
            held = len(self._buffer) - self._at
            try:
                value, end = decoder.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._invalid(_TOO_DEEP) from None
            except ValueError as error:
                reason = getattr(error, "msg", error)
                if held > MAX_LINE:
                    limit = f"longer than the limit of {MAX_LINE:,} characters"
                    raise self._invalid(f"is {limit}, or is not valid: {reason}") from None
                if not has_more:
                    raise self._invalid(f"is not valid: {reason}") from None
            else:
                if end + _LOOKAHEAD < len(self._buffer) or not has_more:
                    text, self._at = self._buffer[self._at : end], end
                    return value, text
            has_more = self._read_more(min(held, MAX_LINE + 1 - held))

    def _record(self, value: Any, text: str) -> Record:
        fault = "" if text.isascii() else self.decoding_fault(text)
        if isinstance(value, list | dict) and _is_too_deep(value, text):
            fault = _TOO_DEEP
        if not fault and isinstance(value, dict):
            return value
        # A list of texts or of vectors needs no names.
        if not fault and len(self.request.read) == 1:
            return {self.request.read[0]: value}
        return f"Item {self._items} of {self.file.name} {fault or 'is not a JSON object'}."

    def _invalid(self, fault: str) -> Exception:
        return self.fault(f"cannot be read as JSON: item {self._items} {fault}")
