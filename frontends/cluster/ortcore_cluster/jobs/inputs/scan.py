"""Reading one file through before a job starts: its rows, its types and its digest."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa
import xxhash

from ortcore.errors import Fail
from ortcore_cluster.jobs import types
from ortcore_cluster.jobs.inputs.discovery import FoundFile
from ortcore_cluster.jobs.inputs.formats import format_of, reading
from ortcore_cluster.jobs.inputs.source import (
    CHUNK_BYTES,
    Chunk,
    Contents,
    Mark,
    Request,
    Source,
    bad_file,
)

_SPAN_ROWS, _SPAN_BYTES = 4096, 2 * CHUNK_BYTES
# With more unreadable rows than this, the file is not what its name says.
_MAX_SHARE_OF_FAULTS = 0.9


class Unseen(Fail):
    """This process does not see the file that the job found: it has changed, or is not here."""


class Span(NamedTuple):
    """Consecutive rows of a file, their size in memory, and where to start reading for them."""

    rows: range
    size: int
    mark: Mark


@dataclass(frozen=True)
class Scan:
    digest: str
    spans: Sequence[Span]
    contents: Contents
    # The columns whose names count in any letter case.
    caseless: frozenset[str] = frozenset()

    @property
    def rows(self) -> int:
        return self.spans[-1].rows.stop if self.spans else 0


def check_unchanged(file: FoundFile) -> None:
    location = file.location
    try:
        is_same = location.stamp(location.info()) == file.stamp
    except OSError as error:
        raise Unseen(f"Input file {str(location)!r} cannot be reached: {error}") from None
    if not is_same:
        raise Unseen(f"Input file {str(location)!r} changed while the job was running.")


def open_source(file: FoundFile, request: Request, contents: Contents | None = None) -> Source:
    check_unchanged(file)
    try:
        file.location.open().close()
    except OSError as error:
        raise Unseen(f"Input file {str(file.location)!r} cannot be opened: {error}") from None
    own = tuple(name for name in request.read if name not in file.partition)
    with reading(file.location):
        return format_of(file.location)[1](file.location, replace(request, read=own), contents)


def scan(file: FoundFile, request: Request) -> Scan:
    if not file.stamp.size:
        empty = Contents(pa.schema([]), warnings=["is empty (0 bytes), so it adds no rows"])
        return Scan(xxhash.xxh3_128().hexdigest(), (), empty)
    spans: list[Span] = []
    with contextlib.closing(open_source(file, request)) as source, reading(file.location):
        contents = source.describe(_measured(source.chunks(Mark()), spans))
        caseless = contents.schema.names if source.ignores_case else source.read.values()
        found = Scan(_digest(file), spans, contents, frozenset(caseless))
    check_unchanged(file)
    summary = f"{contents.faults} of its {found.rows} rows cannot be read. {contents.first_fault}"
    if contents.faults > _MAX_SHARE_OF_FAULTS * found.rows:
        raise bad_file(file.location, f"is not usable as {format_of(file.location)[0]}: {summary}")
    if contents.faults:
        contents.warnings.append(f"has faults: {summary}")
    return found


def _measured(chunks: Iterable[Chunk], spans: list[Span]) -> Iterator[Chunk]:
    for chunk in chunks:
        stop = chunk.first + len(chunk.data)
        if spans and len(spans[-1].rows) < _SPAN_ROWS and spans[-1].size < _SPAN_BYTES:
            rows, size, mark = spans.pop()
            spans.append(Span(range(rows.start, stop), size + chunk.size, mark))
        else:
            spans.append(Span(range(chunk.first, stop), chunk.size, chunk.mark))
        yield chunk


def _digest(file: FoundFile) -> str:
    state = xxhash.xxh3_128()
    with file.location.open() as stream:
        while data := stream.read(8 * CHUNK_BYTES):
            state.update(data)
    return state.hexdigest()


def misfits(
    file: FoundFile,
    request: Request,
    contents: Contents,
    candidates: Mapping[str, Sequence[pa.DataType]],
) -> set[tuple[str, pa.DataType]]:
    """The candidate types that do not hold all the values of their columns."""
    found: set[tuple[str, pa.DataType]] = set()
    with contextlib.closing(open_source(file, request, contents)) as source, reading(file.location):
        for chunk in source.chunks(Mark()):
            columns = source.decode(chunk.data, ()).columns
            for name, kinds in candidates.items():
                found |= {(name, kind) for kind in kinds if not types.fits(columns[name], kind)}
    return found
