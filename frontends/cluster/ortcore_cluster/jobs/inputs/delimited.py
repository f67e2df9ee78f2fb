"""Reading CSV and TSV with the `csv` module. Columns pass through as text."""

import csv
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.inputs.numbers import Numbers, shows_decimal_comma
from ortcore_cluster.jobs.inputs.source import MAX_COLUMNS, Chunk, Contents, Request, Rows, folded
from ortcore_cluster.jobs.inputs.text import MAX_LINE, Line, TextSource
from ortcore_cluster.jobs.storage import Location

_SEPARATORS = ",;\t|"
# For a table of one column, whose commas are text. No line has this character.
_NO_SEPARATOR = "\ud800"
_LINES_ABOVE_HEADER = 100


class _Header(NamedTuple):
    """A line, split as if it were the header."""

    # How many of the job's columns it names.
    matches: int
    fields: list[str]
    separator: str
    line: Line

    @property
    def width(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)


class _Record(NamedTuple):
    fields: Sequence[str | None]
    fault: str = ""


class DelimitedSource(TextSource):
    ignores_case = True

    def __init__(self, file: Location, request: Request, contents: Contents | None) -> None:
        super().__init__(file, request, contents)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        # Lines that were taken for the rest of a quoted field, and are to be read again.
        self._returned: deque[Line] = deque()
        self._separator, self._header_line, self._skips_spaces = ",", 1, False
        self._names: list[str] = []
        # The positions of the columns that the header leaves blank.
        self._unnamed: set[int] = set()
        if header := self._find_header():
            self._read_header(header)
        self._start = super().tell()

    def _find_header(self) -> _Header | None:
        """The first line that names the most of the job's columns."""
        wanted = {folded(name) for name in (*self.request.read, *self.request.kept)}
        best = above = None
        for line in itertools.islice(self.lines(), _LINES_ABOVE_HEADER):
            header = _split(line, wanted)
            if best is None or not best.width:
                best = header
            elif above is best and best.width == 1 and header.width > 1 and header.matches:
                best = header  # A title may be the very name of a column.
            elif best.matches == len(wanted) and header.width:
                break
            elif header.matches > best.matches and not _is_data(header, above):
                best = header
            above = header if header.width else above
        return best if best and best.width else None

    def _read_header(self, header: _Header) -> None:
        self._separator = header.separator if len(header.fields) > 1 else _NO_SEPARATOR
        self._skips_spaces = all(field.startswith(" ") for field in header.fields[1:] or [""])
        self._header_line = header.line.number
        super().seek(None)
        while (line := self.next_line()) and line.number < header.line.number:
            pass
        self._returned.append(header.line)
        fields, lines, error = next(self._parsed())
        if fault := lines[0].fault or error:
            raise self.fault(f"has no readable header. {fault}")
        if len(fields) > MAX_COLUMNS:
            raise self.fault(f"has {len(fields):,} columns, and the limit is {MAX_COLUMNS:,}")
        names = [field.strip() for field in fields]
        self.find_columns([name for name in names if name])
        self._unnamed = {at for at, name in enumerate(names) if not name}
        self._names = _distinct(names)

    def tell(self) -> Any:
        return None if self._returned else super().tell()

    def seek(self, position: Any) -> None:
        self._returned.clear()
        super().seek(position or self._start)

    def _parsed(self) -> Iterator[tuple[list[str], list[Line], str]]:
        """Each record's fields and lines, and the fault in its quotes."""
        taken: list[Line] = []

        def texts() -> Iterator[str]:
            while line := self._returned.popleft() if self._returned else self.next_line():
                taken.append(line)
                yield line.text

        while True:
            reader = csv.reader(
                texts(), delimiter=self._separator, skipinitialspace=self._skips_spaces, strict=True
            )
            try:
                for fields in reader:
                    yield fields, taken.copy(), ""
                    taken.clear()
                    if self._returned:
                        break
                else:
                    return
            except csv.Error as error:
                fault = f"has a quote that is stray or not closed ({error})"
                yield [], taken.copy(), self.line_fault(taken[0].number, fault)
                taken.clear()

    def records(self) -> Iterator[tuple[_Record, int]]:
        for fields, lines, error in self._parsed():
            if error or (len(lines) > 1 and not self._fits(fields)):
                # A stray quote spoils its own line, and not those up to the next quote.
                self._returned.extendleft(reversed(lines[1:]))
                fields, lines = self._unquoted(lines[0]), lines[:1]
                # TSV is often written with no quoting at all.
                is_literal = self._separator in ("\t", _NO_SEPARATOR)
                stray = self.line_fault(lines[0].number, "has a quote that is not closed")
                error = "" if is_literal else error or stray
            elif len(lines) > 1:
                error = self._ambiguity(lines)
            fault = next((line.fault for line in lines if line.fault), error)
            if fault or any(map(str.strip, fields)):
                yield self._record(fields, lines[0], fault), sum(len(n.text) for n in lines)

    def _unquoted(self, line: Line) -> list[str]:
        return line.text.rstrip("\r\n").split(self._separator)

    def _ambiguity(self, lines: Sequence[Line]) -> str:
        """Where quotes may be plain text, lines that are quoted together may each be a row."""
        if self._separator != "\t" or not all(self._fits(self._unquoted(line)) for line in lines):
            return ""
        return self.line_fault(
            lines[0].number,
            f"opens a quote that line {lines[-1].number} closes, so these lines may be one row or "
            f"{len(lines)}. Save the table as CSV",
        )

    def _fits(self, fields: Sequence[str]) -> bool:
        """Blank fields at the end, in the row or in the header, do not count."""
        width = len(self._names)
        return len(fields) == width or (
            not any(map(str.strip, fields[width:]))
            and self._unnamed.issuperset(range(len(fields), width))
        )

    def _record(self, fields: list[str], line: Line, fault: str) -> _Record:
        width = len(self._names)
        if not fault and not self._fits(fields):
            fault = self.line_fault(
                line.number,
                f"has {len(fields)} fields, and the header on line {self._header_line} has "
                f"{width}: {line.text.strip()[:1000]!r}",
            )
        return _Record([*fields[:width], *[None] * (width - len(fields))], fault)

    def describe(self, chunks: Iterable[Chunk]) -> Contents:
        contents = Contents(pa.schema([]), settings=False)
        blank = set(self._unnamed)
        numeric = [self._names.index(n) for w, n in self.read.items() if w in self.request.numeric]
        for chunk in chunks:
            contents.count_faults([record.fault for record in chunk.data if record.fault])
            blank -= {at for at in blank for record in chunk.data if record.fields[at]}
            cells = (r.fields[at] for r in chunk.data if not r.fault for at in numeric)
            contents.settings = contents.settings or shows_decimal_comma(cells, self._separator)
        names = [n for at, n in enumerate(self._names) if at not in blank and self.passes(n)]
        contents.schema = pa.schema([(name, types.TEXT) for name in names])
        if self._header_line > 1:
            contents.warnings.append(
                f"has its header on line {self._header_line}. What is above that is not read"
            )
        return contents

    def decode(self, data: list[_Record], as_text: Collection[str]) -> Rows:
        assert self.contents is not None
        values = dict(zip(self._names, zip(*(record.fields for record in data))))
        numbers = Numbers(decimal_comma=self.contents.settings)
        cells = {
            wanted: [*map(numbers.parse, values[name])]
            if wanted in self.request.numeric
            else [*values[name]]
            for wanted, name in self.read.items()
        }
        columns = {name: types.as_text(values[name]) for name in self.contents.schema.names}
        faults = {at: record.fault for at, record in enumerate(data) if record.fault}
        return Rows(len(data), cells, columns, faults)


def _distinct(names: Sequence[str]) -> list[str]:
    """A blank or repeated name gets its column's number."""
    given, distinct = set(names), dict[str, None]()
    for number, name in enumerate(names, 1):
        if not name or name in distinct:
            name = f"{name or 'column'}_{number}"
            while name in given:
                name += "_"
        distinct[name] = None
    return list(distinct)


def _split(line: Line, wanted: set[str]) -> _Header:
    headers = []
    for separator in _SEPARATORS:
        fields = next(csv.reader([line.text], delimiter=separator))[: MAX_COLUMNS + 1]
        matches = len(wanted.intersection(folded(field.strip(' "')) for field in fields))
        headers.append(_Header(matches, fields, separator, line))
    return max(headers, key=lambda header: (header.matches, len(header.fields)))


def _is_data(header: _Header, above: _Header | None) -> bool:
    """A row within a table may have one cell that is spelled like a column."""
    if above is None or above.line.number + 1 != header.line.number:
        return False
    return header.matches == 1 and above.width >= max(header.width, 2)
